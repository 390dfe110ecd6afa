"""The stage that chooses features: all units if they fit the budget, and otherwise those that the trace finds."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from skerry.contract import UnmaskedScores
from skerry.explainer.context import ExplainContext
from skerry.explainer.plan import MAX_FOCUS_WORDS, Plan, Planner, TraceBudget
from skerry.method import sources, trace
from skerry.method.game import Group
from skerry.method.samples import SampleScorer


class Trace(NamedTuple):
    table: sources.Table  # Of estimates.
    unmasked: UnmaskedScores
    positions: int  # An upper bound on the positions that a plan does not count.
    is_exact: bool


class Choice(NamedTuple):
    units: list[int]  # The units that become features. With `quick` there are none, and no plan.
    plan: Plan | None
    positions: int  # An upper bound for the whole call.
    trace: Trace | None


def choose_features(context: ExplainContext) -> Choice:
    request, spans, context_tokens = context.request, context.units, context.backend.info.context_tokens
    planner = Planner(context.backend, request, context.text.overhead_positions)
    chosen, plan, traced = list(range(len(spans))), planner.make_plan(context.compute_shape(spans)), None
    if planner.needs_trace(plan):
        budget = planner.check_trace(plan)
        traced = _run_trace(context, plan, budget, context_tokens)
        if request.quick:
            return Choice([], None, budget.total, traced)
        chosen, overhead, reused = [], traced.positions, plan.shape.sample_count * plan.costs.trace.reused_per_feature
        for unit in _rank_words(context, traced.table):
            units = sorted([*chosen, unit])
            trial = planner.make_plan(context.compute_shape([spans[each] for each in units]))
            fits = trial.positions + overhead - reused <= budget.total and trial.shape.max_length <= context_tokens
            if fits or not chosen:
                chosen, plan, overhead = units, trial, overhead - reused
        planner = replace(planner, overhead=overhead)
    planner.check_plan(plan)
    plan = plan.with_extras(request)
    return Choice(chosen, plan, plan.positions + planner.overhead, traced)


def _run_trace(context: ExplainContext, all_units: Plan, budget: TraceBudget, context_tokens: int) -> Trace:
    shape, cost, parts = all_units.shape, all_units.costs.trace, context.parts
    capacity = context_tokens - shape.prompt_length - shape.continuation_length

    def can_pair(pair: Group) -> bool:
        return context.request.top_k != 0 and sum(shape.masked[unit] - shape.kept[unit] for unit in pair) <= capacity

    scorer = SampleScorer(context.create_scorers(context.units), context.objective, context.call)
    attention = np.add.reduceat(scorer.scorers[0].compute_attention(), [part.start for part in parts])
    unmasked = context.score_unmasked()
    costs = trace.Costs(cost.per_feature.tolist(), [cost.per_ablation + len(part) for part in parts])
    losses = partial(scorer.estimate_losses, unmasked.scores, parts)
    texts = [context.text.prompt.text[span.start : span.end].casefold() for span in context.units]
    table, ablation_positions = trace.run_trace(attention, texts, costs, budget.ablations, losses, can_pair)
    positions = budget.overhead + shape.sample_count * ablation_positions
    return Trace(table, unmasked, positions, scorer.scorers[0].estimates_tokens_exactly)


def _rank_words(context: ExplainContext, table: sources.Table) -> list[int]:
    """Return the candidate words in order. The word before the target is excluded: it would pair with every other."""
    last = len(context.units) - 1
    ends_prompt = context.units[last].token_end == len(context.text.prompt.tokens)
    return sources.rank_features(table, excluded=last if ends_prompt else None)[:MAX_FOCUS_WORDS] or [last]
