"""The sketch and the screen on the stored model, with prompts given as token ids."""

from itertools import accumulate, pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import skerry
from skerry.contract import Shape
from skerry.engine import cost
from skerry.engine.evaluation import Evaluation
from skerry.engine.model import TreeModel
from skerry.method import archipelago, effects, screening, search
from skerry.method.game import Game
from support import STORED_MODEL, assert_same, build_scorer, patch_exact_sketches

TOKENS = np.random.default_rng(0).integers(5, 37, 60).tolist()
INFINITE_MARGINS = screening.ErrorModel(
    recurring=1, estimate=0, first=0, second=0, typical=1e30, neighbours=0, observed=0
)
token_lists = st.lists(st.integers(5, 36), min_size=1, max_size=4)


@st.composite
def requests(draw, n_features=(2, 5)):
    """Generate requests with features of unequal length, and frozen tokens before, between and after them."""
    lengths = st.tuples(st.sampled_from([0, 0, 1, 2]), st.integers(1, 3))
    spans = draw(st.lists(lengths, min_size=n_features[0], max_size=n_features[1]))
    edges = list(accumulate(length for span in spans for length in span))
    target, contrast = draw(token_lists), draw(st.just([]) | token_lists)
    assume(target != contrast and edges[-1] < 45)
    return {
        "token_ids": [token for token in TOKENS if token > 11][: edges[-1] + draw(st.integers(0, 3))],
        "features": list(pairwise(edges))[::2],
        "target_token_ids": target,
        "contrast_token_ids": contrast,
        "sides": draw(st.sampled_from(["both", "in_context"])),
        "score": draw(st.sampled_from(["log_prob", "logit", "probability"])),
    } | draw(st.sampled_from([{"baseline_token_id": 6}, {"baseline": "at"}, {"delete": True}]))


@given(requests(), st.sampled_from([None, 3, 16]), st.data())
def test_sketch_is_exact_if_window_covers_suffix(stored, request, max_chunk_size, data):
    scorer, game = build_scorer(stored, max_chunk_size, **request)
    mask = st.lists(st.booleans(), min_size=game.n_features, max_size=game.n_features)
    contexts = np.array(data.draw(st.lists(mask, min_size=1, max_size=4)))
    toggles = np.argwhere(np.ones_like(contexts))
    toggled = contexts[toggles[:, 0]] ^ np.eye(game.n_features, dtype=bool)[toggles[:, 1]]
    with patch_exact_sketches():
        changes = scorer.estimate_toggles(contexts, toggles)

    exact, _ = build_scorer(stored, **request)
    assert changes == pytest.approx(exact.score_masks(toggled) - exact.score_masks(contexts)[toggles[:, 0]], abs=1e-4)
    assert scorer.score_masks(contexts) == pytest.approx(exact.score_masks(contexts), abs=1e-4)


@given(requests(), st.sampled_from([None, 3]), st.data())
def test_masks_are_scored_exactly_from_cached_contexts(stored, request, max_chunk_size, data):
    scorer, game = build_scorer(stored, max_chunk_size, **request)
    screening.estimate_pairs(game, scorer.estimate_toggles)
    mask = st.lists(st.booleans(), min_size=game.n_features, max_size=game.n_features)
    masks = np.array(data.draw(st.lists(mask, min_size=1, max_size=6)))
    with patch.object(Evaluation, "compute_scores", None):  # Not through the tree.
        actual = scorer.score_masks(masks)
    assert actual == pytest.approx(build_scorer(stored, **request)[0].score_masks(masks), abs=1e-4)


@settings(max_examples=20)
@given(requests())
def test_exact_sketches_give_exact_pairs(stored, request):
    scorer, game = build_scorer(stored, **request)
    with patch_exact_sketches():
        estimates, residuals = screening.estimate_pairs(game, scorer.estimate_toggles)
    assert estimates == pytest.approx(
        effects.detect_pairs(game, archipelago.list_all_pairs(game.n_features))[:, 1:], abs=2e-4
    )
    assert residuals == pytest.approx(0, abs=1e-4)


def patch_margins(margins):
    return patch.multiple(screening, _ALONE=margins, _IN_CONTEXT=margins, _QUANTIZATION_ONLY=margins)


ALL_DELETED = {
    "token_ids": [32, 25, 21, 13, 14, 31, 25, 34],
    "features": list(pairwise(range(9))),
    "target_token_ids": [5, 5, 5],
    "delete": True,
}


