"""Splits a target into parts: runs of whole tokens, each a word or punctuation with the white space before it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from skerry.text import segments


def split_target(pieces: Sequence[str]) -> list[range]:
    """Return each part's token indices. `pieces` has each token's text, empty if it only completes a character."""
    interior = segments.find_word_interior_offsets("".join(pieces))
    part_starts, has_visible_text = [0], False
    for index, (piece, offset) in enumerate(zip(pieces, accumulate(map(len, pieces), initial=0), strict=False)):
        if piece and has_visible_text and offset not in interior:
            part_starts.append(index)
            has_visible_text = False
        has_visible_text = has_visible_text or bool(piece.strip())
    return [range(start, end) for start, end in pairwise([*part_starts, len(pieces)])]
