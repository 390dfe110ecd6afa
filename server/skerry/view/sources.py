"""The strongest sources of each sentence of the target, as lines of text for the terminal and the SVG."""

import textwrap
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import regex

from skerry.results import Part
from skerry.text.sentences import find_sentence_ends
from skerry.view import wording
from skerry.view.marks import Marks, Word, has_word
from skerry.view.prompt import Prompt, Span
from skerry.view.text import ESTIMATE_PREFIX, escape_unprintable, get_display_width, truncate_text

MIN_SOURCE_RATIO, MIN_PAIR_RATIO = 0.1, 0.25  # Relative to the effect of the strongest source.

_MAX_SOURCES = 4
_CONTEXT_SIZES = (18, 8, 0)  # Characters on each side of a source. The first size that fits is used.
_PART_NAME_COLUMNS = 20

_LIST_ITEM_NUMBER = regex.compile(r"^\p{Zs}*\d+\.\p{Zs}+", regex.MULTILINE)


class _Pair(NamedTuple):
    """A pair of one part, with source spans instead of source indices."""

    sources: tuple[Span, ...]
    in_context: float
    exact: bool
    part: Part


def render_sources(marks: Marks, columns: int, isolate: Callable[[str], str] = str) -> list[str]:
    """Render each sentence with its sources and a blank line. `isolate` applies bidi isolation to a text."""
    if not marks.has_sources or marks.table is None:
        return []
    prompt = marks.prompt
    speaker_columns = (
        2 + max(get_display_width(message.speaker) for message in prompt.messages) if prompt.has_turns else 0
    )
    lines: list[str] = []
    is_exact = True
    end = 0
    for parts in _group_sentences(marks.parts):
        start, end = end, end + len(parts)
        sources, pair = _select_strongest(marks, parts, marks.get_words(marks.table.sum_parts(range(start, end))))
        is_exact = is_exact and all(source.exact for source in sources) and (pair is None or pair.exact)
        sentence = escape_unprintable(" ".join("".join(part.text for part in parts).split())) or "(white space)"
        lines += map(isolate, textwrap.wrap(sentence, columns))
        for rank, source in enumerate(sources, 1):
            speaker = prompt.find_message(source.span).speaker
            prefix = f"{rank:>3}{marks.format_effect(source.effect, source.exact):>9}  {speaker}"
            prefix += " " * (speaker_columns - get_display_width(speaker))
            lines.append(prefix + isolate(_format_excerpt(prompt, source.span, columns - get_display_width(prefix))))
        lines += _describe_copies(marks, sources, columns)
        if pair:
            prefix = f"{marks.format_effect(pair.in_context, pair.exact):>12}  "
            lines.append(prefix + _describe_pair(pair, sources, columns - len(prefix), isolate))
        if not sources:
            lines.append("  Nothing in the prompt raises this much by itself.")
        lines.append("")
    title = wording.get_sources_title(marks) + ("." if is_exact else f" ({ESTIMATE_PREFIX} estimated).")
    return [*textwrap.wrap(title, columns), *textwrap.wrap(wording.get_caveat(marks), columns), "", *lines]


