"""`parts`, `quick`, `turns` and partial results, against exact values and transformers."""

import asyncio
import json
import pickle
import threading
from dataclasses import asdict

import grpc
import pytest

import skerry
from skerry.rpc import wire
from skerry.v1 import explainer_pb2, explainer_pb2_grpc
from support import STORED_MODEL, approx, assert_attention_is_transformers, assert_same, make_words

CITIES = {
    "baker": "Lisbon",
    "doctor": "Oslo",
    "pilot": "Dublin",
    "farmer": "Vienna",
    "singer": "Rome",
    "judge": "Prague",
}
POLICIES = (
    "Items may be returned within 30 days of delivery for a full refund.\n"
    "Orders over 50 euros ship free and arrive in five working days.\n\n"
    "Laptops come with a two-year warranty. It covers the battery and the screen."
)
CHAT = [
    {"role": "system", "content": POLICIES},
    {"role": "user", "content": "How many days do I have to return an item?"},
]
ANSWER = "You have 30 days to return an item."


@pytest.mark.parametrize("names", [("model", "oracle"), ("smol", "smol_oracle")], ids=["gpt2", "SmolLM2"])
def test_the_traces_attention_matches_transformers(request, names):
    text, target = "The guide to Kilimanjaro said that", " Kilimanjaro is far too high for us"
    assert_attention_is_transformers(*map(request.getfixturevalue, names), text, target)


def test_where_all_words_are_features_the_parts_are_exact_and_free(any_model):
    result = any_model.explain("They flew from Paris to", target=" New York's 😀", all_pairs=True, offset_unit="utf16")
    assert [(part.text, part.start, part.end) for part in result.parts] == [
        (" New", 0, 4),
        (" York's", 4, 11),
        (" 😀", 11, 14),
    ]
    assert sum(part.log_prob for part in result.parts) == approx(result.target_log_prob)
    york = result.parts[1]
    expected = sorted(((sum(item.by_token[1:3]), item.text) for item in result.features), reverse=True)
    assert [(item.in_context, item.text, item.exact) for item in york.sources] == [
        (approx(effect), text, True) for effect, text in expected
    ]
    assert [(item.text, item.in_context, item.exact) for item in result.sources()] == [
        (item.text, approx(item.in_context), True)
        for item in sorted(result.features, key=lambda item: -item.in_context)
    ]
    assert (result.sources(4, 11), result.sources(6, 7), result.sources(4, 4)) == (york.sources, york.sources, ())
    assert (result.usage.masks <= 5 * 5 + 5 + 2 + 2, result.scan, result.turns) == (True, (), ())

    def score_first_part(*masked):
        spans = [(item.start, item.end) for item in masked]
        return any_model.predict(result.text, targets=[" New"], masked=spans).targets[0].log_prob

    pair = result.parts[0].pairs[0]
    one, other = (result.parts[0].sources[index] for index in pair.sources)
    second_difference = (
        score_first_part() - score_first_part(one) - score_first_part(other) + score_first_part(one, other)
    )
    assert (pair.in_context, pair.exact) == (approx(second_difference), True)


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("options", [{"contrast": " a big dog"}, {"score": "probability"}])
def test_a_non_additive_score_has_one_part(tiny, options, quick):
    request = {"text": make_words(8), "target": " a cat"} | options
    (part,), exact = tiny.explain(**request, quick=quick).parts, tiny.explain(**request)
    assert (part.text, part.log_prob) == (" a cat", approx(exact.target_log_prob))
    # So near the prompt's end, a sketch recomputes all of the prompt that follows.
    assert {item.start: item.in_context for item in part.sources} == {
        item.start: approx(item.in_context, 1e-9) for item in exact.features
    }


@pytest.fixture(scope="module")
def quick(smol):
    return smol.explain(messages=CHAT, target=ANSWER, quick=True)


