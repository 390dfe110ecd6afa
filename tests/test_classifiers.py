"""A real sentiment model and a real reranker, against transformers."""

import math

import numpy as np
import pytest

import skerry
from classifier_support import RERANKER, SENTIMENT, LabelOracle, get_effects, make_log_odds
from skerry.text.offsets import compute_offsets
from skerry.text.outputs import Labels
from support import approx, assert_matches, assert_same, get_feature_texts

QUERY, PASSAGE = "how long is the warranty", "it lasts one year"


@pytest.fixture(scope="module")
def sentiment_oracle():
    return LabelOracle(SENTIMENT)


@pytest.fixture(scope="module")
def reranker_oracle():
    return LabelOracle(RERANKER)


def get_pair_texts(result):
    return [[result.features[index].text for index in pair.features] for pair in result.pairs]


def test_info_lists_the_labels(sentiment, reranker):
    described = [
        (info.task, info.head, info.labels, info.context_tokens) for info in (sentiment.info(), reranker.info())
    ]
    assert described == [
        ("classify", "single_label", ("NEGATIVE", "POSITIVE"), 512),
        ("classify", "score", ("score",), 512),
    ]


def test_predict_lists_the_labels_with_transformers_scores(sentiment, sentiment_oracle):
    text = "A dull, charmless film "
    logits = sentiment_oracle.logits(text)
    prediction = sentiment.predict(text, targets=["positive"])
    assert [(label.text, label.token_ids) for label in prediction.candidates] == [
        ("NEGATIVE", (0,)),
        ("POSITIVE", (1,)),
    ]
    assert [label.logit for label in prediction.candidates] == list(map(approx, logits))
    assert prediction.targets[0].log_prob == approx(logits[1] - np.logaddexp(*logits))
    assert (prediction.text, prediction.head, prediction.continuation) == (text, "single_label", None)


def test_default_label_explanation_matches_explain_function(sentiment, sentiment_oracle):
    result = sentiment.explain("not bad at all")
    expected = skerry.explain_function(sentiment_oracle.make_mask_function(["not bad at all"], make_log_odds(1)), 4)
    assert_matches(get_effects(result), get_effects(expected))
    assert get_pair_texts(result)[0] == ["not", "bad"]
    assert (result.target, result.target_token_ids, result.target_tokens) == ("POSITIVE", (1,), ("POSITIVE",))
    assert (result.score, result.head, result.baseline, result.finish_reason) == ("log_odds", "single_label", "_", None)
    assert math.exp(result.target_log_prob) == approx(1 / (1 + math.exp(-result.full_score)))
    assert [(part.text, part.sources[0].text) for part in result.parts] == [("POSITIVE", "not")]
    assert result.usage.positions == 16 * 6  # Each input once, with no padding.


def test_a_reranker_is_explained_across_its_two_texts(reranker, reranker_oracle):
    result = reranker.explain(QUERY, text_pair=PASSAGE, top_k=4)
    expected = skerry.explain_function(
        reranker_oracle.make_mask_function([QUERY, PASSAGE], lambda logits: logits[0]), 9, top_k=4
    )
    assert_matches(get_effects(result), get_effects(expected))
    assert (result.text, result.target, result.score) == (f"{QUERY}\n{PASSAGE}", "score", "logit")
    assert [(turn.role, result.text[turn.start : turn.end]) for turn in result.turns] == [
        ("text", QUERY),
        ("text_pair", PASSAGE),
    ]
    assert [feature.message for feature in result.features] == [0] * 5 + [1] * 4
    assert any(len({result.features[index].message for index in pair.features}) == 2 for pair in result.pairs)


def test_spans_select_one_text_of_a_pair(reranker, reranker_oracle):
    request = {"text": QUERY, "text_pair": PASSAGE}
    assert get_feature_texts(reranker.explain(**request, frozen=[(0, 0, len(QUERY))], top_k=0)) == PASSAGE.split()
    result = reranker.explain(**request, features=[(0, 0, 8), (1, 9, 17)], delete=True)
    assert get_feature_texts(result) == ["how long", "one year"]
    assert result.baseline_score == approx(reranker_oracle.logits("is the warranty", "it lasts")[0])
    (masked,) = reranker.predict(**request, masked=[(1, 13, 17)]).candidates
    assert masked.logit == approx(reranker_oracle.logits(QUERY, "it lasts one _")[0])
    with pytest.raises(skerry.InvalidRequest, match="text_pair, a span must name"):
        reranker.explain(**request, frozen=[(0, 3)])


def test_token_ids_are_the_whole_input(reranker, reranker_oracle):
    result = reranker.explain(token_ids=reranker_oracle.tokenizer(QUERY, PASSAGE).input_ids, top_k=0)
    assert get_feature_texts(result) == [*QUERY.split(), *PASSAGE.split()]
    assert result.full_score == approx(reranker_oracle.logits(QUERY, PASSAGE)[0])


