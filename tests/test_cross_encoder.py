"""A checkpoint that sentence-transformers saved gives the scores of its `CrossEncoder`, or is rejected by name."""

import json
import shutil
from functools import cache

import pytest

import skerry
from checkpoint_support import edit_json
from classifier_support import predict_logits
from skerry.convert.locate import export_model
from skerry.models.cross_encoder import MODEL_CONFIG, MODULE_CONFIG, MODULES
from skerry.models.source import ModelSource
from support import approx, get_feature_texts
from transformers5_cases import CROSS_ENCODERS, PAIR, read_reference

REQUEST = {"text": PAIR[0], "text_pair": PAIR[1]}
MASKED = [(0, 4, 9), (1, 8, 14)]  # The spans that the reference's input "masked" replaces.


@pytest.fixture(scope="module")
def load_reranker(transformers5_checkpoints):
    return cache(lambda case: skerry.load(transformers5_checkpoints / f"{case}-reranker"))


@pytest.fixture
def copy_reranker(transformers5_checkpoints, tmp_path):
    return lambda case: shutil.copytree(transformers5_checkpoints / f"{case}-reranker", tmp_path / case)


@pytest.mark.parametrize("case", CROSS_ENCODERS)
def test_scores_match_cross_encoder(transformers5_checkpoints, load_reranker, case):
    model, expected = load_reranker(case), read_reference(transformers5_checkpoints, f"{case}-reranker")
    labels = model.predict(**REQUEST, targets=list(model.info().labels)).targets
    assert [label.logit for label in labels] == list(map(approx, expected["pair"]))
    assert [label.probability for label in labels] == list(map(approx, expected["probabilities"]))
    assert predict_logits(model, **REQUEST, masked=MASKED) == list(map(approx, expected["masked"]))


@pytest.mark.parametrize("case", CROSS_ENCODERS)
def test_features_cover_only_the_two_texts(load_reranker, case):
    result = load_reranker(case).explain(**REQUEST, top_k=0)
    assert get_feature_texts(result) == " ".join(PAIR).split()
    assert [feature.message for feature in result.features] == [0, 0, 0, 1, 1, 1]
    turns = [(turn.role, result.text[turn.start : turn.end]) for turn in result.turns]
    assert turns == list(REQUEST.items())


def test_span_offsets_exclude_default_prompt(load_reranker):
    model = load_reranker("prompt")
    assert predict_logits(model, "the quick fox", masked=[(0, 0, 3)]) == predict_logits(model, "_ quick fox")


def test_deleting_first_line_keeps_default_prompt(load_reranker):
    model = load_reranker("prompt")
    result = model.explain("the fox\nmy dog", granularity="line", delete=True, target="a", score="logit")
    assert get_feature_texts(result) == ["the fox", "my dog"]
    assert result.full_score - result.features[0].in_context == approx(predict_logits(model, "my dog")[0])


def test_messages_and_rendered_text_match_pair_score(transformers5_checkpoints, load_reranker):
    model = load_reranker("template-with-options")
    expected = list(map(approx, read_reference(transformers5_checkpoints, "template-with-options-reranker")["pair"]))
    messages = [{"role": "query", "content": PAIR[0]}, {"role": "document", "content": PAIR[1]}]
    assert predict_logits(model, messages=messages) == expected
    assert model.predict(messages=messages, chat_template_kwargs={"question": "Why?"}).text.endswith("<turn>Why?")
    assert predict_logits(model, model.predict(**REQUEST).text, special_tokens=True) == expected


def test_predict_rejects_input_over_max_length(load_reranker):
    model = load_reranker("prompt")
    assert (model.info().context_tokens, load_reranker("lowercase").info().context_tokens) == (32, 64)
    document = "dog " * 22  # With the default prompt's 6 tokens, the query's 1, and 3 special ones.
    assert model.predict("fox", text_pair=document).usage.positions == 32
    with pytest.raises(skerry.InvalidRequest) as error:
        model.predict("fox", text_pair=document + "dog")
    assert (error.value.field, error.value.reason, error.value.amount) == ("text_pair", "CONTEXT_LIMIT", 33)


