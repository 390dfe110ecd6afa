"""Layout of a result on a monospace grid, for the terminal and the SVG."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from skerry.results import Feature, Island, Pair
from skerry.view import wording
from skerry.view.marks import Marks, Piece, Word, sort_by_effect
from skerry.view.text import escape_unprintable, get_display_width

MAX_PAIRS = 10
_MAX_ISLANDS = 12
_SIDE_WIDTHS = {"alone": 8, "in context": 12}


class Segment(NamedTuple):
    """A word, the text between two, or the part of either that is on one line."""

    text: str
    word: Word | None
    column: int
    width: int
    paragraph: int  # The number of preceding newlines.


class Passage(NamedTuple):
    """The lines of a message, of the answer, or of a prompt that is not a chat."""

    label: str
    lines: list[list[Segment]]
    is_answer: bool = False


def layout_passages(marks: Marks, columns: int) -> list[Passage]:
    """Lay out the prompt without template text, followed by the target if that is shown separately."""
    escape_newlines = not marks.prompt.has_turns
    blocks = [block for block in marks.build_blocks() if block.role is not None]
    passages = [Passage(block.speaker, _wrap_pieces(block.pieces, columns, escape_newlines)) for block in blocks]
    if label := wording.get_answer_label(marks):
        passages.append(
            Passage(label, _wrap_pieces([(wording.format_answer(marks), None)], columns, escape_newlines=False), True)
        )
    return passages


def _wrap_pieces(pieces: Sequence[Piece], columns: int, escape_newlines: bool) -> list[list[Segment]]:
    lines: list[list[Segment]] = [[]]
    paragraph = 0
    for text, word in pieces:
        for chunk in _split_unbreakable(text, columns):
            display_text = "" if chunk == "\n" and not escape_newlines else escape_unprintable(chunk)
            column = lines[-1][-1].column + lines[-1][-1].width if lines[-1] else 0
            can_overhang = display_text in (" ", "") or (display_text in ".,:;!?" and column <= columns)
            if column and column + get_display_width(display_text) > columns and not can_overhang:
                lines.append([])
                column = 0
            if lines[-1] and lines[-1][-1].word is word:
                previous = lines[-1].pop()
                display_text, column = previous.text + display_text, previous.column
            lines[-1].append(Segment(display_text, word, column, get_display_width(display_text), paragraph))
            if chunk == "\n":
                lines.append([])
                paragraph += 1
    return [line for line in lines if line]


def find_anchors(lines: list[list[Segment]]) -> dict[int, tuple[int, Segment]]:
    """Map each feature index to the row and the segment in which it begins."""
    anchors: dict[int, tuple[int, Segment]] = {}
    for row, line in enumerate(lines):
        for segment in line:
            if segment.word is not None and segment.word.feature is not None:
                anchors.setdefault(segment.word.feature, (row, segment))
    return anchors


def render_tables(marks: Marks, columns: int, isolate: Callable[[str], str] = str) -> list[str]:
    """Render the tables of pairs, islands and a focus's other words. `isolate` applies bidi isolation to a name."""
    result = marks.result
    if not result.features:
        return []
    has_spread = any(island.spread is not None for island in result.islands)
    widths = [11, *(_SIDE_WIDTHS[name] for name in marks.side_names), 8 * has_spread]
    name_columns = max(columns - 5 - sum(widths), 12)
    single_names, pair_names = (
        marks.prompt.build_names(marks.words, max(width, 6)) for width in (name_columns - 9, name_columns // 2 - 14)
    )

    def format_line(label: object, values: list[str], name: str) -> str:
        return f"{label:<3}{''.join(map(str.rjust, values, widths, strict=False))}  {name}"

    def format_header(first: str, last: str) -> str:
        return format_line("", [first, *marks.side_names, ""], last)

    def format_row(label: object, effect: Feature | Island | Pair, name: str) -> str:
        return format_line(label, [*marks.format_effects(effect), marks.format_spread(effect)], name)

    def format_names(*words: Word) -> str:
        names = single_names if len(words) == 1 else pair_names
        return " + ".join(isolate(name) + suffix for name, suffix in (names[word.span] for word in words))

    lines = [format_header("strength", "pair")] if result.pairs else []
    for rank, pair in enumerate(result.pairs[:MAX_PAIRS], 1):
        lines.append(
            format_row(rank, pair, f"{pair.kind}: {format_names(*(marks.feature_words[i] for i in pair.features))}")
        )
    lines += [*_describe_omitted(len(result.pairs) - MAX_PAIRS, "pairs"), ""] if result.pairs else []

    lines.append(format_header("attribution", "island, and each word by itself"))
    for island in sort_by_effect(result.islands)[:_MAX_ISLANDS]:
        if len(island.features) == 1:
            lines.append(format_row("", island, format_names(marks.feature_words[island.features[0]])))
            continue
        lines.append(format_row(marks.get_letter(island), island, "together:"))
        lines += [
            format_row("", marks.features[index], "· " + format_names(marks.feature_words[index]))
            for index in island.features
        ]
    lines += [*_describe_omitted(len(result.islands) - _MAX_ISLANDS, "islands"), ""]

    if others := marks.select_other_words():
        lines.append(f"{'in context':>14}  {wording.get_other_words_title(marks)}")
        for word in others:
            lines.append(f"{marks.format_effect(word.effect, word.exact):>14}  {format_names(word)}")
            if word == marks.last_word:
                lines += [" " * 18 + line for line in textwrap.wrap(wording.LAST_WORD_NOTE, columns - 18)]
        lines.append("")
    return lines


def _describe_omitted(count: int, noun: str) -> list[str]:
    return [f"   and {count} weaker {noun}; the JSON has all"] if count > 0 else []


def _split_unbreakable(text: str, columns: int) -> Iterator[str]:
    for word in re.findall(r"\s|\S+", text):
        yield from [word] if get_display_width(escape_unprintable(word)) <= columns else regex.findall(r"\X", word)
