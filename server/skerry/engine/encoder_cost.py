"""Counts the positions that an encoder computes, from a shape alone. Each mask costs its whole input."""

import numpy as np

from skerry.contract import CostEstimate, Shape, TraceCost
from skerry.engine.cost import INT8_TIME_RATIO

_QUICK_PASSES, _FOCUS_PASSES = 24, 59  # The default budgets of a trace, in passes of the prompt.
_SHORT_FOCUS_PASSES, _SHORT_FOCUS_BUDGET = 150, 8_000  # A short text gets more, so that its trace covers every word.


def estimate_costs(shape: Shape, screens_in_int8: bool) -> CostEstimate:
    length, samples, growth = shape.prompt_length, shape.sample_count, np.maximum(shape.masked - shape.kept, 0)
    max_length = length + int(growth.sum())
    masked_length = max(int(shape.prefix_length + shape.masked.sum() + shape.gaps.sum()), 1)
    focus_budget = max(_FOCUS_PASSES * length, min(_SHORT_FOCUS_PASSES * length, _SHORT_FOCUS_BUDGET))
    pairs = samples * _count_tokens(shape, masked_length, with_pairs=True)
    return CostEstimate(
        shared=0,
        singles=samples * _count_tokens(shape, masked_length, with_pairs=False),
        pairs=pairs,
        group=samples * (length + masked_length if shape.n_sides == 2 else max_length),
        per_toggle=np.full((shape.n_sides, shape.n_features), samples * max_length),
        trace=TraceCost(growth, length, length, _QUICK_PASSES * length, focus_budget),
        pair_estimates=pairs,
        estimate_time=INT8_TIME_RATIO if screens_in_int8 else 1.0,
        estimates_are_untruncated=True,
        keeps_contexts=True,
    )


def _count_tokens(shape: Shape, masked_length: int, with_pairs: bool) -> int:
    """Count the tokens of all masks that toggle at most one feature, or two `with_pairs`."""
    n_features, length = shape.n_features, shape.prompt_length
    n_groups = 1 + n_features + with_pairs * n_features * (n_features - 1) // 2
    if shape.n_sides == 2:  # Each mask has its complement, and with few features the two sides share masks.
        return min(n_groups, 1 << (n_features - 1)) * (length + masked_length)
    return n_groups * length + (n_features if with_pairs else 1) * (masked_length - length)
