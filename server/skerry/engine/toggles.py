"""The engine's part of the screen: estimates of toggles, and exact scores that reuse the toggles' contexts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from skerry.contract import BatchExecutor, Float64Array, Masks, Objective, Toggles
from skerry.engine import sketch
from skerry.engine.cache import ScopedCache
from skerry.engine.evaluation import Evaluation, Head, States, TokenScores
from skerry.engine.layout import TemplateLayout
from skerry.engine.runtime import DecoderRunner, Float32Array, Indices
from skerry.engine.shortlist import Shortlist
from skerry.engine.sketch import Int32Array, Ragged, Sketcher, Sketches
from skerry.engine.walk import KVCache, Nodes, Step, gather_kv_cache


@dataclass
class ScreenResources:
    """What a session's screens may use."""

    get_sketch_runner: Callable[[BatchExecutor], DecoderRunner]  # The first call may block for seconds.
    kv_capacity: int  # The positions whose keys and values may still be retained.


class ToggleContexts:
    """Masks of one template, in each of which one more feature is toggled."""

    def __init__(
        self,
        evaluation: Evaluation,
        layout: TemplateLayout,
        objective: Objective,
        screen_resources: ScreenResources,
        masks: Masks,
    ) -> None:
        self._evaluation, self._layout, self._objective = evaluation, layout, objective
        self._get_sketch_runner, self._masks = screen_resources.get_sketch_runner, masks
        self.ends, self._lengths = layout.add_inputs(masks), layout.compute_offsets(masks)[1]
        self._scored_after = evaluation.add_continuations(self.ends, objective.continuations).ravel()
        self._scored_tokens = np.concatenate(objective.continuations)
        self._nodes = np.unique(evaluation.tree.get_paths(self.ends)[0])
        self.has_kv_cache = len(self._nodes) <= screen_resources.kv_capacity
        screen_resources.kv_capacity -= len(self._nodes) * self.has_kv_cache
        self._kv_cache: KVCache | None = None

    def estimate_toggles(self, toggles: Toggles, cache: ScopedCache) -> Float64Array:
        """Estimate how much each toggle changes the value of its context."""
        evaluation, is_whole = self._evaluation, sketch.is_untruncated(len(self._layout.template.gaps[-1]))
        sketches = self._build_untruncated_sketches(toggles) if is_whole else self._build_truncated_sketches(toggles)
        runner = evaluation.runner
        tail_starts, edit_starts = sketches.rows.items + 1 - sketches.tails, sketches.edits.items[:, 0]
        if min(tail_starts.min(), edit_starts.min()) > 0:  # The activations at position 0 are too large for int8.
            runner = self._get_sketch_runner(evaluation.executor)

        # See `is_batch_invariant`: chunks have a fixed size, and the cache has all of these states or none.
        sketcher = Sketcher(evaluation, runner, sketches, runner.max_chunk_size)
        context_nodes = self._scored_after.tolist()

        def compute_states() -> Float32Array:
            sketch_states = sketcher.compute_states(self._run_batches(sketches.contexts))
            return np.vstack([*(evaluation.retained_states[node] for node in context_nodes), sketch_states])

        namespace = (self._layout.template, self._masks.tobytes(), toggles.tobytes(), runner is evaluation.runner)
        context_states, sketch_states = np.split(cache.get_or_compute(namespace, compute_states), [len(context_nodes)])
        evaluation.retained_states.update(zip(context_nodes, context_states, strict=True))

        head: Head = runner
        tokens = self._scored_tokens
        if runner.needs_shortlist:
            shortlist = Shortlist.sample(runner, evaluation, context_states, self._objective, self._layout.vocabulary)
            head, tokens = shortlist, np.searchsorted(shortlist.tokens, tokens)
        values = self._compute_values(
            sketcher.score_states(sketch_states, head, np.tile(tokens, len(sketches.contexts)))
        )
        if is_whole:
            context_values = self._compute_values(
                evaluation.compute_scores(self._scored_after, np.tile(self._scored_tokens, len(self._masks)))
            )
        else:
            context_values = values[len(toggles) :]
        changes: Float64Array = values[: len(toggles)] - context_values[toggles[:, 0]]
        return changes

    def score_masks(self, masks: Masks, states: States | None) -> TokenScores:
        """Score `masks` exactly, each from the context with the longest common prefix. Requires `has_kv_cache`."""
        differences = masks[:, None] != self._masks
        rows = differences.argmax(axis=2).argmax(axis=1)
        mask_indices, features = np.nonzero(differences[np.arange(len(masks)), rows])
        bounds = np.searchsorted(mask_indices, np.arange(len(masks) + 1)).astype(np.int32)
        edits = Ragged(self._layout.build_edits(self._masks, rows[mask_indices], features), bounds)
        sketcher = Sketcher(self._evaluation, self._evaluation.runner, self._build_sketches(rows, edits))
        return sketcher.compute_scores(np.tile(self._scored_tokens, len(masks)), states, self._get_kv_cache)

    def _compute_values(self, scores: TokenScores) -> Float64Array:
        return self._objective.compute_values(scores.select(self._objective).reshape(-1, len(self._scored_tokens)))

    def _build_untruncated_sketches(self, toggles: Toggles) -> Sketches:
        edits = self._layout.build_edits(self._masks, *toggles.T)
        return self._build_sketches(toggles[:, 0], Ragged(edits, np.arange(len(toggles) + 1, dtype=np.int32)))

    def _build_truncated_sketches(self, toggles: Toggles) -> Sketches:
        """Build a sketch for each toggle, then an unedited one for each context to cancel their quantization error."""
        edits = self._layout.build_edits(self._masks, *toggles.T)
        edits[:, -1], tails = sketch.get_screen_sizes(~self._masks[*toggles.T], following=edits[:, -1]).T
        # `cost.py` counts no position before an insertion, so the tail must not start there.
        is_insertion = edits[:, 0] == edits[:, 1]
        np.minimum(tails, self._lengths[toggles[:, 0]] - edits[:, 0], out=tails, where=is_insertion)
        tails = np.concatenate([tails, np.full(len(self._masks), sketch.UNTOGGLED_TAIL, np.int32)])
        rows = np.concatenate([toggles[:, 0], np.arange(len(self._masks))])
        bounds = np.minimum(np.arange(len(rows) + 1, dtype=np.int32), len(toggles))
        return self._build_sketches(rows, Ragged(edits, bounds), tails)

    def _build_sketches(self, rows: Indices, edits: Ragged, tails: Int32Array | None = None) -> Sketches:
        """Build sketches of the contexts at `rows`, which are scored after the prompt and run the continuations."""
        last_rows = Ragged(self._lengths[rows] - 1, np.arange(len(rows) + 1, dtype=np.int32))
        tails = np.zeros(len(rows), np.int32) if tails is None else tails
        layout, continuations = self._layout, self._objective.continuations
        return Sketches(
            self.ends[rows], edits, last_rows, tails, layout.tokens, layout.template.fallback_tokens, continuations
        )

    def _run_batches(self, contexts: Nodes) -> Iterator[tuple[Indices, KVCache]]:
        """Run the contexts, and yield batches of sketch indices with the KV cache of their contexts.

        Without `has_kv_cache`, a chunk's sketches directly follow it, so the memory is that of an ordinary traversal.
        """
        if self.has_kv_cache:
            yield np.arange(len(contexts)), self._get_kv_cache()
            return
        for step in self._run_contexts():
            yield np.flatnonzero(np.isin(contexts, step.nodes)), step.kv_cache

    def _get_kv_cache(self) -> KVCache:
        if self._kv_cache is None:
            self._kv_cache = gather_kv_cache(
                self._evaluation.runner, self._nodes, (step.kv_cache for step in self._run_contexts())
            )
        return self._kv_cache

    def _run_contexts(self) -> Iterator[Step]:
        """Run the contexts in deterministic chunks. The evaluation retains their final states."""
        for step in self._evaluation.run_deterministic_steps(np.unique(self._scored_after)):
            self._evaluation.retained_states.update(zip(step.nodes.tolist(), step.outputs[0], strict=True))
            yield step
