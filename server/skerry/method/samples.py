"""The mean over baseline samples, through which the method and the trace use a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby

import numpy as np

from skerry.call import Call
from skerry.contract import Float64Array, Masks, Objective, Scorer, Toggles
from skerry.method.game import Game
from skerry.method.noise import compute_noise_threshold
from skerry.method.trace import Ablation
from skerry.results import Sides


@dataclass(frozen=True)
class SampleScorer:
    """Averages one scorer per sample, and counts the masks in `call`. A fixed baseline is a single sample."""

    scorers: Sequence[Scorer]
    objective: Objective
    call: Call

    def create_game(self, n_features: int, sides: Sides = "both") -> Game:
        by_sample = [partial(self._score_sample, scorer) for scorer in self.scorers] if len(self.scorers) > 1 else []
        get_noise_threshold = partial(
            compute_noise_threshold, self.objective, sum(map(len, self.objective.continuations))
        )
        return Game(
            self.score_masks,
            n_features,
            sides,
            by_sample,
            self._score_tokens if self.objective.is_additive else None,
            get_noise_threshold,
        )

    def score_masks(self, masks: Masks) -> Float64Array:
        self.call.masks += len(self.scorers) * len(masks)
        return _compute_mean(self._score_sample(scorer, masks) for scorer in self.scorers)

    def estimate_toggles(self, contexts: Masks, toggles: Toggles) -> Float64Array:
        self.call.masks += len(self.scorers) * len(toggles)
        return _compute_mean(scorer.estimate_toggles(contexts, toggles) for scorer in self.scorers)

    def estimate_losses(
        self, unmasked: Float64Array, parts: Sequence[range], ablations: Sequence[Ablation]
    ) -> Float64Array:
        """Estimate the score that each of the sorted `ablations` takes from its part.

        `unmasked` are the tokens' scores after the unmasked prompt.
        """
        by_group = {
            group: [part for _, part in members] for group, members in groupby(ablations, lambda ablation: ablation[0])
        }
        tokens = [[token for part in part_indices for token in parts[part]] for part_indices in by_group.values()]
        starts = list(accumulate((len(parts[part]) for _, part in ablations[:-1]), initial=0))

        def reduce_scores(scores: Float64Array) -> Float64Array:
            if self.objective.is_additive:
                return np.add.reduceat(scores, starts)
            return self.objective.compute_values(scores.reshape(len(ablations), -1))

        self.call.masks += len(self.scorers) * len(by_group)
        masked = _compute_mean(reduce_scores(scorer.estimate_tokens(list(by_group), tokens)) for scorer in self.scorers)
        losses: Float64Array = reduce_scores(unmasked[np.concatenate(tokens)]) - masked
        return losses

    def _score_sample(self, scorer: Scorer, masks: Masks) -> Float64Array:
        return self.objective.compute_values(scorer.score_masks(masks))

    def _score_tokens(self, masks: Masks) -> Float64Array:
        return _compute_mean(scorer.score_masks(masks) for scorer in self.scorers)


def _compute_mean(by_sample: Iterable[Float64Array]) -> Float64Array:
    mean: Float64Array = np.mean(list(by_sample), axis=0)
    return mean
