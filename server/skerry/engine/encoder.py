"""`LanguageModel` for an encoder. Its inputs share no positions, so each runs in full."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from skerry.contract import (
    BatchExecutor,
    BatchOutput,
    CostEstimate,
    Float64Array,
    Masks,
    MaskTemplate,
    Noise,
    Objective,
    Query,
    QueryResult,
    Shape,
    Toggles,
    Tokens,
    UnmaskedScores,
)
from skerry.engine import encoder_cost
from skerry.engine.cache import ScopedCache, StateCache
from skerry.engine.evaluation import InlineExecutor, TokenScores, rebatch_for_head
from skerry.engine.labels import LabelHead
from skerry.engine.packing import Input, InputBuilder, pack_inputs, split_batches
from skerry.engine.queries import answer_queries, split_merged_results
from skerry.engine.runtime import EncoderRunner, Float32Array
from skerry.engine.scorer import extract_unmasked_scores
from skerry.engine.walk import NO_NODES, Nodes


@dataclass(frozen=True)
class EncoderModel:
    runner: EncoderRunner
    get_int8_runner: Callable[[BatchExecutor], EncoderRunner]  # The first call may block for seconds.
    cache: StateCache | None
    noise: Noise

    def estimate_costs(self, shape: Shape) -> CostEstimate:
        return encoder_cost.estimate_costs(shape, self.runner.screens_in_int8)

    def estimate_kv_bytes(self, length: int) -> int:
        return 0

    def estimate_screen_bytes(self, shape: Shape, positions: int) -> int:
        return 0

    def open_session(
        self, executor: BatchExecutor, keeps_states: bool = False, cache_scope: str = ""
    ) -> EncoderSession:
        return EncoderSession(
            self, executor, keeps_states, ScopedCache(self.cache if cache_scope else None, cache_scope)
        )

    def run_merged_queries(self, calls: Sequence[Sequence[Query]]) -> list[BatchOutput[list[QueryResult]]]:
        seen: set[Tokens] = set()
        usages = []
        for queries in calls:
            new_prompts = {query.prompt for query in queries} - seen
            usages.append((sum(map(len, new_prompts)), 0))
            seen |= new_prompts
        return split_merged_results(self.open_session(InlineExecutor()).run_queries, calls, usages)

    def encode_merged(self, batches: list[list[Input]]) -> list[BatchOutput[Float32Array]]:
        """Run the body on several calls' inputs in one pass."""
        (hidden,) = self.runner.run_body(pack_inputs(list(chain.from_iterable(batches)), self.runner.classifier))
        outputs = np.split(hidden, np.cumsum([len(inputs) for inputs in batches[:-1]], dtype=int))
        return [BatchOutput(rows, sum(map(len, inputs)), 0) for rows, inputs in zip(outputs, batches, strict=True)]


