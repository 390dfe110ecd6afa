"""Archipelago (Tsang, Rambhatla and Liu, NeurIPS 2020): detect pairs, merge them into islands, attribute."""

from collections.abc import Sequence
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from skerry._native import merge_islands, select_top_k
from skerry.contract import Float64Array
from skerry.method.effects import attribute_groups, describe_pairs, detect_pairs, to_pair_array
from skerry.method.game import Game, Group
from skerry.results import Feature, Interactions, Level


def explain(
    game: Game, text: str, features: Sequence[Feature], candidates: Sequence[Group], top_k: int, levels: bool = False
) -> Interactions:
    """Select the `top_k` strongest of the sorted `candidates`, merge them into islands and attribute those.

    `text` and `features` only label the result.
    """
    ranked = select_strongest(game, detect_pairs(game, candidates), len(candidates) if levels else top_k)
    by_strength = [candidates[index] for index in ranked]

    # Only pairs that join two islands change the partition, and there are fewer of them than features.
    joining_ranks = np.flatnonzero(_merge_pairs(game.n_features, by_strength)[1]).tolist()
    level_top_ks = [0, *(rank + 1 for rank in joining_ranks)] if levels else []
    partitions = {
        k: build_islands(game.n_features, [by_strength[rank] for rank in joining_ranks if rank < k])
        for k in [*level_top_ks, top_k]
    }
    islands = attribute_groups(game, list(dict.fromkeys(chain(game.singles, *partitions.values()))))

    return Interactions(
        text=text,
        features=tuple(feature.with_effect(islands[(index,)]) for index, feature in enumerate(features)),
        top_k=top_k,
        pairs=describe_pairs(game, by_strength[:top_k]),
        islands=tuple(islands[group] for group in partitions[top_k]),
        levels=tuple(Level(k, tuple(islands[group] for group in partitions[k])) for k in level_top_ks),
        full_score=game.full_score,
        baseline_score=game.baseline_score,
    )


def select_strongest(game: Game, values: Float64Array, top_k: int) -> NDArray[np.int32]:
    """Return the indices of the `top_k` strongest rows of `detect_pairs`'s `values`, strongest first."""
    return select_top_k(values[:, 0], top_k, game.compute_noise_floor() ** 2)


def build_islands(n_features: int, pairs: Sequence[Group]) -> list[Group]:
    """Merge overlapping `pairs` into islands. Every other feature is an island by itself."""
    islands: dict[int, list[int]] = {}
    for feature, root in enumerate(_merge_pairs(n_features, pairs)[0].tolist()):
        islands.setdefault(root, []).append(feature)
    return [tuple(features) for features in islands.values()]


def resolve_top_k(top_k: int | None, n_features: int) -> int:
    return min(6, n_features // 2) if top_k is None else min(top_k, n_features * (n_features - 1) // 2)


def list_all_pairs(n_features: int) -> list[Group]:
    return list(combinations(range(n_features), 2))


def _merge_pairs(n_features: int, pairs: Sequence[Group]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    return merge_islands(n_features, to_pair_array(pairs))
