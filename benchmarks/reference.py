"""Exact scores of masked prompts, the ground truth for the trace. They are slow to compute, so are cached on disk."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corpus import Options
from skerry.call import Call
from skerry.contract import Tokens
from skerry.engine.evaluation import Evaluation
from skerry.explainer.local import LocalModel
from skerry.options import parse_options
from skerry.requests import ExplainRequest

_INPUTS_PER_COMMIT = 100


class Input(NamedTuple):
    prompt: Tokens
    answer: Tokens


class Case:
    """An Explain request with a target: its tokens and units, as Skerry parses them, and its masked inputs."""

    def __init__(self, model: LocalModel, options: Options) -> None:
        request = parse_options(ExplainRequest, options)
        parsed = model.backend.parser.parse_explain(request, Call())
        self.prompt, self.answer = parsed.prompt, parsed.continuations[0].as_typed
        self.units = parsed.split_units(request)
        (self._template,) = parsed.masking.build_templates(self.prompt.tokens, self.units)

    def build_input(self, masked: Collection[int] = ()) -> Input:
        prefix, baselines, kept, gaps, *_ = self._template
        pieces = ((baselines if unit in masked else kept)[unit] + gaps[unit] for unit in range(len(self.units)))
        return Input(tuple(chain(prefix, *pieces)), self.answer)

    def build_leave_one_out_inputs(self) -> list[Input]:
        """Return the unmasked input, followed by one input per unit with that unit masked."""
        return [self.build_input(), *(self.build_input([unit]) for unit in range(len(self.units)))]

    def find_unit(self, offset: int) -> int:
        """Return the index of the first unit that ends after code point `offset` of the prompt."""
        return next(index for index, unit in enumerate(self.units) if unit.end > offset)


class Reference:
    """A disk cache of one model's exact scores and other slow results. Several processes may share `directory`."""

    def __init__(self, model: LocalModel, directory: Path) -> None:
        self.model = model
        directory.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(directory / "references.sqlite", timeout=60)
        self._database.execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, value TEXT)")

    def get_or_compute(self, key: object, compute: Callable[[], Any]) -> Any:
        """Return `compute()` after a JSON round trip. `key` must include all that it depends on, except the model."""
        if self._get(key) is None:
            self._put([key], [compute()])
        return self._get(key)

    def compute_log_probs(self, inputs: Sequence[Input]) -> list[np.ndarray]:
        """Return the per-token log-probabilities of each input's answer. Cache misses share one prefix tree."""
        missing = sorted({item for item in inputs if self._get(item) is None})
        evaluation = Evaluation(self.model.backend.runner)
        for offset in range(0, len(missing), _INPUTS_PER_COMMIT):
            batch = missing[offset : offset + _INPUTS_PER_COMMIT]
            nodes = [
                evaluation.add_continuations(evaluation.add_path(prompt)[-1:], [answer])[0] for prompt, answer in batch
            ]
            scores = evaluation.compute_scores(np.concatenate(nodes), np.concatenate([item.answer for item in batch]))
            by_input = np.split(scores.log_probs, np.cumsum([len(item.answer) for item in batch[:-1]]))
            self._put(batch, [log_probs.tolist() for log_probs in by_input])
        return [np.array(self._get(item)) for item in inputs]

    def compute_effects(self, case: Case) -> np.ndarray:
        """Return the drop in each answer token's log-probability when each unit is masked, shape (units, tokens)."""
        unmasked, *masked = self.compute_log_probs(case.build_leave_one_out_inputs())
        return unmasked - np.array(masked)

    def _hash_key(self, key: object) -> str:
        return hashlib.sha256(json.dumps([self.model.info().model, key]).encode()).hexdigest()

    def _get(self, key: object) -> Any:
        row = self._database.execute("SELECT value FROM cache WHERE key = ?", [self._hash_key(key)]).fetchone()
        return row and json.loads(row[0])

    def _put(self, keys: Sequence[object], values: Sequence[object]) -> None:
        rows = zip(map(self._hash_key, keys), map(json.dumps, values), strict=True)
        with self._database:
            self._database.executemany("REPLACE INTO cache VALUES (?, ?)", rows)
