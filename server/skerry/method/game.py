"""A cooperative game: a function of masks, evaluated on groups of features."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from skerry._native import build_group_masks
from skerry.contract import N_SIDES, Float64Array, Masks
from skerry.results import Sides

Group = tuple[int, ...]
ValueFunction = Callable[[Masks], Float64Array]

_MAX_BLOCK_BYTES = 32 << 20  # The limit on masks in memory at once.
_ROUNDING_ERROR = 1e-6  # Of float32, relative to the largest score.


class Game:
    """Scores each group of features once per side: kept alone, then masked alone. With one side, only the latter."""

    def __init__(
        self,
        v: ValueFunction,
        n_features: int,
        sides: Sides = "both",
        samples: Sequence[ValueFunction] = (),
        by_token: ValueFunction | None = None,
        get_noise_threshold: Callable[[Float64Array], float] = lambda scores: 0,
    ) -> None:
        """If `v` is a mean, `samples` are its terms. `by_token` splits each score into a row that sums to it.

        Both are called only on masks that `v` has scored. `get_noise_threshold` maps all scores so far to the magnitude
        of noise in a pair.
        """
        self.by_token = by_token
        self.samples = [Game(sample, n_features, sides) for sample in samples]
        self.n_features, self.n_sides = n_features, N_SIDES[sides]
        self.singles: list[Group] = [(feature,) for feature in range(n_features)]
        self.signs = np.array([1, -1])[-self.n_sides :]  # Keeping gains `alone`, and masking loses `in_context`.
        self._v, self._get_noise_threshold = v, get_noise_threshold
        self._scores: dict[Group, list[float]] = {}  # On each side.
        self._in_context_scores: dict[Group, float] = {}

    @property
    def baseline_score(self) -> float | None:
        return self._scores[()][0] if self.n_sides == 2 else None

    @property
    def full_score(self) -> float:
        return self._scores[()][-1]

    def compute_noise_floor(self) -> float:
        """Return the square root of the strength that rounding errors alone can give a pair."""
        scores = np.fromiter(chain.from_iterable(self._scores.values()), float)
        return max(_ROUNDING_ERROR * float(np.abs(scores).max()), self._get_noise_threshold(scores))

    def build_masks(self, groups: Sequence[Group]) -> Masks:
        """Return one mask per side for each of `groups`, ordered by group."""
        members = np.fromiter(chain.from_iterable(groups), np.int32)
        return build_group_masks(self.n_features, members, np.fromiter(map(len, groups), np.int32), self.n_sides)

    def score_masks(self, masks: Masks) -> Float64Array:
        """Call `v` on `masks` that need no counterpart on the other side. The scores are not memoized."""
        return self._v(masks)

    def compute_effects(self, groups: Iterable[Group]) -> Float64Array:
        """Return each group's effect on each side: v(I) - v(none) and v(all) - v(all but I). New groups are batched."""
        groups = [(), *groups]
        new_groups = [group for group in dict.fromkeys(groups) if group not in self._scores]
        block_size = max(1, _MAX_BLOCK_BYTES // (self.n_sides * self.n_features))
        for start in range(0, len(new_groups), block_size):
            block = new_groups[start : start + block_size]
            self._scores.update(
                zip(block, self._v(self.build_masks(block)).reshape(-1, self.n_sides).tolist(), strict=True)
            )
        signed = np.array([self._scores[group] for group in groups]) * self.signs
        effects: Float64Array = signed[1:] - signed[0]
        return effects

    def compute_losses(self, groups: Sequence[Group]) -> Float64Array:
        """Return each group's `in_context`. A new group is scored on that side only."""
        scores = self._in_context_scores
        scores.update({group: self._scores[group][-1] for group in groups if group in self._scores})
        if new_groups := [group for group in groups if group not in scores]:
            scores.update(zip(new_groups, self._v(self._build_in_context_masks(new_groups)).tolist(), strict=True))
        return self.full_score - np.array([scores[group] for group in groups])

    def compute_token_losses(self, groups: Sequence[Group]) -> Float64Array:
        """Split the `in_context` of `groups`, which must have been scored, into a column for each token."""
        assert self.by_token is not None
        scores = self.by_token(self._build_in_context_masks([(), *groups]))
        losses: Float64Array = scores[0] - scores[1:]
        return losses

    def _build_in_context_masks(self, groups: Sequence[Group]) -> Masks:
        return np.ascontiguousarray(self.build_masks(groups)[self.n_sides - 1 :: self.n_sides])
