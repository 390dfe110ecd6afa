"""Detects the dialect of a CSV, TSV or other delimited file, and reads it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from skerry.batch import tables
from skerry.batch.columns import ColumnMapping
from skerry.batch.input_file import InputFile
from skerry.batch.reader import InputOptions, Reader
from skerry.batch.tables import TableRow
from skerry.errors import InvalidRequest, make_field_error

_NO_DELIMITER = "\0"  # A delimiter that never occurs, so commas and semicolons are text.
_DELIMITER_NAMES = {_NO_DELIMITER: "one column", ",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ESCAPED_QUOTE = re.compile(r'"(?=.*"".)([^"]|"")*"', re.DOTALL)
_MAX_CELL_CHARS = 1 << 24


def create_reader(input_file: InputFile, flags: InputOptions, columns: ColumnMapping) -> Reader:
    first_lines = list(islice(input_file.read_lines(), max(tables.HEADER_SEARCH_ROWS, 2 * (flags.header_line or 0))))
    dialect: dict[str, Any] = {"delimiter": _detect_delimiter(first_lines, flags, columns, input_file.suffix)}
    if flags.quoting == "none":
        dialect["quoting"] = csv.QUOTE_NONE
    header = tables.find_header(input_file.name, parse_sample(first_lines, **dialect), columns, flags.header_line)
    if any(cell.startswith(" ") for cell in header.cells[1:]):  # As in `id, text`.
        dialect["skipinitialspace"] = True
        header = tables.find_header(input_file.name, parse_sample(first_lines, **dialect), columns, header.line)
    if dialect["delimiter"] == "\t" and flags.quoting is None and not _has_csv_quoting(input_file, header, dialect):
        dialect["quoting"] = csv.QUOTE_NONE

    description = f"a table with {_DELIMITER_NAMES.get(dialect['delimiter'], repr(dialect['delimiter']))}"
    description += ", whose quotes are text" if "quoting" in dialect else ""
    return Reader(
        description, lambda: tables.read_records(input_file.name, header, _read_rows(input_file, dialect), columns)
    )


def parse_sample(first_lines: Sequence[str], **dialect: Any) -> list[TableRow]:
    """Parse the first lines of a file. The last row may be truncated."""
    return list(_parse_rows(first_lines, **dialect))


def detect_header(first_lines: Sequence[str], columns: ColumnMapping) -> tuple[str, TableRow] | None:
    """Return the delimiter and the first row that names a prompt column under any of the known delimiters."""
    candidates = [
        (delimiter, row)
        for delimiter in _DELIMITER_NAMES
        for row in parse_sample(first_lines, delimiter=delimiter)
        if tables.get_header_options(row, columns)
    ]
    return min(candidates, key=lambda candidate: (candidate[1].line, -len(candidate[1].cells)), default=None)


def _detect_delimiter(first_lines: Sequence[str], flags: InputOptions, columns: ColumnMapping, suffix: str) -> str:
    if flags.delimiter is not None:
        delimiter = "\t" if flags.delimiter in ("tab", r"\t") else flags.delimiter
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise make_field_error("delimiter", f"must be one character or `tab`, not {flags.delimiter!r}")
        return delimiter
    if flags.format == "tsv":
        return "\t"
    if flags.header_line == 0:
        return "\t" if suffix in (".tsv", ".tab") else ","
    candidate_lines = first_lines[(flags.header_line or 1) - 1 :]
    if detected := detect_header(candidate_lines, columns):
        return detected[0]
    # There is no header. The most frequent delimiter lets the error message list the columns.
    return max(_DELIMITER_NAMES, key=lambda delimiter: sum(delimiter in line for line in candidate_lines))


def _read_rows(input_file: InputFile, dialect: dict[str, Any]) -> Iterator[TableRow]:
    line = 1
    try:
        for row in _parse_rows(input_file.read_lines(), strict=True, **dialect):
            yield row
            line = row.last_line + 1
    except csv.Error as error:
        problem = f"{input_file.name} has unbalanced quotes from line {line} ({error})"
        raise make_field_error("input", f"{problem}. If they are part of the text, pass --quoting none") from None


def _parse_rows(lines: Iterable[str], **dialect: Any) -> Iterator[TableRow]:
    csv.field_size_limit(_MAX_CELL_CHARS)
    rows, line = csv.reader(lines, **dialect), 1
    for cells in rows:
        yield TableRow(line, cells, rows.line_num)
        line = rows.line_num + 1


def _has_csv_quoting(input_file: InputFile, header: TableRow, dialect: dict[str, Any]) -> bool:
    """Detect CSV quoting in a TSV file. Spreadsheets and pandas write it, and most other programs do not."""
    first_quote_line, has_escapes, has_split_cell = 0, False, False
    for row in _read_rows(input_file, dialect | {"quoting": csv.QUOTE_NONE}):
        if any(cell.startswith('"') for cell in row.cells):
            first_quote_line = first_quote_line or row.line
            has_escapes |= row.line == header.line or any(map(_ESCAPED_QUOTE.fullmatch, row.cells))
        if first_quote_line and row.line >= header.line and any('"' in cell for cell in row.cells):
            has_split_cell |= len(row.cells) != len(header.cells)  # A quoted cell has a tab or a newline.
    if not first_quote_line or has_escapes:
        return True
    if not _has_balanced_quotes(_read_rows(input_file, dialect)):
        return False
    if has_split_cell:
        return True
    problem = f"the quotes at line {first_quote_line} of {input_file.name} may be part of the text, or only enclose it"
    raise make_field_error("input", f"{problem}. Pass --quoting none to keep them, or --quoting csv to strip them")


def _has_balanced_quotes(rows: Iterable[TableRow]) -> bool:
    try:
        for _ in rows:
            pass
    except InvalidRequest:
        return False
    return True