def test_quick_gives_only_the_parts(quick, smol_oracle):
    assert (quick.features, quick.pairs, quick.islands, quick.baseline_score, quick.focused) == (
        (),
        (),
        (),
        None,
        False,
    )
    assert "".join(part.text for part in quick.parts) == ANSWER
    prompt = smol_oracle.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert quick.full_score == approx(smol_oracle.log_prob(prompt, ANSWER))
    assert quick.usage.positions <= len(prompt) + 40 * len(quick.target_token_ids) + 200
    assert [(turn.role, quick.text[turn.start : turn.end]) for turn in quick.turns] == [
        (message["role"], message["content"]) for message in CHAT
    ]
    scanned = {word.start: word.text for word in quick.scan}
    for part in quick.parts:
        effects = [source.in_context for source in part.sources]
        assert (effects, 4 <= len(effects) <= 16) == (sorted(effects, reverse=True), True)
        assert not any(item.exact for item in (*part.sources, *part.pairs))
        for source in part.sources:
            assert source.text == scanned[source.start] == quick.text[source.start : source.end]
            assert quick.turns[source.message].start <= source.start < quick.turns[source.message].end


def test_each_words_first_source_is_the_strongest_or_nearly(smol, quick):
    exact = smol.explain(messages=CHAT, target=ANSWER, granularity="word", top_k=0)
    both = zip(quick.parts, exact.parts, strict=True)
    significant = [
        (actual.sources[0], expected.sources) for actual, expected in both if expected.sources[0].in_context > 0.5
    ]
    assert len(significant) >= 4
    for first, sources in significant:
        (effect,) = (item.in_context for item in sources if item.start == first.start)
        assert effect > 0.8 * sources[0].in_context
        assert first.in_context == pytest.approx(effect, rel=0.4)


def test_a_sources_text_is_serialized_once_and_restored(smol, smol_server, quick):
    request = {"messages": CHAT, "target": ANSWER, "quick": True, "granularity": "paragraph", "offset_unit": "utf8"}
    with skerry.connect(smol_server.address) as remote:
        result = remote.explain(**request)
    assert_same(result, smol.explain(**request))
    paragraphs = [*POLICIES.split("\n\n"), CHAT[1]["content"]]
    for copy in (result, skerry.Explanation.from_json(result.to_json()), pickle.loads(pickle.dumps(result))):
        assert [{source.text for source in part.sources} for part in copy.parts] == [set(paragraphs)] * len(copy.parts)
    data = wire.to_message(explainer_pb2.ExplainResponse, result).SerializeToString()
    assert (data.count(b"two-year"), result.to_json().count("two-year")) == (2, 2)  # In the prompt, and in the scan.
    assert json.loads(quick.to_json()) == json.loads(json.dumps(asdict(quick)))
    assert "text='30'" in repr(quick.sources(9, 11))


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"granularity": "sentence"}, POLICIES.split("\n")[0]),
        ({"granularity": "line", "delete": True}, POLICIES.split("\n")[0]),
        ({"features": [(0, 22, 36), (0, 68, 88)]}, "within 30 days"),
        ({"resamples": 2, "top_k": 0}, "30"),
    ],
)
def test_sources_are_the_requests_own_units(smol, options, source):
    chat = [CHAT[0], CHAT[1] | {"frozen": True}, {"role": "assistant", "content": "You have", "frozen": True}]
    result = smol.explain(messages=chat, target=" 30", quick=True, **options)
    assert (result.sources()[0].text, {item.message for item in result.sources()}) == (source, {0})
    assert "top_k" not in options or not result.parts[0].pairs


def test_each_city_of_an_answer_traces_to_itself_and_features_carry_exact_values(smol):
    facts = " ".join(f"The {who} moved to {city}." for who, city in CITIES.items())
    target = ", ".join(f"the {who} to {city}" for who, city in CITIES.items())
    partials = []
    messages = [{"role": "user", "content": facts + " Who moved where?"}]
    result = smol.explain(messages=messages, target=target, max_positions=2000, partial=partials.append)
    assert (result.focused, result.usage.positions <= 2000) == (True, True)
    for explanation in (partials[1], result):
        top_sources = {part.text.strip(): part.sources[0].text for part in explanation.parts}
        assert [top_sources[city] for city in CITIES.values()] == list(CITIES.values())
    exact, first_token = {item.start: item.by_token for item in result.features}, 0
    for part in result.parts:
        n_tokens = next(n for n in range(1, 9) if "".join(result.target_tokens[first_token:][:n]) == part.text)
        for source in part.sources:
            assert source.exact == (source.start in exact)
            assert not source.exact or source.in_context == approx(sum(exact[source.start][first_token:][:n_tokens]))
        first_token += n_tokens


