"""Resolves which of a data set's columns set options, and which are data."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import combinations
from typing import Any

from skerry.batch.cells import (
    OPTION_TYPES,
    PROMPT_OPTIONS,
    TEXT_OPTIONS,
    CellKind,
    classify_cell,
    is_filled,
    is_missing_marker,
)
from skerry.batch.reader import InputOptions, Record
from skerry.errors import InvalidRequest, make_field_error
from skerry.requests import merge_options

_OPTIONS_MATCHED_BY_NAME = OPTION_TYPES.keys() - {"seed"}  # A `seed` column records how a row was generated.
_MAX_LISTED_NAMES = 20
_MAX_ERROR_CHARS = 200


class _ColumnStats:
    """Statistics of the cells in option columns, keyed by column name."""

    def __init__(self) -> None:
        self.row_count = 0
        self.kind_counts: dict[str, Counter[CellKind]] = defaultdict(Counter)
        self.first_errors: dict[str, str] = {}  # The error of the first invalid cell.
        self.first_ambiguities: dict[str, str] = {}  # The description of the first ambiguous cell.
        self.pair_counts: Counter[tuple[str, str]] = Counter()  # Rows in which both columns are filled.


class ColumnMapping:
    """Maps column names to options, from the `--column` and `--keep` flags, the names and the cells."""

    def __init__(self, flags: InputOptions, is_classifier: Callable[[], bool]) -> None:
        self.is_classifier = cache(is_classifier)
        self._flag_options: dict[str, str] = {}  # From `--column`: options by column name.
        for flag in flags.column:
            option, separator, column = flag.partition("=")
            if not separator or _get_option_name(option) not in OPTION_TYPES:
                raise make_field_error("column", f"must be OPTION=COLUMN, as in text=sentence, not {flag!r}")
            self._flag_options[column.strip()] = _get_option_name(option)
        self._kept_columns = {column.strip() for column in flags.keep}
        if len(self._flag_options) < len(flags.column) or not self._kept_columns.isdisjoint(self._flag_options):
            raise make_field_error("column", "a column may appear only once in --column and --keep")
        self._missing_mode = flags.missing
        # The flags' names that also match a column in another case. `match_exact_names` removes those that need not.
        self._inexact_names = {
            _normalize_name(name): name for name in sorted(self._kept_columns | self._flag_options.keys())
        }
        self.options: dict[str, str] = {}  # The data set's options, by column name.
        self.data_columns: list[str] = []  # Only the first `_MAX_LISTED_NAMES` columns.

    def get_option(self, column: str) -> str | None:
        if self.is_named_by_flag(column):
            return self._flag_options.get(self._get_flag_name(column))
        option = _get_option_name(column)
        return option if option in _OPTIONS_MATCHED_BY_NAME and option not in self._flag_options.values() else None

    def is_named_by_flag(self, column: str) -> bool:
        """Return whether `--column` or `--keep` names `column`."""
        name = self._get_flag_name(column)
        return name in self._flag_options or name in self._kept_columns

    def match_exact_names(self, records: Iterable[Record]) -> None:
        """Restrict each flag to the column with exactly its name, if there is one."""
        for record in records if self._inexact_names else ():
            self._inexact_names = {key: name for key, name in self._inexact_names.items() if name not in record.cells}
            if not self._inexact_names:
                break

    def _get_flag_name(self, column: str) -> str:
        """Return the name by which a flag refers to `column`, or `column` itself if no flag does."""
        if not self._inexact_names or column in self._flag_options or column in self._kept_columns:
            return column
        return self._inexact_names.get(_normalize_name(column), column)

    def is_option_value(self, column: str, cell: Any) -> bool:
        """Return whether `column` sets an option and `cell` is not empty."""
        option = self.get_option(column)
        if option is None or not is_filled(cell):
            return False
        return not (self._missing_mode == "empty" and is_missing_marker(option, cell))

    def resolve_columns(self, input_name: str, records: Iterable[Record]) -> None:
        """Scan every cell of the columns named like options, fill `options`, and reject ambiguous columns."""
        stats = _ColumnStats()
        unmatched_names, names = self._kept_columns | self._flag_options.keys(), dict[str, None]()
        for record in records:
            if unmatched_names:
                unmatched_names -= set(map(self._get_flag_name, record.cells))
            columns_by_option: dict[str, str] = {}
            for column in record.cells:
                if len(names) < _MAX_LISTED_NAMES:
                    names[column] = None
                if option := self.get_option(column):
                    self.options[column] = option
                    if columns_by_option.setdefault(option, column) != column:
                        raise make_duplicate_option_error(input_name, option, columns_by_option[option], column)
            self._collect_stats(record, stats)
        if names and unmatched_names:
            raise make_field_error(
                "input", f"{input_name} has no column {min(unmatched_names)!r}; it has {format_names(names)}"
            )
        if names and PROMPT_OPTIONS.isdisjoint(self.options.values()):
            raise make_no_prompt_column_error(input_name, names)
        for column, option in list(self.options.items()):
            if not self.is_named_by_flag(column) and _is_data_column(input_name, column, option, stats):
                self._kept_columns.add(column)
                del self.options[column]
        self._reject_conflicting_columns(input_name, stats)
        for column, ambiguity in stats.first_ambiguities.items():
            if column in self.options:
                raise make_field_error("input", f"the column {column!r} of {input_name} {ambiguity}")
        self.data_columns = [name for name in names if name not in self.options]

    def _collect_stats(self, record: Record, stats: _ColumnStats) -> None:
        filled_columns = []
        for column, cell in record.cells.items():
            if not self.is_option_value(column, cell):
                continue
            kind, error = classify_cell(self.options[column], cell)
            stats.kind_counts[column][kind] += 1
            if error:
                stats.first_errors.setdefault(column, f"as in line {record.line}: {error[:_MAX_ERROR_CHARS]}")
            if ambiguity := self._describe_ambiguity(column, cell, record.line):
                stats.first_ambiguities.setdefault(column, ambiguity)
            if kind != "default":
                filled_columns.append(column)
        stats.row_count += 1
        stats.pair_counts.update(combinations(filled_columns, 2))

    def _describe_ambiguity(self, column: str, cell: Any, line: int) -> str:
        """Return why `cell` may differ from the intended text, and how to fix that; or "" if it is unambiguous."""
        if self.options[column] not in TEXT_OPTIONS:
            return ""
        if self._missing_mode is None and is_missing_marker(self.options[column], cell):
            flags = "--missing empty to read such markers as empty cells, or --missing text to read them as text"
            return f"contains {cell!r} in line {line}, a marker for a missing value. Pass {flags}"
        if isinstance(cell, float) and not cell.is_integer():
            return f"contains a non-integer number in line {line}, {format_store_as_text_advice(column)}"
        return ""

    def _reject_conflicting_columns(self, input_name: str, stats: _ColumnStats) -> None:
        """Reject two columns with mutually exclusive options, if over half of the rows fill both."""
        for pair, count in stats.pair_counts.items():
            first, second = map(self.options.get, pair)
            flags = " or ".join(f"--keep {column!r}" for column in pair if not self.is_named_by_flag(column))
            is_conflict = first and second and first not in merge_options({first: None}, {second: None})
            if is_conflict and 2 * count > stats.row_count:
                problem = f"most rows of {input_name} fill both {pair[0]!r} and {pair[1]!r}, whose options conflict"
                raise make_field_error("input", f"{problem}. Pass {flags or 'one fewer --column'} to read one as data")


def make_no_prompt_column_error(input_name: str, names: Iterable[str], advice: str = "") -> InvalidRequest:
    names = list(names)
    example = next((name for name in names if _get_option_name(name) != "id"), "NAME")
    problem = f"{input_name} has no column named 'text', 'prompt' or 'messages'; it has {format_names(names)}"
    return make_field_error(
        "input", f"{problem}. Name the prompt column, as in --column text={_quote_name(example)}{advice}"
    )


def make_duplicate_option_error(input_name: str, option: str, first: str, second: str) -> InvalidRequest:
    problem = f"{input_name} has more than one column for {option!r}: {first!r} and {second!r}"
    return make_field_error("input", f"{problem}. Choose one, as in --column {option}={first!r}")


def format_store_as_text_advice(column: str) -> str:
    """Return the end of an error message about a non-string cell in a text column."""
    return f"whose displayed text is unknown. Store the column as text, or if it is data pass --keep {column!r}"


def format_names(names: Iterable[str]) -> str:
    return ", ".join(map(_quote_name, list(names)[:_MAX_LISTED_NAMES]))


def _quote_name(name: str) -> str:
    return repr(name[:40])


def _normalize_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def _get_option_name(column: str) -> str:
    name = _normalize_name(column)
    return "text" if name == "prompt" else name


def _is_data_column(input_name: str, column: str, option: str, stats: _ColumnStats) -> bool:
    """Return whether `column` is data although it is named like `option`. Raise if that is ambiguous."""
    counts = stats.kind_counts[column]
    total = counts.total() - counts["missing"]
    flags = f"--keep {column!r} if it is data, or --column {option}={column!r} if it is the option"
    if total and counts["number"] == total:
        return True
    if total and counts["label"] == total:
        cause = "contains only integers or booleans, like class labels"
    elif counts["number"]:
        cause = "contains both numbers and text"
    elif counts["chat"]:
        cause = "appears to contain chat messages"
        flags = f"--column messages={column!r} for chats, or --column text={column!r} for plain text"
    elif 2 * counts["invalid"] > total:
        cause = f"has mostly invalid values for the option {option}, {stats.first_errors[column]}"
    else:
        return False
    raise make_field_error("input", f"the column {column!r} of {input_name} {cause}. Pass {flags}")
