"""One request's prefix tree, and the scores computed from it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from skerry._native import Tree
from skerry.call import Call
from skerry.contract import BatchExecutor, BatchOutput, Float64Array, Objective
from skerry.engine.runtime import DecoderRunner, Float32Array, HeadScores, Indices
from skerry.engine.walk import NO_NODES, KVCache, Nodes, Step, get_batch_size, run_chunks

HEAD_ROWS = 192  # Enough to amortize loading the head's weights, and still faster than a chunk.
_ROOT: Nodes = np.zeros(1, np.int32)

States = dict[int, Float32Array]  # Final hidden states by node.


class InlineExecutor:
    """Runs forward passes in the calling thread, for work outside any call, such as calibration."""

    def __init__(self, max_chunk_size: int | None = None) -> None:
        self.call, self._max_chunk_size = Call(), max_chunk_size

    def get_chunk_size(self, max_size: int) -> int:
        return min(max_size, self._max_chunk_size or max_size)

    def run[T](self, forward: Callable[[], T], positions: int = 0, head_rows: int = 0) -> T:
        return forward()

    def run_merged[I, T](self, forward: Callable[[list[I]], Sequence[BatchOutput[T]]], input: I, positions: int) -> T:
        return self.run(lambda: forward([input])[0].value, positions)


class Head(Protocol):
    """Computes scores from final hidden states, as a `DecoderRunner` does."""

    @property
    def vocab_size(self) -> int: ...

    def run_head(self, hidden: Float32Array, flat_indices: Indices, ranked: Indices, count: int) -> HeadScores: ...


class TokenScores:
    """The scores of `tokens`, each after its node in `nodes`, and the top `count` tokens after each `ranked` node."""

    def __init__(self, nodes: Nodes, tokens: ArrayLike, ranked: Nodes = NO_NODES, count: int = 0) -> None:
        self._nodes, self._tokens, self._ranked, self._count = nodes, np.asarray(tokens, np.int64), ranked, count
        self.requested: Nodes = np.union1d(nodes, ranked)
        self.log_probs, self.logits = np.empty((2, len(nodes)))
        self.top_tokens = np.empty((len(ranked), count), np.int64)
        self.top_log_probs, self.top_logits = np.empty((2, len(ranked), count))

    def select(self, objective: Objective) -> Float64Array:
        return objective.select_scores(self.log_probs, self.logits)

    def fill(self, head: Head, nodes: Nodes, hidden: Float32Array) -> None:
        """Run `head` on the final states of `nodes`, a subset of the requested nodes, and store their scores."""
        row_of = np.full(self.requested[-1] + 1, -1)
        row_of[nodes] = np.arange(len(nodes))
        indices = np.flatnonzero(row_of[self._nodes] >= 0)
        ranked = np.flatnonzero(row_of[self._ranked] >= 0)
        flat_indices = row_of[self._nodes[indices]] * head.vocab_size + self._tokens[indices]
        scores = head.run_head(hidden, flat_indices, row_of[self._ranked[ranked]], self._count)
        self.log_probs[indices], self.logits[indices] = scores.log_probs, scores.logits
        self.top_tokens[ranked] = scores.top_tokens
        self.top_log_probs[ranked], self.top_logits[ranked] = scores.top_log_probs, scores.top_logits


def rebatch_for_head(batches: Iterator[tuple[Nodes, Float32Array]], total: int) -> Iterator[tuple[Nodes, Float32Array]]:
    """Regroup `total` nodes and their hidden states from `batches` of any size into batches for the head."""
    nodes, hidden = NO_NODES, np.empty((0, 0), np.float32)
    for new_nodes, new_hidden in batches:
        hidden = np.concatenate([hidden, new_hidden]) if len(nodes) else new_hidden
        nodes = np.concatenate([nodes, new_nodes])
        while total and len(nodes) >= (rows := get_batch_size(total, HEAD_ROWS)):
            yield nodes[:rows], hidden[:rows]
            nodes, hidden, total = nodes[rows:], hidden[rows:], total - rows


def batch_stored_states(states: States, nodes: Nodes) -> Iterator[tuple[Nodes, Float32Array]]:
    for start in range(0, len(nodes), HEAD_ROWS):
        batch = nodes[start : start + HEAD_ROWS]
        yield batch, np.stack([states[node] for node in batch.tolist()])


class Evaluation:
    """Extends one tree and scores its nodes. Each traversal starts from the KV cache of the previous one."""

    def __init__(self, runner: DecoderRunner, executor: BatchExecutor | None = None) -> None:
        self.runner, self.executor = runner, executor or InlineExecutor()
        self.tree = Tree()
        self.kv_cache = KVCache(NO_NODES, runner.empty_past)
        self.retained_states: States = {}  # These nodes are never recomputed.

    def add_path(self, tokens: Sequence[int] | Nodes) -> Nodes:
        """Add a sequence to the tree, and return its nodes, starting with the root."""
        path: Nodes = self.tree.extend(_ROOT, np.asarray(tokens, np.int32))[0]
        return path

    def add_continuations(self, ends: Nodes, continuations: Sequence[Sequence[int]]) -> Nodes:
        """Append `continuations` to each of `ends`, and return the node that each of their tokens is scored after."""
        return np.hstack([self.tree.extend(ends, np.array(tokens[:-1], np.int32)) for tokens in continuations])

    def compute_scores(
        self, nodes: Nodes, tokens: ArrayLike, ranked: Nodes = NO_NODES, count: int = 0, states: States | None = None
    ) -> TokenScores:
        """Compute a `TokenScores`. Nodes in `states` are not recomputed, and the others are added to it."""
        scores = TokenScores(nodes, tokens, ranked, count)
        for batch, hidden in rebatch_for_head(
            self._compute_hidden_states(scores.requested, states), len(scores.requested)
        ):
            self.run_head(scores, self.runner, batch, hidden)
        return scores

    def run_head(self, scores: TokenScores, head: Head, nodes: Nodes, hidden: Float32Array) -> None:
        self.executor.run(partial(scores.fill, head, nodes, hidden), head_rows=len(nodes))

    def run_steps(self, requested: Nodes, attend: bool = False) -> Iterator[Step]:
        return self._run_steps(requested, self.get_max_chunk_size, attend)

    def run_deterministic_steps(self, requested: Nodes) -> Iterator[Step]:
        """Traverse the tree in chunks that depend on neither the load nor earlier traversals.

        They have the reduced size that is used under load.
        """
        self.kv_cache = KVCache(NO_NODES, self.runner.empty_past)
        return self._run_steps(requested, lambda: self.runner.max_chunk_size // 2, attend=False)

    def _run_steps(self, requested: Nodes, get_max_chunk_size: Callable[[], int], attend: bool) -> Iterator[Step]:
        for step in run_chunks(
            self.runner, self.executor, self.tree, requested, self.kv_cache, get_max_chunk_size, attend
        ):
            self.kv_cache = step.kv_cache
            yield step

    def get_max_chunk_size(self) -> int:
        return self.runner.get_chunk_size(self.executor)

    def _compute_hidden_states(self, requested: Nodes, states: States | None) -> Iterator[tuple[Nodes, Float32Array]]:
        known = {node: self.retained_states[node] for node in requested.tolist() if node in self.retained_states}
        if states is not None:
            states.update(known)
            known = states
        if known:
            is_known = np.array([node in known for node in requested.tolist()])
            yield from batch_stored_states(known, requested[is_known])
            requested = requested[~is_known]
        for step in self.run_steps(requested):
            if states is not None:
                states.update(zip(step.nodes.tolist(), step.outputs[0], strict=True))
            yield step.nodes, step.outputs[0]
