"""A budget decides how much is explained. Options that add to a result change no choice of words."""

import ast
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import skerry
from support import assert_same, fetch_metric, get_feature_texts, make_words, record_chunks, run_cli


def get_first_total(model, **request):
    """Return the bound on a call's positions, from its first progress report."""
    totals = []

    def stop(done, total):
        totals.append(total)
        raise skerry.Cancelled

    with pytest.raises(skerry.Cancelled):
        model.explain(**request, progress=stop)
    return totals[0]


def test_resamples_cost_more_and_explain_the_same_words(tiny):
    plain, resampled = (
        tiny.explain(make_words(30), target=" a", top_k=1, resamples=sample_count) for sample_count in (None, 4)
    )
    assert (get_feature_texts(resampled), resampled.focused) == (make_words(30).split(), False)
    assert resampled.usage.positions == 4 * plain.usage.positions
    assert get_first_total(tiny, text=make_words(30), target=" a", top_k=1, resamples=16) == 16 * plain.usage.positions
    assert (
        get_first_total(tiny, text=make_words(30), target=" a", resamples=32) <= 200_000
    )  # A focus, within the limit.


def test_resamples_lose_no_feature_of_a_long_prompt(tiny):
    one, four = (tiny.explain(make_words(120), target=" a", resamples=sample_count) for sample_count in (1, 4))
    assert len(four.features) >= len(one.features) - 1 >= 5  # Other baseline tokens may choose words that cost more.
    assert len(four.scan) >= len(one.scan)
    assert four.usage.positions > 3 * one.usage.positions


@pytest.mark.parametrize(
    "options", [{"text": make_words(50), "top_k": 0}, {"text": make_words(150)}], ids=["all", "focus"]
)
def test_levels_and_all_pairs_change_no_feature(tiny, options):
    plain, full = (tiny.explain(**options, target=" a", levels=enabled, all_pairs=enabled) for enabled in (False, True))
    assert_same(full, plain, ignore=["levels", "all_pairs"])
    assert full.levels
    assert len(full.all_pairs) == len(full.features) * (len(full.features) - 1) // 2


@pytest.mark.parametrize(("count", "has_levels"), [(40, True), (100, False)])
def test_a_page_has_levels_where_they_fit_and_all_words_in_any_case(tiny_directory, tmp_path, count, has_levels):
    flags = "--top-k", 0, "--target", " a", "--model", tiny_directory, "--html", tmp_path / "page.html", "--json"
    result = json.loads(run_cli("explain", make_words(count), *flags).stdout)
    assert (len(result["features"]), bool(result["levels"])) == (count, has_levels)


def test_levels_that_do_not_fit_are_rejected_by_name(tiny):
    request = {"text": make_words(12), "target": " a", "max_positions": 810}
    assert len(tiny.explain(**request).features) == 12
    with pytest.raises(skerry.InvalidRequest, match=r"levels=False, max_positions=\d+") as rejection:
        tiny.explain(**request, levels=True)
    assert (rejection.value.field, rejection.value.reason) == ("levels", "WORK_LIMIT")
    assert tiny.explain(**request | {"max_positions": rejection.value.amount}, levels=True).levels


def test_the_generated_answer_is_not_run_twice(tiny):
    result = tiny.explain("time", max_new_tokens=50, max_positions=100)
    assert (len(result.target_token_ids), result.usage.positions) == (50, 100)


@settings(max_examples=80)
@given(
    st.integers(1, 40),
    st.integers(20, 3000),
    st.sampled_from([{}, {"max_new_tokens": 20}, {"target": "cat and dog"}, {"target": "cat", "contrast": "a b c"}]),
    st.sampled_from(
        [{}, {"levels": True}, {"top_k": 0}, {"screen": True}, {"resamples": 2}, {"delete": True}, {"quick": True}]
    ),
    st.sampled_from(["", " "]),
    st.sampled_from(["both", "in_context"]),
)
def test_a_requests_own_budget_bounds_all_of_its_positions(tiny, count, budget, target, options, space, sides):
    try:
        used = tiny.explain(
            make_words(count) + space, max_positions=budget, sides=sides, **target, **options
        ).usage.positions
    except skerry.InvalidRequest as rejection:
        error = rejection
    else:
        assert used <= budget
        return
    assert (error.reason, error.limit, error.field in ("levels", "max_positions")) == ("WORK_LIMIT", budget, True)


