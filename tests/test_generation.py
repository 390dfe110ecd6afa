"""`max_new_tokens` and `by_token`, against transformers."""

import numpy as np
import pytest
import torch

import skerry
from support import SENTENCE, approx, assert_same, make_words, run_cli

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def generate_greedy(oracle, tokens, count):
    return oracle.network.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[
        0, len(tokens) :
    ].tolist()


@pytest.mark.parametrize("text", [SENTENCE, "def add(a, b):\n", make_words(300)])
def test_continuation_matches_transformers_and_each_token_runs_once(any_model, oracle, text):
    tokens = oracle.tokenizer.encode(text)
    prediction = any_model.predict(text, max_new_tokens=12, max_candidates=0)
    actual = prediction.continuation
    assert list(actual.token_ids) == generate_greedy(oracle, tokens, 12)
    assert (actual.text, actual.log_prob) == (
        oracle.tokenizer.decode(actual.token_ids),
        approx(oracle.log_prob(text, actual.token_ids)),
    )
    assert prediction.usage.positions == len(tokens) + 11
    assert any_model.predict(text).continuation is None


def test_a_chats_answer_is_explained_up_to_its_end_token(smol, smol_oracle):
    tokens = smol_oracle.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    *answer, end = generate_greedy(smol_oracle, tokens, 32)
    assert end == smol_oracle.tokenizer.eos_token_id
    result = smol.explain(messages=QUESTION)
    assert list(result.target_token_ids) == answer
    assert_same(result, smol.explain(messages=QUESTION, target_token_ids=answer), ignore=["finish_reason"])

    for copied in ("capital", "France"):
        index = result.target_tokens.index(f" {copied}")
        assert max(result.features, key=lambda feature: feature.by_token[index]).text == copied

    finished = [*QUESTION, {"role": "assistant", "content": result.target}]
    with pytest.raises(skerry.InvalidRequest, match=rf"target_message=-1 .* target_token_ids=\[{end}\]"):
        smol.explain(messages=finished)
    assert_same(result, smol.explain(messages=finished, target_message=-1), ignore=["finish_reason"])
    assert smol.explain(messages=finished, target_token_ids=[end], top_k=0).target == "<|im_end|>"
    prefilled = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    assert smol.explain(messages=prefilled, top_k=0).target == " is Paris."
    assert smol.predict(messages=finished, max_new_tokens=5).continuation.text == "<|im_end|>"


@pytest.mark.parametrize("contrast", [{"contrast": "b"}, {"contrast_token_ids": [5]}, {"contrast": "b", "stop": ["."]}])
def test_a_chat_with_a_contrast_requires_a_target_or_a_length(tiny, contrast):
    with pytest.raises(skerry.InvalidRequest, match="give target, target_message or max_new_tokens") as rejection:
        tiny.explain(messages=QUESTION, **contrast)
    assert rejection.value.field == next(iter(contrast))
    assert len(tiny.explain(messages=QUESTION, max_new_tokens=1, top_k=0, **contrast).target_token_ids) == 1


def test_generation_works_with_contrast_masks_and_trailing_space(model, server, smol):
    generated = model.predict("Salt and", max_new_tokens=3).continuation
    assert model.explain("Salt and ", max_new_tokens=3, contrast="sugar").target_token_ids == generated.token_ids
    masked = model.predict("Salt and", masked=[(0, 4)], max_new_tokens=3).continuation
    assert (
        masked.log_prob == approx(model.predict("_ and", max_new_tokens=3).continuation.log_prob) != generated.log_prob
    )
    assert generated.text in run_cli("predict", "Salt and", "--max-new-tokens", 3, "--server", server.address).stdout

    counting = "1, 2, 3, "  # SmolLM2 writes a space before a digit as a token of its own, so it is restored.
    kept = smol.predict(counting, max_new_tokens=4, literal=True).continuation
    assert smol.predict(counting, max_new_tokens=4).continuation.text == kept.text == "4, 5"
    result = smol.explain(counting, max_new_tokens=4, top_k=0)
    assert (result.text, result.target) == (counting, kept.text)


def test_default_length_is_clamped_and_an_explicit_one_must_fit(tiny):
    messages = [{"role": "user", "content": make_words(244)}]
    assert len(tiny.explain(messages=messages).target_token_ids) == 6
    with pytest.raises(skerry.InvalidRequest, match="257 tokens") as rejection:
        tiny.explain(messages=messages, max_new_tokens=7)
    assert rejection.value.field == "max_new_tokens"
    with pytest.raises(skerry.InvalidRequest, match="not both"):
        tiny.explain("Hi", target=" a", max_new_tokens=1)


def test_by_token_is_each_tokens_loss_from_masking(any_model, oracle):
    text, target = "They flew from Paris to", " New York 😀"
    result = any_model.explain(text, target=target, top_k=3, levels=True)
    assert result.target_tokens == (" New", " York", " 😀", "")
    ids, words = list(result.target_token_ids), text.split()

    def score_tokens(masked):
        prompt = oracle.tokenizer.encode(" ".join("_" if index in masked else word for index, word in enumerate(words)))
        return np.array([oracle.log_prob(prompt + ids[:index], ids[index : index + 1]) for index in range(len(ids))])

    groups = [((index,), feature) for index, feature in enumerate(result.features)]
    groups += [(island.features, island) for island in (*result.islands, *result.levels[-1].islands)]
    for group, item in groups:
        assert list(item.by_token) == [approx(loss) for loss in score_tokens(()) - score_tokens(group)]
        assert sum(item.by_token) == approx(item.in_context)


@pytest.mark.parametrize(
    "options",
    [{"score": "logit"}, {"resamples": 2}, {"text": make_words(20), "screen": True}, {"text": make_words(200)}],
    ids=["logit", "resamples", "screen", "focus"],
)
def test_by_token_sums_to_in_context(tiny, options):
    result = tiny.explain(**{"text": make_words(6), "max_new_tokens": 3} | options)
    for item in (*result.features, *result.islands):
        assert (len(item.by_token), sum(item.by_token)) == (3, approx(item.in_context))


@pytest.mark.parametrize("options", [{"contrast": " b"}, {"score": "probability"}])
def test_by_token_is_empty_for_non_additive_scores(tiny, options):
    result = tiny.explain(make_words(4), target=" a cat", **options)
    assert {item.by_token for item in (*result.features, *result.islands)} == {()}
