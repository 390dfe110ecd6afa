"""Finds the boundaries of words, lines and paragraphs, as code point offsets."""

from itertools import accumulate, pairwise

import regex
from icu4py.breakers import WordBreaker

_WORD = regex.compile(
    r"(?=[\p{Extended_Pictographic}\p{Regional_Indicator}])\X"  # An emoji, with its joiners and modifiers.
    r"|[\p{L}\p{N}\p{M}]+(?:['’][\p{L}\p{N}\p{M}]+)*"
)
_UNSPACED_SCRIPT = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]")


def find_word_interior_offsets(text: str) -> set[int]:
    """Return the offsets strictly inside a word. ICU's dictionaries split scripts that have no spaces."""
    interior: set[int] = set()
    for word in _WORD.finditer(text):
        interior.update(range(word.start() + 1, word.end()))
        if _UNSPACED_SCRIPT.search(word[0]):
            interior.difference_update(accumulate(map(len, WordBreaker(word[0], "und")), initial=word.start()))
    return interior


def find_line_ends(text: str) -> list[int]:
    return list(accumulate(map(len, text.splitlines(keepends=True))))


def find_paragraph_ends(text: str) -> list[int]:
    """Return the offset after each blank line."""
    return [end for start, end in pairwise([0, *find_line_ends(text)]) if text[start:end].isspace()]
