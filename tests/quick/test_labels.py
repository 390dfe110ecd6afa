"""Requests to a classifier, on the stored random BERT."""

import json
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import skerry
from classifier_support import STORED_CLASSIFIER, get_effects
from skerry.contract import MaskTemplate, Objective, Query, Shape
from skerry.engine.evaluation import InlineExecutor
from skerry.engine.labels import LabelHead
from skerry.method import archipelago
from skerry.method.game import Game
from skerry.models.manifest import disambiguate_labels
from skerry.text.outputs import Labels
from support import ROOT, WORDS, approx, assert_matches, assert_same, make_words

TEXT = "the lazy dog reads"


def predict_logits(model, text=TEXT, **options):
    return np.array([item.logit for item in model.predict(text, targets=list(model.info().labels), **options).targets])


def test_stored_format_3_directory_loads(classifier):
    """expected.json is `explain_function`'s result on transformers."""
    expected = json.loads((STORED_CLASSIFIER / "expected.json").read_text())
    assert_matches(get_effects(classifier.explain(TEXT, text_pair="my old friend", target="spam")), expected)


def test_stored_format_4_directory_loads():
    """It has a default prompt. expected.json has the logits of sentence-transformers' `CrossEncoder`."""
    directory = ROOT / "tests/stored/model-4"
    expected = json.loads((directory / "expected.json").read_text())
    assert predict_logits(skerry.load(directory), TEXT, text_pair="my old friend") == pytest.approx(expected, abs=1e-4)


def test_scores_are_derived_from_logits(classifier):
    logits = predict_logits(classifier)
    log_probs = logits - np.logaddexp.reduce(logits)
    probabilities = np.exp(log_probs)
    for score, without_contrast, with_contrast in [
        ("log_odds", np.log(probabilities[2] / (1 - probabilities[2])), logits[2] - logits[0]),
        ("log_prob", log_probs[2], logits[2] - logits[0]),
        ("logit", logits[2], logits[2] - logits[0]),
        ("probability", probabilities[2], probabilities[2] - probabilities[0]),
    ]:
        assert classifier.explain(TEXT, target="other", score=score).full_score == approx(without_contrast)
        result = classifier.explain(TEXT, target_token_ids=[2], contrast="Ham", score=score)
        assert (result.full_score, result.contrast, result.contrast_log_prob) == (
            approx(with_contrast),
            "ham",
            approx(log_probs[0]),
        )


def test_log_odds_of_confident_label_keep_precision(classifier):
    rows = np.array([[90, 0, -500], [-90, 0, -500]], np.float32)
    scores = LabelHead(classifier.backend.runner.classifier).run_head(rows, np.array([0, 3]), np.array([0]), 1)
    assert Objective([(0,)], "log_odds").select_scores(scores.log_probs, scores.logits) == pytest.approx([90, -90])


def test_label_lookup_by_name_or_index():
    assert [Labels(("No", "Yes"), "single_label").find_label("target", text) for text in ("Yes", " yes", "1")] == [
        (1,)
    ] * 3
    assert Labels(("1", "2"), "single_label").find_label("target", "1") == (0,)
    for names, text in [(("1", "2"), "0"), (("us", "US"), "Us"), (("a", "b"), "2"), (("a", "b"), "")]:
        with pytest.raises(skerry.InvalidRequest, match="not one of the model's labels"):
            Labels(names, "single_label").find_label("target", text)


def test_each_candidate_round_trips_where_labels_share_a_name(classifier, tmp_path):
    directory = shutil.copytree(STORED_CLASSIFIER, tmp_path / "model")
    manifest = directory / "skerry.json"
    manifest.write_text(manifest.read_text().replace('"other"', '"ham"'))
    model = skerry.load(directory)
    assert model.info().labels == ("ham", "spam", "ham<label 2>")
    for candidate in model.predict(TEXT).candidates:
        result = model.explain(TEXT, target=candidate.text, score="logit")
        assert (result.target, result.target_token_ids) == (candidate.text, candidate.token_ids)
        assert result.full_score == approx(predict_logits(classifier)[candidate.token_ids])


@given(st.lists(st.sampled_from(["", "a", "A", "a<label 1>", "a<label 2>", "<label 0>", "1"]), max_size=6))
def test_any_label_names_become_distinct(names):
    distinct = disambiguate_labels(tuple(names))
    labels = Labels(distinct, "single_label")
    assert [labels.find_label("target", name) for name in distinct] == [(index,) for index in range(len(names))]
    assert all(distinct)
    assert all(distinct[names.index(name)] == name for name in names if name)


def test_finding_many_labels_reads_each_name_a_constant_number_of_times():
    class CountingNames(Sequence):
        read_count = 0

        def __len__(self):
            return 20_000

        def __getitem__(self, index):
            self.read_count += 1
            return f"Label_{range(len(self))[index]}"

    names = CountingNames()
    labels = Labels(names, "multi_label")
    for index in range(19_000, 20_000):
        assert {labels.find_label("targets", f"{prefix}{index}") for prefix in ("Label_", "label_", "")} == {(index,)}
    assert names.read_count < 4 * len(names)


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"target": "eggs"}, "target", "which are 'ham', 'spam', 'other'"),
        ({"target_token_ids": [3]}, "target_token_ids", "from 0 to 2"),
        ({"contrast_token_ids": [0, 1]}, "contrast_token_ids", "one label's index"),
        ({"target": "ham", "contrast": "0"}, "contrast", "same as the target"),
        ({"max_new_tokens": 3}, "max_new_tokens", "classifier"),
        ({"stop": ["."]}, "stop", "classifier"),
        ({"text": None, "messages": [{"role": "user", "content": "a"}]}, "messages", "no chat template"),
        ({"text": None, "token_ids": [5], "text_pair": "a"}, "text_pair", "not both"),
        ({"text": " \n", "text_pair": "a"}, "text", "empty"),
        ({"text": "\u200b"}, "text", "empty"),
        ({"text_pair": make_words(60)}, "text_pair", "67 tokens, over the limit of 64"),
        ({"text_pair": "a" * 5000}, "text_pair", "bytes"),
        ({"baseline": "[SEP]"}, "baseline", "separates two texts"),
        ({"text": make_words(30), "max_positions": 40}, "max_positions", "to explain one feature"),
    ],
)
def test_invalid_option_error_names_field(classifier, options, field, message):
    with pytest.raises(skerry.InvalidRequest, match=message) as error_info:
        classifier.explain(**{"text": TEXT} | options)
    assert error_info.value.field == field


