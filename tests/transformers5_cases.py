"""Small random checkpoints, which the newest transformers and sentence-transformers save and run."""

import json
import os
import subprocess
import sys

import numpy as np

from support import ROOT, make_words

TEXT = make_words(40)
SAMPLES = ["the quick fox", " the  fox ", "the</s>lazy dog<turn> over", "<turn>my friend"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [4.0] * 4}
# Four layers, so that the trace reads two. The last two differ in their windows, in both orders.
SLIDING = {"sliding_window": 6, "num_hidden_layers": 4}
SLIDING_FIRST = SLIDING | {"layer_types": ["sliding_attention", "full_attention"] * 2}
SLIDING_LAST = SLIDING | {"layer_types": ["full_attention", "sliding_attention"] * 2}
GEMMA = {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 6.0}

# A prompt several windows long, and masks of it in which `BASELINE_TOKEN` replaces a token.
PROMPT, TARGET, BASELINE_TOKEN = list(range(40, 64)), [70, 71, 72], 9
MASKS = np.vstack([np.ones(len(PROMPT), bool), np.random.default_rng(0).random((12, len(PROMPT))) < 0.8])


def make_case(model_type, rope=None, edit=None, has_stored_head=False, tokenizer=None, **config):
    if model_type != "gpt2":
        config.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": 500000.0} | (rope or {}))
    return {
        "model_type": model_type,
        "config": config,
        "edit": edit,
        "has_stored_head": has_stored_head,
        "tokenizer": tokenizer,
    }


GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
FAMILIES = {
    "gemma2": make_case("gemma2", **GEMMA, **SLIDING_FIRST),
    "gemma3_text": make_case("gemma3_text", rope_parameters=GEMMA3_ROPE, **GEMMA, **SLIDING_LAST),
    "gpt2": make_case(
        "gpt2",
        scale_attn_by_inverse_layer_idx=True,
        activation_function="relu",
        tie_word_embeddings=False,
        edit={"num_attention_heads": 4},
    ),
    "gpt_neox": make_case("gpt_neox", {"partial_rotary_factor": 0.5}),
    "llama": make_case("llama", LLAMA3, attention_bias=True, mlp_bias=True, edit={"rope_theta": 10000.0}),
    "ministral": make_case("mistral", {"rope_type": "linear", "factor": 4.0}, num_hidden_layers=4, edit=SLIDING_LAST),
    "mistral": make_case("mistral", sliding_window=6),
    "olmo2": make_case("olmo2"),
    "phi3": make_case(
        "phi3",
        LONGROPE | {"partial_rotary_factor": 0.5, "factor": 2.0},
        original_max_position_embeddings=64,
        sliding_window=6,
        edit={"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}},
    ),
    "qwen2": make_case("qwen2", {"rope_type": "dynamic", "factor": 4.0}, use_sliding_window=True, **SLIDING_FIRST),
    "qwen3": make_case(
        "qwen3",
        YARN | {"beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False},
        tie_word_embeddings=True,
    ),
    "smollm3": make_case("smollm3", no_rope_layers=[0, 1, 1, 0], use_sliding_window=True, **SLIDING_LAST),
}
OLD_KEYS = {"rope_parameters": None}  # Before transformers 5, each family had its own keys for the rotary embedding.
VARIANTS = {
    "old-llama": make_case(
        "llama",
        edit=OLD_KEYS
        | {
            "rope_theta": 1000.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0},
            "original_max_position_embeddings": 32,
        },
    ),
    "old-gemma3": make_case(
        "gemma3_text",
        rope_parameters=GEMMA3_ROPE,
        sliding_window=6,
        edit=OLD_KEYS
        | {"layer_types": None, "_sliding_window_pattern": None, "sliding_window_pattern": 2}
        | {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "old-neox": make_case(
        "gpt_neox",
        use_parallel_residual=False,
        attention_bias=False,
        edit=OLD_KEYS | {"rotary_emb_base": 100, "rotary_pct": 0.75},
    ),
    "old-phi3": make_case(
        "phi3",
        original_max_position_embeddings=64,
        edit=OLD_KEYS | {"rope_scaling": {"type": "su", "short_factor": [2.0] * 8, "long_factor": [4.0] * 8}},
    ),
    "old-smollm3": make_case("smollm3", edit=OLD_KEYS),
    "untied-head": make_case(
        "llama", tie_word_embeddings=True, has_stored_head=True, tokenizer={"add_prefix_space": True}
    ),
}
TOKENIZERS = {
    "no-prefix-space": make_case(
        "llama", tokenizer={"add_prefix_space": False, "tokenizer_class": "LlamaTokenizerFast"}
    ),
    "phi3-no-prefix-space": make_case("phi3", tokenizer={"add_prefix_space": False}),
    "ministral-no-prefix-space": make_case("ministral", tokenizer={"add_prefix_space": False}),
    "legacy": make_case("llama", tokenizer={"add_prefix_space": True, "legacy": True, "add_bos_token": False}),
    "byte-level": make_case("llama", tokenizer={"add_prefix_space": True, "byte_level": True}),
    "no-class": make_case("llama", tokenizer={"add_prefix_space": False, "tokenizer_class": None}),
    "from-5": make_case(
        "llama", tokenizer={"add_prefix_space": False, "backend": "tokenizers", "added_tokens_decoder": {}}
    ),
    "mistral-prefix-space": make_case("mistral", tokenizer={"add_prefix_space": True}),
    "mistral-no-prefix-space": make_case("mistral", tokenizer={"add_prefix_space": False}),
}
REJECTED = {
    "longrope": make_case(
        "llama", YARN | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    ),
    "proportional": make_case("llama", {"rope_type": "proportional", "partial_rotary_factor": 0.5}),
    "attention_factor": make_case(
        "phi3", LONGROPE | {"partial_rotary_factor": 0.5, "attention_factor": 2.0}, original_max_position_embeddings=64
    ),
    "use_bidirectional_attention": make_case(
        "gemma3_text", rope_parameters=GEMMA3_ROPE, use_bidirectional_attention=True
    ),
    "is_causal": make_case("qwen3", is_causal=False),
}
PAIR = ["The quick  fox ", " my old friend"]
# The logits of each classifier are recorded for these inputs.
INPUTS = {
    "pair": PAIR,
    "masked": ["The _  fox ", " my old _"],
    "separator_in_first": ["the [SEP] quick fox", "my friend"],
    "separator_in_second": ["the quick fox", "my [SEP] friend"],
    "separator_in_single": ["the [SEP] quick fox"],
}
# `last_call` has the options of the tokenizer's last call before it is saved, which tokenizer.json records.
CLASSIFIERS = {
    "bert": {"model_type": "bert", "last_call": {"padding": "max_length", "max_length": 32}},
    "bert-without-types": {"model_type": "bert", "tokenizer_type": "distilbert"},
    "distilbert": {"model_type": "distilbert", "last_call": {"truncation": True, "max_length": 4}},
    "roberta": {"model_type": "roberta"},
    "xlm-roberta": {"model_type": "xlm-roberta"},
    "olmo2": {"model_type": "olmo2", "pad_token_id": -1},
}
TOKENIZER_CLASSES = [
    None,
    *("BertTokenizer", "BertTokenizerFast", "DistilBertTokenizerFast", "ElectraTokenizer", "ConvBertTokenizer"),
    *("MobileBertTokenizer", "SqueezeBertTokenizerFast", "MPNetTokenizer", "PreTrainedTokenizerFast"),
    *("TokenizersBackend", "DPRQuestionEncoderTokenizer", "LayoutLMTokenizer", "FunnelTokenizer"),
]

FLAT_TEMPLATE = """\
{% for message in messages %}
<turn>{{ message.role }}: {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}<turn>{{ question }}{% endif %}"""
STRUCTURED_TEMPLATE = FLAT_TEMPLATE.replace("message.content", "message.content[0].text")
DEFAULT_PROMPT = {"prompts": {"rank": "Rank my 'Old' dog\n", "unused": "the fox"}, "default_prompt_name": "rank"}
# `options` are the arguments of `CrossEncoder`, and `module` has attributes of its Transformer module.
CROSS_ENCODERS = {
    "template": {"model_type": "qwen3", "num_labels": 1, "template": FLAT_TEMPLATE},
    "template-with-options": {
        "model_type": "llama",
        "num_labels": 1,
        "template": STRUCTURED_TEMPLATE,
        "options": DEFAULT_PROMPT,
        "module": {"processing_kwargs": {"chat_template": {"add_generation_prompt": True, "question": "Relevant?"}}},
    },
    "prompt": {"model_type": "bert", "activation": "Sigmoid", "options": DEFAULT_PROMPT | {"max_length": 32}},
    "lowercase": {
        "model_type": "roberta",
        "problem_type": "multi_label_classification",
        "activation": "Softmax",
        "options": DEFAULT_PROMPT,
        "module": {"do_lower_case": True, "processing_kwargs": {"text": {"max_length": 64, "padding": "max_length"}}},
    },
}


def save_cases(directory, packages):
    """Save the cases with transformers 5, installed in `packages`. PyTorch comes from this environment."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", packages]
    subprocess.run([*install, "transformers>=5", "scikit-learn", "sentencepiece"], check=True)
    subprocess.run([*install, "--no-deps", "sentence-transformers>=6"], check=True)
    job = {
        "text": TEXT,
        "samples": SAMPLES,
        "prompts": np.where(MASKS, PROMPT, BASELINE_TOKEN).tolist(),
        "target": TARGET,
        "classifiers": CLASSIFIERS,
        "cross_encoders": CROSS_ENCODERS,
        "tokenizer_classes": TOKENIZER_CLASSES,
        "inputs": INPUTS,
        "cases": FAMILIES | VARIANTS | TOKENIZERS | REJECTED,
    }
    subprocess.run(
        [sys.executable, ROOT / "tests/save_with_transformers5.py", directory],
        input=json.dumps(job).encode(),
        env=os.environ | {"PYTHONPATH": str(packages)},
        check=True,
    )
    return directory


def read_reference(directory, name):
    """Return what the reference library computed for the case `name`."""
    return json.loads((directory / f"{name}.json").read_text())
