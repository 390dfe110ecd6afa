"""Scores a prompt's masks: exactly through the prefix tree, or estimated by sketches."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from skerry.contract import Float64Array, Masks, MaskTemplate, Objective, Toggles, UnmaskedScores
from skerry.engine.cache import ScopedCache
from skerry.engine.evaluation import Evaluation, TokenScores
from skerry.engine.layout import TemplateLayout
from skerry.engine.queries import get_top_tokens
from skerry.engine.sketch import Ragged, Sketcher, Sketches, get_trace_windows
from skerry.engine.toggles import ScreenResources, ToggleContexts


def extract_unmasked_scores(scores: TokenScores, objective: Objective, row: int) -> UnmaskedScores:
    """Extract the unmasked prompt's `row` from the `scores` of several inputs, of which only it was ranked."""
    shape = (-1, sum(map(len, objective.continuations)))
    top_token = get_top_tokens(scores, row=0, count=1)[0]
    return UnmaskedScores(scores.log_probs.reshape(shape)[row], scores.select(objective).reshape(shape)[row], top_token)


class TreeScorer:
    estimates_tokens_exactly: ClassVar[bool] = False
    unmasked: UnmaskedScores

    def __init__(
        self,
        evaluation: Evaluation,
        template: MaskTemplate,
        objective: Objective,
        cache: ScopedCache,
        screen_resources: ScreenResources,
    ) -> None:
        self._evaluation, self._template, self._objective = evaluation, template, objective
        self._cache, self._screen_resources = cache, screen_resources
        self._layout = TemplateLayout(evaluation, template)
        self._scores_by_node: dict[int, Float64Array] = {}  # Masks with equal inputs get bit-identical scores.
        self._all_kept: Masks = np.ones((1, len(template.kept)), bool)
        self._unmasked_end = self._layout.add_inputs(self._all_kept)
        self._scored_tokens = np.concatenate(objective.continuations).astype(np.int32)
        self._contexts: ToggleContexts | None = None  # From the last call of `estimate_toggles`.

    def score_masks(self, masks: Masks) -> Float64Array:
        ends = self._layout.add_inputs(masks).tolist()
        new_rows = {end: row for row, end in enumerate(ends) if end not in self._scores_by_node}
        if new_rows:
            self._scores_by_node.update(
                zip(new_rows, self._compute_scores(list(new_rows), masks[list(new_rows.values())]), strict=True)
            )
        return np.array([self._scores_by_node[end] for end in ends])

    def estimate_toggles(self, contexts: Masks, toggles: Toggles) -> Float64Array:
        self._contexts = ToggleContexts(
            self._evaluation, self._layout, self._objective, self._screen_resources, contexts
        )
        return self._contexts.estimate_toggles(toggles, self._cache)

    def compute_attention(self) -> Float64Array:
        evaluation = self._evaluation
        (starts,), (length,) = self._layout.compute_offsets(self._all_kept)
        edges = np.column_stack([starts, starts + self._layout.lengths[1::2]]).ravel()
        nodes = evaluation.add_continuations(self._unmasked_end, self._objective.continuations)[0]
        by_node: dict[int, Float64Array] = {}
        for step in evaluation.run_steps(nodes, attend=True):
            if len(step.nodes):
                hidden, attention = step.outputs
                evaluation.retained_states.update(zip(step.nodes.tolist(), hidden, strict=True))
                # The prompt's tokens are the first columns. Pad by one, so that the last edge is a valid index.
                prompt_attention = np.pad(attention[:, :length], [(0, 0), (0, 1)])
                feature_attention = np.add.reduceat(prompt_attention, edges, axis=1)[:, ::2].copy()
                by_node.update(zip(step.nodes.tolist(), feature_attention, strict=True))
        return np.array([by_node[node] for node in nodes.tolist()])

    def estimate_tokens(self, groups: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> Float64Array:
        evaluation, layout = self._evaluation, self._layout
        (length,), members, token_indices = (
            layout.compute_offsets(self._all_kept)[1],
            Ragged.from_lists(groups),
            Ragged.from_lists(tokens),
        )
        edits = Ragged(layout.build_edits(self._all_kept, 0 * members.items, members.items), members.bounds)
        edits.items[:, -1] = get_trace_windows(edits.items[:, -1])
        if self._template.pad_token is not None:
            layout.delete_trailing_padding(groups, edits)
        target, *contrast = self._objective.continuations
        if contrast:  # Each sketch is scored after the prompt, and runs both continuations in full.
            context, continuations = self._unmasked_end[0], self._objective.continuations
            rows = Ragged.from_lists([[length - 1]] * len(groups))
        else:  # The target is part of the context, and each sketch recomputes only the rows that it scores.
            context, continuations = evaluation.add_continuations(self._unmasked_end, [target])[0, -1], ()
            rows = Ragged(token_indices.items + (length - 1), token_indices.bounds)
        contexts, tails = np.full(len(groups), context, np.int32), np.zeros(len(groups), np.int32)
        sketches = Sketches(contexts, edits, rows, tails, layout.tokens, self._template.fallback_tokens, continuations)

        sketcher = Sketcher(evaluation, evaluation.runner, sketches)
        cache_keys = np.array([(group[0], group[-1]) for group in groups])  # A group has one feature or two.
        with self._cache.open_states((self._template, "trace"), range(len(groups)), cache_keys) as states:
            scores = sketcher.compute_scores(
                self._scored_tokens[token_indices.items], states, lambda: evaluation.kv_cache
            )
        return scores.select(self._objective)

    def _compute_scores(self, ends: list[int], masks: Masks) -> Float64Array:
        contexts, keys = self._contexts, np.packbits(masks, axis=1)
        if contexts and contexts.has_kv_cache and not np.isin(ends, [*contexts.ends, *self._unmasked_end]).any():
            with self._cache.open_states(self._template, range(len(masks)), keys) as states:
                return contexts.score_masks(masks, states).select(self._objective).reshape(len(masks), -1)

        nodes = self._evaluation.add_continuations(np.array(ends, np.int32), self._objective.continuations)
        ranked, tokens = np.intersect1d(self._unmasked_end, nodes[:, 0]), np.tile(self._scored_tokens, len(ends))
        with self._cache.open_states(self._template, ends, keys) as states:
            scores = self._evaluation.compute_scores(nodes.ravel(), tokens, ranked, len(ranked), states)
        if len(ranked):
            self.unmasked = extract_unmasked_scores(scores, self._objective, ends.index(int(ranked[0])))
        return scores.select(self._objective).reshape(nodes.shape)
