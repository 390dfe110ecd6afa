"""A cheaper head for sketches, which sums the softmax over a weighted sample of the vocabulary.

A sketch's probable tokens are mostly those that are probable after its contexts, or those of the prompt, which a toggle
can make the model copy. The sample includes all of these. The rest are sampled by probability and weighted by its
inverse (importance sampling).
"""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from skerry.contract import Float64Array, Objective
from skerry.engine.evaluation import Evaluation
from skerry.engine.runtime import LOG_WEIGHTS, SHORTLIST, DecoderRunner, Float32Array, HeadScores, Indices

SIZE = 4096
_MAX_SCORE_COUNT = 4 << 20  # Per head batch, when the contexts are scored over the full vocabulary.
_NO_ROWS: Indices = np.empty(0, np.int64)


class Shortlist(NamedTuple):
    """A `Head` in which a token's id is its index in `tokens`."""

    runner: DecoderRunner
    tokens: Indices  # Ascending.
    log_weights: Float32Array

    @classmethod
    def sample(
        cls,
        runner: DecoderRunner,
        evaluation: Evaluation,
        context_states: Float32Array,
        objective: Objective,
        prompt_tokens: Indices,
    ) -> Self:
        """Sample the shortlist for sketches whose contexts have `context_states` and consist of `prompt_tokens`."""
        inclusion = np.zeros(runner.vocab_size)
        if _needs_softmax(objective):
            inclusion = _compute_inclusion(_compute_probability_norms(evaluation, context_states))
            inclusion[prompt_tokens] = 1
        inclusion[np.concatenate(objective.continuations)] = 1
        tokens = np.flatnonzero(np.diff(np.floor(np.cumsum(inclusion) + 0.5), prepend=0))  # Systematic sampling.
        tokens = np.union1d(tokens, np.flatnonzero(inclusion == 1))
        return cls(runner, tokens, -np.log(inclusion[tokens]).astype(np.float32))

    @property
    def vocab_size(self) -> int:
        return len(self.tokens)

    def run_head(self, hidden: Float32Array, flat_indices: Indices, ranked: Indices, count: int) -> HeadScores:
        inputs: dict[str, NDArray[Any]] = {SHORTLIST: self.tokens, LOG_WEIGHTS: self.log_weights}
        return self.runner.run_head(hidden, flat_indices, ranked, count, **inputs)


def _needs_softmax(objective: Objective) -> bool:
    """Return whether the softmax denominator matters. Logits lack it, and it cancels between two single tokens."""
    are_single_tokens = [len(tokens) for tokens in objective.continuations] == [1, 1]
    return objective.score == "probability" or (objective.score == "log_prob" and not are_single_tokens)


def _compute_probability_norms(evaluation: Evaluation, hidden: Float32Array) -> Float64Array:
    """Return the L2 norm of each token's probabilities over `hidden`. It is high if any one of them is."""
    runner = evaluation.runner
    squares, batch_size = np.full(runner.vocab_size, 1e-60), max(_MAX_SCORE_COUNT // runner.vocab_size, 1)
    for start in range(0, len(hidden), batch_size):
        rows = hidden[start : start + batch_size]
        forward = partial(runner.run_head, rows, np.arange(len(rows) * runner.vocab_size), _NO_ROWS, 0)
        log_probs = evaluation.executor.run(forward, head_rows=len(rows)).log_probs
        squares += np.exp(2 * np.maximum(log_probs, -40)).reshape(len(rows), -1).sum(axis=0)
    norms: Float64Array = np.sqrt(squares)
    return norms


def _compute_inclusion(probabilities: Float64Array) -> Float64Array:
    """Return inclusion probabilities that are proportional to `probabilities`, capped at 1, and sum to `SIZE`."""
    if len(probabilities) <= SIZE:
        return np.ones_like(probabilities)
    descending = np.sort(probabilities)[::-1]
    suffix_sums = np.cumsum(descending[::-1])[::-1][:SIZE]
    factors = (SIZE - np.arange(SIZE)) / suffix_sums  # For each count of tokens that are capped at 1.
    inclusion: Float64Array = np.minimum(factors[np.argmax(factors * descending[:SIZE] <= 1)] * probabilities, 1)
    return inclusion
