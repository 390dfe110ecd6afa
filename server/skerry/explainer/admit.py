"""The admit stage: rejects a request that exceeds a limit, and bounds the positions of any other."""

from dataclasses import replace

from skerry.contract import Shape
from skerry.errors import check_limit
from skerry.explainer.backend import Backend
from skerry.explainer.parse import ParsedRequest
from skerry.explainer.plan import MAX_FOCUS_WORDS, Planner
from skerry.requests import ExplainRequest
from skerry.scheduling.resources import ResourceRequest
from skerry.text.features import FeatureSpan

_PASSES_PER_SAMPLE = 4  # Each sample of `resamples` is scored separately, in several stages.


def request_resources(
    backend: Backend, request: ExplainRequest, parsed: ParsedRequest, units: list[FeatureSpan]
) -> ResourceRequest:
    check_limit("max_positions", "WORK_LIMIT", request.max_positions or 0, backend.info.position_limit, "positions")
    planner = Planner(backend, request, parsed.overhead_positions)
    plan = planner.make_plan(parsed.get_shape(units))
    if planner.needs_trace(plan):
        planner.check_trace(plan)
    else:
        planner.check_plan(plan)
    positions = _bound_positions(planner, parsed, plan.shape)
    length = min(plan.shape.max_length, backend.info.context_tokens)
    small_passes = count_decode_steps(backend, parsed, length) + (plan.shape.sample_count - 1) * _PASSES_PER_SAMPLE
    screen_bytes = backend.model.estimate_screen_bytes(plan.shape, positions) if request.screen else 0
    return ResourceRequest(positions, length, small_passes, 0, backend.model.estimate_kv_bytes(length), screen_bytes)


def count_decode_steps(backend: Backend, parsed: ParsedRequest, input_length: int) -> int:
    """Count the passes that generating an answer may take, or reject it if they cost more than the position limit."""
    n_steps = parsed.generator.max_new_tokens - 1 if parsed.generator else 0  # The prompt's pass gives the first token.
    step_cost, limit = ResourceRequest(0, input_length, small_passes=1).cost, backend.info.position_limit
    advice = f"try max_new_tokens={limit // step_cost + 1}"
    check_limit("max_new_tokens", "WORK_LIMIT", n_steps * step_cost, limit, "positions' worth of generation", advice)
    return n_steps


def _bound_positions(planner: Planner, parsed: ParsedRequest, shape: Shape) -> int:
    """Bound the positions for any target length, which decides whether all units fit the budget."""
    request, (target, *contrast) = planner.request, shape.continuations
    target += parsed.generator.max_extra_tokens if parsed.generator else 0
    longest = planner.make_plan(replace(shape, continuations=(target, *contrast)))
    bound = longest.with_extras(request).positions + planner.overhead
    if not planner.needs_trace(longest):
        return bound
    traced = planner.divide_budget(longest)[0].total
    if planner.request_budget:
        return traced if request.quick else planner.request_budget
    n_extra_groups = MAX_FOCUS_WORDS * request.levels
    n_extra_groups += MAX_FOCUS_WORDS**2 // 2 * (longest.top_k == 0 and (request.levels or request.all_pairs))
    mask_positions = longest.shape.max_length + longest.shape.continuation_positions + 1
    traced += n_extra_groups * 2 * shape.sample_count * mask_positions
    if planner.needs_trace(planner.make_plan(replace(shape, continuations=parsed.min_lengths))):
        return traced
    return max(traced, bound - longest.search.positions + planner.budget + target)
