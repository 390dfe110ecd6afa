"""A classifier's head. Its labels replace the vocabulary, so each label is a continuation of one token."""

from typing import NamedTuple

import numpy as np

from skerry.contract import Float64Array
from skerry.engine.runtime import DecoderRunner, Float32Array, HeadScores, Indices
from skerry.models.manifest import Classifier


class LabelHead(NamedTuple):
    """A `Head` whose input states are already the logits."""

    classifier: Classifier

    @property
    def vocab_size(self) -> int:
        return len(self.classifier.labels)

    def run_head(self, hidden: Float32Array, flat_indices: Indices, ranked: Indices, count: int) -> HeadScores:
        logits = hidden.astype(np.float64)
        log_probs = (
            _compute_log_softmax(logits) if self.classifier.head == "single_label" else -np.logaddexp(0, -logits)
        )
        top_labels = np.argsort(-logits[ranked], axis=1, kind="stable")[:, :count]
        rows = ranked[:, None]
        return HeadScores(
            log_probs.take(flat_indices),
            logits.take(flat_indices),
            top_labels,
            log_probs[rows, top_labels],
            logits[rows, top_labels],
        )


class ScoreHeadRunner(DecoderRunner):
    """A decoder with a score head."""

    def run_head(
        self, hidden: Float32Array, flat_indices: Indices, ranked: Indices, count: int, **extra_inputs: object
    ) -> HeadScores:
        assert self.classifier is not None
        return LabelHead(self.classifier).run_head(self.compute_logits(hidden), flat_indices, ranked, count)


def _compute_log_softmax(logits: Float64Array) -> Float64Array:
    """Compute log-softmax with full precision near 0, which the log-odds of a confident label depend on."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    exponentials = np.exp(shifted)
    exponentials[np.arange(len(logits)), logits.argmax(axis=1)] = 0
    log_probs: Float64Array = shifted - np.log1p(exponentials.sum(axis=1, keepdims=True))
    return log_probs
