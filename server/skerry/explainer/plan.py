"""Plans an Explain call: what explaining some features costs, and how the request's budget is divided."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skerry.contract import N_SIDES, CostEstimate, Shape
from skerry.errors import check_limit
from skerry.explainer.backend import Backend
from skerry.method import archipelago
from skerry.method.search import Search, choose_search
from skerry.requests import ExplainRequest
from skerry.settings import DEFAULT_MAX_POSITIONS

MAX_FOCUS_WORDS = 12

_SHORT_TARGET_TOKENS = 8  # Up to this target length, a focus gives half of its budget to the trace.
# A focus's default budget for one sample is interpolated between these two target lengths.
_TARGET_POSITIONS = 0, 24
_MIN_FOCUS_BUDGET = 3_500, 6_000
_FOCUS_BUDGET_PER_PROMPT_TOKEN = 12, 18


class Plan(NamedTuple):
    """How features of one shape are explained."""

    shape: Shape
    costs: CostEstimate
    top_k: int
    search: Search
    levels: bool = False

    def with_extras(self, request: ExplainRequest) -> Plan:
        """Add the request's `levels` and `all_pairs`. Both need every pair."""
        if not (request.levels or request.all_pairs):
            return self
        return self._replace(search=Search("all", self.costs.pairs), levels=request.levels)

    @property
    def positions(self) -> int:
        """An upper bound. Each island of three or more features adds a group, and so does a screen."""
        n_features = self.shape.n_features
        n_large_islands = max(n_features - 2, 0) if self.levels else min(self.top_k // 2, n_features // 3)
        return self.search.positions + (n_large_islands + (self.search.kind == "screened")) * self.costs.group


class TraceBudget(NamedTuple):
    total: int  # For the whole call.
    ablations: int  # For the trace's ablations, in each sample.
    overhead: int  # The planner's, and the target's own positions, which may have run before the trace.


@dataclass(frozen=True)
class Planner:
    """Applies one request's budget. `overhead` counts the positions that the call spends outside its plan."""

    backend: Backend
    request: ExplainRequest
    overhead: int

    @property
    def is_budgeted(self) -> bool:
        """Whether a budget selects the features. Otherwise all units are explained, or the request is rejected."""
        return self.request.quick or (self.request.granularity == "auto" and not self.request.features)

    @property
    def request_budget(self) -> int | None:
        """The request's `max_positions`, where it applies. Unlike a default budget, it bounds all positions."""
        return self.request.max_positions if self.is_budgeted else None

    @property
    def limit(self) -> int:
        return self.request_budget or self.backend.settings.position_limit

    @property
    def budget(self) -> int:
        """The maximum positions for explaining all units."""
        if self.request_budget or not self.is_budgeted:
            return self.limit
        per_sample = self.backend.settings.max_positions or DEFAULT_MAX_POSITIONS
        return min((self.request.resamples or 1) * per_sample, self.limit)

    def make_plan(self, shape: Shape) -> Plan:
        """Plan without `levels` and `all_pairs`, so that they change no choice of words. It may exceed the budget."""
        shape = replace(shape, n_sides=N_SIDES[self.request.sides])
        costs = self.backend.model.estimate_costs(shape)
        top_k = archipelago.resolve_top_k(self.request.top_k, shape.n_features)
        return Plan(shape, costs, top_k, choose_search(costs, top_k, self.request.screen, self.budget))

    def needs_trace(self, all_units: Plan) -> bool:
        return self.request.quick or (self.is_budgeted and self._count_positions(all_units) > self.budget)

    def check_plan(self, plan: Plan) -> None:
        """Reject a plan that exceeds a limit, and name the option that is responsible."""
        request, unit = self.request, f"positions for {plan.shape.n_features} features"
        self.backend.parser.limits.check_masked_context(plan.shape.max_length)
        field = "features" if request.features else "granularity"
        check_limit(field, "WORK_LIMIT", self._count_positions(plan), self.limit, unit)
        field = "levels" if request.levels else "all_pairs"
        check_limit(field, "WORK_LIMIT", self._count_positions(plan.with_extras(request)), self.limit, unit)

    def divide_budget(self, all_units: Plan) -> tuple[TraceBudget, int]:
        """Divide a traced call's budget. Also return the minimum total, for one ablation and a focus's first word."""
        shape, shared, cost = all_units.shape, all_units.costs.shared, all_units.costs.trace
        samples, n_tokens = shape.sample_count, sum(shape.continuations)
        unmasked = shape.prompt_length + shape.continuation_positions
        max_total = self.budget if self.backend.settings.max_positions else self.limit
        overhead = self.overhead + 1 + shape.continuation_positions
        one_ablation = cost.per_ablation + int(cost.per_feature.max()) + n_tokens
        ablations = max(_get_ablation_budget(n_tokens) - self.overhead, one_ablation)
        if self.request.quick:
            reserved, ablations = overhead + unmasked, max(ablations, cost.min_quick_budget)
            total = min(reserved + samples * ablations, max_total)
        else:
            one_word = shared + samples * (2 * (unmasked - min(shape.prefix_length, shared)) + shape.max_growth)
            reserved, default = overhead + one_word, samples * max(_get_focus_budget(shape), cost.min_focus_budget)
            total = self.request_budget or min(max(default, reserved + samples * one_ablation), max_total)
            half = (total - unmasked) // (2 * samples)
            ablations = max(ablations, half * _SHORT_TARGET_TOKENS // max(n_tokens, _SHORT_TARGET_TOKENS))
        budget = TraceBudget(total, min(ablations, (total - reserved) // samples), overhead)
        return budget, reserved + samples * one_ablation

    def check_trace(self, all_units: Plan) -> TraceBudget:
        """Return a traced call's budget, or reject a call that cannot afford one word."""
        shape, (budget, min_total) = all_units.shape, self.divide_budget(all_units)
        length = shape.prompt_length + shape.max_growth + shape.continuation_length
        self.backend.parser.limits.check_masked_context(length)
        check_limit("max_positions", "WORK_LIMIT", min_total, budget.total, "positions to explain one feature")
        return budget

    def _count_positions(self, plan: Plan) -> int:
        """Count what a budget or limit applies to. Only the request's own also counts the islands and the overhead."""
        return plan.positions + self.overhead if self.request_budget else plan.search.positions


def _get_ablation_budget(n_target_tokens: int) -> int:
    return min(190 + 38 * n_target_tokens, 350 + 12 * n_target_tokens)  # A long target's parts share candidates.


def _get_focus_budget(shape: Shape) -> int:
    budgets = np.maximum(_MIN_FOCUS_BUDGET, np.multiply(_FOCUS_BUDGET_PER_PROMPT_TOKEN, shape.prompt_length))
    return int(np.interp(shape.continuation_positions, _TARGET_POSITIONS, budgets))
