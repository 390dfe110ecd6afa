"""The marks that all renderers draw: colored words, links between pairs, and island letters."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import median
from string import ascii_uppercase
from typing import NamedTuple

import regex

from skerry.results import Explanation, Feature, Interactions, Island, Pair, Part
from skerry.source_table import Row, SourceTable
from skerry.view.prompt import Prompt, Span
from skerry.view.text import ESTIMATE_PREFIX, format_number, format_unsigned

Rgb = tuple[int, ...]

# Black text is readable on both ends of the scale.
POSITIVE_COLOR, NEUTRAL_COLOR, NEGATIVE_COLOR = (84, 152, 232), (236, 238, 241), (238, 106, 92)
_MIN_LOG_EFFECT = 0.5
_MAX_OTHER_WORDS = 5


class Word(NamedTuple):
    span: Span
    feature: int | None  # None: only the trace masked it.
    effect: float  # The value that determines its color.
    exact: bool


Piece = tuple[str, Word | None]


class Block(NamedTuple):
    """A message, the template's text between two, or all of a prompt that is not a chat."""

    role: str | None  # None for the template's text, and empty outside a chat.
    speaker: str
    pieces: list[Piece]  # The words, and the text between them.


class Marks:
    """A result's words, color scale and island letters. None depends on `top_k`, so they are stable across levels."""

    def __init__(self, result: Interactions) -> None:
        self.result = result
        self.prompt = Prompt(result)
        self.features = _fill_feature_effects(result)
        self.parts: Sequence[Part] = getattr(result, "parts", None) or ()
        self.table = SourceTable(result) if isinstance(result, Explanation) else None
        self.side_names = ["alone", "in context"] if has_both_sides(result) else ["in context"]
        self.min_effect = _compute_min_effect(result)
        self.min_pair_effect = 2 * self.min_effect

    @cached_property
    def is_by_part(self) -> bool:
        """Whether the target has several words, each with sources of its own."""
        return sum(has_word(part.text) for part in self.parts) > 1

    @property
    def has_sources(self) -> bool:
        """Whether pictures list sources. For a one-word target, the tables say as much, except of repeated text."""
        return self.is_by_part or bool(self.parts and not self.features) or bool(self.copies)

    @cached_property
    def words(self) -> dict[Span, Word]:
        """The colored words, in prompt order. If `has_sources`, features too are colored by `in_context`."""
        scan = getattr(self.result, "scan", None) or ()  # A result without parts has no totals in `table`.
        words = {
            self.prompt.get_span(word): Word(self.prompt.get_span(word), None, word.in_context, False) for word in scan
        }
        totals = self.table.totals if self.table else {}
        words |= {
            self.prompt.get_span(unit): Word(self.prompt.get_span(unit), None, *total) for unit, total in totals.items()
        }
        for index, feature in enumerate(self.features):
            span = self.prompt.get_span(feature)
            if self.has_sources:
                words[span] = words[span]._replace(feature=index)
            else:
                words[span] = Word(span, index, feature.attribution or 0, exact=True)
        return dict(sorted(words.items()))

    @cached_property
    def copies(self) -> dict[Span, list[Span]]:
        """For each word that has the joint effect of several equal words, the spans of all of them."""
        groups = self.table.copies if self.table else {}
        return {self.prompt.get_span(unit): list(map(self.prompt.get_span, group)) for unit, group in groups.items()}

    def get_words(self, row: Row) -> list[Word]:
        """Return the words of a row of `table`, with that row's effects."""
        words = (self.words[self.prompt.get_span(unit)] for unit in row)
        return [Word(word.span, word.feature, *effect) for word, effect in zip(words, row.values(), strict=True)]

    @cached_property
    def has_estimates(self) -> bool:
        return not all(word.exact for word in self.words.values())

    @cached_property
    def feature_words(self) -> list[Word]:
        return [self.words[self.prompt.get_span(feature)] for feature in self.features]

    @cached_property
    def abs_max(self) -> float:
        """The absolute effect that has full color intensity. A lower bound keeps noise from reaching it.

        All parts share it. It is at most twice the median of their largest effects, so an outlier fades no others.
        """
        if not self.has_sources or self.table is None:
            return max([2 * self.min_effect, *(abs(word.effect) for word in self.feature_words)]) or 1.0
        row_maxima = [max((abs(effect.value) for effect in row.values()), default=0) for row in self.table.rows]
        median_maximum = median([effect for effect in row_maxima if effect >= self.min_effect] or [0])
        return max(2 * self.min_effect, min(max(row_maxima), 2 * median_maximum)) or 1.0

    def get_intensity(self, word: Word) -> float:
        """Return the word's signed color intensity, from -1 (lowers the score) to 1 (raises it)."""
        return min(max(word.effect / self.abs_max, -1), 1)

    def format_effect(self, value: float | None, exact: bool = True) -> str:
        return ("" if exact else ESTIMATE_PREFIX) + format_number(value, self.abs_max)

    def format_effects(self, effect: Feature | Island | Pair) -> list[str]:
        """Format an effect's strength or attribution, followed by one value for each of `side_names`."""
        if isinstance(effect, Pair):
            primary = format_unsigned(effect.strength, self.abs_max * self.abs_max)
        else:
            primary = self.format_effect(effect.attribution)
        return [
            primary,
            *[self.format_effect(effect.alone), self.format_effect(effect.in_context)][-len(self.side_names) :],
        ]

    def format_spread(self, effect: Feature | Island | Pair) -> str:
        return "" if effect.spread is None else "±" + format_unsigned(effect.spread, self.abs_max)

    def format_scale(self) -> tuple[str, str]:
        """Format the two ends of the color scale. They are marked as estimates if no effect is exact."""
        exact = any(word.exact for word in self.words.values())
        return self.format_effect(-self.abs_max, exact), self.format_effect(self.abs_max, exact)

    @cached_property
    def last_word(self) -> Word | None:
        """The word directly before the target, if a focus left it unmasked."""
        word = next(reversed(self.words.values()), None)
        is_kept = word and self.features and not word.exact and word.span[1] == len(self.prompt.text)
        return word if is_kept else None

    def select_other_words(self) -> list[Word]:
        """Return the strongest words of a focus that are not features, and always `last_word`."""
        if not self.features:
            return []
        others = [word for word in self.words.values() if word.feature is None and word != self.last_word]
        strongest = sorted(others, key=lambda word: -abs(word.effect))[:_MAX_OTHER_WORDS]
        return sorted(filter(None, [*strongest, self.last_word]), key=lambda word: -abs(word.effect))

    def build_blocks(self) -> list[Block]:
        """Split the prompt into blocks. A message is extended over a word that overlaps the template text."""
        bounds = {message: (message.start, message.end) for message in self.prompt.messages}
        for span in self.words:
            message = self.prompt.find_message(span)
            bounds[message] = min(bounds[message][0], span[0]), max(bounds[message][1], span[1])
        spans, blocks, offset = list(self.words), [], 0
        for message, (start, end) in bounds.items():
            word_spans = spans[bisect_left(spans, (start, start)) : bisect_left(spans, (end, end + 1))]
            blocks.append(Block(None, "", self._split_pieces(offset, start, [])))
            blocks.append(Block(message.role, message.speaker, self._split_pieces(start, end, word_spans)))
            offset = end
        blocks.append(Block(None, "", self._split_pieces(offset, len(self.prompt.text), [])))
        return [block for block in blocks if block.pieces or block.role is not None]

    def _split_pieces(self, start: int, end: int, words: list[Span]) -> list[Piece]:
        text, offset = self.prompt.text, start
        pieces: list[Piece] = []
        for span in words:
            pieces += [(text[offset : span[0]], None), (text[slice(*span)] or " ", self.words[span])]
            offset = span[1]
        return [piece for piece in [*pieces, (text[offset:end], None)] if piece[0]]

    def get_letter(self, island: Island) -> str:
        """Return A, B, ... for the result's islands, and later letters for islands that only other levels have.

        A merged island keeps the letter of the older one. An island of one feature has no letter.
        """
        if len(island.features) == 1:
            return ""
        index = self._letter_order.index(self._get_island_id(island))
        return ascii_uppercase[index % 26] + str(index // 26 or "")

    @cached_property
    def _island_ids(self) -> dict[int, int]:
        groups: list[Pair | Island] = [*self.result.pairs, *_list_all_islands(self.result)]
        return _assign_island_ids(group.features for group in groups)

    @cached_property
    def _letter_order(self) -> list[int]:
        selected_ids = {self._get_island_id(island) for island in self.result.islands if len(island.features) > 1}
        return sorted(set(self._island_ids.values()), key=lambda island_id: (island_id not in selected_ids, island_id))

    def _get_island_id(self, island: Island) -> int:
        return min(self._island_ids[feature] for feature in island.features)

    @cached_property
    def ranked_pairs(self) -> Sequence[Pair]:
        """Strongest first: the selected pairs, and with `all_pairs` those that later levels select."""
        max_top_k = max((level.top_k for level in self.result.levels), default=0)
        all_pairs = getattr(self.result, "all_pairs", None)
        if not all_pairs or max_top_k <= len(self.result.pairs):
            return self.result.pairs
        return sorted(all_pairs, key=lambda pair: -pair.strength)[:max_top_k]

    @property
    def has_pairs(self) -> bool:
        """Whether the features or any part have a pair."""
        return bool(self.ranked_pairs) or any(part.pairs for part in self.parts)

    def get_link_weight(self, pair: Pair) -> float:
        """Return the link weight of `pair`, from 0 to 1 (the strongest pair)."""
        return float((pair.strength / self.ranked_pairs[0].strength) ** 0.5)


def has_both_sides(result: Interactions) -> bool:
    return result.baseline_score is not None


def has_word(text: str) -> bool:
    return bool(regex.search(r"\w", text))


def sort_by_effect(islands: Iterable[Island]) -> list[Island]:
    return sorted(islands, key=lambda island: -abs(island.attribution))


def interpolate_color(intensity: float) -> Rgb:
    end = POSITIVE_COLOR if intensity > 0 else NEGATIVE_COLOR
    return tuple(
        round(neutral + (saturated - neutral) * abs(intensity))
        for neutral, saturated in zip(NEUTRAL_COLOR, end, strict=True)
    )


def format_hex_color(intensity: float) -> str:
    return "#" + bytes(interpolate_color(intensity)).hex()


def _compute_min_effect(result: Interactions) -> float:
    """Return the smallest significant effect. It is 0 for a function, whose scores have no unit."""
    if not isinstance(result, Explanation):
        return 0.0
    if result.score != "probability":
        return _MIN_LOG_EFFECT
    log_probs = [log_prob for log_prob in (result.target_log_prob, result.contrast_log_prob) if log_prob is not None]
    return min(0.05, math.exp(max(log_probs, default=0)) * (1 - math.exp(-_MIN_LOG_EFFECT)))


def _list_all_islands(result: Interactions) -> list[Island]:
    return [island for level in result.levels for island in level.islands] + list(result.islands)


def _fill_feature_effects(result: Interactions) -> list[Feature]:
    """Return the features with their effects. Version 0.1 stored these only in islands of one feature."""
    features = list(result.features)
    for island in _list_all_islands(result):
        index, *others = island.features
        if not others and features[index].attribution is None:
            features[index] = features[index].with_effect(island)
    return features


def _assign_island_ids(groups: Iterable[tuple[int, ...]]) -> dict[int, int]:
    """Map each feature to the ID of the first island that it joins. `groups` must be in order of formation."""
    island_ids: dict[int, int] = {}
    next_id = 0
    for group in groups:
        if len(group) > 1:
            island_id = min(island_ids.get(feature, next_id) for feature in group)
            island_ids = dict.fromkeys(group, island_id) | island_ids
            next_id = max(next_id, island_id + 1)
    return island_ids
