"""Each kind of classifier, with random weights, gives transformers' scores."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import skerry
from checkpoint_support import edit_json
from classifier_support import (
    HEADS,
    TOKENIZERS,
    LabelOracle,
    get_effects,
    make_log_odds,
    predict_logits,
    save_tiny_classifier,
)
from skerry.models.encoders import ENCODERS
from support import approx, assert_matches, assert_same, build_context, get_feature_texts, make_words

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FIRST, SECOND = "The unbelievable café closed", "It never reopened"
PAD = 50256  # The pad token of the decoders.


def compute_sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def test_each_encoder_family_has_a_case():
    assert ENCODERS.keys() == TOKENIZERS.keys() <= HEADS.keys()


@pytest.mark.parametrize("family", HEADS)
def test_scores_and_islands_match_transformers(tiny_classifier, family):
    model, oracle = tiny_classifier(family)
    expected = oracle.logits(FIRST, SECOND)
    assert predict_logits(model, FIRST, text_pair=SECOND) == list(map(approx, expected))
    assert predict_logits(model, FIRST) == list(map(approx, oracle.logits(FIRST)))

    label, head = int(expected.argmax()), model.info().head
    measure = make_log_odds(label) if head == "single_label" else lambda logits: logits[label]
    result = model.explain(FIRST, text_pair=SECOND)
    assert_matches(
        get_effects(result),
        get_effects(skerry.explain_function(oracle.make_mask_function([FIRST, SECOND], measure), 7)),
    )
    assert (get_feature_texts(result), result.target_token_ids) == ([*FIRST.split(), *SECOND.split()], (label,))
    probability = (
        np.exp(expected[label]) / np.exp(expected).sum() if head == "single_label" else compute_sigmoid(expected[label])
    )
    assert result.likeliest.probability == approx(probability)


def test_config_selects_head(tiny_classifier):
    actual = {family: (info.head, info.labels) for family in HEADS for info in [tiny_classifier(family)[0].info()]}
    numbered = ("LABEL_0", "LABEL_1", "LABEL_2")
    assert (actual["bert"], actual["roberta"]) == (("multi_label", numbered), ("single_label", numbered))
    assert (actual["gpt2"], actual["llama"]) == (("score", numbered), ("score", ("score",)))


@pytest.mark.parametrize("family", ["distilbert", "roberta", "xlm-roberta", "llama"])
def test_text_may_fill_context(tiny_classifier, family):
    model, oracle = tiny_classifier(family)
    context = model.info().context_tokens
    assert context == (126 if "roberta" in family else 128)
    text = " ".join(["a"] * (context - oracle.tokenizer.num_special_tokens_to_add()))
    result = model.explain(text, score="logit")
    assert (result.focused, result.full_score) == (True, approx(oracle.logits(text).max()))
    with pytest.raises(skerry.InvalidRequest, match=f"text: {context + 1} tokens, over the limit of {context}"):
        model.explain(text + " a")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_encoder_attention_matches_first_token_attention(tiny_classifier, family):
    model, oracle = tiny_classifier(family)
    context = build_context(model, text=FIRST, text_pair=SECOND)
    values = []
    layers = [layer for name, layer in oracle.network.named_modules() if name.endswith(("self.value", "v_lin"))]
    hooks = [layer.register_forward_hook(lambda _, inputs, output: values.append(output[0])) for layer in layers]
    outputs = oracle.network(**oracle.tokenizer(FIRST, SECOND, return_tensors="pt"), output_attentions=True)
    for hook in hooks:
        hook.remove()
    total = 0
    for weights, rows in list(zip(outputs.attentions, values, strict=True))[len(layers) // 2 :]:
        shares = weights[0, :, 0] * rows.view(len(rows), 4, -1).norm(dim=2).T
        total += (shares / shares.sum(dim=1, keepdim=True)).mean(dim=0).numpy()
    expected = [total[span.token_start : span.token_end].sum() for span in context.units]
    assert context.create_scorers(context.units)[0].compute_attention()[0] == pytest.approx(expected, abs=1e-4)


def test_roberta_pad_token_has_no_position(tiny_classifier):
    model, oracle = tiny_classifier("roberta")
    assert predict_logits(model, "one two three", masked=[(0, 3)], baseline="<pad>") == list(
        map(approx, oracle.logits("<pad> two three"))
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_decoder_supports_trace_and_screen(tiny_classifier, family, caplog):
    model, _ = tiny_classifier(family)
    traced, exact = (model.explain(make_words(4), quick=quick).sources()[0] for quick in (True, False))
    assert (traced.text, traced.in_context, traced.exact) == (exact.text, approx(exact.in_context), False)
    screened = model.explain(make_words(30), top_k=2, screen=True)
    assert (screened.screened, caplog.records) == (True, [])
    assert_same(screened, model.explain(make_words(30), top_k=2), ignore=["screened", "capped", "parts"])


def test_decoder_runs_in_int8(tiny_classifier):
    _, oracle = tiny_classifier("llama")
    with skerry.load(oracle.network.name_or_path, precision="int8") as model:
        assert 0 < abs(predict_logits(model, FIRST)[0] - oracle.logits(FIRST)[0]) < 0.2


def test_reward_model_pools_last_non_pad_token(tiny_classifier):
    model, oracle = tiny_classifier("llama")
    messages = [{"role": "user", "content": "Name a fruit", "frozen": True}, {"role": "assistant", "content": "A pear"}]
    tokens = oracle.tokenizer.apply_chat_template(messages, return_tensors="pt")
    assert tokens[0, -1] == oracle.network.config.pad_token_id
    result = model.explain(messages=messages)
    assert (get_feature_texts(result), result.full_score) == (
        ["A", "pear"],
        approx(oracle.network(tokens).logits.item()),
    )


@pytest.mark.parametrize(
    ("family", "tokens", "masking"),
    [
        ("llama", [11, 12, 13, 14], {"baseline_token_id": PAD}),
        ("gpt2", [11, 12, 13], {"baseline_token_id": PAD}),
        ("llama", [11, PAD, 13, PAD, 14], {"delete": True}),
    ],
)
def test_masked_input_pools_last_non_pad_token(tiny_classifier, family, tokens, masking):
    model, oracle = tiny_classifier(family)
    indices = [index for index, token in enumerate(tokens) if token != PAD]

    def compute_score(mask):
        masked = [index for index, is_kept in zip(indices, mask, strict=True) if not is_kept]
        if "delete" in masking:
            inputs = np.delete(tokens, masked)
        else:
            inputs = np.where(np.isin(range(len(tokens)), masked), PAD, tokens)
        return oracle.network(torch.tensor(inputs)[None]).logits[0, 0].item()

    request = {"token_ids": tokens, "granularity": "token", "target_token_ids": [0]} | masking
    expected = skerry.explain_function(lambda masks: list(map(compute_score, masks)), len(indices))
    assert_matches(get_effects(model.explain(**request)), get_effects(expected))
    last_two = [(index, index + 1) for index in indices[-2:]]
    logits = predict_logits(model, token_ids=tokens, masked=last_two, **masking)
    assert logits[0] == approx(compute_score(np.arange(len(indices)) < len(indices) - 2))
    with pytest.raises(skerry.InvalidRequest, match=r"screen: .* pad token"):
        model.explain(**request, screen=True)


@pytest.mark.parametrize("text", ["one", "one two three"])
def test_trace_skips_pad_baseline_at_last_word(tiny_classifier, text):
    model, oracle = tiny_classifier("llama")
    result = model.explain(text, baseline="<|endoftext|>", quick=True)
    *kept, last = text.split()
    (source,) = (source for source in result.sources() if source.text == last)
    assert result.full_score - source.in_context == approx(oracle.logits(" ".join(kept) + "<|endoftext|>")[0])


@pytest.mark.parametrize("options", [{"padding": "max_length"}, {"padding": True, "pad_to_multiple_of": 8}])
def test_saved_tokenizer_padding_is_ignored(tiny_classifier, tmp_path, options):
    _, oracle = tiny_classifier("bert")
    directory = shutil.copytree(oracle.network.name_or_path, tmp_path / "padded")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer(FIRST, **options)
    tokenizer.save_pretrained(directory)
    logits = predict_logits(skerry.load(directory), FIRST, text_pair=SECOND)
    assert logits == list(map(approx, oracle.logits(FIRST, SECOND)))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer .* no fast version"),
        ("roberta", {"tokenizer_class": "PhobertTokenizer", "backend": "custom"}, "PhobertTokenizer .* no fast"),
        ("gpt2", {"model_input_names": ["input_ids", "token_type_ids"]}, "returns token_type_ids .* model_input_names"),
    ],
)
def test_load_rejects_unsupported_tokenizer_class(tiny_classifier, tmp_path, family, settings, message):
    directory = shutil.copytree(tiny_classifier(family)[1].network.name_or_path, tmp_path / "edited")
    edit_json(directory / "tokenizer_config.json", **settings)
    with pytest.raises(skerry.ModelError, match=message):
        skerry.load(directory)


@pytest.mark.parametrize(
    ("family", "base_class", "labels"),
    [
        ("distilbert", "AutoModelForMaskedLM", ["a", "b", "c", "d"]),
        ("roberta", "AutoModel", None),
        ("bert", "AutoModelForSequenceClassification", None),
        ("qwen3", "AutoModelForCausalLM", ["bad", "good"]),
    ],
)
def test_adapter_replaces_head(tmp_path, family, base_class, labels):
    base = save_tiny_classifier(tmp_path / "base", family, auto_class=base_class, num_hidden_layers=1)
    label_count = len(labels) if labels else 5
    network = AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=label_count, ignore_mismatched_sizes=True
    )
    adapted = get_peft_model(network, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(0.2 * torch.randn_like(weight))
    adapted.save_pretrained(tmp_path / "lora")
    if labels:
        (tmp_path / "lora/config.json").write_text(json.dumps({"id2label": dict(enumerate(labels))}))
    model = skerry.load(tmp_path / "lora")
    assert predict_logits(model, FIRST, text_pair=SECOND) == list(
        map(approx, LabelOracle(base, adapted).logits(FIRST, SECOND))
    )
    assert list(model.info().labels) == (labels or [f"LABEL_{index}" for index in range(5)])


def test_tokenizer_without_token_types_uses_type_zero(tiny_classifier, tmp_path):
    directory = shutil.copytree(tiny_classifier("bert")[1].network.name_or_path, tmp_path / "untyped")
    edit_json(directory / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    expected = LabelOracle(directory).logits(FIRST, SECOND)
    assert predict_logits(skerry.load(directory), FIRST, text_pair=SECOND) == list(map(approx, expected))
    assert expected[0] != approx(tiny_classifier("bert")[1].logits(FIRST, SECOND)[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM.*explain_function"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification.*explain_function"),
        ({"architectures": None}, "names no head"),
        ({"model_type": "deberta-v2"}, "'deberta-v2' is not supported.*xlm-roberta"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type 'relative_key'"),
        ({"model_type": "roberta", "pad_token_id": -1}, "pad_token_id -1"),
        ({"is_decoder": True}, "is_decoder"),
        ({"auto_map": {"AutoModelForSequenceClassification": "own.Model"}}, "requires custom code"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "id2label"),
        ({"id2label": {"0": "a", "1": "b"}}, "cannot load the weights"),
    ],
)
def test_load_rejects_unsupported_classifier(tiny_classifier, tmp_path, config, message):
    directory = shutil.copytree(tiny_classifier("bert")[1].network.name_or_path, tmp_path / "edited")
    edit_json(directory / "config.json", **config)
    with pytest.raises(skerry.ModelError, match=message):
        skerry.load(directory)
