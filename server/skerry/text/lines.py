"""Finds the tokens that `delete` removes with a feature that consists of whole lines."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Container
from typing import NamedTuple

from skerry.text import segments
from skerry.text.prompt import Atom, Prompt

_WHITE_SPACE = re.compile(r"\s*+")


class LineRange(NamedTuple):
    """A feature's tokens, with its indentation and its line break. A whole paragraph has the blank lines after it."""

    token_start: int
    token_end: int
    remainder: str  # White space in those tokens that belongs to other lines.


class LineFinder:
    def __init__(self, prompt: Prompt, pinned_atoms: Container[Atom]) -> None:
        self._prompt, self._pinned_atoms = prompt, pinned_atoms
        self._line_starts = [0, *segments.find_line_ends(prompt.text)]

    def find_range(self, first: Atom, last: Atom) -> LineRange | None:
        """Return the range of the feature from `first` to `last`, or `None` if it shares a line with other text."""
        if (span := self._find_span(first, last)) is None:
            return None
        (start, end), (text, atoms) = span, (self._prompt.text, self._prompt.atoms)
        low, high = bisect_left(atoms, first), bisect_left(atoms, last)
        while low > 0 and atoms[low - 1].start >= start and self._is_removable(atoms[low - 1]):
            low -= 1
        while high + 1 < len(atoms) and atoms[high + 1].start < end and self._is_removable(atoms[high + 1]):
            high += 1

        # One token may contain a line break and the next line's indentation. This line's indentation may then remain.
        removed_start = self._prompt.offsets[atoms[low].token_start][0]
        before, after = text[removed_start:start], text[end : atoms[high].end]
        indentation = text[start:removed_start]
        after = "" if indentation.startswith(after) else after.removeprefix(indentation)
        return LineRange(atoms[low].token_start, atoms[high].token_end, before + after)

    def _find_span(self, first: Atom, last: Atom) -> tuple[int, int] | None:
        """Return the offsets of the feature's lines. A message's content starts and ends a line."""
        text, starts = self._prompt.text, self._line_starts
        message_index = self._prompt.get_message_index(first.start)
        content = None if message_index is None else self._prompt.contents[message_index]
        lower, upper = (content.start, min(content.end, len(text))) if content else (0, len(text))
        visible_end = last.start + len(text[last.start : last.end].rstrip())
        line_index = bisect_right(starts, first.start) - 1
        start, end = max(starts[line_index], lower), min(starts[bisect_left(starts, visible_end)], upper)
        if not (self._is_blank(start, first.start) and self._is_blank(visible_end, end)):
            return None
        if start == lower or self._is_blank(max(starts[line_index - 1], lower), start):  # It starts a paragraph.
            blank_lines = _WHITE_SPACE.match(text, end, upper)
            assert blank_lines
            end = max(end, starts[bisect_right(starts, blank_lines.end()) - 1])
        return start, end

    def _is_blank(self, start: int, end: int) -> bool:
        return start <= end and bool(_WHITE_SPACE.fullmatch(self._prompt.text, start, end))

    def _is_removable(self, atom: Atom) -> bool:
        return atom.is_blank and atom not in self._pinned_atoms
