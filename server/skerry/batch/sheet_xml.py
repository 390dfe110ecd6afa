"""Reads from a sheet's XML what calamine does not report: formulas that have no value, and merged cells in .ods."""

import re
from collections.abc import Iterator
from itertools import product
from posixpath import join
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

CellIndex = tuple[int, int]  # Zero-based row and column.


class SheetMetadata(NamedTuple):
    unevaluated: list[CellIndex]
    merged_ranges: list[tuple[CellIndex, CellIndex]]  # The first and last cell of each range.


def format_cell_address(row: int, column: int) -> str:
    """Return the address in A1 notation, such as `B7`."""
    letters = ""
    while column >= 0:
        letters = chr(ord("A") + column % 26) + letters
        column = column // 26 - 1
    return f"{letters}{row + 1}"


def find_xlsx_unevaluated(archive: ZipFile, sheet_name: str) -> list[CellIndex]:
    """Return the formulas with no cached value, as libraries such as openpyxl write them."""
    sheets = map(_get_attributes, fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"))
    relationship_id = {attributes["name"]: attributes["id"] for attributes in sheets}[sheet_name]
    relationships = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths_by_id = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    unevaluated, row = [], -1
    for element in _iterate_elements(archive, join("/xl", paths_by_id[relationship_id]).removeprefix("/"), "row"):
        row, column = int(element.get("r", row + 2)) - 1, -1  # A row or a cell with no address follows the last.
        for cell in element.iterfind("{*}c"):
            column = _parse_column_index(cell.attrib["r"]) if "r" in cell.attrib else column + 1
            value = cell.findtext("{*}v")
            has_value = value or (value == "" and cell.get("t") == "str") or cell.find("{*}is") is not None
            if cell.find("{*}f") is not None and not has_value:
                unevaluated.append((row, column))
        element.clear()
    return unevaluated


def read_ods_metadata(archive: ZipFile, sheet_name: str) -> SheetMetadata:
    """Return the sheet's metadata. A formula error counts as unevaluated: calamine reads it as an empty cell."""
    tables = _iterate_elements(archive, "content.xml", "table")
    table = {_get_attributes(element).get("name"): element for element in tables}[sheet_name]
    metadata = SheetMetadata([], [])
    for rows, element in _expand_repeats(table.findall(".//{*}table-row"), "number-rows-repeated"):
        for columns, cell in _expand_repeats(list(element), "number-columns-repeated"):
            attributes = _get_attributes(cell)
            is_unevaluated = "formula" in attributes and "value-type" not in attributes and cell.find("{*}p") is None
            if is_unevaluated or attributes.get("value-type") == "error":
                metadata.unevaluated.extend(product(rows, columns))
            height = int(attributes.get("number-rows-spanned", 1))
            width = int(attributes.get("number-columns-spanned", 1))
            if height * width > 1:
                metadata.merged_ranges.append(((rows[0], columns[0]), (rows[0] + height - 1, columns[0] + width - 1)))
    return metadata


def _iterate_elements(archive: ZipFile, part: str, tag: str) -> Iterator[Element]:
    with archive.open(part) as file:
        yield from (element for _, element in iterparse(file) if element.tag.endswith("}" + tag))


def _get_attributes(element: Element) -> dict[str, str]:
    """Return the attributes by local name, without the namespace."""
    return {name.rpartition("}")[2]: value for name, value in element.attrib.items()}


def _expand_repeats(elements: list[Element], attribute: str) -> Iterator[tuple[range, Element]]:
    """Yield each row or cell with its index range: .ods run-length encodes equal neighbours."""
    indices = range(0)
    for element in elements:
        indices = range(indices.stop, indices.stop + int(_get_attributes(element).get(attribute, 1)))
        yield indices, element


def _parse_column_index(address: str) -> int:
    number = 0
    for letter in re.findall("[A-Z]", address):
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1
