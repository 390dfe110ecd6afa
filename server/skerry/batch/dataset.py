"""A data set whose format and columns are validated by a full scan, before any row is explained."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from skerry.batch import formats
from skerry.batch.columns import ColumnMapping, format_names
from skerry.batch.input_file import InputFile
from skerry.batch.reader import InputOptions, Record
from skerry.batch.verbatim import preserve_key_order
from skerry.errors import make_field_error

_MAX_LISTED_LINES = 10

_log = logging.getLogger("skerry")


@dataclass(frozen=True)
class Row:
    line: int
    options: dict[str, Any] = field(default_factory=dict)  # Unparsed cells, by option name.
    extra: dict[str, Any] = field(default_factory=dict)  # The data columns.
    error: str = ""  # Why the line cannot be parsed.


class Dataset:
    def __init__(
        self, input_file: InputFile, flags: InputOptions, is_classifier: Callable[[], bool] = lambda: False
    ) -> None:
        """`is_classifier` may have to download the model, so it is called only if a cell's meaning depends on it."""
        self.input_file, self._columns = input_file, ColumnMapping(flags, is_classifier)
        self._reader = formats.create_reader(input_file, flags, self._columns)
        self._lines_by_kind: dict[str, _LineNumbers] = defaultdict(_LineNumbers)
        self._columns.match_exact_names(self._read_records())
        self._columns.resolve_columns(input_file.name, self._scan_records())
        self._reader.validate_cells()

        # Hash the parsed rows, not the bytes, so that the same rows in another format are the same input.
        digest, self.row_count = hashlib.sha256(), 0
        for row in self.read_rows():
            content = [preserve_key_order(row.options), row.extra, bool(row.error)]
            digest.update(msgspec.json.encode(content, order="sorted"))
            self.row_count += 1
        self.digest = digest.hexdigest()
        if not self.row_count:
            raise make_field_error("input", f"{input_file.name} contains no prompts")

    def read_rows(self) -> Iterator[Row]:
        return (self._create_row(record) for record in self._read_records())

    def log_summary(self) -> None:
        _log.info("%r is read as %s: %d rows.", self.input_file.name, self._reader.description, self.row_count)
        for kind, lines in self._lines_by_kind.items():
            _log.info("%s: %s.", kind.capitalize(), lines)
        options = (f"{option} from {column!r}" for column, option in self._columns.options.items())
        _log.info("Options: %s.", ", ".join(options) or "none")
        if self._columns.data_columns:
            _log.info("Data, copied to `extra`: %s.", format_names(self._columns.data_columns))

    def _read_records(self) -> Iterator[Record]:
        return (entry for entry in self._reader.read() if isinstance(entry, Record))

    def _scan_records(self) -> Iterator[Record]:
        """Yield the records, and collect the numbers of skipped lines and multi-line rows for `log_summary`."""
        for entry in self._reader.read():
            if entry.last_line > entry.line:  # Logged, because a stray quote can merge rows.
                self._lines_by_kind["multi-line rows"].add(entry.line)
            if isinstance(entry, Record):
                yield entry
            else:
                self._lines_by_kind[entry.kind].add(entry.line)

    def _create_row(self, record: Record) -> Row:
        options, extra = {}, {}
        for column, cell in record.cells.items():
            if (option := self._columns.options.get(column)) is None:
                extra[column] = cell
            elif self._columns.is_option_value(column, cell):
                options[option] = cell
        return Row(record.line, options, extra, record.error)


class _LineNumbers:
    """Keeps the first `_MAX_LISTED_LINES` line numbers, and counts the rest."""

    def __init__(self) -> None:
        self._listed_lines: list[int] = []
        self._omitted_count = 0

    def add(self, line: int) -> None:
        if len(self._listed_lines) < _MAX_LISTED_LINES:
            self._listed_lines.append(line)
        else:
            self._omitted_count += 1

    def __str__(self) -> str:
        listing = ("lines " if len(self._listed_lines) > 1 else "line ") + ", ".join(map(str, self._listed_lines))
        return f"{listing} and {self._omitted_count} more" if self._omitted_count else listing