def test_a_servers_budget_has_no_jump(long_checkpoint):
    totals = [
        get_first_total(skerry.load(long_checkpoint, max_positions=setting), text=make_words(4000), target=" a")
        for setting in (15_999, 16_000, 16_001)
    ]
    assert totals == [15_999, 16_000, 16_001]


def test_short_predicts_count_the_positions_that_ran(model, remote, server, monkeypatch):
    chunks = record_chunks(model, monkeypatch)
    request = {"text": "I live in", "targets": [f" New York City {end}" for end in "abcdefgh"]}
    assert model.predict(**request).usage.positions == 6 == sum(len(chunk.tokens) for chunk in chunks)
    with ThreadPoolExecutor(8) as pool:
        reported = sum(pool.map(lambda _: model.predict(**request).usage.positions, range(24)))
    assert 6 + reported == sum(len(chunk.tokens) for chunk in chunks)

    name = 'skerry_positions_total{method="Predict"}'
    remote.predict("Hi")
    before = fetch_metric(server, name)
    assert remote.predict(**request).usage.positions == 6 == fetch_metric(server, name) - before


def parse_advice(error):
    """Return the option changes that an error's message advises."""
    alternatives = str(error).partition("; try one of: ")[2].split(", ")
    assignments = ([each.split("=") for each in alternative.split(" and ")] for alternative in alternatives)
    return [{name: ast.literal_eval(value) for name, value in each} for each in assignments]


def test_advice_lists_the_changes_that_fit_and_no_others(model):
    request = {"text": "The old man walked slowly back to the house. " * 60, "granularity": "sentence"}
    with pytest.raises(skerry.InvalidRequest) as rejection:
        model.explain(**request)
    advice = parse_advice(rejection.value)
    for change in ({"top_k": 0}, {"screen": True}, {"granularity": "paragraph"}, {"granularity": "auto"}):
        assert change in advice
    assert all(get_first_total(model, **request | change) <= 200_000 for change in advice)

    lines = "".join(f"Line {number} of the log says that all is well today.\n" for number in range(60))
    with pytest.raises(skerry.InvalidRequest) as rejection:
        model.explain(lines, granularity="line", delete=True)
    advice = parse_advice(rejection.value)
    assert {"top_k": 0} in advice
    assert {"sides": "in_context"} not in advice
    assert all(
        get_first_total(model, **{"text": lines, "granularity": "line", "delete": True} | each) for each in advice
    )


def test_following_any_advice_succeeds(tiny_directory):
    model, rng, followed = skerry.load(tiny_directory, position_limit=1500), random.Random(0), set()
    choices = {
        "text": [make_words(14), make_words(24), "The cat sat. A dog ran off.\n" * 12],
        "target": [None, " cat", " cat and dog"],
        "granularity": ["auto", "token", "word", "sentence"],
        "max_positions": [None, None, 20, 700, 5000],
        "resamples": [None, None, 4],
        "top_k": [None, 0],
    }
    for _ in range(60):
        request = {name: rng.choice(values) for name, values in choices.items()}
        request |= rng.choice([{}, {"levels": True}, {"levels": True, "all_pairs": True}, {"screen": True}])
        try:
            model.explain(**request)
            continue
        except skerry.InvalidRequest as error:
            advice = parse_advice(error)
        for change in advice:
            assert model.explain(**request | change).usage.positions
            followed.update(change)
    assert followed >= {"levels", "max_positions", "top_k", "sides", "resamples", "quick", "granularity"}


def test_predict_blames_the_targets_only_if_the_prompt_fits(tiny_directory):
    model = skerry.load(tiny_directory, position_limit=20)
    for count, field in [(30, "text"), (10, "targets")]:
        with pytest.raises(skerry.InvalidRequest) as rejection:
            model.predict(make_words(count), targets=[f" {number} a b c" for number in range(9)])
        assert rejection.value.field == field
