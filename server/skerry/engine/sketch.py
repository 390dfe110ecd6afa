"""Estimates the effect of edits to an input by recomputing a few positions instead of all that follow them.

The input is the *context*. A *sketch* of it recomputes the new tokens, a window after each edit, and the tokens that
scores are read after. Every other position reuses the context's keys and values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skerry._native import SketchNodes
from skerry.contract import Tokens
from skerry.engine.evaluation import (
    HEAD_ROWS,
    Evaluation,
    Head,
    States,
    TokenScores,
    batch_stored_states,
    rebatch_for_head,
)
from skerry.engine.runtime import Chunk, DecoderRunner, Float32Array, Indices
from skerry.engine.walk import KVCache, Nodes, get_batch_size

WINDOW = 2  # Tokens that a trace recomputes after each edit.
_TRACE_NEAR_END_TOKENS = 16  # Within this many tokens of the prompt's end, a trace recomputes the rest.
_MAX_HEAD_ROWS_FACTOR = 4  # A shortlist head processes more rows in the same time.

Int32Array = NDArray[np.int32]


class Size(NamedTuple):
    """The tokens that a screen's sketch recomputes, besides the new ones."""

    window: int  # After the toggled feature.
    tail: int  # At the prompt's end.


MASKING = Size(window=1, tail=1)
# A word kept among baseline tokens affects the last token through those in between, but only near the end.
KEEPING_NEAR, KEEPING_FAR = Size(window=2, tail=2), Size(window=0, tail=1)
_KEPT_NEAR_END_TOKENS = 12  # Tokens.
UNTOGGLED_TAIL = 1  # Of the sketch without edits.


def get_screen_sizes(keeps: ArrayLike, following: NDArray[np.integer]) -> Int32Array:
    """Return a `Size` row for each toggle, given whether it `keeps` its feature and the tokens `following` that."""
    keeping_sizes = np.where(following[:, None] <= _KEPT_NEAR_END_TOKENS, KEEPING_NEAR, KEEPING_FAR)
    return np.where(np.reshape(keeps, (-1, 1)), keeping_sizes, MASKING).astype(np.int32)


def is_untruncated(last_gap: int) -> bool:
    """Return whether a screen's sketches are untruncated, given the `last_gap` tokens after the last feature.

    With no feature near the end, pairs act through the tokens in between, and a truncated sketch misses most of that.
    """
    return last_gap >= 2


def get_trace_windows(following: NDArray[np.integer]) -> NDArray[np.integer]:
    """Return a trace's window after each feature, given the number of prompt tokens `following` it.

    The answer attends to a question mostly through the prompt's last tokens, so near the end a short window misses most
    of the effect.
    """
    return np.where(following <= _TRACE_NEAR_END_TOKENS, np.maximum(following, WINDOW), WINDOW)


class Ragged(NamedTuple):
    """Concatenated lists of unequal length. List k is items[bounds[k]:bounds[k + 1]]."""

    items: Int32Array
    bounds: Int32Array

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Ragged:
        return cls(np.fromiter(chain(*lists), np.int32), np.fromiter(accumulate(map(len, lists), initial=0), np.int32))

    def take(self, indices: Indices) -> Ragged:
        """Return the lists at `indices`."""
        lengths = np.diff(self.bounds)[indices]
        bounds = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        indices = np.repeat(self.bounds[indices] - bounds[:-1], lengths) + np.arange(bounds[-1])
        return Ragged(self.items[indices], bounds)


class Sketches(NamedTuple):
    """A batch of sketches. See `SketchNodes`."""

    contexts: Nodes  # The last node of each sketch's context.
    edits: Ragged  # Items are (start, stop, start of the new tokens, end of the new tokens, window).
    rows: Ragged  # The offsets in its context after which each sketch is scored.
    tails: Int32Array  # The number of tokens that each sketch recomputes up to its last row.
    new_tokens: Int32Array
    fallback_tokens: Tokens
    continuations: Sequence[Tokens] = ()  # They follow each sketch's last row.

    @property
    def state_bounds(self) -> Int32Array:
        """The bounds of each sketch's final states: one per row, then one per node of its continuations."""
        continuation_states = sum(len(tokens) - 1 for tokens in self.continuations)
        return (self.rows.bounds + continuation_states * np.arange(len(self.rows.bounds))).astype(np.int32)