@pytest.mark.parametrize("unit", ["code_point", "utf8", "utf16"])
@pytest.mark.parametrize(
    "words",
    [
        ["Café", "NAÏVE", "cre\u0301me\u0301", "İstanbul"],  # The tokenizer lowers the case and drops the accents.
        ["😀", "unbelievably", "❤\ufe0f", "👩\u200d👩\u200d👧", "ok"],  # An emoji is its unknown token.
        ["don't", "猫", "soft\xadware", "!"],
    ],
)
def test_offsets_refer_to_the_unnormalized_text(reranker, reranker_oracle, words, unit):
    text, second = "\ufeff " + " \t ".join(words) + " \n", " ".join(words)
    result = reranker.explain(text, text_pair=second, top_k=0, sides="in_context", offset_unit=unit)
    boundaries = list(compute_offsets(result.text, unit))
    assert [
        result.text[boundaries.index(feature.start) : boundaries.index(feature.end)] for feature in result.features
    ] == words * 2
    assert get_feature_texts(result) == words * 2
    masked = [reranker_oracle.logits(text.replace(word, "_"), second)[0] for word in words]
    assert [result.full_score - feature.in_context for feature in result.features[: len(words)]] == list(
        map(approx, masked)
    )


def test_special_token_text_is_plain_by_default(reranker, reranker_oracle):
    assert get_feature_texts(reranker.explain("a [MASK] b", top_k=0)) == ["a", "[", "MASK", "]", "b"]
    result = reranker.explain("a [MASK] b", special_tokens=True, baseline="[MASK]")
    assert (get_feature_texts(result), result.baseline) == (["a", "b"], "[MASK]")
    assert result.baseline_score == approx(reranker_oracle.logits("[MASK] [MASK] [MASK]")[0])


def test_resamples_use_random_words(reranker):
    result = reranker.explain("how long", text_pair="one year", resamples=3)
    assert result.baseline == ""
    assert all(feature.spread > 0 for feature in result.features)
    assert result.usage.positions <= 3 * 16 * 7


def test_screen_finds_the_exact_pairs_and_is_repeatable(reranker, caplog):
    request = {"text": QUERY, "text_pair": "every kettle that we sell is covered for one year from the day of sale"}
    request |= {"sides": "in_context", "top_k": 3}
    screened = reranker.explain(**request, screen=True, cache_scope="screen")
    assert (screened.screened, screened.capped, caplog.records) == (True, False, [])
    assert_same(screened, reranker.explain(**request), ignore=["screened"])
    repeated = reranker.explain(**request, screen=True, cache_scope="screen")
    assert (repeated.pairs, repeated.usage.positions) == (screened.pairs, 0)


def test_focus_finds_the_decisive_phrase_of_a_long_review(sentiment, sentiment_oracle):
    sentences = ["We saw it on Friday.", "The seats were fine.", "It runs for two hours.", "A friend came along."] * 4
    text = " ".join([*sentences[:9], "It is a dreadful mess.", *sentences[9:]])
    result, length = sentiment.explain(text), len(sentiment_oracle.tokenizer(text).input_ids)
    strongest = max(result.features, key=lambda feature: feature.in_context)
    assert (result.focused, result.target) == (True, "NEGATIVE")
    assert strongest.text in ("dreadful", "mess")
    assert result.usage.positions <= max(8000, 59 * length)
    weakest = result.scan[np.argmin([abs(word.in_context) for word in result.scan])]
    masked = make_log_odds(0)(sentiment_oracle.logits(text[: weakest.start] + "_" + text[weakest.end :]))
    assert weakest.in_context == approx(result.full_score - masked)


def test_int8_selects_the_same_pair(reranker):
    exact = reranker.explain(QUERY, text_pair=PASSAGE, top_k=1)
    with skerry.load(RERANKER, precision="int8") as model:
        quantized, repeated = (model.explain(QUERY, text_pair=PASSAGE, top_k=1) for _ in range(2))
    assert (quantized.usage.precision, quantized.pairs[0].features) == ("int8", exact.pairs[0].features)
    errors = [abs(a.in_context - b.in_context) for a, b in zip(quantized.features, exact.features, strict=True)]
    assert 0 < max(errors) < 0.5
    assert quantized.islands == repeated.islands


@pytest.mark.parametrize("names", [("1.0", "2.0"), ("-1", "other"), ("+1", "other"), (".5", "other"), ("1e3", "other")])
def test_a_numeric_label_name_disables_indices(names):
    labels = Labels(names, "single_label")
    assert labels.find_label("target", names[0]) == (0,)
    with pytest.raises(skerry.InvalidRequest, match="not one of the model's labels"):
        labels.find_label("target", "0")
    assert Labels(("inf", "1 star"), "single_label").find_label("target", "0") == (0,)
