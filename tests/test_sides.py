"""`sides="in_context"` gives the same `in_context` as both sides for half the work, in every kind of call."""

import csv
import json

import pytest

import skerry
from skerry.view import svg, terminal
from support import SENTENCE, approx, assert_same, get_feature_texts, make_words, run_cli

ONE_SIDE = {"sides": "in_context"}


@pytest.mark.parametrize(
    "options",
    [{}, {"target": " cat and dog"}, {"contrast": " b"}, {"delete": True}, {"resamples": 3}, {"frozen": [(10, 19)]}],
)
def test_one_side_has_the_in_context_of_both_and_no_alone(tiny, options):
    request = {"text": make_words(9), "target": " a", "top_k": 4, "all_pairs": True} | options
    both, one = tiny.explain(**request), tiny.explain(**request, **ONE_SIDE)
    for actual, expected in zip(one.features + one.all_pairs, both.features + both.all_pairs, strict=True):
        assert (actual.alone, actual.in_context) == (None, approx(expected.in_context, 1e-5))
    strongest = sorted(both.all_pairs, key=lambda pair: -abs(pair.in_context))[:4]
    assert [pair.features for pair in one.pairs] == [pair.features for pair in strongest]
    assert [pair.strength for pair in one.pairs] == [pair.in_context**2 for pair in one.pairs]
    assert all(pair.kind == ("synergy" if pair.in_context > 0 else "redundancy") for pair in one.pairs)
    assert all((island.alone, island.attribution) == (None, island.in_context) for island in one.islands)
    assert all((island.spread is None) == ("resamples" not in options) for island in one.islands)
    assert (one.baseline_score, one.full_score) == (None, approx(both.full_score, 1e-5))
    assert [[s.start for s in part.sources[:3]] for part in one.parts] == [
        [s.start for s in part.sources[:3]] for part in both.parts
    ]
    assert one.usage.masks < 0.55 * both.usage.masks
    assert one.usage.positions < (0.8 if one.delete else 0.62) * both.usage.positions  # Deleting makes `alone` short.


def test_one_sided_island_matches_transformers(any_model, oracle):
    result = any_model.explain(SENTENCE, target=" Super", granularity="token", top_k=4, **ONE_SIDE)
    island = max(result.islands, key=lambda item: len(item.features))
    tokens = oracle.tokenizer.encode(SENTENCE)
    masked = [(4808 if index else 62) if index in island.features else token for index, token in enumerate(tokens)]
    assert len(island.features) > 2
    assert island.attribution == approx(oracle.log_prob(tokens, " Super") - oracle.log_prob(masked, " Super"))
    assert (island.alone, result.pairs[0].alone, result.features[0].alone, result.baseline_score) == (None,) * 4
    assert skerry.Explanation.from_json(result.to_json()) == result


def test_one_side_fits_more_features_in_budget(tiny):
    assert tiny.explain(make_words(44), target=" a").focused
    assert get_feature_texts(tiny.explain(make_words(44), target=" a", **ONE_SIDE)) == make_words(44).split()
    both, one = (tiny.explain(make_words(200), target=" a", **sides) for sides in ({}, ONE_SIDE))
    assert (one.focused, one.baseline_score) == (True, None)
    assert len(one.features) > len(both.features)


def test_levels_are_the_islands_of_each_top_k(tiny):
    for level in tiny.explain(make_words(6), levels=True, **ONE_SIDE).levels:
        direct = tiny.explain(make_words(6), top_k=level.top_k, **ONE_SIDE).islands
        assert [(i.features, i.alone, i.attribution) for i in level.islands] == [
            (i.features, None, approx(i.attribution, 1e-5)) for i in direct
        ]


def test_quick_ignores_sides(tiny):
    assert_same(tiny.explain(make_words(30), quick=True, **ONE_SIDE), tiny.explain(make_words(30), quick=True))


def test_terminal_and_svg_omit_alone(tiny):
    both, one = (tiny.explain(make_words(6), **sides) for sides in ({}, ONE_SIDE))
    for render in (svg.to_svg, terminal.render_explanation):
        assert "alone" in render(both)
        assert ("alone" in render(one), "in context" in render(one)) == (False, True)


def test_batch_flag_and_column_set_sides(tiny_directory, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["text", "sides"], [make_words(4), "both"], [make_words(4), ""], [make_words(4), "left"]]
        )
    output = tmp_path / "results.jsonl"
    run_cli("batch", tmp_path / "rows.csv", "--output", output, "--model", tiny_directory, "--sides", "in_context")
    assert [row["alone"] is None for row in skerry.feature_rows(output)] == [False] * 4 + [True] * 4
    assert [row["alone"] is None for row in skerry.pair_rows(output)] == [False] * 2 + [True] * 2
    assert "sides" in json.dumps(json.loads(output.read_text().splitlines()[-1])["error"])
