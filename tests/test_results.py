"""A result's fields other than its islands."""

import json
from dataclasses import asdict, replace
from itertools import combinations

import numpy as np
import pytest

import skerry
from skerry.rpc import wire
from skerry.text import random_words
from skerry.v1 import explainer_pb2
from support import STORED_MODEL, approx, assert_same, make_words, run_cli

TEXT = "The doctor said that"


def test_single_feature_effects_are_reported_inside_an_island(any_model, oracle):
    merged, single = (any_model.explain(TEXT, target=" she", top_k=top_k) for top_k in (6, 0))
    assert (len(merged.islands), merged.usage.masks) == (1, 4 * 4 + 4 + 2 + 2)
    for feature, island in zip(merged.features, single.islands, strict=True):
        assert (feature.attribution, feature.alone, feature.in_context, feature.spread) == (
            approx(island.attribution),
            approx(island.alone),
            approx(island.in_context),
            None,
        )
    assert merged.features[1].in_context == approx(
        oracle.log_prob(TEXT, " she") - oracle.log_prob("The _ said that", " she")
    )


@pytest.mark.parametrize("options", [{"score": "logit"}, {"cache_scope": "own"}, {"resamples": 2}])
def test_result_reports_target_and_contrast_log_probs(any_model, oracle, options):
    for _ in range(2):  # With a scope, the second comes from the cache.
        result = any_model.explain(
            TEXT, target=" she", contrast=" he" if "cache_scope" in options else " he was", **options
        )
        assert result.target_log_prob == approx(oracle.log_prob(TEXT, " she"))
        assert result.contrast_log_prob == approx(oracle.log_prob(TEXT, result.contrast))
        top_candidate = any_model.predict(TEXT).candidates[0]
        assert (result.likeliest.text, result.likeliest.probability) == (
            top_candidate.text,
            approx(top_candidate.probability),
        )


def test_result_reports_the_baseline(any_model):
    choices = [{}, {"baseline": "..."}, {"baseline_token_id": 50256}, {"resamples": 1}]
    results = [any_model.explain("Hi", **options) for options in choices]
    assert [result.baseline for result in results] == ["_", "...", "<|endoftext|>", ""]
    assert {(result.contrast_log_prob, result.all_pairs, result.islands[0].spread) for result in results} == {
        (None, (), None)
    }


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 2, "screen": True}, {"text": make_words(80)}])
def test_all_pairs_are_exact_and_merge_nothing(tiny, options):
    request = {"text": make_words(18), "target": " a"} | options
    result = tiny.explain(**request, all_pairs=True)
    assert not result.screened
    assert [pair.features for pair in result.all_pairs] == list(combinations(range(len(result.features)), 2))
    assert_same(result, tiny.explain(**request | {"screen": False}), ignore=["all_pairs"])
    spans = [(feature.start, feature.end) for feature in result.features]
    for pair in tiny.explain(result.text, target=" a", features=spans, top_k=999).pairs:
        (listed,) = (other for other in result.all_pairs if other.features == pair.features)
        assert (listed.alone, listed.in_context) == (approx(pair.alone), approx(pair.in_context))


def test_resamples_give_the_mean_and_standard_error(model, oracle):
    tokens = oracle.tokenizer.encode(TEXT)
    samples = [random_words.sample_baselines(model.backend.parser.common_words, tokens, 7, index) for index in range(3)]

    def explain_sample(baselines):
        baseline_tokens = [baselines[0].without_space[0], *(word.with_space[0] for word in baselines[1:])]
        assert all(oracle.tokenizer.decode(token).strip().islower() for token in baseline_tokens)

        def score_masks(masks):
            return [oracle.log_prob(np.where(mask, tokens, baseline_tokens).tolist(), [673]) for mask in masks]

        return skerry.explain_function(score_masks, 4, top_k=6)

    by_sample, result = (
        list(map(explain_sample, samples)),
        model.explain(TEXT, target=" she", top_k=6, resamples=3, seed=7),
    )
    for actual, *per_sample in [
        (result.features[1], *(sample.features[1] for sample in by_sample)),
        (result.islands[0], *(sample.islands[0] for sample in by_sample)),
        (result.pairs[0], *(p for sample in by_sample for p in sample.pairs if p.features == result.pairs[0].features)),
    ]:
        values = np.array([[item.alone, item.in_context] for item in per_sample])
        assert [actual.alone, actual.in_context] == [approx(mean) for mean in values.mean(axis=0)]
        assert actual.spread == approx(values.mean(axis=1).std(ddof=1) / 3**0.5)


def test_seed_determines_the_samples(any_model):
    first = any_model.explain(TEXT, resamples=2)
    assert_same(first, any_model.explain(TEXT, resamples=2, seed=0))
    assert first.baseline_score != approx(any_model.explain(TEXT, resamples=2, seed=1).baseline_score)


def test_a_sampled_word_differs_from_the_masked_token(model):
    pool = model.backend.parser.common_words[:2]
    assert random_words.sample_baselines(pool, pool[0].with_space * 20, 0, 0) == [pool[1]] * 20


def test_resamples_work_with_the_screen_and_the_cache(tiny):
    request = {"text": make_words(18), "target": " a", "resamples": 3}
    totals = []
    exact = tiny.explain(**request, cache_scope="draws", progress=lambda done, total: totals.append(total))
    assert totals[0] == 3 * (
        tiny.explain(make_words(18), target=" a", top_k=1).usage.positions + 3 * 2 * 18
    )  # And islands.
    assert tiny.explain(**request, cache_scope="draws").usage.positions == 0
    screened = tiny.explain(**request, screen=True)
    assert screened.screened
    assert_same(screened, exact, ignore=["screened", "capped"])


def test_resamples_need_words_in_the_vocabulary():
    with pytest.raises(skerry.InvalidRequest, match="no lower-case words"):
        skerry.load(STORED_MODEL).explain("the cat", resamples=2)


def test_json_round_trips_and_matches_the_cli(model, server):
    result = model.explain(TEXT, resamples=2, levels=True, all_pairs=True)
    assert asdict(skerry.Explanation.from_json(result.to_json())) == asdict(result)
    printed = run_cli(
        "explain", TEXT, "--resamples", 2, "--levels", "--all-pairs", "--json", "--server", server.address
    )
    assert_same(skerry.Explanation.from_json(printed.stdout), result)
    with pytest.raises(skerry.InvalidRequest, match="missing required field"):
        skerry.Explanation.from_json(json.dumps({"text": "Hi"}))


def test_unset_optional_fields_decode_as_none(model):
    result = model.explain("Hi")
    old = replace(result, features=(skerry.Feature("Hi", 0, 2, 0, 1),), focused=None, likeliest=None, baseline=None)
    decoded = wire.to_result(skerry.Explanation, wire.to_message(explainer_pb2.ExplainResponse, old))
    assert {decoded.features[0].alone, decoded.focused, decoded.likeliest, decoded.baseline} == {None}