def test_a_long_chat_and_answer_fit_a_small_budget(tiny_long):
    result = tiny_long.explain(messages=[{"role": "user", "content": make_words(274)}], max_positions=2000)
    assert (len(result.target_token_ids), result.finish_reason, result.usage.positions <= 2000) == (32, "length", True)
    assert result.features
    assert all(part.sources for part in result.parts)


@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize("new_tokens", [1, 5, 15, 60])
def test_quick_takes_the_prompt_and_forty_positions_a_token(tiny_long, new_tokens, sample_count):
    result = tiny_long.explain(make_words(600), max_new_tokens=new_tokens, quick=True, resamples=sample_count)
    assert 600 < result.usage.positions <= 600 + sample_count * (40 * len(result.target_token_ids) + 200)


def test_a_fact_stated_twice_is_a_redundancy_of_its_part(smol):
    text = "The fair is in Vienna this year. Talks begin at nine. Hotels in Vienna fill up early. Where is the fair?"
    result = smol.explain(messages=[{"role": "user", "content": text}], target="The fair is in Vienna.", quick=True)
    city = result.parts[-2]
    assert [city.sources[index].text for index in city.pairs[0].sources] == ["Vienna", "Vienna"]
    assert city.pairs[0].in_context < -2


@pytest.mark.parametrize(
    "options",
    [{"quick": True}, {"text": make_words(90), "max_positions": 600}, {"target": " a", "contrast": " b c"}],
    ids=["quick", "focus", "exact"],
)
def test_partial_results_come_in_order_and_change_nothing(any_model, options):
    request, partials = {"text": "Salt and"} | options, []
    result = any_model.explain(**request, partial=partials.append)
    plain = any_model.explain(**request)
    assert_same(result, plain)
    assert result.usage.positions <= plain.usage.positions + 1
    first, second = partials
    later = ["features", "top_k", "pairs", "islands", "baseline_score", "parts", "scan", "focused"]
    assert_same(first, result, ignore=later)
    assert (first.features, first.parts, first.baseline_score, first.usage.positions < 100) == ((), (), None, True)
    assert [part.text for part in second.parts] == [part.text for part in result.parts]
    assert bool(second.features) == (not result.scan)


@pytest.mark.parametrize("connected", [False, True])
def test_partial_results_in_asyncio(model, server, connected):
    async_model = skerry.aio.connect(server.address) if connected else skerry.aio.local.AsyncLocalModel(model)
    seen = []

    async def partial(result):
        await asyncio.sleep(0.2)  # Unlike progress, none is skipped.
        seen.append((bool(result.parts), threading.current_thread()))

    result = asyncio.run(async_model.explain("Salt and", quick=True, partial=partial))
    assert seen == [(False, threading.main_thread()), (True, threading.main_thread())]
    assert_same(result, model.explain("Salt and", quick=True))


def test_a_stream_has_partial_results_only_if_asked(server):
    with grpc.insecure_channel(server.address) as channel:
        stub = explainer_pb2_grpc.ExplainerStub(channel)
        for partials, expected in [(False, ["result"]), (True, ["partial", "partial", "result"])]:
            request = explainer_pb2.ExplainRequest(text="Salt and", partials=partials)
            kinds = [update.WhichOneof("update") for update in stub.ExplainStream(request)]
            assert [kind for kind in kinds if kind != "progress"] == expected
        with pytest.raises(grpc.RpcError, match="only ExplainStream"):
            stub.Explain(request)


def test_a_partial_callback_may_call_the_model_or_raise(tiny):
    inner = []
    tiny.explain(make_words(5), quick=True, partial=lambda result: inner.append(tiny.predict("Hi", timeout=60)))
    assert len(inner) == 2
    with pytest.raises(KeyError):
        tiny.explain(make_words(5), partial=lambda result: {}.popitem())
    assert tiny.backend.queue.get_backlog() == (0, 0)


def test_the_graph_with_attention_is_cached_and_rebuilt_if_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path)
    expected = skerry.load(STORED_MODEL).explain("the cat sat", baseline="a", quick=True)
    (cached,) = tmp_path.glob("skerry/attention-*/*")
    original = cached.read_bytes()
    cached.write_bytes(original[:-9])
    assert_same(skerry.load(STORED_MODEL).explain("the cat sat", baseline="a", quick=True), expected)
    assert cached.read_bytes() == original
