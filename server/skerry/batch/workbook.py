"""Reads one sheet of a workbook, and rejects a cell whose stored value may differ from the displayed text."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from skerry.batch import sheet_xml, tables
from skerry.batch.cells import LABEL_OPTIONS, TEXT_OPTIONS
from skerry.batch.columns import ColumnMapping, format_names, format_store_as_text_advice
from skerry.batch.input_file import InputFile
from skerry.batch.reader import InputOptions, Reader, Record, SkippedLine, convert_to_json
from skerry.batch.sheet_xml import CellIndex, SheetMetadata, format_cell_address
from skerry.batch.tables import TableRow
from skerry.errors import make_field_error


def create_reader(input_file: InputFile, flags: InputOptions, columns: ColumnMapping) -> Reader:
    try:
        with input_file.open_binary() as file:
            book = CalamineWorkbook.from_filelike(file)
        sheet, other_names = _choose_sheet(input_file.name, book, flags.sheet, columns)
        metadata = _read_metadata(input_file, book, sheet.name)
    except (CalamineError, BadZipFile, ParseError, KeyError) as error:
        raise make_field_error("input", f"{input_file.name} cannot be read as a workbook: {error}") from None
    cells: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for first, last in metadata.merged_ranges:
        _unmerge_cells(cells, first, last)
    rows = [TableRow(line, row) for line, row in enumerate(cells, 1)]
    first_rows = rows[: max(tables.HEADER_SEARCH_ROWS, flags.header_line or 0)]
    header = tables.find_header(input_file.name, first_rows, columns, flags.header_line)

    def read_records() -> Iterator[Record | SkippedLine]:
        for entry in tables.read_records(input_file.name, header, rows, columns):
            yield _convert_record(entry, columns) if isinstance(entry, Record) else entry

    description = f"the sheet {sheet.name!r}" + (f", and not {format_names(other_names)}" if other_names else "")
    return Reader(
        description, read_records, lambda: _validate_cells(input_file.name, header, rows, metadata.unevaluated, columns)
    )


def _choose_sheet(
    input_name: str, book: CalamineWorkbook, requested: str | None, columns: ColumnMapping
) -> tuple[CalamineSheet, list[str]]:
    """Return the `requested` sheet or the only visible one with prompts, and the other non-empty sheets' names."""
    names = [requested] if requested in book.sheet_names else book.sheet_names
    sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
    filled_sheets = {sheet.name: sheet for sheet in sheets if sheet.height}
    if not filled_sheets:
        raise make_field_error("input", f"{input_name} contains no prompts")
    hidden = {sheet.name for sheet in book.sheets_metadata if sheet.visible != SheetVisibleEnum.Visible} - {requested}
    prompt_sheets = [name for name, sheet in filled_sheets.items() if _has_prompt_column(sheet, columns)]
    choices = [name for name in prompt_sheets or filled_sheets if name not in hidden]
    if len(choices) != 1 or requested not in (None, *names):
        listing = ", ".join(repr(name) + (" (hidden)" if name in hidden else "") for name in filled_sheets)
        alternative = "" if choices else ", or a visible sheet's prompt column with --column text=NAME"
        raise make_field_error("sheet", f"{input_name} has the sheets {listing}. Name one with --sheet{alternative}")
    return filled_sheets.pop(choices[0]), list(filled_sheets)


def _has_prompt_column(sheet: CalamineSheet, columns: ColumnMapping) -> bool:
    first_rows = sheet.to_python(nrows=tables.HEADER_SEARCH_ROWS)
    return any(tables.get_header_options(TableRow(0, cells), columns) for cells in first_rows)


def _read_metadata(input_file: InputFile, book: CalamineWorkbook, sheet_name: str) -> SheetMetadata:
    unevaluated = []
    if input_file.first_bytes.startswith(b"PK"):  # All but .xls are zip archives.
        with input_file.open_binary() as file, ZipFile(file) as archive:
            if "content.xml" in archive.namelist():
                return sheet_xml.read_ods_metadata(archive, sheet_name)
            if "xl/workbook.xml" in archive.namelist():
                unevaluated = sheet_xml.find_xlsx_unevaluated(archive, sheet_name)
    return SheetMetadata(unevaluated, book.get_sheet_by_name(sheet_name, load_merged_cells=True).merged_cell_ranges)


def _unmerge_cells(cells: list[list[Any]], first: CellIndex, last: CellIndex) -> None:
    """Copy a merged cell's value to each row of its first column, and clear the rest of its range."""
    (top, left), (bottom, right) = first, last
    for row in cells[top : bottom + 1]:
        for column in range(left, min(right + 1, len(row))):
            row[column] = cells[top][left] if column == left else ""


def _convert_record(record: Record, columns: ColumnMapping) -> Record:
    cells = convert_to_json(record.cells)
    for name, cell in record.cells.items():
        if isinstance(cell, CellError) and columns.is_option_value(name, cells[name]):
            return Record(record.line, cells, "an option's cell contains a formula error")
    return Record(record.line, cells, record.error)


def _validate_cells(
    input_name: str, header: TableRow, rows: list[TableRow], unevaluated: list[CellIndex], columns: ColumnMapping
) -> None:
    """Reject an unevaluated formula in the header or an option column, and a non-string cell in a text column.

    The displayed text of a number, date or boolean depends on the cell's format and the locale, which are not read.
    A classifier's label does not depend on that format, so it may be an integer or a boolean.
    """
    names = tables.get_column_names(input_name, header, columns)
    options = {column: option for column, name in enumerate(names) if (option := columns.get_option(name))}
    for row, column in unevaluated:
        problem = f"the cell {format_cell_address(row, column)} of {input_name} contains a formula with no cached value"
        advice = "Recalculate and save the file in a spreadsheet program"
        if row + 1 == header.line:
            raise make_field_error("input", f"{problem}. {advice}")
        if row + 1 > header.line and column in options:
            raise make_field_error("input", f"{problem}. {advice}, or if it is data pass --keep {names[column]!r}")
    for line, cells, _ in rows[header.line :]:
        for column, option in options.items():
            cell = cells[column]
            if option not in TEXT_OPTIONS or isinstance(cell, str | CellError):
                continue
            is_integer = isinstance(cell, int | float) and cell.is_integer()
            if not (option in LABEL_OPTIONS and is_integer and columns.is_classifier()):
                address = format_cell_address(line - 1, column)
                problem = f"the cell {address} of {input_name} is a number, a date or a boolean"
                raise make_field_error("input", f"{problem}, {format_store_as_text_advice(names[column])}")