def _group_sentences(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Group `parts` into sentences. Each begins with a word, or with its opening punctuation."""
    text = "".join(part.text for part in parts)
    number_ends = {match.end() for match in _LIST_ITEM_NUMBER.finditer(text)}  # A number stays with its list item.
    ends = [end for end in find_sentence_ends(text) if end not in number_ends]
    sentence: list[Part] = []
    first_index = None  # The `sentence_index` of the group's first word.
    for part, start in zip(parts, accumulate((len(part.text) for part in parts), initial=0), strict=False):
        word_start = start + len(part.text) - len(part.text.lstrip())
        sentence_index = bisect_right(ends, word_start)
        if first_index is not None and sentence_index > first_index and part.text.strip():
            yield sentence
            sentence, first_index = [], None
        sentence.append(part)
        if first_index is None and has_word(part.text):
            first_index = sentence_index
    yield sentence


def _select_strongest(marks: Marks, parts: list[Part], sums: list[Word]) -> tuple[list[Word], _Pair | None]:
    """Return a sentence's strongest sources, and its strongest pair above the threshold, whose sources are included."""
    max_effect = sums[0].effect if sums else 0
    significant = [
        source.span for source in sums if source.effect >= max(marks.min_effect, MIN_SOURCE_RATIO * max_effect)
    ]
    pairs = [
        _Pair(
            tuple(marks.prompt.get_span(part.sources[index]) for index in pair.sources),
            pair.in_context,
            pair.exact,
            part,
        )
        for part in parts
        for pair in part.pairs
        if abs(pair.in_context) >= max(marks.min_pair_effect, MIN_PAIR_RATIO * max_effect)
    ]
    pair = max(pairs, key=lambda pair: abs(pair.in_context), default=None)
    listed = {*significant[:_MAX_SOURCES], *(pair.sources if pair else ())}
    listed |= {copy for span in listed for copy in marks.copies.get(span, ())[:_MAX_SOURCES]}
    return [source for source in sums if source.span in listed], pair


def _describe_copies(marks: Marks, listed: list[Word], columns: int) -> Iterator[str]:
    """Yield a note for each group of copies among `listed`, which names them by rank."""
    ranks = {source.span: rank for rank, source in enumerate(listed, 1)}
    for group in dict.fromkeys(tuple(marks.copies[span]) for span in ranks if span in marks.copies):
        note = wording.describe_copies(sorted(ranks[span] for span in group if span in ranks), len(group))
        yield from textwrap.wrap(note, columns, initial_indent="  ", subsequent_indent="  ")


def _describe_pair(pair: _Pair, listed: list[Word], columns: int, isolate: Callable[[str], str]) -> str:
    """Describe `pair` by the ranks of its sources in `listed`, which distinguishes equal words."""
    ranks = {source.span: rank for rank, source in enumerate(listed, 1)}
    first, second = sorted(ranks[span] for span in pair.sources)
    kind = "synergy" if pair.in_context > 0 else "redundancy"
    name = f"{kind} of {first} and {second}"
    part = truncate_text(escape_unprintable(pair.part.text.strip()), _PART_NAME_COLUMNS)
    return f'{name}, for "{isolate(part)}"' if get_display_width(f'{name}, for "{part}"') <= columns else name


def _format_excerpt(prompt: Prompt, span: Span, columns: int) -> str:
    """Format `span` in brackets, with the context that fits in `columns`, and its occurrence if that text repeats."""
    start, end = span
    message, source_text = prompt.find_message(span), prompt.text[start:end]
    message_start = min(message.start, start)
    message_text = prompt.text[message_start : max(message.end, end)]
    for max_chars in _CONTEXT_SIZES:
        left, right = prompt.get_context(span, max_chars)
        prefix = left.removeprefix("…")
        suffix = _format_occurrence(
            message_text, prefix + source_text + right.removesuffix("…"), start - message_start - len(prefix)
        )
        excerpt = f"{escape_unprintable(left)}[{escape_unprintable(source_text)}]{escape_unprintable(right)}{suffix}"
        if get_display_width(excerpt) <= columns:
            return excerpt
    suffix = _format_occurrence(message_text, source_text[:columns], start - message_start)
    return f"[{truncate_text(escape_unprintable(source_text), columns - len(suffix) - 2)}]{suffix}"


def _format_occurrence(text: str, substring: str, start: int) -> str:
    """Return a suffix such as " (2 of 3)" if `substring`, at offset `start`, occurs more than once in `text`."""
    starts = [offset for offset in range(len(text)) if text.startswith(substring, offset)]
    return f" ({starts.index(start) + 1} of {len(starts)})" if len(starts) > 1 else ""
