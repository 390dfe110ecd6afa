"""A checkpoint that Skerry cannot reproduce is rejected with an error that names the cause."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import skerry
from checkpoint_support import compute_full_score, edit_json
from support import SENTENCE, approx


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification.*explain_function"),
        ({"architectures": ["LlamaModel"]}, "LlamaModel.*explain_function"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types 'chunked_attention'"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "for each layer type"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 4.0}}, "disagree"),
        ({"rope_parameters": {"rope_type": "linear"}}, "config of .* is not valid.*factor"),
    ],
)
def test_load_rejects_unsupported_config(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    with pytest.raises(skerry.ModelError, match=message):
        skerry.load(tmp_path)


def test_load_rejects_undeclared_score_head(checkpoint, tiny_checkpoint):
    AutoModelForSequenceClassification.from_pretrained(tiny_checkpoint).save_pretrained(checkpoint)
    edit_json(checkpoint / "config.json", architectures=None)
    with pytest.raises(skerry.ModelError, match=r"score\.weight.*explain_function"):
        skerry.load(checkpoint)


def test_load_rejects_model_object(tiny_checkpoint):
    with pytest.raises(skerry.ModelError, match=r"not as a GPT2LMHeadModel.*save_pretrained"):
        skerry.load(AutoModelForCausalLM.from_pretrained(tiny_checkpoint))


def test_load_rejects_missing_tokenizer(tiny_checkpoint, tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny_checkpoint).save_pretrained(tmp_path)
    with pytest.raises(skerry.ModelError, match=r"has no tokenizer.*tokenizer\.save_pretrained"):
        skerry.load(tmp_path)


@pytest.mark.parametrize("settings", [{"tokenizer_class": "TokenizersBackend"}, {"extra_special_tokens": ["!"]}, None])
def test_load_accepts_each_tokenizer_format(checkpoint, tiny, settings):
    if settings:
        edit_json(checkpoint / "tokenizer_config.json", **settings)
    else:
        (checkpoint / "tokenizer.json").unlink()  # That leaves vocab.json and merges.txt.
    assert compute_full_score(checkpoint) == approx(tiny.explain(SENTENCE, target=" a").full_score)
