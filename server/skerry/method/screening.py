"""Screen, then verify: cheap estimates rank all pairs, and the exact game scores those that could be selected.

A pair has a value on each side. Each is estimated, given a margin, and verified by itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skerry.contract import Float64Array, Masks, Toggles
from skerry.method.archipelago import list_all_pairs
from skerry.method.game import Game, Group
from skerry.source_table import MIN_PAIR_SHARE

_GROWTH_FACTOR = 3  # Of the verified pairs per round. Each round raises the threshold, and costs a forward pass.

EstimateToggles = Callable[[Masks, Toggles], Float64Array]  # How each toggle changes its context's score.
PairSides = NDArray[np.int64]  # (values, 3): a pair's two features, and a side.


class ErrorModel(NamedTuple):
    """The error model of one side's estimates. The coefficients were fitted on tuning prompts."""

    recurring: float  # The fraction of a feature's residual that recurs once another feature is toggled.
    # The weights of a margin's terms, which add in quadrature:
    estimate: float  # The estimate's magnitude.
    first: float  # The residual of the pair's first feature.
    second: float  # The residual of its second feature.
    typical: float  # The rms residual of all features.
    neighbours: float  # The same, for adjacent features. Its square is divided by their distance.
    observed: float  # Margins are scaled up to at least this multiple of the errors observed in verification.


_ALONE = ErrorModel(recurring=0.6, estimate=0.75, first=1, second=0.7, typical=0.4, neighbours=0.5, observed=3.5)
_IN_CONTEXT = ErrorModel(recurring=1, estimate=0.75, first=0, second=1, typical=0.7, neighbours=2, observed=6.5)
_QUANTIZATION_ONLY = ErrorModel(recurring=0, estimate=0.2, first=0, second=1, typical=2.5, neighbours=0, observed=3.5)


class Candidates(NamedTuple):
    pairs: list[Group]  # Ascending.
    capped: bool = False  # Verification reached its cap, so other pairs may be stronger.
    repeats: Sequence[Group] = ()  # The scored pairs of equal features, which include any that are a redundancy.


def get_first_round_size(top_k: int) -> int:
    """Return the number of pairs that are verified before any error has been observed."""
    return top_k + 4


def screen(
    game: Game,
    estimate_toggles: EstimateToggles,
    is_untruncated: bool,
    top_k: int,
    reserve: Callable[[PairSides], int],
    repeats: Sequence[Group] = (),
) -> Candidates:
    """Verify pairs until no other is within its margin of the `top_k` strongest, and return those.

    `is_untruncated` means that the estimates have only quantization errors. `reserve` receives each round's values,
    most promising first, and returns how many of them fit the budget. The `repeats` that may be a redundancy are scored
    too.
    """
    pairs = np.array(list_all_pairs(game.n_features))
    estimates, residuals = estimate_pairs(game, estimate_toggles, is_untruncated)
    error_models = _get_error_models(game, is_untruncated)
    initial_margins = np.column_stack(
        [_compute_margins(*arguments, pairs) for arguments in zip(error_models, estimates.T, residuals.T, strict=True)]
    )
    widening = np.array([side.observed for side in error_models])

    values, is_verified = estimates.copy(), np.zeros(estimates.shape, bool)
    rows = np.repeat(
        np.argsort(-_compute_rms(estimates, axis=1), kind="stable")[: get_first_round_size(top_k)], game.n_sides
    )
    sides = np.arange(len(rows)) % game.n_sides
    scored: list[Group] | None = None
    while count := reserve(np.column_stack([pairs[rows], sides])):
        rows, sides = rows[:count], sides[:count]
        values[rows, sides], is_verified[rows, sides] = _compute_exact_values(game, pairs[rows], sides), True
        verified_rows = np.flatnonzero(is_verified.all(axis=1))
        best = verified_rows[np.argsort(-_compute_rms(values[verified_rows], axis=1), kind="stable")[:top_k]]

        errors = np.where(is_verified, (values - estimates) / initial_margins, 0)
        observed = np.sqrt(np.square(errors).sum(axis=0) / is_verified.sum(axis=0))
        margins = np.where(is_verified, 0, initial_margins * np.maximum(widening * observed, 1))
        if scored is None:  # After the first round, so that a screen that reaches its cap has them too.
            scored = _score_redundancies(game, repeats, (values - margins)[:, -1], reserve)
        rows, sides = _select_uncertain(
            values,
            margins,
            is_verified,
            threshold=max(float(_compute_rms(values[best[-1]])), game.compute_noise_floor()),
        )
        limit = _GROWTH_FACTOR * is_verified.sum()
        rows, sides = rows[:limit], sides[:limit]
    known = {*(scored or ()), *map(tuple, pairs[is_verified[:, -1]].tolist())}
    return Candidates(sorted(map(tuple, pairs[best].tolist())), len(rows) > 0, sorted(known.intersection(repeats)))


