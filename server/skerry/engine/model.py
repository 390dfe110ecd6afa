"""`LanguageModel` for a decoder, whose inputs share a prefix tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.contract import (
    BatchExecutor,
    BatchOutput,
    CostEstimate,
    MaskTemplate,
    Noise,
    Objective,
    Query,
    QueryResult,
    Shape,
    Tokens,
    UnmaskedScores,
)
from skerry.engine import cost
from skerry.engine.cache import ScopedCache, StateCache
from skerry.engine.evaluation import Evaluation
from skerry.engine.queries import run_merged_queries, run_queries
from skerry.engine.runtime import DecoderRunner
from skerry.engine.scorer import TreeScorer, extract_unmasked_scores
from skerry.engine.toggles import ScreenResources

_SCREEN_MEMORY_FRACTION = 3 / 8  # Of `memory_bytes`, so that two screens leave memory for other calls.


@dataclass(frozen=True)
class TreeModel:
    runner: DecoderRunner
    get_int8_runner: Callable[[BatchExecutor], DecoderRunner]  # The first call may block for seconds.
    cache: StateCache | None
    noise: Noise
    memory_bytes: int = 0  # The limit on what all sessions together retain between forward passes.

    @property
    def screen_kv_capacity(self) -> int:
        """The positions that a screen's KV cache may retain. On a GPU, recomputing is faster than copying."""
        on_cpu = self.runner.device == "cpu"
        return int(on_cpu * _SCREEN_MEMORY_FRACTION * self.memory_bytes) // self.runner.kv_bytes_per_token

    def estimate_costs(self, shape: Shape) -> CostEstimate:
        return cost.estimate_costs(shape, self.screen_kv_capacity, self.runner.screens_in_int8)

    def estimate_kv_bytes(self, length: int) -> int:
        """Return the size of a tree traversal's KV cache, which covers one input and one chunk."""
        return (length + self.runner.max_chunk_size) * self.runner.kv_bytes_per_token

    def estimate_screen_bytes(self, shape: Shape, positions: int) -> int:
        """Return the size of a screen's sketch states, plus that of its contexts' KV cache if it fits."""
        kv_bytes = (
            min(cost.count_context_positions(shape), positions, self.screen_kv_capacity)
            * self.runner.kv_bytes_per_token
        )
        n_states = shape.n_sides * (shape.n_features + 2) ** 2 // 2 * (1 + shape.continuation_positions)
        return kv_bytes + min(n_states, positions) * self.runner.state_bytes

    def open_session(self, executor: BatchExecutor, keeps_states: bool = False, cache_scope: str = "") -> TreeSession:
        screen_resources = ScreenResources(self.get_int8_runner, self.screen_kv_capacity)
        return TreeSession(self, Evaluation(self.runner, executor), screen_resources, keeps_states, cache_scope)

    def run_merged_queries(self, calls: Sequence[Sequence[Query]]) -> list[BatchOutput[list[QueryResult]]]:
        return run_merged_queries(self.runner, calls)


@dataclass(frozen=True)
class TreeSession:
    """One call's prefix tree."""

    model: TreeModel
    evaluation: Evaluation
    screen_resources: ScreenResources
    keeps_states: bool
    cache_scope: str

    @property
    def noise(self) -> Noise:
        return self.model.noise

    def run_queries(self, queries: Sequence[Query]) -> list[QueryResult]:
        return run_queries(self.evaluation, queries, self.evaluation.retained_states if self.keeps_states else None)

    def score_unmasked(self, prompt: Tokens, objective: Objective) -> UnmaskedScores:
        evaluation = self.evaluation
        end = evaluation.add_path(prompt)[-1:]
        nodes = evaluation.add_continuations(end, objective.continuations)[0]
        scores = evaluation.compute_scores(
            nodes, np.concatenate(objective.continuations), end, 1, evaluation.retained_states
        )
        return extract_unmasked_scores(scores, objective, row=0)

    def create_scorer(self, template: MaskTemplate, objective: Objective) -> TreeScorer:
        # The cache keeps only final states. A continuation of more than one token would need the KV cache too.
        is_cached = self.cache_scope and max(map(len, objective.continuations)) == 1
        cache = ScopedCache(self.model.cache if is_cached else None, self.cache_scope)
        return TreeScorer(self.evaluation, template, objective, cache, self.screen_resources)