@settings(max_examples=80)
@example(request=ALL_DELETED, groups=1, kv_capacity=10_000)  # On the `alone` side, every toggle appends to its context.
@given(request=requests(n_features=(5, 14)), groups=st.integers(1, 30), kv_capacity=st.sampled_from([0, 10_000]))
def test_screen_cost_estimate_bounds_positions(stored, request, groups, kv_capacity):
    def force_screen(costs, top_k, budget):
        cap = (11 + groups) * costs.group
        return search.Search("screened", costs.singles + costs.pair_estimates + cap, cap)

    totals = []
    with (
        patch.object(search, "plan_screen", force_screen),
        patch_margins(INFINITE_MARGINS),
        patch.object(TreeModel, "screen_kv_capacity", kv_capacity),
    ):
        result = stored.explain(**request, top_k=1, screen=True, progress=lambda done, total: totals.append(total))
    assert result.screened
    assert result.usage.positions <= totals[0]


def test_screen_cost_is_quadratic():
    def estimate_positions(n_features):
        ones = np.ones(n_features, np.int64)
        costs = cost.estimate_costs(Shape(0, ones, ones, 0 * ones, (1,)))
        return np.array([costs.pair_estimates, costs.pairs])

    assert estimate_positions(512) / estimate_positions(256) == pytest.approx([4, 8], rel=0.05)
    estimates, exact = estimate_positions(128) / estimate_positions(64)
    assert estimates <= 4  # The wider sketches near the end add a linear term.
    assert exact == pytest.approx(8, rel=0.05)


def test_sketches_fill_chunks(stored):
    runner, sizes = stored.backend.runner, []

    class RecordingRunner:
        def __getattr__(self, name):
            return getattr(runner, name)

        def run_body(self, chunk, past):
            sizes.append(len(chunk.tokens))
            return runner.run_body(chunk, past)

    scorer, game = build_scorer(
        stored, None, RecordingRunner(), token_ids=TOKENS[:50], granularity="token", baseline_token_id=6
    )
    screening.estimate_pairs(game, scorer.estimate_toggles)
    assert max(sizes) <= runner.max_chunk_size
    assert np.mean(sizes) > 0.8 * runner.max_chunk_size


def test_stored_model_with_tied_norm_weights_is_screened_in_int8(caplog):
    model = skerry.load(STORED_MODEL, device="cpu")
    request = {"token_ids": TOKENS[:30], "baseline_token_id": 6, "granularity": "token"}
    screened = model.explain(**request, screen=True)
    assert screened.screened
    assert not caplog.records  # A fallback to float32 would log a warning.
    assert_same(screened, model.explain(**request), ignore=["screened", "capped"])


def make_quadratic_game(n_features, noise):
    """Return a quadratic value function, and a toggle estimator with errors of standard deviation `noise`."""
    rng = np.random.default_rng(0)
    weights = rng.laplace(size=(n_features, n_features))

    def v(masks):
        return ((masks @ weights) * masks).sum(axis=1)

    def estimate(contexts, toggles):
        before = contexts[toggles[:, 0]]
        return (
            v(before ^ np.eye(n_features, dtype=bool)[toggles[:, 1]]) - v(before) + rng.normal(0, noise, len(toggles))
        )

    return v, estimate


def test_margin_grows_with_estimate_error():
    verified_counts = []
    for noise in (0.001, 0.5, 50, np.nan):
        v, estimate = make_quadratic_game(20, noise)
        mask_counts = []
        game = Game(lambda masks, v=v, mask_counts=mask_counts: mask_counts.append(len(masks)) or v(masks), 20)
        pairs, capped, _ = screening.screen(game, estimate, False, 6, reserve=len)
        assert not capped
        verified_counts.append(sum(mask_counts[1:]))
        assert archipelago.explain(game, "", [], pairs, 6).pairs == skerry.explain_function(v, 20).pairs
    assert (
        2 * screening.get_first_round_size(6)
        <= verified_counts[0]
        < verified_counts[1]
        < verified_counts[2]
        == verified_counts[3]
        == 2 * 190
    )


def test_screen_reports_reaching_its_cap(stored):
    v, estimate = make_quadratic_game(20, noise=50)
    allowed = iter([20, 5, 0])
    pairs, capped, _ = screening.screen(Game(v, 20), estimate, False, 6, reserve=lambda requested: next(allowed))
    assert (len(pairs), capped) == (6, True)

    request = {"token_ids": TOKENS[:50], "baseline_token_id": 6, "granularity": "token", "screen": True}
    with patch_margins(INFINITE_MARGINS):
        assert stored.explain(**request).capped
    with patch_margins(INFINITE_MARGINS._replace(typical=0)):
        assert stored.explain(**request).capped is False