def _score_redundancies(
    game: Game, repeats: Sequence[Group], lower_bounds: Float64Array, reserve: Callable[[PairSides], int]
) -> list[Group]:
    """Score the `in_context` of the `repeats` that may be a large redundancy: at most one for every two features.

    `lower_bounds` has one for the `in_context` of each pair of features.
    """
    by_pair = dict(zip(list_all_pairs(game.n_features), lower_bounds.tolist(), strict=True))
    threshold = -MIN_PAIR_SHARE / 2 * np.abs(game.compute_losses(game.singles)).max()  # Half, for safety.
    pairs = sorted((pair for pair in repeats if by_pair[pair] < threshold), key=by_pair.__getitem__)
    pairs = pairs[: game.n_features // 2]
    pairs = pairs[: reserve(np.array([(*pair, game.n_sides - 1) for pair in pairs]))] if pairs else []
    game.compute_losses(pairs)
    return pairs


def estimate_pairs(
    game: Game, estimate_toggles: EstimateToggles, is_untruncated: bool = False
) -> tuple[Float64Array, Float64Array]:
    """Return each pair's estimated value on each side, and each feature's residual: exact minus estimated effect.

    A pair's value is the effect of toggling j after i, minus that of toggling j alone. The second term and its residual
    are known exactly. A fraction of that residual is assumed to apply to the first term too.
    """
    n_sides = game.n_sides
    # Toggle j in the base (group 0) or after feature i (group i + 1), for i < j. The first feature is never a j.
    group, j = np.triu_indices(game.n_features)
    group, j = group[1:], j[1:]
    toggles = np.stack([np.column_stack([n_sides * group + side, j]) for side in range(n_sides)], axis=1)
    changes = estimate_toggles(game.build_masks([(), *game.singles]), toggles.reshape(-1, 2)).reshape(-1, n_sides)

    exact = game.compute_effects(game.singles) * game.signs
    residuals = exact - np.concatenate([exact[:1], changes[group == 0]])
    before = exact - residuals * [side.recurring for side in _get_error_models(game, is_untruncated)]
    return changes[group > 0] - before[j[group > 0]], residuals


def _get_error_models(game: Game, is_untruncated: bool) -> list[ErrorModel]:
    return [_QUANTIZATION_ONLY] * game.n_sides if is_untruncated else [_ALONE, _IN_CONTEXT][-game.n_sides :]


def _compute_margins(
    weights: ErrorModel, estimates: Float64Array, residuals: Float64Array, pairs: NDArray[np.int64]
) -> Float64Array:
    """Return the error margin of each estimate on one side."""
    first, second = pairs.T
    pair_terms = [weights.estimate * estimates, weights.first * residuals[first], weights.second * residuals[second]]
    typical = np.square(residuals).mean() * (weights.typical**2 + weights.neighbours**2 / (second - first))
    margins: Float64Array = np.sqrt(np.square(pair_terms).sum(axis=0) + typical) + 1e-30
    return margins


def _compute_exact_values(game: Game, pairs: NDArray[np.int64], sides: NDArray[np.int64]) -> Float64Array:
    """Return the exact value of each pair on its side."""
    masks = game.build_masks(pairs.tolist())[game.n_sides * np.arange(len(pairs)) + sides]
    changes = game.compute_effects(game.singles) * game.signs
    untoggled = np.array([game.baseline_score, game.full_score][-game.n_sides :])
    values: Float64Array = (
        game.score_masks(masks) - untoggled[sides] - changes[pairs[:, 0], sides] - changes[pairs[:, 1], sides]
    )
    return values


def _select_uncertain(
    values: Float64Array, margins: Float64Array, is_verified: NDArray[np.bool_], threshold: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows and sides to verify next: pairs whose root strength may exceed `threshold`, likeliest first.

    A pair's other side is deferred if verifying its more uncertain side is likely to decide it.
    """
    magnitudes = np.abs(values)
    may_exceed = ~(
        _compute_rms(magnitudes + margins, axis=1) <= threshold
    )  # Also true for an estimate that overflowed.
    uncertainties = np.where(
        is_verified, -1, np.nan_to_num(np.square(magnitudes + margins) - np.square(magnitudes), nan=np.inf)
    )
    is_most_uncertain = uncertainties == uncertainties.max(axis=1, keepdims=True)
    needs_all = ~(_compute_rms(magnitudes + np.where(is_most_uncertain, 0, margins), axis=1) <= threshold)
    requested = may_exceed[:, None] & ~is_verified & (is_most_uncertain | needs_all[:, None])

    shortfalls = (threshold - _compute_rms(magnitudes, axis=1)) / (
        _compute_rms(margins, axis=1) + 1e-30
    )  # Relative to the margins.
    order = np.argsort(shortfalls, kind="stable")
    indices, sides = np.nonzero(requested[order])
    return order[indices], sides


def _compute_rms(values: Float64Array, axis: int | None = None) -> Float64Array:
    return np.asarray(np.sqrt(np.mean(np.square(values), axis=axis)))
