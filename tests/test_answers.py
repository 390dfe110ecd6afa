"""Where the model's own answer ends, and that what Predict returns is explained as itself."""

import pytest
import tokenizers
from tokenizers import decoders, models

import skerry
from skerry.contract import QueryResult, ScoredTokens
from skerry.explainer.generate import GreedyDecoder
from skerry.text.token_codec import TokenCodec
from skerry.text.tokenizer import Tokenizer
from support import approx, assert_same, run_cli

JAPANESE = "猫が好きです。犬も"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def generate_answer(tokenizer, tokens, max_new_tokens, stop=(), capacity=100, end=50256):
    """Return the text and the finish reason for a model that generates `tokens`."""
    steps = iter(ScoredTokens((token,), -1.0, 0.0) for token in tokens)
    decoder = GreedyDecoder(tokenizer, TokenCodec(tokenizer, 10**6), {end}, 1 + capacity, max_new_tokens, stop)
    answer = decoder.generate(lambda queries: [QueryResult({}, [next(steps)])], (0,), next(steps))
    assert answer.scored.log_prob == -len(answer.scored.tokens)
    return tokenizer.decode(answer.scored.tokens), answer.finish_reason


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """A tokenizer that encodes everything but `a` as bytes, as SentencePiece does its unknown characters."""
    vocabulary = {"a": 256} | {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(path := tmp_path_factory.mktemp("bytes") / "tokenizer.json"))
    return Tokenizer(path)


def test_the_answer_is_extended_to_the_end_of_its_character(any_model, oracle):
    result = any_model.explain(JAPANESE, top_k=0)
    assert (len(result.target), len(result.target_token_ids) > 1, result.finish_reason) == (1, True, "length")
    assert "\ufffd" not in result.target
    assert result.full_score == approx(oracle.log_prob(JAPANESE, result.target_token_ids))
    longest = any_model.predict(JAPANESE, max_new_tokens=6).continuation
    for count in range(1, 6):
        actual = any_model.predict(JAPANESE, max_new_tokens=count).continuation
        assert count <= len(actual.token_ids) <= count + 3
        assert "\ufffd" not in actual.text
        assert longest.text.startswith(actual.text)


@pytest.mark.parametrize("count", range(1, 12))
def test_with_byte_fallback_no_word_is_lost(byte_fallback, count):
    text, reason = generate_answer(byte_fallback, "猫が😀é".encode(), count)
    assert ("猫が😀é".startswith(text), reason) == (True, "length")
    assert count <= len(text.encode()) <= count + 3


def test_an_incomplete_character_is_dropped(byte_fallback, model):
    assert generate_answer(byte_fallback, [256, 0xE7, 0x8C, 0], 9, end=0) == ("a", "end")
    assert generate_answer(byte_fallback, "a猫".encode(), 2, capacity=3) == ("a", "length")
    assert generate_answer(byte_fallback, [256, *[0xE7] * 9], 2) == ("a", "length")
    with pytest.raises(skerry.InvalidRequest, match="no whole character"):
        generate_answer(byte_fallback, [0xE7] * 9, 1)
    tokenizer = model.backend.tokenizer  # For gpt2, U+FFFD itself is one token, and whole.
    assert generate_answer(tokenizer, tokenizer.encode_continuation("\ufffd", False), 1) == ("\ufffd", "length")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["."], ("One cat sat", "stop")),
        (["\n", " sat."], ("One cat", "stop")),
        (["at"], ("One", "stop")),  # It begins inside " cat".
        (["t. T", "Then"], ("One cat", "stop")),
        (["One"], ("One", "stop")),  # No token stands before it.
        (["鰻"], ("One cat sat. Then", "stop")),
        (["dog"], ("One cat sat. Then 鰻", "end")),
    ],
)
def test_the_answer_ends_with_the_last_whole_token_before_a_stop(model, stop, expected):
    tokenizer = model.backend.tokenizer
    tokens = (*tokenizer.encode_continuation("One cat sat. Then 鰻", False), 50256)
    assert generate_answer(tokenizer, tokens, 20, stop) == expected


def test_stop_through_each_interface(any_model):
    text = "Monday, Tuesday, Wednesday,"
    prediction = any_model.predict(text, stop=["Saturday"])
    assert (prediction.continuation.text, prediction.finish_reason) == (" Thursday, Friday,", "stop")
    result = any_model.explain(text, stop=["Saturday"], top_k=0)
    assert_same(result, any_model.explain(text, target=" Thursday, Friday,", top_k=0), ignore=["finish_reason"])
    assert result.finish_reason == "stop"
    assert any_model.predict(text, stop=["Saturday"], max_new_tokens=2).finish_reason == "length"
    assert (any_model.predict(text).finish_reason, any_model.explain("Hi", target=" a").finish_reason) == (None, None)


def test_a_chat_reports_its_finish_reason(smol, smol_server):
    assert smol.predict(messages=QUESTION, max_new_tokens=32).finish_reason == "end"
    flags = "--messages", f"user:{QUESTION[0]['content']}", "--top-k", 0, "--server", smol_server.address
    assert "cut off" in run_cli("explain", *flags, "--max-new-tokens", 3).stdout
    assert '"finish_reason": "stop"' in run_cli("explain", *flags, "--stop", " of", "--json").stdout


def test_candidate_texts_are_unique_and_round_trip_as_targets(any_model):
    candidates = any_model.predict(JAPANESE, max_candidates=8).candidates
    assert sum("\ufffd" in candidate.text for candidate in candidates) >= 4
    assert len({candidate.text for candidate in candidates}) == 8
    scored = any_model.predict(JAPANESE, targets=[candidate.text for candidate in candidates]).targets
    assert [candidate.token_ids for candidate in scored] == [candidate.token_ids for candidate in candidates]
    result = any_model.explain(JAPANESE, target=candidates[0].text, top_k=0)
    assert (result.target_token_ids, result.full_score) == (candidates[0].token_ids, approx(candidates[0].log_prob))
    assert len(any_model.predict(JAPANESE, targets=[candidates[0].text], literal=True).targets[0].token_ids) > 1


@pytest.mark.parametrize("name", ["model", "smol"])
def test_every_tokens_text_round_trips(request, name):
    parser = request.getfixturevalue(name).backend.parser
    for token in [*range(600), *range(600, parser.vocab_size, 37)]:
        text = parser.codec.format_tokens((token,))
        named = parser.codec.parse_token(text)
        assert (parser.tokenizer.encode_continuation(text, False) if named is None else (named,)) == (token,)
    assert parser.codec.parse_token("a<token 99>") is None
