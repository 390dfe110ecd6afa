"""Fixed probe sequences, on which two implementations of one model must agree."""

import numpy as np

from skerry.contract import Float64Array, Query
from skerry.engine.evaluation import Evaluation, InlineExecutor
from skerry.engine.factory import AnyRunner, create_model
from skerry.engine.runtime import DecoderRunner
from skerry.engine.walk import Nodes

TOLERANCE = 2e-3  # In log-probability, or in a classifier's logits.
_LARGE_SCORE = 100  # Above this magnitude, the tolerance is relative.


def build_sequences(vocab_size: int, length: int) -> list[Nodes]:
    """Return a random sequence of `length` tokens, and shorter sequences that branch from it."""
    rng = np.random.default_rng(0)
    longest = rng.integers(vocab_size, size=length, dtype=np.int32)
    branch_offsets = (0, length // 30, length // 4)
    branches = [
        np.concatenate([longest[:offset], rng.permutation(longest)[: min(12, length - offset)]])
        for offset in branch_offsets
    ]
    return [longest, *branches]


def compute_scores(runner: AnyRunner, probes: list[Nodes]) -> Float64Array:
    """Return a classifier's logits for each sequence, or a language model's log-probabilities of its tokens."""
    if isinstance(runner, DecoderRunner) and runner.classifier is None:
        return compute_log_probs(runner, probes)
    queries = [Query(tuple(tokens.tolist()), [(label,) for label in range(runner.vocab_size)]) for tokens in probes]
    results = create_model(runner).open_session(InlineExecutor(max_chunk_size=len(probes[0]))).run_queries(queries)
    return np.array([label.logit for result in results for label in result.continuations.values()])


def compute_errors(actual: Float64Array, expected: Float64Array) -> Float64Array:
    """Return the absolute errors, scaled for comparison with `TOLERANCE`."""
    scaled: Float64Array = np.abs(actual - expected) / np.maximum(np.abs(expected) / _LARGE_SCORE, 1)
    return scaled


def compute_log_probs(runner: DecoderRunner, probes: list[Nodes]) -> np.ndarray:
    """Return the log-probability of every token but each sequence's first.

    The probes span at least two chunks, so that attention to the KV cache is exercised.
    """
    evaluation = Evaluation(runner, InlineExecutor(max_chunk_size=len(probes[0])))
    nodes = np.concatenate([evaluation.add_path(probe[:-1])[1:] for probe in probes])
    return evaluation.compute_scores(nodes, np.concatenate([probe[1:] for probe in probes])).log_probs
