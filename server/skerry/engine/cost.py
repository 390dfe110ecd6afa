"""Counts the positions that the prefix tree and the sketches compute, from a shape alone."""

from dataclasses import replace

import numpy as np

from skerry.contract import CostEstimate, Lengths, Shape, TraceCost
from skerry.engine import sketch

INT8_TIME_RATIO = 0.6  # The time of a position, relative to float32, without VNNI.


def estimate_costs(shape: Shape, kv_capacity: int = 0, screens_in_int8: bool = True) -> CostEstimate:
    """`kv_capacity` is the number of positions whose KV cache a screen may retain."""
    # With a deleted feature, an input may be the prefix itself or a lone start token, which is one more node.
    shared, samples = shape.prefix_length + (not shape.masked.all()), shape.sample_count
    sketches_first_position = shape.prefix_length + shape.masked[0] + shape.gaps[0] == 0  # int8 cannot compute it.
    is_untruncated = sketch.is_untruncated(shape.gaps[-1])
    return CostEstimate(
        shared=shared,
        singles=shared + samples * _count_tree_nodes(shape, with_pairs=False),
        pairs=shared + samples * _count_tree_nodes(shape, with_pairs=True),
        group=samples * _count_group_nodes(shape),
        per_toggle=samples * _count_toggle_nodes(shape, is_untruncated=True),
        trace=TraceCost(shape.masked + sketch.get_trace_windows(_count_following_tokens(shape.kept, shape.gaps))),
        pair_estimates=samples * (shared + _count_sketch_nodes(shape, is_untruncated)),  # They rerun the prefix.
        estimate_time=INT8_TIME_RATIO if screens_in_int8 and not sketches_first_position else 1.0,
        estimates_are_untruncated=is_untruncated,
        keeps_contexts=count_context_positions(shape) <= kv_capacity,
    )


def count_context_positions(shape: Shape) -> int:
    """Return an upper bound on the nodes of a screen's contexts in all samples, without their continuations."""
    n_nodes = _count_tree_nodes(replace(shape, continuations=(1,)), with_pairs=False)
    return shape.sample_count * (shape.prefix_length + 1 + n_nodes)


def _count_tree_nodes(shape: Shape, with_pairs: bool) -> int:
    """Count the nodes after the prefix for all masks that toggle at most one feature, or two `with_pairs`."""
    depth = np.arange(1, shape.n_features + 1)
    # Of the distinct masks of the first `depth` features, the number that mask the last one and that keep it.
    masking, keeping = (depth, 1 + depth * (depth - 1) // 2) if with_pairs else (np.ones_like(depth), depth)
    if shape.n_sides == 2:
        masking = keeping = np.minimum(masking + keeping, 2 ** np.minimum(depth - 1, 62))
    n_nodes = masking @ (shape.masked + shape.gaps) + keeping @ (shape.kept + shape.gaps)
    return int(n_nodes + (masking[-1] + keeping[-1]) * shape.continuation_positions)


def _count_group_nodes(shape: Shape) -> int:
    """Count the nodes after the prefix for one group's masks, with their continuations."""
    lengths = shape.masked + shape.kept if shape.n_sides == 2 else np.maximum(shape.masked, shape.kept)
    reruns = not shape.masked.all()  # An input that is a prefix of another reruns its last node.
    return int(lengths.sum() + shape.n_sides * (shape.gaps.sum() + reruns + shape.continuation_positions))


def _count_toggle_nodes(shape: Shape, is_untruncated: bool) -> Lengths:
    """Count, for each side and feature, the nodes of a sketch that toggles that feature and no later one."""
    counts, sides = [], [(True, shape.kept, shape.masked), (False, shape.masked, shape.kept)]
    for is_kept, toggled, untoggled in sides[-shape.n_sides :]:
        following = _count_following_tokens(untoggled, shape.gaps)
        if not is_untruncated:
            following = np.minimum(following, sketch.get_screen_sizes(is_kept, following).sum(axis=1))
        counts.append(np.maximum(toggled + following, 1) + shape.continuation_positions)
    return np.array(counts)


def _count_sketch_nodes(shape: Shape, is_untruncated: bool) -> int:
    """Return an upper bound on the nodes of the sketches that estimate all pairs, without their contexts."""
    n_contexts = np.arange(2, shape.n_features + 1)  # Feature j is toggled in the base and after each earlier feature.
    toggled = int((_count_toggle_nodes(shape, is_untruncated)[:, 1:] @ n_contexts).sum())
    untoggled = shape.n_sides * (shape.n_features + 1) * (sketch.UNTOGGLED_TAIL + shape.continuation_positions)
    return toggled + (0 if is_untruncated else untoggled)


def _count_following_tokens(features: Lengths, gaps: Lengths) -> Lengths:
    return np.subtract(np.cumsum((features + gaps)[::-1])[::-1], features, dtype=np.int64)
