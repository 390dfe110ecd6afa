"""Parses a cell as an option's value, and classifies it to tell option columns from data columns."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from msgspec.inspect import StrType, VarTupleType

from skerry.errors import InvalidRequest
from skerry.options import get_option_types, parse_option_text, parse_options
from skerry.requests import ExplainRequest

OPTION_TYPES = get_option_types(ExplainRequest)
PROMPT_OPTIONS = {"text", "token_ids", "messages"}
LABEL_OPTIONS = ("target", "contrast")  # For a classifier, these take a label.
TEXT_OPTIONS = {name for name, type_ in OPTION_TYPES.items() if isinstance(getattr(type_, "item_type", type_), StrType)}

CellKind = Literal["valid", "default", "invalid", "missing", "number", "label", "chat"]

# What R, spreadsheets, databases and Python write for a missing value.
_MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
_MISSING_MARKERS_LOWERCASE = {"-", *map(str.lower, _MISSING_MARKERS)}
_DATA_IF_NUMERIC = ("score", "baseline", "features", "stop")
_NUMBER_PATTERN = re.compile(r"[-+−]?[$€£]?[\d.,' \xa0]*\d(e[-+]?\d+)? ?%?")
_LABEL_PATTERN = re.compile(r"[-+]?\d+([.,]0+)?|true|false")
_CHAT_PATTERN = re.compile(r"""\[\s*\{.*["']role["']\s*:""", re.DOTALL)
_DEFAULT_REQUEST = ExplainRequest()


def is_filled(cell: Any) -> bool:
    return cell is not None and cell != "" and cell != [] and cell == cell  # NaN is a missing value.


def is_missing_marker(option: str, cell: Any) -> bool:
    """Return whether `cell` is a marker such as `NA`. A prompt has no default, so there a marker is plain text."""
    return option not in PROMPT_OPTIONS and cell in _MISSING_MARKERS


def parse_cell(option: str, cell: Any) -> Any:
    """Convert a table's cell or a JSON value to the value that `Model.explain` takes for `option`."""
    if isinstance(cell, float) and cell.is_integer():  # pandas and Excel write integers as floats.
        cell = int(cell)
    if isinstance(cell, int | float) and not isinstance(cell, bool):
        cell = str(cell)
    elif isinstance(cell, bool) and isinstance(OPTION_TYPES[option], StrType | VarTupleType):
        cell = str(cell).lower()
    return parse_option_text(ExplainRequest, option, cell) if isinstance(cell, str) else cell


class LabelNames:
    """Matches a cell to a classifier's labels, however a spreadsheet or pandas formatted an integer: `1.0`, `1,00`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(names)
        self._names_by_value: dict[int | None, list[str]] = defaultdict(list)
        for name in names:
            self._names_by_value[_parse_integer(name)].append(name)

    def normalize_cell(self, cell: Any) -> Any:
        """Return the one label name with the cell's integer value, or else that integer's digits, as an index."""
        if not isinstance(cell, str) or cell in self._names or (value := _parse_integer(cell)) is None:
            return cell
        matches = self._names_by_value.get(value, [])
        return matches[0] if len(matches) == 1 else str(value)


def _parse_integer(text: str) -> int | None:
    """Parse `text` by the rules of an integer option's cell. Return None if it is not an integer."""
    try:
        return int(parse_option_text(ExplainRequest, "top_k", text))
    except InvalidRequest:
        return None


def classify_cell(option: str, cell: Any) -> tuple[CellKind, str]:
    """Return the kind of a non-empty `cell` under `option`, and the parse error if it is invalid."""
    text = str(cell).strip().lower()
    if option == "text" and _CHAT_PATTERN.match(text):
        return "chat", ""
    if option == "text" and isinstance(cell, str):
        return "valid", ""
    if text in _MISSING_MARKERS_LOWERCASE:
        return "missing", ""
    if option in _DATA_IF_NUMERIC and _NUMBER_PATTERN.fullmatch(text):
        return "number", ""
    if option in LABEL_OPTIONS and _LABEL_PATTERN.fullmatch(text):
        return "label", ""
    prerequisites = {"messages": [{"role": "user", "content": "Hi"}]} if option == "chat_template_kwargs" else {}
    try:
        request = parse_options(ExplainRequest, prerequisites | {option: parse_cell(option, cell)})
    except InvalidRequest as error:
        return "invalid", str(error)
    return "default" if request == _DEFAULT_REQUEST else "valid", ""
