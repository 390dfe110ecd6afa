"""The trace, on the stored models and on tables with known results."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_sketch import TOKENS, requests

import skerry
from skerry.engine import sketch
from skerry.method import sources, trace
from skerry.method.samples import SampleScorer
from skerry.text.parts import split_target
from support import ROOT, assert_same, build_context, build_scorer

LONG_REQUEST = {
    "token_ids": TOKENS[:44],
    "target_token_ids": TOKENS[44:56],
    "granularity": "token",
    "baseline_token_id": 6,
}


@given(requests(), st.sampled_from([None, 3, 16]), st.data())
def test_untruncated_ablation_is_exact(stored, request, max_chunk_size, data):
    context = build_context(stored, max_chunk_size, **request)
    units, parts = range(len(context.units)), context.parts
    if context.objective.is_additive:
        parts = [range(token, token + 1) for token in range(len(context.target))]
    groups = [*combinations(units, 1), *combinations(units, 2)]
    ablations = sorted(
        data.draw(st.sets(st.tuples(st.sampled_from(groups), st.sampled_from(range(len(parts)))), min_size=1))
    )
    sample_scorer = SampleScorer(context.create_scorers(context.units), context.objective, context.call)
    sample_scorer.scorers[0].compute_attention()
    with patch.object(sketch, "WINDOW", 64):
        losses = sample_scorer.estimate_losses(context.score_unmasked().scores, parts, ablations)

    _, game = build_scorer(stored, **request)
    exact = game.compute_token_losses(groups) if game.by_token else game.compute_effects(groups)[:, -1:]
    assert losses == pytest.approx([exact[groups.index(group), part] for group, part in ablations], abs=1e-4)


@settings(max_examples=30)
@given(requests())
def test_untruncated_trace_gives_exact_sources_and_pairs(stored, request):
    with patch.object(sketch, "WINDOW", 64), patch("skerry.explainer.plan._get_ablation_budget", lambda _: 10_000):
        quick = stored.explain(**request, quick=True)
    exact = stored.explain(**request, all_pairs=True)
    assert [part.text for part in quick.parts] == [part.text for part in exact.parts]
    for actual, expected in zip(quick.parts, exact.parts, strict=True):
        assert {item.start: item.in_context for item in actual.sources} == pytest.approx(
            {item.start: item.in_context for item in expected.sources}, abs=1e-4
        )
    starts, pairs_by_features = (
        [item.start for item in exact.features],
        {item.features: item for item in exact.all_pairs},
    )
    for pair in quick.parts[0].pairs if len(quick.parts) == 1 else ():
        features = tuple(sorted(starts.index(quick.parts[0].sources[index].start) for index in pair.sources))
        assert pair.in_context == pytest.approx(pairs_by_features[features].in_context, abs=2e-4)


@pytest.mark.parametrize("name", ["model-1", "model-2"])
def test_trace_of_stored_models_is_independent_of_chunk_size(name):
    model, request = skerry.load(ROOT / "tests/stored" / name), LONG_REQUEST | {"token_ids": TOKENS[:20], "quick": True}
    result = model.explain(**request)
    assert all(part.sources for part in result.parts)
    model.backend.runner.max_chunk_size = 7
    assert_same(model.explain(**request), result)


@settings(max_examples=40)
@given(st.integers(70, 900), st.booleans(), st.sampled_from([{}, {"top_k": 0}, {"contrast_token_ids": [7, 8]}]))
def test_smaller_budget_gives_fewer_candidates(stored, budget, quick, options):
    request = LONG_REQUEST | {"granularity": None, "quick": quick} | options
    with pytest.raises(skerry.InvalidRequest) as error_info:
        stored.explain(**request, max_positions=1)
    min_positions = error_info.value.amount
    smallest, result = (
        stored.explain(**request, max_positions=item) for item in (min_positions, min_positions + budget)
    )
    assert (smallest.usage.positions <= min_positions, result.usage.positions <= min_positions + budget) == (True, True)
    assert 1 <= len(smallest.scan) < len(result.scan or result.features)
    assert len(smallest.features) == (0 if quick else 1)


def test_attention_selects_candidates_but_not_effects():
    """Unit 0 has the most attention and no effect. Units 3 and 4 repeat one fact. Unit 9 gets no attention."""
    attention, estimated = np.array([[9, 1, 1, 5, 5, 4, 1, 1, 1, 0.0]]), []

    def estimate_losses(ablations):
        estimated.extend(ablations)
        return np.array([2.0 * (5 in group) + 8.0 * (group == (3, 4)) for group, _ in ablations])

    (effects,), cost = trace.run_trace(
        attention, "abcdefghij", trace.Costs([3] * 10, [1]), 110, estimate_losses, can_pair=lambda pair: True
    )
    assert sources.select_sources(effects, sources.select_pairs(effects))[0] == 5
    assert [(pair, effects[pair]) for pair in sources.select_pairs(effects)] == [((3, 4), -8.0)]
    assert cost == sum(3 * len(group) + 1 for group, _ in estimated) <= 110
    (effects,), _ = trace.run_trace(
        attention, "abcdefghij", trace.Costs([3] * 10, [1]), 24, estimate_losses, can_pair=lambda pair: False
    )
    assert set(effects) == {(0,), (3,), (4,), (5,)}


def test_repeated_word_is_paired_despite_stronger_parts():
    attention = np.ones((9, 8))
    attention[8, [2, 6]] = 4, 0

    def estimate_losses(ablations):
        return np.array([9.0 * (group == (0,)) if part < 8 else 5.0 * (group == (2, 6)) for group, part in ablations])

    table, _ = trace.run_trace(
        attention, "abcdefcg", trace.Costs([3] * 8, [1] * 9), 120, estimate_losses, lambda pair: True
    )
    assert table[8][2, 6] == -5


def test_repeated_fact_is_paired_despite_stronger_last_word():
    """Unit 7 ends the prompt. Units 2 and 5 are the fact, and the model attends only to the first."""
    attention = np.array([[2, 2, 3, 2, 2, 0, 2, 9.0]])

    def estimate_losses(ablations):
        return np.array([9.0 * (7 in group) + 1.0 * (2 in group) + 1.5 * (group == (2, 5)) for group, _ in ablations])

    table, _ = trace.run_trace(
        attention, "abcdecgh", trace.Costs([3] * 8, [1]), 200, estimate_losses, lambda pair: True
    )
    assert sources.rank_features(table, excluded=7) == [2, 5]


def test_sources_include_largest_effects_and_pair_members():
    effects = {(unit,): unit - 14.6 for unit in range(20)} | {(14, 15): -9.0, (0, 1): 0.5}
    assert sources.select_sources(effects, sources.select_pairs(effects)) == [19, 18, 15, 14, *range(11, -1, -1)]
    assert sources.select_pairs(effects) == [(14, 15)]


def test_top_sources_and_strong_redundancies_have_priority():
    table = [
        {(0,): 9.0, (1,): 8.0, (7,): 0.001, (9,): 20.0},
        {(2,): 1.0, (3,): -3.0},
        {(4,): 0.5, (5,): 0.1, (6,): 0.1, (5, 6): -6.0},
    ]
    assert sources.rank_features(table, excluded=9) == [0, 5, 6, 2, 4, 1, 3]
    assert sources.rank_features([{(9,): 1.0}], excluded=9) == []


def test_second_occurrence_has_priority_over_distractor():
    """Units 1 and 3 are the fact. Unit 0 is a distractor, which takes over once unit 1 is masked."""
    effects = {(0,): -0.3, (1,): 9.0, (2,): 6.0, (3,): 0.2, (4,): 1.0, (0, 1): 5.0, (1, 3): -2.4}
    assert sources.rank_features([effects], excluded=None) == [1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([" within", " ", "3", "0", " days", "."], [" within", " 30", " days", "."]),
        (["Kil", "iman", "jaro", "'s", ",", "\n", "\n", "So", "\n"], ["Kilimanjaro's", ",", "\n\nSo", "\n"]),
        ([" 😀", "", "!"], [" 😀", "!"]),
        (["我", "喜", "", "欢", "吃"], ["我", "喜欢", "吃"]),
        ([" "], [" "]),
    ],
)
def test_target_splits_into_words_and_punctuation(pieces, expected):
    assert ["".join(pieces[part.start : part.stop]) for part in split_target(pieces)] == expected


def test_repeat_pair_is_exempt_from_per_part_limits():
    texts = {unit: str(unit) for unit in range(18)} | {18: "copy", 19: "copy"}
    singles = {(unit,): 1.0 for unit in range(18)} | {(18,): 0.0, (19,): 0.0}
    crowded = singles | {(unit, unit + 1): 2.0 for unit in range(0, 14, 2)} | {(18, 19): 0.01}
    repeats = sources.find_repeat_pairs([crowded, singles | {(18, 19): -3.0, (0, 1): -9.0}], texts)
    pairs = sources.select_pairs(crowded, repeats)
    selected = sources.select_sources(crowded, pairs)
    assert (repeats, len(pairs), pairs[-1]) == ([(18, 19)], 6, (18, 19))
    assert (len(selected), selected[-2:]) == (16, [18, 19])