@pytest.mark.parametrize(
    ("options", "field", "reason"),
    [
        ({"text_pair": ""}, "text_pair", "BAD_FIELD"),
        ({"text_pair": "dog " * 200}, "text_pair", "CONTEXT_LIMIT"),
        ({"text_pair": "a<turn>b", "special_tokens": True}, "special_tokens", "BAD_FIELD"),
    ],
)
def test_predict_rejects_invalid_template_pair(load_reranker, options, field, reason):
    with pytest.raises(skerry.InvalidRequest, match=f"^{field}: ") as error:
        load_reranker("template").predict(**REQUEST | options)
    assert (error.value.field, error.value.reason) == (field, reason)


def test_predict_rejects_template_that_drops_document(copy_reranker, tmp_path):
    directory = copy_reranker("template")
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")
    export_model(str(directory), tmp_path / "exported")
    assert json.loads((tmp_path / "exported/skerry.json").read_text())["format"] == 4
    with pytest.raises(skerry.InvalidRequest, match=r"text_pair: .* 'document'"):
        skerry.load(tmp_path / "exported").predict(**REQUEST)


@pytest.mark.parametrize(
    ("case", "file", "changes", "message"),
    [
        ("prompt", MODEL_CONFIG, {"activation_fn": "torch.nn.modules.activation.Tanh"}, "activation_fn .*Tanh"),
        ("template", MODEL_CONFIG, {"activation_fn": "torch.nn.Softmax"}, "Softmax .* one label"),
        ("prompt", MODEL_CONFIG, {"prompts": {"rank": "a [SEP] "}}, r"default prompt .* \[SEP\]"),
        ("prompt", MODULE_CONFIG, {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        ("prompt", MODULE_CONFIG, {"module_output_name": "other"}, "module_output_name"),
        ("prompt", MODULE_CONFIG, {"config_kwargs": {"hidden_act": "relu"}}, "config_kwargs"),
        ("prompt", MODULE_CONFIG, {"max_seq_length": 2}, "max_length 2"),
        ("prompt", MODULE_CONFIG, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (
            "prompt",
            MODULE_CONFIG,
            {"modality_config": {"text": {"method": "forward", "method_output_name": "hidden_states"}}},
            "modality_config",
        ),
        ("template", MODULE_CONFIG, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding="),
        (
            "template",
            MODULE_CONFIG,
            {"processing_kwargs": {"chat_template": {"continue_final_message": True}}},
            "continue_final_message",
        ),
    ],
)
def test_load_rejects_unsupported_setting(copy_reranker, case, file, changes, message):
    directory = copy_reranker(case)
    edit_json(directory / file, **changes)
    with pytest.raises(skerry.ModelError, match=message):
        skerry.load(directory)


def test_load_rejects_extra_module(copy_reranker):
    path = copy_reranker("prompt") / MODULES
    dense = {"type": "sentence_transformers.base.modules.dense.Dense", "path": "1_Dense"}
    path.write_text(json.dumps([*json.loads(path.read_text()), dense]))
    with pytest.raises(skerry.ModelError, match=r"module .*Dense .* is not supported"):
        skerry.load(path.parent)


@pytest.mark.parametrize(
    "config",
    [
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}},
        {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"},
    ],
)
def test_legacy_activation_is_read_from_config(copy_reranker, config):
    directory = copy_reranker("prompt")
    (directory / MODULES).unlink()  # Without it, `CrossEncoder` reads none of its other files.
    edit_json(directory / "config.json", **config)
    settings = ModelSource.find(str(directory)).cross_encoder
    assert (settings.head, settings.default_prompt) == ("multi_label", "")


def test_embedding_model_files_are_ignored(copy_reranker):
    directory = copy_reranker("prompt")
    edit_json(directory / MODEL_CONFIG, model_type="SentenceTransformer")
    assert ModelSource.find(str(directory)).cross_encoder is None