@pytest.mark.parametrize(("field", "value"), [("text_pair", "cat"), ("score", "log_odds")])
def test_language_model_rejects_classifier_options(stored, field, value):
    with pytest.raises(skerry.InvalidRequest, match=f"{field}: only a classifier"):
        stored.explain("the cat", **{field: value})


def test_logits_are_batch_invariant(classifier):
    rng = np.random.default_rng(0)
    queries = [Query(tuple(rng.integers(20, size=size).tolist()), [(0,)]) for size in rng.integers(1, 64, 40)]
    batched = classifier.backend.model.open_session(InlineExecutor()).run_queries(queries)
    separate = classifier.backend.model.open_session(InlineExecutor(max_chunk_size=1)).run_queries(queries)
    assert_matches(*([result.continuations[0,] for result in results] for results in (batched, separate)), floor=1e-5)


class CountingExecutor(InlineExecutor):
    positions = 0

    def run(self, forward, positions=0, head_rows=0):
        self.positions += positions
        return forward()


@given(
    st.lists(st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=7), st.booleans()
)
def test_cost_estimate_equals_computed_positions(classifier, lengths, both):
    """Each feature has unique tokens, so distinct masks give distinct inputs."""
    masked, kept, gaps = (
        [(first + index,) * item[kind] for index, item in enumerate(lengths)] for kind, first in enumerate([5, 12, 19])
    )
    counter, objective = CountingExecutor(), Objective([(0,)], "logit")
    scorer = classifier.backend.model.open_session(counter).create_scorer(
        MaskTemplate((2,), masked, kept, gaps), objective
    )
    game = Game(lambda masks: scorer.score_masks(masks)[:, 0], len(kept), "both" if both else "in_context")
    costs = classifier.backend.model.estimate_costs(Shape(1, *np.transpose(lengths), (1,), n_sides=game.n_sides))
    game.compute_effects(game.singles)
    assert counter.positions == costs.singles
    game.compute_effects(archipelago.list_all_pairs(len(kept)))
    assert counter.positions == costs.pairs


@given(
    st.lists(st.sampled_from([*WORDS.split(), "dogs", "dogss", "?"]), min_size=1, max_size=20),
    st.integers(200, 3000),
    st.sampled_from([{}, {"quick": True}, {"screen": True}, {"delete": True}, {"baseline": "a a"}, {"resamples": 2}]),
    st.sampled_from([{}, {"sides": "in_context"}, {"top_k": 0}, {"target": "ham", "contrast": "spam"}]),
)
def test_max_positions_bounds_usage(classifier, words, budget, masking, options):
    totals = []
    try:
        result = classifier.explain(
            " ".join(words), max_positions=budget, progress=lambda _, total: totals.append(total), **masking | options
        )
    except skerry.InvalidRequest as error_info:
        assert (error_info.field, budget < 500) == ("max_positions", True)  # noqa: PT017
    else:
        assert result.usage.positions <= min(totals) <= max(totals) <= budget


def test_encoder_trace_is_exact(classifier):
    quick, full = classifier.explain(TEXT, quick=True), classifier.explain(TEXT)
    assert [(item.text, item.in_context, item.exact) for item in quick.sources()] == [
        (item.text, approx(item.in_context, 1e-5), True) for item in full.sources()
    ]
    assert quick.features == ()


def test_focus_stays_within_default_budget(classifier):
    partials = []
    result = classifier.explain(make_words(62), partial=partials.append)
    assert result.focused
    assert len(result.scan) > len(result.features) >= 5
    assert result.usage.positions <= 8000
    assert [(item.target, bool(item.parts)) for item in partials] == [(result.target, False), (result.target, True)]


def test_cache_is_shared_across_labels_but_not_scopes(classifier):
    first = classifier.explain(make_words(6), top_k=1, target="ham", cache_scope="a")
    second = classifier.explain(make_words(6), top_k=1, target="spam", cache_scope="a")
    separate = classifier.explain(make_words(6), top_k=1, target="spam", cache_scope="b")
    assert (second.usage.positions, separate.usage.positions) == (0, first.usage.positions)
    assert_same(second, separate)


def test_concurrent_calls_match_sequential_calls(classifier):
    prompts = [make_words(count) for count in range(1, 17)] * 2
    with ThreadPoolExecutor(8) as pool:
        batched = list(pool.map(lambda text: predict_logits(classifier, text), prompts))
    assert np.array(batched) == pytest.approx(
        np.array([predict_logits(classifier, text) for text in prompts]), abs=1e-5
    )
    outputs = classifier.backend.model.run_merged_queries([[Query((2, 5, 3))], [Query((2, 5, 3)), Query((2, 3))]])
    assert [(len(output.value), output.positions) for output in outputs] == [(1, 3), (2, 2)]
