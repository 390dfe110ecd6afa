"""Escaping, truncation and number formatting for display."""

import re

import regex
from wcwidth import wcswidth

ESTIMATE_PREFIX = "≈"
# A number has an exponent from `huge` up, and below `tiny` if its scale is below `tiny_scale`.
# It has a third decimal below `small`.
NUMBER_THRESHOLDS = {"huge": 1e4, "small": 0.1, "tiny": 0.005, "tiny_scale": 0.05}

# Control characters, line separators, bidi overrides, and code points that XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_unprintable(text: str) -> str:
    """Replace control characters in `text` with escape sequences such as \\x1b."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def isolate_direction(text: str) -> str:
    """Wrap `text` in a bidi isolate, so that its direction cannot reorder adjacent text."""
    return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"


def get_display_width(text: str) -> int:
    return max(wcswidth(text), 0)


def truncate_text(text: str, columns: int) -> str:
    if get_display_width(text) <= columns:
        return text
    prefix = ""
    for grapheme in regex.findall(r"\X", text):
        if get_display_width(prefix + grapheme) >= columns:
            break
        prefix += grapheme
    return prefix + "…"


def format_number(value: float | None, scale: float = 1.0) -> str:
    """Format `value` with a sign. Use an exponent only if it is huge, or if both it and `scale` are tiny."""
    if value is None:  # Older stored results lack some values.
        return "?"
    size, thresholds = abs(value), NUMBER_THRESHOLDS
    if size >= thresholds["huge"] or (scale < thresholds["tiny_scale"] and 0 < size < thresholds["tiny"]):
        return f"{value:+.0e}"
    return f"{value:+.2f}" if size >= thresholds["small"] or size == 0 else f"{value:+z.3f}"


def format_unsigned(value: float, scale: float = 1.0) -> str:
    return format_number(value, scale).removeprefix("+")


def format_ordinal(position: int) -> str:
    suffix = "th" if position % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(position % 10, "th")
    return f"{position}{suffix}"


def format_percentage(probability: float) -> str:
    if probability < 1e-6:
        return "under 0.0001%"
    return "over 99%" if probability >= 0.995 else f"{float(f'{100 * probability:.2g}'):g}%"