class Sketcher:
    """Runs sketches on `runner`, which may have a lower precision than the one that ran their contexts."""

    def __init__(
        self, evaluation: Evaluation, runner: DecoderRunner, sketches: Sketches, max_chunk_size: int = 0
    ) -> None:
        """`max_chunk_size` defaults to the evaluation's, which depends on the load."""
        self._evaluation, self._runner, self._sketches = evaluation, runner, sketches
        self._get_max_chunk_size: Callable[[], int] = lambda: max_chunk_size or evaluation.get_max_chunk_size()
        self._state_indices = Ragged(np.arange(sketches.state_bounds[-1], dtype=np.int32), sketches.state_bounds)

    def compute_scores(
        self, tokens: ArrayLike, states: States | None, get_kv_cache: Callable[[], KVCache]
    ) -> TokenScores:
        """Score `tokens`: one after each row, or with continuations all of their tokens for each sketch.

        `get_kv_cache` returns the contexts' KV cache. If each sketch has one state, `states` may hold some by sketch
        index. Those are not recomputed, and the others are added to it.
        """
        scores = TokenScores(self._get_state_indices(), tokens)
        is_known = np.array([index in (states or ()) for index in range(len(self._sketches.contexts))])
        stored = batch_stored_states(states or {}, np.flatnonzero(is_known).astype(np.int32))
        batches = [] if is_known.all() else [(np.flatnonzero(~is_known), get_kv_cache())]
        for batch, hidden in rebatch_for_head(
            chain(stored, self._compute_hidden_states(batches)), len(scores.requested)
        ):
            self._evaluation.run_head(scores, self._runner, batch, hidden)
            if states is not None:
                states.update(zip(batch.tolist(), hidden, strict=True))
        return scores

    def compute_states(self, batches: Iterable[tuple[Indices, KVCache]]) -> Float32Array:
        """Return all final states. `batches` yields sketch indices with the KV cache of their contexts."""
        states = np.empty((len(self._state_indices.items), self._runner.state_bytes // 4), np.float32)
        for indices, hidden in self._compute_hidden_states(batches):
            states[indices] = hidden
        return states

    def score_states(self, states: Float32Array, head: Head, tokens: ArrayLike) -> TokenScores:
        """Score `tokens` as `compute_scores` does, from the result of `compute_states`."""
        scores = TokenScores(self._get_state_indices(), tokens)
        max_rows = HEAD_ROWS * min(self._runner.vocab_size // head.vocab_size, _MAX_HEAD_ROWS_FACTOR)
        for batch in np.array_split(self._state_indices.items, ceil(len(states) / max_rows)):
            self._evaluation.run_head(scores, head, batch, states[batch])
        return scores

    def _get_state_indices(self) -> Nodes:
        """Return the index of the state that each token is scored after.

        Continuations start from a sketch's only row.
        """
        if not self._sketches.continuations:
            return self._state_indices.items
        offsets, start = [], 1
        for tokens in self._sketches.continuations:
            offsets += [0, *range(start, start + len(tokens) - 1)]
            start += len(tokens) - 1
        state_indices: Nodes = (self._state_indices.bounds[:-1, None] + offsets).ravel().astype(np.int32)
        return state_indices

    def _compute_hidden_states(
        self, batches: Iterable[tuple[Indices, KVCache]]
    ) -> Iterator[tuple[Nodes, Float32Array]]:
        for indices, kv_cache in batches:
            if not len(indices):
                continue
            indices = indices[np.argsort(self._sketches.contexts[indices], kind="stable")]
            ends, contexts = np.unique(self._sketches.contexts[indices], return_inverse=True)
            paths, context_tokens = self._evaluation.tree.get_paths(ends)
            nodes = self._build_nodes(indices, contexts.astype(np.int32), context_tokens)
            for start, end in self._split_chunks(nodes.bounds):
                past_nodes = np.unique(paths[np.unique(contexts[start:end])])
                columns = np.searchsorted(past_nodes, paths).astype(np.int32)
                hidden = self._run_nodes(nodes, range(*nodes.bounds[[start, end]]), columns, kv_cache, past_nodes)
                yield self._state_indices.take(indices[start:end]).items, hidden

    def _build_nodes(self, indices: Indices, contexts: Int32Array, context_tokens: Int32Array) -> SketchNodes:
        sketches = self._sketches
        continuations = Ragged.from_lists(
            [tokens[:-1] for tokens in sketches.continuations]
        )  # The last is only scored.
        edits, rows, fallback_tokens = (
            sketches.edits.take(indices),
            sketches.rows.take(indices),
            [*sketches.fallback_tokens, 0][0],
        )
        new_tokens, tails = sketches.new_tokens, sketches.tails[indices]
        return SketchNodes(contexts, context_tokens, *edits, *rows, new_tokens, *continuations, tails, fallback_tokens)

    def _split_chunks(self, bounds: Int32Array) -> Iterator[tuple[int, int]]:
        """Yield ranges of sketches that fill about equal chunks. A sketch longer than a chunk gets its own range."""
        start = 0
        while start < len(bounds) - 1:
            max_size = self._get_max_chunk_size()
            batch_size = get_batch_size(bounds[-1] - bounds[start], max_size)
            balanced_end = np.searchsorted(bounds, bounds[start] + batch_size)
            max_end = np.searchsorted(bounds, bounds[start] + max_size, side="right") - 1
            end = max(int(min(balanced_end, max_end)), start + 1)
            yield start, end
            start = end

    def _run_nodes(
        self, nodes: SketchNodes, node_range: range, columns: Int32Array, kv_cache: KVCache, past_nodes: Nodes
    ) -> Float32Array:
        """Return the final states of the scored nodes in `node_range`."""
        past, keep = kv_cache.kv_tensors, kv_cache.find_rows(past_nodes)
        hidden, start = [], node_range.start
        while start < node_range.stop:  # More than once only for a sketch that is longer than a chunk.
            end = start + get_batch_size(node_range.stop - start, self._get_max_chunk_size())
            mask = nodes.build_mask(node_range.start, start, end, columns, len(past_nodes))
            scored = np.flatnonzero(nodes.scored[start:end])
            chunk = Chunk(nodes.tokens[start:end], nodes.positions[start:end], mask, scored, keep)
            outputs, past = self._evaluation.executor.run(partial(self._runner.run_body, chunk, past), end - start)
            hidden.append(outputs[0])
            start, keep = end, np.arange(mask.shape[1])
        return np.concatenate(hidden)
