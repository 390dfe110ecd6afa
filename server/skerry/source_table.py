"""The effect of each prompt unit on each part of a target, and its sums. `sources()` and all pictures read this table.

It uses only a result's own fields, so it also serves stored results and the client-only install.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, combinations, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from skerry.results import Explanation, Feature, ScannedWord, Source

MIN_PAIR_SHARE = 0.2  # A pair below this share of the largest single effect is negligible.


class Unit(NamedTuple):
    """A span of the prompt, in the result's `offset_unit`."""

    start: int
    end: int


class Effect(NamedTuple):
    value: float
    exact: bool


type Group = frozenset[Unit]
type Row = dict[Unit, Effect]

_UNMEASURED = Effect(0.0, exact=False)


class _Measurements(NamedTuple):
    """The `in_context` values that a result holds for one part, or for the whole target."""

    singles: Row
    pairs: dict[Group, Effect]  # Interactions: the two single effects less the effect of masking both.
    islands: dict[Group, Effect]  # The effect of masking all of the group.

    def get_joint_effect(self, group: Group) -> Effect:
        """Return the effect of masking all of `group`. Past two units, only an island gives it exactly."""
        if group in self.islands:
            return self.islands[group]
        value, exact = self._sum_singles_and_pairs(group)
        if len(group) == 2:
            return Effect(value, exact)
        # While one copy remains, masking others does little. So pairs miss most of the effect, and an island that
        # contains the group has it as the residual of its own singles and pairs.
        if island := min((island for island in self.islands if group < island), key=len, default=None):
            value += self.islands[island].value - self._sum_singles_and_pairs(island).value
        return Effect(value, exact=False)

    def _sum_singles_and_pairs(self, group: Group) -> Effect:
        units = sorted(group)
        singles = _sum_effects(self.singles.get(unit, _UNMEASURED) for unit in units)
        pairs = _sum_effects(self.pairs.get(frozenset(pair), _UNMEASURED) for pair in combinations(units, 2))
        return Effect(singles.value - pairs.value, singles.exact and pairs.exact)

    def merge_copies(self, groups: Iterable[Group]) -> Row:
        """Return `singles`, with each unit of `groups` given its group's joint effect."""
        row = dict(self.singles)
        for group in groups:
            if group in self.islands or any(unit in self.singles for unit in group):
                row |= dict.fromkeys(sorted(group), self.get_joint_effect(group))
        return row


class SourceTable:
    """`rows` has the effects on each part, and `totals` those on the whole target.

    Units with equal text that are a measured redundancy are *copies*: each has the effect of masking all of them.
    `copies` maps each such unit to its group, in prompt order.
    """

    def __init__(self, result: Explanation) -> None:
        by_part = list(_measure_parts(result))
        target = _measure_target(result, by_part)
        if len(by_part) == 1:
            by_part = [target]
        groups = _find_copies(result, by_part, target)
        self.rows = [measurements.merge_copies(groups) for measurements in by_part]
        self.totals = target.merge_copies(groups)
        self.copies = {unit: sorted(group) for group in groups for unit in group}
        self._turns = result.turns or ()
        items: list[Feature | Source] = [
            *result.features,
            *(source for part in result.parts or () for source in part.sources),
        ]
        self._messages = {get_unit(item): item.message for item in items}

    def get_message(self, unit: Unit) -> int | None:
        """Return the index of the message that holds `unit`. Entries of `scan` have none, so `turns` supply it."""
        if unit in self._messages:
            return self._messages[unit]
        overlaps = (turn.start < unit.end and unit.start < turn.end for turn in self._turns)
        return next((index for index, has_overlap in enumerate(overlaps) if has_overlap), None)

    def sum_parts(self, indices: Sequence[int]) -> Row:
        """Return each unit's effect on the parts at `indices`, largest first and then in prompt order."""
        is_whole = len(indices) == len(self.rows)
        sums = self.totals if is_whole else _sum_rows([self.rows[index] for index in indices])
        return dict(sorted(sums.items(), key=lambda item: (-item[1].value, item[0])))


def get_unit(item: Feature | ScannedWord | Source) -> Unit:
    return Unit(item.start, item.end)


def _sum_effects(effects: Iterable[Effect]) -> Effect:
    values, exact_flags = zip(*effects, strict=True)
    return Effect(sum(values), all(exact_flags))


