"""The methods that the faithfulness benchmarks compare. Each returns one signed attribution for each of the words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import peers
import skerry
from baselines import Baselines

DEFAULT = "Skerry, default"


@dataclass(frozen=True)
class Case:
    """A prompt's space-separated words, and the token IDs to explain after them."""

    words: list[str]
    target: int
    contrast: int | None = None

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def spans(self) -> list[tuple[int, int]]:
        ends = accumulate(len(word) + 1 for word in self.words)
        return [(end - len(word) - 1, end - 1) for word, end in zip(self.words, ends, strict=True)]

    def explain(self, model: skerry.Model, **options: Any) -> skerry.Explanation:
        contrast = [] if self.contrast is None else [self.contrast]
        request = {"features": self.spans, "target_token_ids": [self.target], "contrast_token_ids": contrast}
        return model.explain(self.text, **request | options)

    def compute_scores(self, baselines: Baselines, texts: Sequence[str]) -> np.ndarray:
        """Return the target's log-probability after each text, minus the contrast's if there is one."""
        if self.contrast is None:
            return baselines.score_texts(texts, self.target)
        return baselines.score_texts(texts, [self.target, self.contrast]) @ [1, -1]

    def create_game(self, baselines: Baselines) -> peers.Game:
        return lambda masks: self.compute_scores(baselines, [" ".join(row) for row in np.where(masks, self.words, "_")])


def create_methods(model: skerry.Model, baselines: Baselines, case: Case) -> dict[str, Callable[[], dict[str, Any]]]:
    """Return the functions to time, by name. Each returns attributions by name; a Skerry call returns three sets."""

    def compute_effects(name: str, **options: Any) -> dict[str, Any]:
        features = case.explain(model, top_k=0, **options).features
        return {
            name: [feature.attribution for feature in features],
            f"{name}, `in_context` only": [feature.in_context for feature in features],
            f"{name}, `alone` only": [feature.alone for feature in features],
        }

    def wrap_peer(
        name: str, method: Callable[..., np.ndarray], *arguments: Any
    ) -> dict[str, Callable[[], dict[str, Any]]]:
        return {name: lambda: {name: method(*arguments)}}

    return {
        DEFAULT: partial(compute_effects, DEFAULT),
        "Skerry, `resamples=4`": partial(compute_effects, "Skerry, `resamples=4`", resamples=4),
        **wrap_peer("Captum ablation", peers.run_captum_ablation, case.create_game(baselines), len(case.words)),
        **wrap_peer(
            "gradient × input", peers.run_gradient_times_input, baselines, case.words, case.target, case.contrast
        ),
        **wrap_peer("SHAP", peers.run_shap_words, partial(case.compute_scores, baselines), case.text),
    }
