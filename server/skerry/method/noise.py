"""The threshold below which a pair may be an int8 model's quantization noise."""

import math

import numpy as np

from skerry.contract import Float64Array, Objective
from skerry.method.sources import Effects, get_single_effects

_MARGIN = 4.0  # In standard errors. A pair is the difference of two effects.


def compute_noise_threshold(objective: Objective, n_tokens: int, values: Float64Array) -> float:
    """Return the magnitude up to which a pair may be noise, if `n_tokens` are scored and the inputs have `values`.

    Errors accumulate over the tokens. A token's log-probability has little error near 0, and so has a probability.
    """
    (target, *contrast), noise = objective.continuations, objective.noise
    scale = math.sqrt(n_tokens)
    if objective.score == "probability":
        scale = min(scale * np.abs(values).max(), 0.25)
    elif objective.score == "log_prob" and not contrast:
        scale *= 1 - math.exp(min(values.min(), 0) / n_tokens)
    # Much of a logit's error is common to the whole vocabulary. It cancels against a contrast of the same length.
    has_common_error = objective.score == "logit" and [len(target)] != [len(tokens) for tokens in contrast]
    return _MARGIN * math.sqrt(2) * scale * (noise.logit if has_common_error else noise.log_prob)


def filter_noisy_pairs(effects: Effects, objective: Objective, scores: Float64Array) -> Effects:
    """Return a part's `effects` without the pairs that may be noise. `scores` are its tokens' unmasked scores."""
    unmasked_value = scores.sum() if objective.is_additive else objective.compute_values(scores[None])[0]
    single_effects = get_single_effects(effects)
    losses = [
        single_effects[group[0]] + single_effects[group[1]] - effect
        for group, effect in effects.items()
        if len(group) == 2
    ]
    threshold = compute_noise_threshold(
        objective, len(scores), unmasked_value - np.array([0, *single_effects.values(), *losses])
    )
    return {group: effect for group, effect in effects.items() if len(group) == 1 or abs(effect) > threshold}
