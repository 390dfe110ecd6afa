"""The score stage: runs the method on the chosen features."""

from typing import NamedTuple

from skerry.contract import UnmaskedScores
from skerry.explainer.context import ExplainContext
from skerry.explainer.plan import Plan
from skerry.method import archipelago, effects, sources
from skerry.method.samples import SampleScorer
from skerry.results import Interactions, Pair
from skerry.text.features import describe_features


class Findings(NamedTuple):
    interactions: Interactions
    all_pairs: tuple[Pair, ...]
    screened: bool
    capped: bool
    unmasked: UnmaskedScores
    table: sources.Table  # Exact, with each feature under its unit's index.


def score_features(context: ExplainContext, chosen: list[int], plan: Plan) -> Findings:
    """Explain the `chosen` units exactly."""
    prompt, features = context.text.prompt, [context.units[unit] for unit in chosen]
    scorer = SampleScorer(context.create_scorers(features), context.objective, context.call)
    game = scorer.create_game(len(features), context.request.sides)
    described, screened = describe_features(prompt, features), plan.search.kind == "screened"
    # A redundancy of equal features hides both as sources, so their pair is kept even if `top_k` does not select it.
    repeats = sources.get_equal_pairs([feature.text.strip() for feature in described]) if plan.top_k else []
    pairs, capped, scored = plan.search.find_candidates(game, scorer.estimate_toggles, plan.top_k, plan.costs, repeats)
    result = archipelago.explain(game, prompt.text, described, pairs, plan.top_k, plan.levels)
    all_pairs = effects.describe_pairs(game, pairs) if context.request.all_pairs else ()
    # The parts of a longer target each have pairs of their own, which are known where every pair has been scored.
    if screened or not plan.top_k or len(context.parts) == 1:
        redundancies = sources.select_redundancies(game, scored)
        pairs = list(dict.fromkeys([*(pair.features for pair in result.pairs), *redundancies]))
    table = sources.build_exact_table(game, pairs, context.parts, chosen)
    return Findings(result, all_pairs, screened, capped, scorer.scorers[0].unmasked, table)
