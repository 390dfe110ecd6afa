"""Edge cases of tokenization and feature splitting, in process and over gRPC."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import skerry
from skerry.text.offsets import compute_offsets
from support import SENTENCE, approx, assert_same, get_feature_texts

CLINIC = "Dr. Vale opened a clinic in the U.S. Virgin Islands."
CITED = ["Trams run all night.[2]", "Tickets cost extra.[3]", "Dogs ride free."]
ENCODINGS = {"code_point": ("utf-32-le", 4), "utf8": ("utf-8", 1), "utf16": ("utf-16-le", 2)}


def assert_consistent(model, explanation, **options):
    codec, width = ENCODINGS[explanation.offset_unit]
    encoded, previous_end = explanation.text.encode(codec), 0
    for feature in explanation.features:
        assert previous_end <= feature.start < feature.end
        assert encoded[feature.start * width : feature.end * width].decode(codec) == feature.text
        assert not feature.text[0].isspace()
        previous_end = feature.end
    members = sorted(index for island in explanation.islands for index in island.features)
    assert members == list(range(len(explanation.features)))
    (target,) = model.predict(explanation.text, targets=[explanation.target], literal=True, **options).targets
    assert explanation.full_score == approx(target.log_prob)


def test_one_word(any_model, oracle):
    explanation = any_model.explain("Rain", target=" is")
    assert (get_feature_texts(explanation), explanation.pairs, explanation.top_k) == (["Rain"], (), 0)
    assert explanation.islands[0].attribution == approx(oracle.log_prob("Rain", " is") - oracle.log_prob("_", " is"))


@pytest.mark.parametrize("granularity", ["token", "word"])
@pytest.mark.parametrize("text", ["I ate 鰻 and", "We 👩‍👩‍👧 love", "Wait , what ?\n\n  So", "  \tindented\r\n"])
def test_features_cover_the_text(any_model, text, granularity):
    explanation = any_model.explain(text, target=" the", granularity=granularity)
    assert explanation.text == text
    assert "".join(get_feature_texts(explanation)) == "".join(text.split())
    assert_consistent(any_model, explanation)


@given(
    st.text(
        st.characters(exclude_categories=["Cs"]) | st.sampled_from(" \n.'a鰻\u0301\u200d👩"), min_size=1, max_size=14
    ),
    st.sampled_from(["auto", "token", "word", "sentence"]),
    st.sampled_from(list(ENCODINGS)),
)
def test_any_unicode(tiny, text, granularity, unit):
    assume(text.strip())
    explanation = tiny.explain(text, target=" the", granularity=granularity, offset_unit=unit, max_positions=300)
    assert explanation.text in (text, text[:-1])
    assert explanation.focused or "".join("".join(get_feature_texts(explanation)).split()) == "".join(text.split())
    assert_consistent(tiny, explanation)
    island = explanation.islands[0]
    spans = [(explanation.features[i].start, explanation.features[i].end) for i in island.features]
    (masked,) = tiny.predict(text, targets=[" the"], masked=spans, offset_unit=unit).targets
    assert island.in_context == approx(explanation.full_score - masked.log_prob)


@given(st.lists(st.integers(0, 50256) | st.integers(94, 255), min_size=1, max_size=8))
def test_any_token_ids(tiny, oracle, tokens):
    assume(oracle.tokenizer.decode(tokens, skip_special_tokens=True).strip())
    explanation = tiny.explain(token_ids=tokens, granularity="token")
    assert explanation.text == oracle.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    assert all(explanation.text[f.start : f.end] == f.text for f in explanation.features)
    assert explanation.full_score == approx(tiny.predict(token_ids=tokens).candidates[0].log_prob)


@pytest.mark.parametrize(
    ("text", "granularity", "expected"),
    [
        ("John's dog won't, O'Neil said!", "word", ["John's", "dog", "won't", ",", "O'Neil", "said", "!"]),
        ("cafe\u0301 in 2024 👩‍👩‍👧", "word", ["cafe\u0301", "in", "2024", "👩‍👩‍👧"]),
        ("我喜欢吃苹果。", "word", ["我", "喜欢", "吃", "苹果", "。"]),
        ("x = read_all(path)", "word", ["x", "=", "read", "_", "all", "(", "path", ")"]),
        ("Mr. Lee paid 3.50. Why? He", "sentence", ["Mr. Lee paid 3.50.", "Why?", "He"]),
        (CLINIC, "sentence", [CLINIC]),
        ("Ask J. A. Vale on Jan. 5. Go. Now", "sentence", ["Ask J. A. Vale on Jan. 5.", "Go.", "Now"]),
        (
            "In the U.S. It is B. Why? Ask Dr. \nLee",
            "sentence",
            ["In the U.S.", "It is B.", "Why?", "Ask Dr.", "Lee"],
        ),
        (" ".join(CITED), "sentence", CITED),
        ("Go.[1][2] Stop!(3, 4) Why?² So", "sentence", ["Go.[1][2]", "Stop!(3, 4)", "Why?²", "So"]),
        ('"Go."[^a] See.[1](http://a.b/c?D) So', "sentence", ['"Go."[^a]', "See.[1](http://a.b/c?D)", "So"]),
        ("[1] Go now.\n[2] Stop.", "sentence", ["[1] Go now.", "[2] Stop."]),
        ("下雨了。【2】回家。（好）", "sentence", ["下雨了。【2】", "回家。", "（好）"]),
        ("下雨了。我们回家", "sentence", ["下雨了。", "我们回家"]),
        ("def f(x):\n    y = x.real\n    return", "sentence", ["def f(x):", "y = x.real", "return"]),
    ],
)
def test_granularity_splits(tiny, text, granularity, expected):
    assert get_feature_texts(tiny.explain(text, granularity=granularity, top_k=0)) == expected


def test_a_candidate_that_is_part_of_a_character(any_model):
    partial = next(c for c in any_model.predict("鰻鰻鰻").candidates if "\ufffd" in c.text)
    assert any_model.explain("鰻鰻鰻", target_token_ids=partial.token_ids).full_score == approx(partial.log_prob)


def test_special_token_text(any_model, oracle):
    plain = any_model.explain("<|endoftext|>Hi", target=" there", top_k=0)
    tokens = oracle.tokenizer.encode("<|endoftext|>Hi", split_special_tokens=True)
    assert plain.full_score == approx(oracle.log_prob(tokens, " there"))
    special = any_model.explain("<|endoftext|>Hi", target=" there", special_tokens=True)
    assert special.features == (skerry.Feature("Hi", 13, 15, 1, 2),)
    assert special.baseline_score == approx(oracle.log_prob("<|endoftext|>_", " there"))


def test_a_chat_template(smol):
    text = "<|im_start|>user\nName a colour.<|im_end|>\n<|im_start|>assistant\n"
    explanation = smol.explain(text, special_tokens=True, granularity="sentence")
    assert get_feature_texts(explanation) == ["user", "Name a colour.", "assistant"]
    assert_consistent(smol, explanation, special_tokens=True)


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ({"text": "Salt and "}, {"text": "Salt and"}),
        ({"text": "Room 17 ", "target": "45"}, {"text": "Room 17", "target": " 45"}),
        ({"text": "Salt and", "target": "pepper"}, {"text": "Salt and", "target": " pepper"}),
        ({"text": "Salt and ", "target": " pepper"}, {"text": "Salt and", "target": " pepper"}),
        ({"text": "Salt and ", "target_token_ids": [13385]}, {"text": "Salt and", "target": " pepper"}),
        ({"text": "Salt and ", "contrast": "sugar"}, {"text": "Salt and", "contrast": " sugar"}),
        ({"text": "He plays the", "target": "xylophone"}, {"text": "He plays the", "target": " xylophone"}),
        ({"text": "Born in 17", "target": "45"}, {"text": "Born in 17", "target": "45", "literal": True}),
    ],
)
def test_boundary_spaces_are_normalized(any_model, typed, canonical):
    assert_same(any_model.explain(**typed), any_model.explain(**canonical))


def test_token_ids_differ_from_their_text_only_in_request_spans(any_model):
    from_tokens, from_text = any_model.explain(token_ids=np.array([43061, 290])), any_model.explain("Salt and")
    assert list(map(from_tokens.get_request_span, from_tokens.features)) == [(0, 1), (1, 2)]
    features = tuple(
        replace(feature, request_start=feature.start, request_end=feature.end) for feature in from_tokens.features
    )
    assert_same(replace(from_tokens, features=features), from_text)


def test_literal_text_and_indentation_are_scored_as_sent(any_model, oracle):
    for text, options in [("Salt and ", {"literal": True}), ("def f():\n    ", {})]:
        explanation = any_model.explain(text, target=" return", **options)
        assert explanation.text == text
        assert explanation.full_score == approx(oracle.log_prob(text, " return"))


@pytest.mark.parametrize("text", ["def f():\n    ", "def f():\n\t", "def f():\n", "Salt and  "])
def test_no_space_is_added_after_white_space(any_model, oracle, text):
    explanation = any_model.explain(text, target="return", contrast="pass", top_k=0)
    assert (explanation.text, explanation.target, explanation.contrast) == (text, "return", "pass")
    assert explanation.full_score == approx(oracle.log_prob(text, "return") - oracle.log_prob(text, "pass"))
    assert any_model.predict(token_ids=oracle.tokenizer.encode(text), targets=["return"]).targets[0].text == "return"


@pytest.mark.parametrize("special_tokens", [False, True])
@pytest.mark.parametrize(
    ("option", "as_ids"),
    [
        ("target", {"target_token_ids": [50256]}),
        ("contrast", {"contrast_token_ids": [50256]}),
        ("baseline", {"baseline_token_id": 50256}),
    ],
)
def test_a_lone_special_token_text_is_parsed_as_the_token(any_model, option, as_ids, special_tokens):
    actual = any_model.explain("The end. ", **{option: "<|endoftext|>"}, special_tokens=special_tokens)
    assert_same(actual, any_model.explain("The end.", **as_ids))


def test_predict_parses_a_special_token_target_unless_literal(any_model):
    prediction = any_model.predict("Thanks for reading!", targets=["<|endoftext|>"])
    (candidate,) = (candidate for candidate in prediction.candidates if candidate.text == "<|endoftext|>")
    assert prediction.targets == (candidate,)
    (plain,) = any_model.predict("Thanks for reading!", targets=["<|endoftext|>"], literal=True).targets
    assert len(plain.token_ids) == 7


@pytest.mark.parametrize("options", [{"max_candidates": 0}, {"max_candidates": 1, "masked": [(0, 4)]}])
def test_a_trailing_space_with_few_candidates(any_model, options):
    actual = any_model.predict("salt and ", **options)
    assert len(actual.candidates) == options["max_candidates"]
    assert_same(actual, any_model.predict("salt and", **options))


def test_a_trailing_space_is_kept_if_the_model_predicts_it(smol):
    text = "The Second World War ended in the year "
    explanation = smol.explain(text, top_k=0)
    assert (explanation.text, explanation.target) == (text, "1")
    assert smol.predict(text).text == text


def test_frozen_spans(any_model, oracle):
    explanation = any_model.explain("Review: terrible plot", frozen=[(0, 8)], target=".")
    assert get_feature_texts(explanation) == ["terrible", "plot"]
    assert explanation.baseline_score == approx(oracle.log_prob("Review: _ _", "."))


def test_spans_snap_to_tokens_and_are_sorted(any_model):
    assert get_feature_texts(any_model.explain("a wonderful day out", features=[(11, 19), (2, 5)])) == [
        "wonderful",
        "day out",
    ]
    assert get_feature_texts(any_model.explain(token_ids=[64, 7932, 1110], features=[(1, 3)])) == ["wonderful day"]


@pytest.mark.parametrize(("unit", "span"), [("code_point", (2, 5)), ("utf16", (3, 6)), ("utf8", (5, 8))])
def test_a_span_after_an_emoji(any_model, unit, span):
    (feature,) = any_model.explain("😀 big cat", features=[span], offset_unit=unit).features
    assert (feature.text, feature.start, feature.end) == ("big", *span)
    assert compute_offsets("😀 big", unit)[2] == span[0]


def test_targets_of_several_tokens_and_contrasts(any_model, oracle):
    def compute_score(text):
        return oracle.log_prob(text, " cat") - oracle.log_prob(text, " caterpillar")

    assert any_model.explain("He plays the", target=" xylophone").full_score == approx(
        oracle.log_prob("He plays the", " xylophone")
    )
    explanation = any_model.explain("I saw a", target=" cat", contrast=" caterpillar", top_k=0)
    assert explanation.islands[1].alone == approx(compute_score("_ saw _") - compute_score("_ _ _"))
    assert explanation.islands[1].in_context == approx(compute_score("I saw a") - compute_score("I _ a"))


def test_multi_token_scores_match_predict(any_model):
    city, state = any_model.predict("I live in", targets=[" New York City", "New Jersey"]).targets
    assert state.text == " New Jersey"
    for score in ("log_prob", "logit", "probability"):
        explanation = any_model.explain("I live in", target=city.text, contrast=state.text, score=score)
        assert explanation.full_score == approx(getattr(city, score) - getattr(state, score), 1e-6)


def test_predict_reproduces_an_island_effect(any_model):
    explanation = any_model.explain(SENTENCE, target="Super")
    island = max(explanation.islands, key=lambda island: len(island.features))
    spans = [(explanation.features[i].start, explanation.features[i].end) for i in island.features]
    full, masked = (
        any_model.predict(SENTENCE, targets=["Super"], masked=masked_spans).targets[0] for masked_spans in ([], spans)
    )
    assert island.in_context == approx(full.log_prob - masked.log_prob)


def test_a_feature_that_equals_its_baseline(any_model):
    explanation = any_model.explain("a _ b", top_k=3)
    assert skerry.Island((1,), 0, 0, 0, by_token=(0,)) in explanation.islands
    assert [pair.features for pair in explanation.pairs] == [(0, 2)]


def test_a_baseline_of_several_tokens(any_model, oracle):
    explanation = any_model.explain("Salt and", target=" pepper", baseline="[PAD]")
    assert explanation.baseline_score == approx(oracle.log_prob("[PAD] [PAD]", " pepper"))


def test_levels(any_model):
    with_levels = any_model.explain("Salt and pepper to", levels=True, top_k=0)
    assert [len(level.islands) for level in with_levels.levels] == [4, 3, 2, 1]
    for level in with_levels.levels:
        direct = any_model.explain("Salt and pepper to", top_k=level.top_k).islands
        assert [(i.features, approx(i.attribution)) for i in direct] == [
            (i.features, i.attribution) for i in level.islands
        ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines_and_paragraphs(tiny, newline):
    def split_prompt(granularity, **prompt):
        result = tiny.explain(**prompt, target=" the", granularity=granularity, top_k=0)
        assert result.granularity == granularity
        return [text.replace(newline, "\n") for text in get_feature_texts(result)]

    text = "\nOne. Two\n  three\n \t\nFour\n\n\nFive".replace("\n", newline)
    assert split_prompt("line", text=text) == ["One. Two", "three", "Four", "Five"]
    assert split_prompt("paragraph", text=text) == ["One. Two\n  three", "Four", "Five"]
    chat = [{"role": "system", "content": f"One{newline}two"}, {"role": "user", "content": "Three"}]
    assert split_prompt("paragraph", messages=chat) == ["One\ntwo", "Three"]
