"""Offsets in code points, UTF-8 bytes or UTF-16 units."""

from collections.abc import Sequence
from itertools import accumulate

from skerry.results import CODECS, OffsetUnit


def compute_offsets(text: str, unit: OffsetUnit) -> Sequence[int]:
    """Return the offset in `unit` of each code point of `text`, and of its end."""
    if unit == "code_point" or text.isascii():
        return range(len(text) + 1)
    codec, width = CODECS[unit]
    return list(accumulate((len(character.encode(codec)) // width for character in text), initial=0))
