"""`Explanation.get_request_span`: a result's spans select the same tokens when they are sent back."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import skerry
from skerry.call import Call
from skerry.explainer.parse_text import TextParser
from skerry.models.manifest import Generation
from skerry.options import parse_options
from skerry.requests import ExplainRequest
from skerry.results import CODECS
from skerry.text.features import Splitter, describe_features
from skerry.text.tokenizer import Tokenizer
from support import approx
from template_support import NAMED, read_templates, save_tokenizer

TEMPLATES = read_templates() | read_templates("tools")
PARTS = ["Sun", " a", " ", "\n", "\n\n", ". ", '"', "\\", "{", "}", "é", "😀", "鰻", "\t", "\x01", "<table>", "</s>"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
VISIBLE_TEXTS = TEXTS.filter(str.strip)
UNITS = st.sampled_from(list(CODECS))
GRANULARITIES = st.sampled_from(["token", "word", "sentence", "line", "paragraph"])
CHAT = [{"role": "system", "content": " 😀 Be brief.\n"}, {"role": "user", "content": "Où est Paris?"}]


@pytest.fixture(scope="module")
def parsers(tmp_path_factory):
    tokenizer = Tokenizer(save_tokenizer(tmp_path_factory.mktemp("spans")))
    return {name: TextParser(tokenizer, 1000, 1000, Generation((), text, NAMED)) for name, text in TEMPLATES.items()}


def slice_text(text, start, end, unit):
    codec, width = CODECS[unit]
    return text.encode(codec)[start * width : end * width].decode(codec)


def check_round_trip(parser, **options):
    """Check each feature's request span as `features`, `masked` and `frozen`. Return the features."""
    request = parse_options(ExplainRequest, options)
    parsed = parser.parse_explain(request, Call())
    prompt, units = parsed.prompt, parsed.split_units(request)
    features = describe_features(prompt, units)
    messages = [() if feature.message is None else (feature.message,) for feature in features]
    spans = [
        (*message, feature.request_start, feature.request_end)
        for message, feature in zip(messages, features, strict=True)
    ]
    assert Splitter(prompt).select_spans(spans, "features") == units
    for index, span in enumerate(spans):
        assert Splitter(prompt).select_spans([span], "masked") == [units[index]]
        if others := units[:index] + units[index + 1 :]:
            remaining = parsed.split_units(replace(request, frozen=(span,)))
            assert [unit.runs for unit in remaining] == [unit.runs for unit in others]
    return features


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40)
@given(st.lists(VISIBLE_TEXTS, min_size=4, max_size=4), st.booleans(), UNITS, GRANULARITIES)
def test_a_chats_spans_round_trip(parsers, name, contents, has_prefill, unit, granularity):
    roles = ["user", "assistant", "tool", "assistant" if has_prefill else "user"]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
    for feature in check_round_trip(parsers[name], messages=messages, offset_unit=unit, granularity=granularity):
        request_text = slice_text(contents[feature.message], feature.request_start, feature.request_end, unit)
        assert request_text in feature.text or json.dumps(request_text, ensure_ascii=False)[1:-1] in feature.text


@given(VISIBLE_TEXTS, UNITS, GRANULARITIES)
def test_the_spans_of_text_and_token_ids_round_trip(model, text, unit, granularity):
    parser, options = model.backend.parser, {"offset_unit": unit, "granularity": granularity}
    for feature in check_round_trip(parser, text=text, **options):
        assert slice_text(text, feature.request_start, feature.request_end, unit) == feature.text
    tokens, _ = parser.tokenizer.encode_text(text, special_tokens=False)
    for feature in check_round_trip(parser, token_ids=tokens, **options):
        assert parser.tokenizer.decode(tokens[feature.request_start : feature.request_end]).lstrip() == feature.text


@given(VISIBLE_TEXTS, VISIBLE_TEXTS, UNITS, GRANULARITIES)
def test_the_spans_of_a_text_pair_round_trip(reranker, text, text_pair, unit, granularity):
    texts = f"{text} a", f"{text_pair} a"
    options = {"text": texts[0], "text_pair": texts[1], "offset_unit": unit, "granularity": granularity}
    for feature in check_round_trip(reranker.backend.parser, **options):
        request_text = slice_text(texts[feature.message], feature.request_start, feature.request_end, unit)
        assert request_text == feature.text.rstrip()


@pytest.mark.parametrize(
    ("prompt", "unit"),
    [
        ({"messages": CHAT}, "utf16"),
        ({"text": "😀 Où est Paris?"}, "utf8"),
        ({"token_ids": [504, 3575, 282]}, "code_point"),
    ],
)
def test_masking_a_request_span_reproduces_its_effect(smol, smol_server, prompt, unit):
    prompt = prompt | {"offset_unit": unit}
    result = smol.explain(**prompt, target=" France", top_k=0)
    spans = {(feature.start, feature.end): result.get_request_span(feature) for feature in result.features}
    with skerry.connect(smol_server.address) as remote:
        for feature in result.features[:: len(spans) - 1]:
            (masked,) = remote.predict(**prompt, targets=[" France"], masked=[result.get_request_span(feature)]).targets
            assert result.full_score - masked.log_prob == approx(feature.in_context)
        received = [
            remote.explain(**prompt, target=" France", **options) for options in ({"top_k": 0}, {"quick": True})
        ]
    for explanation in (*received, *(skerry.Explanation.from_json(explanation.to_json()) for explanation in received)):
        items = [*explanation.features, *explanation.sources(), *explanation.parts[0].sources]
        assert items
        assert [explanation.get_request_span(item) for item in items] == [spans[item.start, item.end] for item in items]


def test_an_item_without_a_request_span_is_rejected(tiny):
    result = tiny.explain("Salt and", top_k=0)
    with pytest.raises(skerry.InvalidRequest, match="no feature or source from 1 to 4"):
        result.get_request_span(replace(result.features[0], start=1))
    stored = replace(result, features=(skerry.Feature("Salt", 0, 4, 0, 1),))
    with pytest.raises(skerry.InvalidRequest, match=r"before version 0\.4"):
        stored.get_request_span(stored.features[0])