def _sum_rows[Key](rows: Sequence[Mapping[Key, Effect]]) -> dict[Key, Effect]:
    """Sum by key. A sum is exact if every row has that key exactly."""
    columns = defaultdict(list)
    for row in rows:
        for key, effect in row.items():
            columns[key].append(effect)
    return {
        key: _sum_effects(effects if len(effects) == len(rows) else [*effects, _UNMEASURED])
        for key, effects in columns.items()
    }


def _get_group(result: Explanation, feature_indices: Iterable[int]) -> Group:
    return frozenset(get_unit(result.features[index]) for index in feature_indices)


def _get_token_slices(result: Explanation) -> Iterator[slice]:
    """Yield each part's tokens. A token that only finishes a character has no text, and ends its part."""
    token_ends = list(accumulate(map(len, result.target_tokens or ())))
    part_ends = accumulate(len(part.text) for part in result.parts or ())
    for start, end in pairwise([0, *(bisect_right(token_ends, part_end) for part_end in part_ends)]):
        yield slice(start, end)


def _measure_parts(result: Explanation) -> Iterator[_Measurements]:
    """A part lists only its strongest sources, but `by_token` has the effect of every feature and island."""
    features = {get_unit(feature): feature.by_token for feature in result.features if feature.by_token}
    islands = {_get_group(result, island.features): island.by_token for island in result.islands if island.by_token}
    for part, tokens in zip(result.parts or (), _get_token_slices(result), strict=True):
        units = list(map(get_unit, part.sources))
        listed = {get_unit(source): Effect(source.in_context, source.exact) for source in part.sources}
        unlisted = {
            unit: Effect(sum(by_token[tokens]), True) for unit, by_token in features.items() if unit not in listed
        }
        yield _Measurements(
            listed | unlisted,
            {
                frozenset(units[index] for index in pair.sources): Effect(pair.in_context, pair.exact)
                for pair in part.pairs
            },
            {group: Effect(sum(by_token[tokens]), True) for group, by_token in islands.items() if len(group) > 1},
        )


def _measure_target(result: Explanation, by_part: Sequence[_Measurements]) -> _Measurements:
    """Sum the parts, and prefer the result's own totals, which include the values that no part lists."""
    if not by_part:
        return _Measurements({}, {}, {})
    singles = _sum_rows([part.singles for part in by_part])
    features = {get_unit(feature): Effect(feature.in_context or 0.0, True) for feature in result.features}
    traced = [effect.exact for unit, effect in singles.items() if unit not in features]
    is_trace_exact = bool(traced) and all(traced)  # An encoder's trace is exact.
    scan = {get_unit(word): Effect(word.in_context, is_trace_exact) for word in result.scan or ()}
    pairs = {_get_group(result, pair.features): Effect(pair.in_context, True) for pair in result.pairs}
    islands = {_get_group(result, island.features): Effect(island.in_context, True) for island in result.islands}
    return _Measurements(singles | scan | features, _sum_rows([part.pairs for part in by_part]) | pairs, islands)


def _find_copies(result: Explanation, by_part: Sequence[_Measurements], target: _Measurements) -> list[Group]:
    """Return the groups of equal units that redundancies connect, and whose single effects understate them."""
    if not by_part:
        return []
    max_effect = max((abs(effect.value) for part in by_part for effect in part.singles.values()), default=0)
    listed = dict.fromkeys(pair for part in by_part for pair in part.pairs)
    redundancies = [pair for pair in listed if target.pairs[pair].value < -MIN_PAIR_SHARE * max_effect]
    # Among three copies, masking two changes little. The redundancy then shows only in a selected pair's `alone`.
    redundancies += [
        _get_group(result, pair.features) for pair in result.pairs if pair.in_context + (pair.alone or 0) < 0
    ]

    texts = {get_unit(item): item.text.strip() for item in result.features}
    texts |= {get_unit(source): source.text.strip() for part in result.parts or () for source in part.sources}
    components: dict[Unit, Group] = {}
    for pair in redundancies:
        if len({texts[unit] for unit in pair}) == 1:
            component = pair.union(*(components.get(unit, ()) for unit in pair))
            components |= dict.fromkeys(component, component)

    def is_redundant(group: Group) -> bool:
        singles = [target.singles[unit].value for unit in group]
        return target.get_joint_effect(group).value > max(0, sum(singles), *singles)

    return list(filter(is_redundant, dict.fromkeys(components.values())))
