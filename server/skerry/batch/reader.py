"""The flags that control how a data set is parsed, and the interface of each format's reader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from skerry.options import Count, option

Format = Literal["text", "csv", "tsv", "jsonl", "json", "excel", "parquet"]


@dataclass(frozen=True)
class InputOptions:
    format: Format | None = option(None, "the input's format (default: detected from its name or first lines)")
    encoding: str = option("utf-8", "the input's encoding, unless it has a byte-order mark")
    delimiter: str | None = option(None, "the character between a table's cells, or `tab`")
    quoting: Literal["csv", "none"] | None = option(None, "whether quotes enclose a table's cells, or are text")
    header_line: Count | None = option(None, "the line of a table's header; with 0, its columns are 1, 2, ...")
    sheet: str | None = option(None, "the workbook's sheet to read")
    column: tuple[str, ...] = option((), "OPTION=COLUMN: the column that sets an option, as in text=sentence")
    keep: tuple[str, ...] = option((), "columns that are data, whatever their names")
    missing: Literal["empty", "text"] | None = option(None, "whether NA, NULL and the like are empty cells, or text")


class Record(NamedTuple):
    line: int  # The first line, or the record's number in a format without lines.
    cells: dict[str, Any]
    error: str = ""  # Why it cannot be parsed.
    last_line: int = 0  # Set if it spans several lines.


class SkippedLine(NamedTuple):
    line: int
    kind: Literal["header", "title", "empty"]
    last_line: int = 0


class Reader(NamedTuple):
    description: str
    read: Callable[[], Iterator[Record | SkippedLine]]  # Each call restarts from the beginning.
    validate_cells: Callable[[], None] = lambda: None  # Called once the option columns are resolved.


def convert_to_json(cells: dict[str, Any]) -> dict[str, Any]:
    """Convert typed cells to JSON values, and integral floats to integers: a workbook stores integers as floats."""
    values = msgspec.to_builtins(cells, str_keys=True, enc_hook=str)
    integer_columns = (
        name for name, cell in values.items() if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    )
    return {**values, **{name: int(values[name]) for name in integer_columns}}
