"""A result's numbers, with their standard errors if the game is a mean over samples."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from skerry._native import compute_interactions
from skerry.contract import Float64Array
from skerry.method.game import Game, Group
from skerry.results import Island, Pair


def detect_pairs(game: Game, pairs: Sequence[Group]) -> Float64Array:
    """Return a row for each pair: its strength, then its value on each side."""
    single, joint = np.split(game.compute_effects([*game.singles, *pairs]), [game.n_features])
    return compute_interactions(to_pair_array(pairs), single, joint)


def describe_pairs(game: Game, pairs: Sequence[Group]) -> tuple[Pair, ...]:
    spreads = _compute_spreads([detect_pairs(sample, pairs)[:, 1:] for sample in game.samples], len(pairs))
    rows = zip(pairs, detect_pairs(game, pairs).tolist(), spreads, strict=True)
    return tuple(Pair(pair, strength, *_unpack_sides(sides), spread) for pair, (strength, *sides), spread in rows)


def attribute_groups(game: Game, groups: Sequence[Group]) -> dict[Group, Island]:
    effects = game.compute_effects(groups).tolist()
    spreads = _compute_spreads([sample.compute_effects(groups) for sample in game.samples], len(groups))
    rows = zip(groups, effects, spreads, _split_in_context_by_token(game, groups), strict=True)
    return {
        group: Island(group, sum(sides) / len(sides), *_unpack_sides(sides), spread, by_token)
        for group, sides, spread, by_token in rows
    }


def to_pair_array(pairs: Sequence[Group]) -> NDArray[np.int32]:
    return np.array(pairs, np.int32).reshape(-1, 2)


def _unpack_sides(sides: list[float]) -> tuple[float | None, float]:
    """Return `alone`, or None if it was not measured, and `in_context`."""
    return sides[0] if len(sides) == 2 else None, sides[-1]


def _split_in_context_by_token(game: Game, groups: Sequence[Group]) -> list[tuple[float, ...]]:
    if game.by_token is None:
        return [()] * len(groups)
    return list(map(tuple, game.compute_token_losses(groups).tolist()))


def _compute_spreads(by_sample: list[Float64Array], count: int) -> Sequence[float | None]:
    """Return the standard error of the mean over samples, given each sample's values on each side."""
    if len(by_sample) < 2:
        return [None] * count
    errors: list[float] = (np.mean(by_sample, axis=2).std(axis=0, ddof=1) / np.sqrt(len(by_sample))).tolist()
    return errors