class EncoderSession:
    """One call's session. It memoizes the logits of every input by the input's digest."""

    def __init__(self, model: EncoderModel, executor: BatchExecutor, keeps_states: bool, cache: ScopedCache) -> None:
        self._model, self._executor, self._keeps_states, self._cache = model, executor, keeps_states, cache
        self._label_head = LabelHead(model.runner.classifier)
        self._logits: dict[bytes, Float32Array] = {}
        self._attention: dict[bytes, Float32Array] = {}

    @property
    def noise(self) -> Noise:
        return self._model.noise

    def run_queries(self, queries: Sequence[Query]) -> list[QueryResult]:
        inputs = [np.array(query.prompt, np.int32) for query in queries]
        self._prepare_trace(inputs)
        rows = np.arange(len(queries), dtype=np.int32)
        nodes = np.repeat(rows, [len(set(query.continuations)) for query in queries])
        logits = self.compute_logits(inputs)
        return answer_queries(
            queries, self._label_head, lambda tokens, count: self._compute_scores(logits, nodes, tokens, rows, count)
        )

    def score_unmasked(self, prompt: Tokens, objective: Objective) -> UnmaskedScores:
        tokens = np.array(prompt, np.int32)
        self._prepare_trace([tokens])
        return self.score_prompt(tokens, objective)

    def create_scorer(self, template: MaskTemplate, objective: Objective) -> EncoderScorer:
        return EncoderScorer(self, template, objective)

    def compute_logits(self, inputs: Sequence[Input]) -> Float32Array:
        """Return each input's logits. Only inputs that are in neither the session nor the cache are run."""
        keys = list(map(_compute_digest, inputs))
        new_by_key = {key: tokens for key, tokens in zip(keys, inputs, strict=True) if key not in self._logits}
        state_ids, new_inputs = range(len(new_by_key)), list(new_by_key.values())
        with self._cache.open_states("logits", state_ids, np.array(list(new_by_key), "S16")) as cached:
            states = {} if cached is None else cached
            if missing := [state_id for state_id in state_ids if state_id not in states]:
                computed = self._run_inputs(self._model.runner, [new_inputs[state_id] for state_id in missing])
                states.update(zip(missing, computed, strict=True))
        self._logits.update((key, states[state_id]) for state_id, key in enumerate(new_by_key))
        return np.array([self._logits[key] for key in keys])

    def compute_quantized_logits(self, inputs: Sequence[Input]) -> Float32Array:
        """Return each input's logits in the screen's precision.

        They are cached all or none: see `is_batch_invariant`.
        """
        keys, runner = list(map(_compute_digest, inputs)), self._model.get_int8_runner(self._executor)
        distinct = dict(zip(keys, inputs, strict=True))
        namespace = (b"".join(distinct), runner.precision)
        logits = self._cache.get_or_compute(namespace, lambda: self._run_inputs(runner, list(distinct.values())))
        rows = {key: row for row, key in enumerate(distinct)}
        return logits[[rows[key] for key in keys]]

    def compute_attention(self, tokens: Input) -> Float32Array:
        """Return the pooled token's attention to each of `tokens`. Also memoize the input's logits."""
        runner, key = self._model.runner, _compute_digest(tokens)

        def forward() -> Float32Array:
            hidden, attention = runner.run_body(pack_inputs([tokens], runner.classifier), attend=True)
            return np.concatenate([attention[0], runner.compute_logits(hidden)[0]])

        if key not in self._attention:
            outputs = self._cache.get_or_compute(("attention", key), partial(self._executor.run, forward, len(tokens)))
            self._attention[key], logits = np.split(outputs, [len(tokens)])
            self._logits.setdefault(key, logits)
        return self._attention[key]

    def score_labels(self, logits: Float32Array, objective: Objective) -> Float64Array:
        """Return the scores of the objective's labels for each row of `logits`."""
        labels = np.concatenate(objective.continuations)
        nodes = np.arange(len(logits), dtype=np.int32).repeat(len(labels))
        return (
            self._compute_scores(logits, nodes, np.tile(labels, len(logits))).select(objective).reshape(len(logits), -1)
        )

    def score_prompt(self, prompt: Input, objective: Objective) -> UnmaskedScores:
        labels, first_row = np.concatenate(objective.continuations), np.zeros(1, np.int32)
        scores = self._compute_scores(
            self.compute_logits([prompt]), first_row.repeat(len(labels)), labels, first_row, count=1
        )
        return extract_unmasked_scores(scores, objective, row=0)

    def _prepare_trace(self, prompts: Sequence[Input]) -> None:
        """Run each prompt with the attention output, so that a trace need not run it again."""
        for tokens in prompts if self._keeps_states else ():
            self.compute_attention(tokens)

    def _compute_scores(
        self, logits: Float32Array, rows: Nodes, labels: ArrayLike, ranked: Nodes = NO_NODES, count: int = 0
    ) -> TokenScores:
        scores = TokenScores(rows, labels, ranked, count)
        scores.fill(self._label_head, np.arange(len(logits), dtype=np.int32), logits)
        return scores

    def _run_inputs(self, runner: EncoderRunner, inputs: Sequence[Input]) -> Float32Array:
        def run_batches() -> Iterator[tuple[Nodes, Float32Array]]:
            for rows in split_batches(inputs, partial(runner.get_chunk_size, self._executor)):
                batch = [inputs[row] for row in rows]
                positions = sum(map(len, batch))
                if len(batch) == len(inputs) and runner.is_batch_invariant:
                    hidden = self._executor.run_merged(self._model.encode_merged, batch, positions)
                else:
                    (hidden,) = self._executor.run(
                        partial(runner.run_body, pack_inputs(batch, runner.classifier)), positions
                    )
                yield rows.astype(np.int32), hidden

        logits = np.empty((len(inputs), runner.vocab_size), np.float32)
        for rows, hidden in rebatch_for_head(run_batches(), len(inputs)):
            logits[rows] = self._executor.run(partial(runner.compute_logits, hidden))
        return logits


class EncoderScorer:
    estimates_tokens_exactly: ClassVar[bool] = True

    def __init__(self, session: EncoderSession, template: MaskTemplate, objective: Objective) -> None:
        self._session, self._template, self._objective = session, template, objective
        self._input_builder = InputBuilder(template)
        self._all_kept: Masks = np.ones((1, len(template.kept)), bool)
        (self._prompt,) = self._input_builder.build_inputs(self._all_kept)

    @property
    def unmasked(self) -> UnmaskedScores:
        return self._session.score_prompt(self._prompt, self._objective)

    def score_masks(self, masks: Masks) -> Float64Array:
        return self._session.score_labels(
            self._session.compute_logits(self._input_builder.build_inputs(masks)), self._objective
        )

    def estimate_toggles(self, contexts: Masks, toggles: Toggles) -> Float64Array:
        """Estimate the toggles in int8. The contexts run in int8 too, which cancels the shared quantization error."""
        toggled = contexts[toggles[:, 0]]
        toggled[np.arange(len(toggles)), toggles[:, 1]] ^= True
        logits = self._session.compute_quantized_logits(
            self._input_builder.build_inputs(np.vstack([toggled, contexts]))
        )
        after, before = np.split(
            self._objective.compute_values(self._session.score_labels(logits, self._objective)), [len(toggles)]
        )
        changes: Float64Array = after - before[toggles[:, 0]]
        return changes

    def compute_attention(self) -> Float64Array:
        template = self._template
        lengths = [len(piece) for pieces in zip(template.kept, template.gaps, strict=True) for piece in pieces]
        edges = np.cumsum([len(template.prefix), *lengths])[:-1]
        totals = np.concatenate([[0], np.cumsum(self._session.compute_attention(self._prompt), dtype=np.float64)])
        by_feature: Float64Array = totals[edges[1::2]] - totals[edges[::2]]
        return np.tile(by_feature, (len(self._objective.continuations), 1))

    def estimate_tokens(self, groups: Sequence[Sequence[int]], tokens: Sequence[Sequence[int]]) -> Float64Array:
        """Score each group's ablation exactly."""
        masks = self._all_kept.repeat(len(groups), axis=0)
        for mask, group in zip(masks, groups, strict=True):
            mask[list(group)] = False
        return np.concatenate(
            [row[list(indices)] for row, indices in zip(self.score_masks(masks), tokens, strict=True)]
        )


def _compute_digest(tokens: Input) -> bytes:
    return hashlib.blake2b(tokens.data, digest_size=16).digest()
