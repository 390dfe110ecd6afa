"""The strategies for finding candidate pairs, and their costs."""

from typing import Literal, NamedTuple

from skerry.contract import CostEstimate
from skerry.method import archipelago, screening
from skerry.method.game import Game, Group
from skerry.method.screening import Candidates, EstimateToggles, PairSides

_MAX_TIME_RATIO = 1.2  # The limit on a screened call's time, relative to the exact path's.
_ROUND_OVERHEAD_POSITIONS = 200  # The fixed overhead of a screen's small forward passes.
# A screen with time to verify less than this fraction of the pairs' work saves too little, or is capped too often.
_MIN_FRACTION, _MIN_FRACTION_UNTRUNCATED = 0.55, 0.4
# The cap as a multiple of the single features' work, which keeps it quadratic. A budget may lower it to the minimum.
_DEFAULT_CAP_FACTOR, _MIN_CAP_FACTOR = 6, 1.2
_MIN_DEFAULT_CAP = 4_000


class Search(NamedTuple):
    """Which pairs are scored."""

    kind: Literal["none", "all", "screened"]
    positions: int  # An upper bound, with the single features.
    cap: int = 0  # The part of `positions` that a screen may spend on verification.

    def find_candidates(
        self, game: Game, estimate_toggles: EstimateToggles, top_k: int, costs: CostEstimate, repeats: list[Group]
    ) -> Candidates:
        """Return the pairs to select from. `repeats` are the pairs of features with equal text."""
        if self.kind == "screened":
            budget = _VerificationBudget(costs, self.cap)
            return screening.screen(
                game, estimate_toggles, costs.estimates_are_untruncated, top_k, budget.reserve, repeats
            )
        return Candidates(archipelago.list_all_pairs(game.n_features) if self.kind == "all" else [], repeats=repeats)


def choose_search(costs: CostEstimate, top_k: int, can_screen: bool, budget: int) -> Search:
    """Return the fastest search for `top_k` pairs. It may cost more than `budget`."""
    if top_k == 0:
        return Search("none", costs.singles)
    exact = Search("all", costs.pairs)
    overhead = (top_k // 2 + 1) * costs.group + costs.shared  # The islands, and resolving the target.
    screened = plan_screen(costs, top_k, budget - overhead) if can_screen else None
    return exact if screened is None or exact.positions <= budget < screened.positions else screened


def plan_screen(costs: CostEstimate, top_k: int, budget: int) -> Search | None:
    """Return a screened search, or None if it would save no time. Its cap is lowered to fit `budget`, to a minimum."""
    exact, contexts, sketches = costs.pairs, costs.singles, costs.pair_estimates
    sketch_time = costs.shared + costs.estimate_time * (sketches - costs.shared)  # The prefix may run once more.
    verification_time = int(_MAX_TIME_RATIO * exact - contexts - sketch_time - _ROUND_OVERHEAD_POSITIONS)
    two_rounds = 2 * (screening.get_first_round_size(top_k) + 1) * costs.group
    min_fraction = _MIN_FRACTION_UNTRUNCATED if costs.estimates_are_untruncated else _MIN_FRACTION
    if verification_time < max(min_fraction * (exact - costs.shared), two_rounds):
        return None
    default_cap = max(_DEFAULT_CAP_FACTOR * (contexts - costs.shared), _MIN_DEFAULT_CAP)
    min_cap = max(int(_MIN_CAP_FACTOR * (contexts - costs.shared)), two_rounds)
    if costs.estimates_are_untruncated:
        default_cap, min_cap = verification_time, max(min_cap, verification_time // 2)
    cap = min(max(min(default_cap, budget - contexts - sketches), min_cap), verification_time)
    return Search("screened", contexts + sketches + cap, cap)


class _VerificationBudget:
    """The remaining positions for verification."""

    def __init__(self, costs: CostEstimate, positions: int) -> None:
        self._costs, self._remaining = costs, positions

    def reserve(self, requested: PairSides) -> int:
        """Deduct the cost of as many `requested` values as fit in one round, and return their count."""
        costs, per_toggle = self._costs, self._costs.per_toggle.tolist()
        recomputed: set[tuple[int, int]] = set()  # The contexts that this round recomputes.
        for count, (i, j, side) in enumerate(requested.tolist()):
            cost = per_toggle[side][j]
            if not costs.keeps_contexts and (side, i) not in recomputed:
                cost += per_toggle[side][i] + (0 if recomputed else costs.group)  # The first includes the base inputs.
            if cost > self._remaining:
                return count
            self._remaining -= cost
            recomputed.add((side, i))
        return len(requested)
