"""Archipelago on a user-supplied function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from skerry.contract import Float64Array, Masks
from skerry.errors import check_limit, make_field_error
from skerry.method import archipelago
from skerry.method.game import Game
from skerry.options import Count, Positive, parse_options
from skerry.results import Feature, Interactions, Sides

_MAX_FEATURES_WITH_PAIRS = 2_048
_MAX_FEATURES = 65_536
_MAX_SCORE = 1e150


@dataclass(frozen=True)
class _Arguments:
    n_features: Positive
    batch_size: Positive = 256
    top_k: Count | None = None
    sides: Sides = "both"
    labels: tuple[str, ...] | None = None


def explain_function(
    v: Callable[[Masks], object],
    n_features: int,
    *,
    top_k: int | None = None,
    sides: Sides = "both",
    batch_size: int = 256,
    levels: bool = False,
    labels: Sequence[str] | None = None,
) -> Interactions:
    """Explain any model: `v` maps a bool array (at most `batch_size` masks, `n_features`) to one score a mask.

    True keeps a feature. Detection asks for p² + p + 2 masks, or 2p + 2 with `top_k=0`, and each island of three or
    more features for two more. `sides="in_context"` halves all of that, and leaves `alone` out. `labels` name the
    features in the result and its pictures; the default is their indices.
    """
    options = {"top_k": top_k, "sides": sides, "batch_size": batch_size, "labels": labels}
    arguments = parse_options(_Arguments, {"n_features": n_features or 0, **options})
    top_k = archipelago.resolve_top_k(arguments.top_k, arguments.n_features)
    needs_pairs = top_k > 0 or levels
    limit = _MAX_FEATURES_WITH_PAIRS if needs_pairs else _MAX_FEATURES
    check_limit("n_features", "WORK_LIMIT", arguments.n_features, limit, "features", "group them")
    names = [str(index) for index in range(arguments.n_features)] if arguments.labels is None else arguments.labels
    if len(names) != arguments.n_features:
        raise make_field_error("labels", f"got {len(names)} labels for n_features={arguments.n_features}")

    def score_in_batches(masks: Masks) -> Float64Array:
        batches = np.split(masks, range(arguments.batch_size, len(masks), arguments.batch_size))
        return np.concatenate([_validate_scores(v(batch), len(batch)) for batch in batches])

    candidates = archipelago.list_all_pairs(arguments.n_features) if needs_pairs else []
    return archipelago.explain(
        Game(score_in_batches, arguments.n_features, arguments.sides),
        " ".join(names),
        _build_features(names),
        candidates,
        top_k,
        levels,
    )


def _build_features(names: Sequence[str]) -> list[Feature]:
    """Build features whose offsets are those of `names` joined by spaces."""
    features, start = [], 0
    for index, name in enumerate(names):
        features.append(Feature(name, start, start + len(name), index, index + 1))
        start += len(name) + 1
    return features


def _validate_scores(returned: object, n_masks: int) -> Float64Array:
    try:
        scores = np.array(_to_builtin(returned), np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise make_field_error("v", f"returned something other than numbers ({error})") from error
    if scores.shape not in [(n_masks,), (n_masks, 1)]:
        raise make_field_error(
            "v", f"returned scores of shape {scores.shape} for {n_masks} masks; expected ({n_masks},)"
        )
    if not np.isfinite(scores).all():
        raise make_field_error("v", f"returned {'NaN' if np.isnan(scores).any() else 'an infinite score'}")
    if np.abs(scores).max() > _MAX_SCORE:
        raise make_field_error(
            "v", f"returned a score beyond ±{_MAX_SCORE:g}, whose square would overflow; scale it down"
        )
    return scores.ravel()


def _to_builtin(scores: object) -> object:
    """Convert tensors to lists. Unlike NumPy, `tolist` accepts tensors in bfloat16, with a gradient, or on a GPU."""
    if isinstance(scores, list | tuple):
        return [_to_builtin(score) for score in scores]
    return scores.tolist() if hasattr(scores, "tolist") else scores
