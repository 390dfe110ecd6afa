"""The trace: attention proposes the units behind each part of a target, and ablations estimate their effects.

An *ablation* masks one unit or two, for one part. Ablations of the same units share the cost of masking them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, zip_longest
from typing import NamedTuple

import numpy as np

from skerry.contract import Float64Array
from skerry.method.game import Group
from skerry.method.sources import Effects, Table, get_single_effects

_SINGLES_FRACTION = 0.75  # Of the budget. Pairs get the rest.
_MIN_CANDIDATES = 4  # Per part. Further candidates are chosen by attention across all parts.
_MAX_PART_FACTOR = 8  # Of a part's ablations, relative to an even split. It bounds the sorting.
_STRONGEST_PAIRED_UNITS, _PAIRED_UNITS = (
    3,
    5,
)  # A part's pairs are among its strongest units, and then its most attended.
_REPEAT_CANDIDATES = 4  # The top few units are often the words before the part, and not its fact.

Ablation = tuple[Group, int]  # The units to mask, and the part.
EstimateLosses = Callable[[Sequence[Ablation]], Float64Array]  # Takes sorted ablations.


class Costs(NamedTuple):
    """The positions that ablations cost, per sample."""

    by_unit: Sequence[int]  # Counted once for each group that the unit is masked in.
    by_part: Sequence[int]  # Counted for each ablation.


class _RankedUnits(NamedTuple):
    """One part's estimated units, in two orders."""

    strongest: list[int]
    most_attended: list[int]
    largest_effect: float


def run_trace(
    attention: Float64Array,
    texts: Sequence[str],
    costs: Costs,
    budget: int,
    estimate_losses: EstimateLosses,
    can_pair: Callable[[Group], bool],
) -> tuple[Table, int]:
    """Estimate as many ablations as fit `budget`, and at least one. Return their table and their cost.

    `attention` has a row for each part, and a column for each unit. `texts` identify repeated units.
    """
    table: Table = [{} for _ in attention]

    def add_estimates(ablations: list[Ablation]) -> None:
        ordered = sorted(ablations)
        losses = dict(zip(ordered, estimate_losses(ordered).tolist(), strict=True)) if ablations else {}
        for group, part in ablations:
            effects, loss = table[part], losses[group, part]
            effects[group] = loss if len(group) == 1 else effects[group[:1]] + effects[group[1:]] - loss

    singles_budget = max(int(_SINGLES_FRACTION * budget), 1)
    single_ablations, total_cost = _take_within_budget(
        _propose_singles(attention, max_count=singles_budget), costs, singles_budget, min_count=1
    )
    add_estimates(single_ablations)

    rankings = list(map(_rank_units, table))
    interleaved = chain.from_iterable(
        zip_longest(_propose_strong_pairs(rankings), _propose_repeat_pairs(rankings, attention, texts))
    )
    pairs = (ablation for ablation in interleaved if ablation and can_pair(ablation[0]))
    needed = ((group, part) for pair, part in pairs for group in (pair[:1], pair[1:], pair) if group not in table[part])
    pair_ablations, pairs_cost = _take_within_budget(dict.fromkeys(needed), costs, budget - total_cost, min_count=0)
    add_estimates(pair_ablations)
    return table, total_cost + pairs_cost


def _propose_singles(attention: Float64Array, max_count: int) -> Iterator[Ablation]:
    """Yield the single-unit ablations by priority: a few for each part, then by descending attention."""
    per_part = _MIN_CANDIDATES + _MAX_PART_FACTOR * max_count // len(attention)
    units = np.array([np.argsort(-row, kind="stable")[:per_part].copy() for row in attention])
    rounds = np.minimum(np.indices(units.shape)[1], _MIN_CANDIDATES)
    order = np.lexsort([-np.take_along_axis(attention, units, axis=1).ravel(), rounds.ravel()])[:max_count]
    for part, rank in zip(*np.unravel_index(order, units.shape), strict=True):
        yield (int(units[part, rank]),), int(part)


def _rank_units(effects: Effects) -> _RankedUnits:
    single_effects = get_single_effects(effects)  # By descending attention.
    return _RankedUnits(
        sorted(single_effects, key=lambda unit: -single_effects[unit]),
        list(single_effects),
        max(single_effects.values(), default=0),
    )


def _propose_strong_pairs(rankings: Sequence[_RankedUnits]) -> list[Ablation]:
    """Pair each part's strongest and most attended units. A part with a stronger source gets more pairs."""
    priorities = {}
    for part, (strongest, most_attended, largest_effect) in enumerate(rankings):
        units = list(dict.fromkeys(strongest[:_STRONGEST_PAIRED_UNITS] + most_attended))[:_PAIRED_UNITS]
        for rank, pair in enumerate(combinations(units, 2), 1):
            priorities[tuple(sorted(pair)), part] = largest_effect / rank
    return sorted(priorities, key=lambda ablation: -priorities[ablation])


def _propose_repeat_pairs(
    rankings: Sequence[_RankedUnits], attention: Float64Array, texts: Sequence[str]
) -> list[Ablation]:
    """Pair each part's strongest and most attended units with another unit that has the same text.

    If a fact occurs twice, either occurrence suffices. Neither need be strong, and one may get almost no attention.
    """
    units_by_text = defaultdict(list)
    for unit, text in enumerate(texts):
        units_by_text[text].append(unit)
    priorities = {}
    for part, (strongest, most_attended, _) in enumerate(rankings):
        for unit in strongest[:_REPEAT_CANDIDATES] + most_attended[:_REPEAT_CANDIDATES]:
            if others := [other for other in units_by_text[texts[unit]] if other != unit]:
                other = others[attention[part, others].argmax()]
                priorities[tuple(sorted((unit, other))), part] = attention[part, unit] + attention[part, other]
    return sorted(priorities, key=lambda ablation: -priorities[ablation])


def _take_within_budget(
    ablations: Iterable[Ablation], costs: Costs, budget: int, min_count: int
) -> tuple[list[Ablation], int]:
    """Return the longest prefix of `ablations` that fits `budget`, and its cost."""
    selected: list[Ablation] = []
    groups: set[Group] = set()
    total_cost = 0
    for group, part in ablations:
        cost = costs.by_part[part] + (0 if group in groups else sum(costs.by_unit[unit] for unit in group))
        if total_cost + cost > budget and len(selected) >= min_count:
            break
        selected.append((group, part))
        groups.add(group)
        total_cost += cost
    return selected, total_cost
