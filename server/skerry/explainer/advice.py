"""Computes the advice for an Explain request that exceeds a work limit: the option changes that would be admitted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from skerry.call import Call
from skerry.errors import InvalidRequest
from skerry.explainer.admit import request_resources
from skerry.explainer.backend import Backend
from skerry.explainer.parse import ParsedRequest
from skerry.explainer.plan import Planner
from skerry.requests import ExplainRequest
from skerry.text.features import FeatureSpan

_NO_EXTRAS: dict[str, Any] = {"levels": False, "all_pairs": False}
_GRANULARITIES = "token", "word", "sentence", "line", "paragraph", "auto"  # Each may be cheaper than those before it.


@contextmanager
def add_advice(
    backend: Backend, request: ExplainRequest, parsed: ParsedRequest, units: list[FeatureSpan]
) -> Iterator[None]:
    """Add to a work limit error the option changes that succeed. They are combined only if no single one does."""
    # Tokenizing and splitting are slow, so each is done once for each value of the options that it depends on.
    by_options, by_granularity = {(request.screen, request.resamples): parsed}, {request.granularity: units}

    def succeeds(change: dict[str, Any]) -> bool:
        try:
            changed = replace(request, **change)
            if (key := (changed.screen, changed.resamples)) not in by_options:
                by_options[key] = backend.parser.parse_explain(changed, Call())
            if changed.granularity not in by_granularity:
                by_granularity[changed.granularity] = by_options[key].split_units(changed)
            parsed, new_units = by_options[key], by_granularity[changed.granularity]
            backend.queue.check_memory(request_resources(backend, changed, parsed, new_units))
        except InvalidRequest:
            return False
        planner = Planner(backend, changed, parsed.overhead_positions)
        has_extras = changed.levels or changed.all_pairs  # In a focus, their cost is known only after the trace.
        return not (has_extras and planner.needs_trace(planner.make_plan(parsed.get_shape(new_units))))

    try:
        yield
    except InvalidRequest as error:
        if error.reason != "WORK_LIMIT" or error.field == "max_new_tokens":
            raise
        one_sample, advice = {"resamples": request.resamples and 1}, "shorten the prompt or the target"
        changes = [_NO_EXTRAS, {"max_positions": error.amount}, {"max_positions": None}, {"top_k": 0}, {"screen": True}]
        changes += [{"sides": "in_context"}, one_sample, {"quick": True, "screen": False, **_NO_EXTRAS}]
        changes += [{"granularity": name} for name in _GRANULARITIES[_GRANULARITIES.index(request.granularity) + 1 :]]
        for base in ({}, _NO_EXTRAS, _NO_EXTRAS | one_sample | {"max_positions": None}):
            combined = [{k: v for k, v in (base | each).items() if v != getattr(request, k)} for each in changes]
            by_text = {" and ".join(f"{k}={v!r}" for k, v in each.items()): each for each in combined if each}
            if texts := [text for text, change in by_text.items() if succeeds(change)]:
                advice = "try one of: " + ", ".join(texts)
                break
        raise InvalidRequest(f"{error}; {advice}", error.field, error.reason, error.amount, error.limit) from None
