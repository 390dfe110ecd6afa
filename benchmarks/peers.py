"""Other libraries' explanations of GPT-2. Each gets batched float32 PyTorch with the head on the last position."""

from collections.abc import Callable
from itertools import chain

import numpy as np
import shap
import shapiq
import torch
from captum.attr import FeatureAblation, ShapleyValueSampling

from baselines import Baselines

Game = Callable[[np.ndarray], np.ndarray]  # Masks to scores.


def _run_captum(method: type, game: Game, n_features: int) -> np.ndarray:
    explainer = method(lambda masks: torch.from_numpy(game(masks.numpy() > 0.5)))
    return explainer.attribute(torch.ones(1, n_features), baselines=0, perturbations_per_eval=n_features)[0].numpy()


def run_captum_ablation(game: Game, n_features: int) -> np.ndarray:
    return _run_captum(FeatureAblation, game, n_features)


def run_captum_shapley(game: Game, n_features: int) -> np.ndarray:
    """Run Captum's Shapley value sampling with its default of 25 permutations."""
    return _run_captum(ShapleyValueSampling, game, n_features)


def run_shapiq_pairs(game: Game, n_features: int) -> shapiq.InteractionValues:
    """Run KernelSHAP-IQ with as many masks as Archipelago's detection."""
    approximator = shapiq.KernelSHAPIQ(n_features, max_order=2, index="k-SII", random_state=0)
    return approximator.approximate(n_features**2 + n_features + 2, game)


def rank_shapiq_pairs(game: Game, n_features: int, budget: int) -> list[tuple[int, ...]]:
    """Rank pairs by SVARM-IQ, strongest first. With fewer masks than pairs, shapiq's regressions return noise."""
    approximator = shapiq.SVARMIQ(n_features, max_order=2, index="k-SII", random_state=0)
    values = approximator.approximate(budget, game).get_n_order(2).dict_values
    return sorted(values, key=lambda pair: -abs(values[pair]))


def run_proxy_spex(game: Game, n_features: int, budget: int) -> np.ndarray:
    """Return each feature's first-order value from a second-order ProxySPEX fit."""
    values = shapiq.ProxySPEX(n=n_features, max_order=2, random_state=0).approximate(budget, game)
    return np.array([values[(feature,)] for feature in range(n_features)])


def run_gradient_times_input(baselines: Baselines, words: list[str], target: int, contrast: int | None) -> np.ndarray:
    """Return gradient times input of the score that the other methods explain, summed over each word's tokens."""
    model = baselines.float32.model
    by_word = [baselines.tokenizer.encode(" " + word if index else word) for index, word in enumerate(words)]
    embeddings = model.transformer.wte(torch.tensor([list(chain(*by_word))])).requires_grad_()
    log_probs = model.lm_head(model.transformer(inputs_embeds=embeddings).last_hidden_state[0, -1]).log_softmax(0)
    (log_probs[target] - (0 if contrast is None else log_probs[contrast])).backward()
    by_token = (embeddings.grad * embeddings.detach())[0].sum(1)
    return np.array([float(part.sum()) for part in by_token.split(list(map(len, by_word)))])


def run_shap_tokens(baselines: Baselines, text: str, target: int) -> np.ndarray:
    return _run_shap(lambda texts: baselines.score_texts(texts, target), text, baselines.tokenizer)


def run_shap_words(score_texts: Callable[[list[str]], np.ndarray], text: str) -> np.ndarray:
    return _run_shap(score_texts, text, r"\s+")


def _run_shap(score_texts: Callable[[list[str]], np.ndarray], text: str, splitter: object) -> np.ndarray:
    """Run SHAP with its defaults: the partition explainer, at most 500 inputs, and "..." as the mask token."""
    masker = shap.maskers.Text(splitter, mask_token="...", collapse_mask_token=True)
    explainer = shap.Explainer(lambda texts: score_texts([str(masked_text).rstrip() for masked_text in texts]), masker)
    return explainer([text], silent=True, batch_size=64).values[0]
