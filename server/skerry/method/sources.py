"""Tables of the effect of masking features on each part of a target, and the selection of sources from them."""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations

import numpy as np

from skerry.method.game import Game, Group
from skerry.source_table import MIN_PAIR_SHARE

_MAX_SOURCES = 16
_MAX_PAIRS = 6
_MAX_REPEAT_PAIRS = 3  # Of `_MAX_PAIRS`.
_MIN_EFFECT_FRACTION = 0.005  # Relative to the largest effect on any part.

Effects = dict[Group, float]  # The `in_context` of some single features and pairs, for one part.
Table = list[Effects]


def build_exact_table(game: Game, pairs: Sequence[Group], parts: Sequence[range], unit_indices: Sequence[int]) -> Table:
    """Build the table of all single features and of `pairs`, which `game` has scored.

    Feature i is listed as `unit_indices[i]`.
    """
    groups = [*game.singles, *pairs]
    if game.by_token is None:
        losses = game.compute_losses(groups)[:, None]
    else:
        losses = np.add.reduceat(game.compute_token_losses(groups), [part.start for part in parts], axis=1)
    first, second = np.array(pairs, int).reshape(-1, 2).T
    losses[game.n_features :] = losses[first] + losses[second] - losses[game.n_features :]
    unit_groups = [tuple(unit_indices[feature] for feature in group) for group in groups]
    return [dict(zip(unit_groups, column, strict=True)) for column in losses.T.tolist()]


def get_single_effects(effects: Effects) -> dict[int, float]:
    return {group[0]: effect for group, effect in effects.items() if len(group) == 1}


def get_equal_pairs(texts: Sequence[str]) -> list[Group]:
    return [pair for pair in combinations(range(len(texts)), 2) if texts[pair[0]] == texts[pair[1]]]


def select_redundancies(game: Game, pairs: Sequence[Group]) -> list[Group]:
    """Return the `pairs` whose `in_context` is negative. `game` must have scored that side."""
    single = game.compute_losses(game.singles)
    return [pair for pair, loss in zip(pairs, game.compute_losses(pairs), strict=True) if single[[*pair]].sum() < loss]


def find_repeat_pairs(table: Table, texts: Mapping[int, str]) -> list[Group]:
    """Return the strongest redundancies between units with equal `texts`, in any one part or summed over all."""
    by_pair: dict[Group, list[float]] = {}
    for effects in table:
        for group, effect in effects.items():
            if len(group) == 2 and texts[group[0]] == texts[group[1]]:
                by_pair.setdefault(group, []).append(effect)
    largest = max((abs(effect) for effects in table for effect in get_single_effects(effects).values()), default=0)
    minima = {pair: min(sum(pair_effects), *pair_effects) for pair, pair_effects in by_pair.items()}
    redundancies = [pair for pair, minimum in minima.items() if minimum < -MIN_PAIR_SHARE * largest]
    return sorted(redundancies, key=minima.__getitem__)[:_MAX_REPEAT_PAIRS]


def select_pairs(effects: Effects, required: Sequence[Group] = ()) -> list[Group]:
    """Return a part's pairs, largest first: `required`, and those that are not small beside its single effects."""
    threshold = MIN_PAIR_SHARE * max(map(abs, get_single_effects(effects).values()), default=0)
    strong: list[Group] = [pair for pair, effect in effects.items() if len(pair) == 2 and abs(effect) > threshold]
    strong.sort(key=lambda pair: -abs(effects[pair]))
    return sorted(list(dict.fromkeys([*required, *strong]))[:_MAX_PAIRS], key=lambda pair: -abs(effects[pair]))


def select_sources(effects: Effects, pairs: Sequence[Group]) -> list[int]:
    """Return a part's sources by descending effect: the strongest, those of `pairs`, and the largest of either sign."""
    single_effects = get_single_effects(effects)
    ranked = _rank_features(single_effects)
    selected = list(dict.fromkeys(chain(ranked[:1], *pairs, ranked)))[:_MAX_SOURCES]
    return sorted(selected, key=lambda feature: -single_effects[feature])


def sum_effects(table: Table) -> dict[int, float]:
    """Return each feature's effect, summed over the parts that have one for it, in feature order."""
    sums: dict[int, float] = {}
    for effects in table:
        for feature, effect in get_single_effects(effects).items():
            sums[feature] = sums.get(feature, 0) + effect
    return dict(sorted(sums.items()))


def rank_features(table: Table, excluded: int | None) -> list[int]:
    """Return the non-negligible features in the order in which to explain them, the strongest source first.

    The parts are visited round-robin. The first round has each part's strongest source, and the features that would be
    stronger still without a redundancy. A synergy needs no such rule: each of its features has the full effect by
    itself.
    """
    entries = []  # (round, magnitude, feature)
    top_sources = []  # Each part's strongest source, with its magnitude.
    for all_effects in table:
        effects = {group: effect for group, effect in all_effects.items() if excluded not in group}
        if not effects:
            continue
        single_effects, magnitudes = get_single_effects(effects), _compute_magnitudes(effects)
        top_source = max(single_effects, key=single_effects.__getitem__)
        top_sources.append((top_source, abs(single_effects[top_source])))
        largest = max(map(abs, single_effects.values()))
        leaders = [feature for feature in single_effects if feature == top_source or magnitudes[feature] > largest]
        others = sorted(single_effects.keys() - leaders, key=lambda feature: (-magnitudes[feature], feature))
        entries += [(0, magnitudes[feature], feature) for feature in leaders]
        entries += [(rank, magnitudes[feature], feature) for rank, feature in enumerate(others, 1)]
    if not entries:
        return []
    threshold = _MIN_EFFECT_FRACTION * max(magnitude for _, magnitude, _ in entries)
    entries.sort(key=lambda entry: (entry[0], -entry[1]))
    strongest, _ = max(top_sources, key=lambda entry: entry[1])
    return list(dict.fromkeys([strongest, *(feature for _, magnitude, feature in entries if magnitude > threshold)]))


def _compute_magnitudes(effects: Effects) -> dict[int, float]:
    """Return each effect's magnitude, or the effect with a redundant partner masked if that is larger."""
    single_effects = get_single_effects(effects)
    magnitudes = {feature: abs(effect) for feature, effect in single_effects.items()}
    for group, effect in effects.items():
        if len(group) == 2:
            for feature in group:
                magnitudes[feature] = max(magnitudes[feature], single_effects[feature] - effect)
    return magnitudes


def _rank_features(single_effects: dict[int, float]) -> list[int]:
    """Return the feature with the most positive effect, then the others by descending magnitude."""
    strongest = max(single_effects, key=single_effects.__getitem__, default=None)
    return sorted(single_effects, key=lambda feature: (feature != strongest, -abs(single_effects[feature])))
