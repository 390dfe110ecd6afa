"""Finds the header of a delimited file or a sheet, and maps the rows below it to records."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from skerry.batch.cells import PROMPT_OPTIONS
from skerry.batch.columns import ColumnMapping, make_duplicate_option_error, make_no_prompt_column_error
from skerry.batch.reader import Record, SkippedLine
from skerry.errors import InvalidRequest, make_field_error

HEADER_SEARCH_ROWS = 50


class TableRow(NamedTuple):
    line: int
    cells: Sequence[Any]
    last_line: int = 0

    @property
    def texts(self) -> list[str]:
        """The stripped cells, without trailing blanks."""
        texts = [str(cell).strip() for cell in self.cells]
        while texts and not texts[-1]:
            texts.pop()
        return texts

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.texts))


def get_header_options(row: TableRow, columns: ColumnMapping) -> set[str]:
    """Return the options that `row` would set as a header, or an empty set if none of them is the prompt."""
    options = set(filter(None, map(columns.get_option, row.texts)))
    return options if options & PROMPT_OPTIONS else set()


def find_header(
    input_name: str, first_rows: Sequence[TableRow], columns: ColumnMapping, header_line: int | None
) -> TableRow:
    """Return the row at `header_line`, or else detect the header among `first_rows`."""
    if header_line == 0:
        return TableRow(0, [str(index + 1) for index in range(max((len(row.cells) for row in first_rows), default=0))])
    if header_line is not None:
        for row in first_rows:
            if row.line == header_line:
                return row
        raise make_field_error("header_line", f"no row of {input_name} starts at line {header_line}")
    filled_rows = [row for row in first_rows if row.filled_count]
    header = next((row for row in filled_rows if get_header_options(row, columns)), None)
    if header is None or not _has_only_titles_above(header, first_rows):
        raise _make_no_header_error(input_name, filled_rows, header)
    for row in filled_rows:
        if get_header_options(row, columns) > get_header_options(header, columns):
            problem = f"both line {header.line} and line {row.line} of {input_name} could be its header"
            raise make_field_error("input", f"{problem}. Choose one, as in --header-line {row.line}")
    return header


def read_records(
    input_name: str, header: TableRow, rows: Iterable[TableRow], columns: ColumnMapping
) -> Iterator[Record | SkippedLine]:
    names, header_texts = get_column_names(input_name, header, columns), header.texts
    unnamed = {name for name, cell in zip(names, header.cells, strict=True) if not str(cell).strip()}
    for row in rows:
        row_texts = row.texts
        if not row_texts:
            yield SkippedLine(row.line, "empty")
        elif row.line < header.line:
            yield SkippedLine(row.line, "title", row.last_line)
        elif row.line == header.line or (row_texts == header_texts and len(header_texts) > 1):
            yield SkippedLine(row.line, "header", row.last_line)  # Concatenated files repeat the header.
        elif len(row_texts) > len(names):
            problem = f"cell count {len(row_texts)} exceeds the header's {len(names)}; quote its text"
            yield Record(row.line, {}, problem, row.last_line)
        else:
            cells = zip(names, row.cells, strict=False)
            cells_by_name = {name: cell for name, cell in cells if cell != "" or name not in unnamed}
            yield Record(row.line, cells_by_name, last_line=row.last_line)


def _has_only_titles_above(header: TableRow, first_rows: Sequence[TableRow]) -> bool:
    """Return whether only titles precede `header`. If not, it may be a data row that contains the word "text"."""
    rows_above = [row for row in first_rows if row.line < header.line]
    titles = [row for row in rows_above if row.filled_count]
    if not titles:
        return True
    next_row = next((row for row in first_rows if row.line > header.line and row.filled_count), header)
    if header.filled_count == 1:
        return (
            not rows_above[-1].filled_count
            and all(row.filled_count == 1 for row in titles)
            and next_row.line <= header.line + 1
        )
    has_narrower_titles = all(row.filled_count == 1 or len(row.texts) < len(header.texts) for row in titles)
    return has_narrower_titles and len(next_row.cells) > 1


def _make_no_header_error(
    input_name: str, filled_rows: Sequence[TableRow], candidate: TableRow | None
) -> InvalidRequest:
    if not filled_rows:
        return make_field_error("input", f"{input_name} contains no prompts")
    example_row = next((row for row in filled_rows if row.filled_count > 1), filled_rows[0])
    advice = ". Without a header row, pass --format text for one prompt per line, or --header-line 0"
    if candidate is not None:
        example_row = filled_rows[0]
        advice = f". If line {candidate.line} is the header, pass --header-line {candidate.line}"
    return make_no_prompt_column_error(input_name, filter(None, example_row.texts), advice)


def get_column_names(input_name: str, header: TableRow, columns: ColumnMapping) -> list[str]:
    """Return each column's name. Unnamed and duplicate columns get the names that pandas gives them."""
    names: dict[str, None] = {}
    header_texts = [str(cell).strip() for cell in header.cells]
    for index, text in enumerate(header_texts):
        name, count = text or f"Unnamed: {index}", 0
        while name in names or (name != text and name in header_texts):
            count += 1
            name = f"{text}.{count}"
        if (
            count
            and (option := columns.get_option(text))
            and not (columns.is_named_by_flag(text) or columns.is_named_by_flag(name))
        ):
            raise make_duplicate_option_error(input_name, option, text, name)
        names[name] = None
    return list(names)
