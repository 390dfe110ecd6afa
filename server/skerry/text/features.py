"""Splits a prompt into features."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from skerry.errors import make_field_error
from skerry.results import Feature, ScannedWord, Turn
from skerry.text import segments, sentences
from skerry.text.lines import LineFinder, LineRange
from skerry.text.offsets import compute_offsets
from skerry.text.prompt import Atom, Prompt, Span


class FeatureSpan(NamedTuple):
    """A feature's character and token ranges in its prompt."""

    start: int  # In code points.
    end: int
    runs: tuple[Span, ...]  # The tokens that masking replaces: one range, unless special or frozen tokens interrupt it.
    lines: LineRange | None = None  # Set if it consists of whole lines.

    @property
    def token_start(self) -> int:
        return self.runs[0][0]

    @property
    def token_end(self) -> int:
        return self.runs[-1][1]


def describe_features(prompt: Prompt, spans: Sequence[FeatureSpan]) -> tuple[Feature, ...]:
    """Convert `spans` to a result's features, with offsets in `prompt.offset_unit`."""
    offsets = compute_offsets(prompt.text, prompt.offset_unit)

    def describe_span(span: FeatureSpan) -> Feature:
        position = offsets[span.start], offsets[span.end], span.token_start, span.token_end
        start, end = prompt.get_request_offsets(span.start, span.end, (span.token_start, span.token_end))
        text, message_index = prompt.text[span.start : span.end], prompt.get_message_index(span.start)
        return Feature(text, *position, message=message_index, request_start=start, request_end=end)

    return tuple(map(describe_span, spans))


def describe_scanned(unit: Feature, in_context: float) -> ScannedWord:
    return ScannedWord(unit.text, unit.start, unit.end, in_context, unit.request_start, unit.request_end)


def describe_turns(prompt: Prompt) -> tuple[Turn, ...]:
    """Return the span of each message, with offsets in `prompt.offset_unit`."""
    offsets = compute_offsets(prompt.text, prompt.offset_unit) if prompt.contents else ()
    length = len(prompt.text)  # A last space of the last message may have moved to the target.
    return tuple(
        Turn(content.role, offsets[min(content.start, length)], offsets[min(content.end, length)])
        for content in prompt.contents
    )


class Splitter:
    def __init__(self, prompt: Prompt, frozen: Sequence[Span] = ()) -> None:
        self.prompt = prompt
        self._frozen = {index for atoms in prompt.find_atoms(frozen, "frozen") for index in atoms}
        # Maps each maskable atom to its region: the number of pinned atoms before it, and its message index.
        self._regions: dict[Atom, tuple[int, int | None]] = {}
        pinned: set[Atom] = set()
        for index, atom in enumerate(prompt.atoms):
            message_index = prompt.get_message_index(atom.start)
            if message_index is not None and prompt.contents[message_index].frozen:
                self._frozen.add(index)
            is_template_text = bool(prompt.contents) and message_index is None
            if atom.is_special or is_template_text or index in self._frozen:
                pinned.add(atom)
            elif not atom.is_blank:
                self._regions[atom] = len(pinned), message_index
        self._lines = LineFinder(prompt, pinned)

    def split(self, granularity: Literal["token", "word", "sentence", "line", "paragraph"]) -> list[FeatureSpan]:
        """Split the prompt at `granularity`. No feature crosses a special token, frozen text or a message boundary."""
        if granularity == "token":
            return self._group_atoms(lambda previous, atom: False)
        if granularity == "word":
            interior = segments.find_word_interior_offsets(self.prompt.text)
            return self._group_atoms(lambda previous, atom: previous.end == atom.start and atom.start in interior)
        finders = {
            "sentence": sentences.find_sentence_ends,
            "line": segments.find_line_ends,
            "paragraph": segments.find_paragraph_ends,
        }
        ends = finders[granularity](self.prompt.text)
        return self._group_atoms(
            lambda previous, atom: bisect_right(ends, previous.start) == bisect_right(ends, atom.start)
        )

    def select_spans(self, spans: Sequence[Span], field: str) -> list[FeatureSpan]:
        features = []
        for span, indices in zip(sorted(spans), self.prompt.find_atoms(spans, field), strict=True):
            if not self._frozen.isdisjoint(indices):
                raise make_field_error(field, f"the span {span} overlaps a frozen span or message")
            atoms = [atom for index in indices if (atom := self.prompt.atoms[index]) in self._regions]
            if not atoms:
                raise make_field_error(field, f"no token that can be masked starts in the span {span}")
            features.append(self._build_feature(atoms))
        return sorted(features)  # A template may reorder messages.

    def _group_atoms(self, should_join: Callable[[Atom, Atom], bool]) -> list[FeatureSpan]:
        groups: list[list[Atom]] = []
        for atom, region in self._regions.items():
            previous = groups[-1][-1] if groups else None
            if previous is not None and self._regions[previous] == region and should_join(previous, atom):
                groups[-1].append(atom)
            else:
                groups.append([atom])
        if not groups and self._frozen:
            raise make_field_error("frozen", "everything is frozen, so the prompt has no feature")
        if not groups:
            raise make_field_error(self.prompt.field, "the prompt is empty except for white space and special tokens")
        return [self._build_feature(atoms) for atoms in groups]

    def _build_feature(self, atoms: list[Atom]) -> FeatureSpan:
        groups = (list(group) for _, group in groupby(atoms, self._regions.get))
        runs = tuple((group[0].token_start, group[-1].token_end) for group in groups)
        lines = self._lines.find_range(atoms[0], atoms[-1]) if len(runs) == 1 else None
        return FeatureSpan(atoms[0].start, atoms[-1].end, runs, lines)
