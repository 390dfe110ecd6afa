"""Detects a data set's format, and reads plain text and JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from skerry.batch import delimited, parquet, tables, workbook
from skerry.batch.columns import ColumnMapping, format_names
from skerry.batch.input_file import InputFile
from skerry.batch.reader import Format, InputOptions, Reader, Record, SkippedLine
from skerry.errors import InvalidRequest, make_field_error

_FORMATS_BY_MAGIC: dict[bytes, Format] = {b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel", b"PAR1": "parquet"}
_FORMATS_BY_SUFFIX: dict[str, Format] = {".parquet": "parquet", ".xlsx": "excel", ".csv": "csv", ".tsv": "csv"}
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jl")


def create_reader(input_file: InputFile, flags: InputOptions, columns: ColumnMapping) -> Reader:
    has_table_flags = flags.delimiter or flags.quoting or flags.header_line is not None
    known_format = (
        flags.format or _FORMATS_BY_MAGIC.get(input_file.first_bytes[:4]) or _FORMATS_BY_SUFFIX.get(input_file.suffix)
    )
    match known_format or ("csv" if has_table_flags else _detect_format(input_file, columns)):
        case "text":
            return Reader("one prompt per line", lambda: _read_line_records(input_file, _parse_text_line))
        case "jsonl":
            return Reader("JSON Lines", lambda: _read_line_records(input_file, _parse_json_line))
        case "json":
            items = _read_json_array(input_file)
            return Reader(
                "a JSON array", lambda: (_create_json_record(number, item) for number, item in enumerate(items, 1))
            )
        case "excel":
            return workbook.create_reader(input_file, flags, columns)
        case "parquet":
            return Reader("Parquet", lambda: parquet.read_records(input_file, columns))
        case _:
            return delimited.create_reader(input_file, flags, columns)


def _detect_format(input_file: InputFile, columns: ColumnMapping) -> Format:
    first_lines = list(islice(input_file.read_lines(), tables.HEADER_SEARCH_ROWS))
    prefix = "".join("".join(line[:200] for line in first_lines).split())[:3]
    first_line = next((line.strip() for line in first_lines if line.strip()), "")
    json_format: Format = "json" if prefix.startswith("[") else "jsonl"
    if input_file.suffix in _JSON_SUFFIXES:
        if first_line == "{":
            raise make_field_error(
                "input", f"{input_file.name} is one JSON object; expected an array, or one object per line"
            )
        return json_format
    if prefix == '[{"' or (first_line.startswith("{") and not _parse_json_line(1, first_line).error):
        if input_file.suffix == ".txt":
            raise _make_ambiguous_format_error(input_file, "it begins like JSON", json_format)
        return json_format
    return "csv" if _is_table(input_file, first_lines, columns) else "text"


def _is_table(input_file: InputFile, first_lines: Sequence[str], columns: ColumnMapping) -> bool:
    """Detect a header. It must be the first line, except in TSV, which spreadsheets save as .txt with titles."""
    delimiter, header = delimited.detect_header(first_lines, columns) or ("\t", None)
    rows = [row for row in delimited.parse_sample(first_lines, delimiter=delimiter) if row.filled_count]
    if header and header.filled_count > 1 and (header == rows[0] or delimiter == "\t"):
        has_equal_widths = all(len(row.cells) == len(header.cells) for row in rows if row.line > header.line)
        if has_equal_widths or len(tables.get_header_options(header, columns)) > 1:
            return True
        raise _make_ambiguous_format_error(input_file, f"line {header.line} could be a table's header", "csv")
    if header and header == rows[0]:
        raise _make_ambiguous_format_error(input_file, "its first line could be a header", "csv")
    tab_counts = [line.strip().count("\t") for line in first_lines if line.strip()]
    if len(tab_counts) > 1 and len(set(tab_counts)) == 1 and tab_counts[0]:
        first_cells = next(line for line in first_lines if line.strip()).strip().split("\t")
        raise _make_ambiguous_format_error(
            input_file, f"every line has the tab-separated columns {format_names(first_cells)}", "tsv"
        )
    return False


def _make_ambiguous_format_error(input_file: InputFile, cause: str, alternative: Format) -> InvalidRequest:
    return make_field_error(
        "input", f"{input_file.name}: {cause}. Pass --format {alternative}, or --format text for one prompt per line"
    )


def _read_line_records(
    input_file: InputFile, parse_line: Callable[[int, str], Record]
) -> Iterator[Record | SkippedLine]:
    for line_number, line in enumerate(input_file.read_lines(), 1):
        yield parse_line(line_number, line) if line.strip() else SkippedLine(line_number, "empty")


def _parse_text_line(line_number: int, line: str) -> Record:
    return Record(line_number, {"text": line.removesuffix("\n")})


def _parse_json_line(line_number: int, line: str) -> Record:
    try:
        return _create_json_record(line_number, json.loads(line, object_pairs_hook=_reject_duplicate_keys))
    except (ValueError, RecursionError) as error:
        return Record(line_number, {}, f"not a JSON object ({error})")


def _read_json_array(input_file: InputFile) -> list[Any]:
    text = "".join(input_file.read_lines())
    try:
        items = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        problem = f"{input_file.name} is not one JSON array ({error})"
        raise make_field_error("input", f"{problem}. For one value per line, pass --format jsonl") from None
    if not isinstance(items, list):
        raise make_field_error("input", f"{input_file.name} is not a JSON array")
    return items


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(cells := dict(pairs)) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return cells


def _create_json_record(line_number: int, value: Any) -> Record:
    if not isinstance(value, dict | str):
        return Record(line_number, {}, "expected a JSON object or a string")
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError, RecursionError:
        return Record(line_number, {}, "contains a lone surrogate, which is not valid Unicode, or is nested too deeply")
    return Record(line_number, {"text": value} if isinstance(value, str) else value)
