"""A LoRA adapter gives peft's scores, and any other adapter is rejected by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import skerry
from checkpoint_support import compute_full_score, edit_json, save_adapter
from skerry.models.source import ModelSource
from support import approx, save_tiny_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def saved_adapter(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    save_adapter(tiny_checkpoint, directory)
    return directory


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "lora")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_rslora": True}),
        ("qwen3", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("gpt_neox", {"target_modules": ["query_key_value"], "bias": "all"}),
    ],
)
def test_standalone_adapter_matches_peft(tmp_path, model_type, options):
    base = save_tiny_checkpoint(tmp_path / "base", model_type, tie_word_embeddings=True, head_dim=8)
    expected = save_adapter(base, tmp_path / "lora", **options)
    assert compute_full_score(tmp_path / "lora") == approx(expected)


def test_adapter_applies_to_weights_in_its_directory(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "both")
    unadapted = ModelSource.find(str(directory)).compute_fingerprint()
    expected = save_adapter(tiny_checkpoint, directory)
    edit_json(directory / "adapter_config.json", base_model_name_or_path="moved away")
    assert ModelSource.find(str(directory)).compute_fingerprint() != unadapted
    assert compute_full_score(directory) == approx(expected)


def test_fingerprint_covers_adapter_and_base(adapter, tiny_checkpoint, tmp_path):
    base = shutil.copytree(tiny_checkpoint, tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    keys = {ModelSource.find(str(adapter)).compute_fingerprint()}
    for path in (base / "model.safetensors", adapter / "adapter_model.safetensors"):
        save_file({name: 2 * value for name, value in load_file(path).items()}, path)
        keys.add(ModelSource.find(str(adapter)).compute_fingerprint())
    assert len(keys) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "'PREFIX_TUNING' adapters are not supported"),
        ({"peft_type": "IA3"}, "'IA3' adapters are not supported"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS.*explain_function"),
        ({"task_type": "SEQ_CLS"}, r"lacks weights: score\.weight"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away"}, "base model was not found.*base_model_name_or_path"),
        ({"target_modules": ["c_attn", "c_fc"]}, "does not fit.*missing adapter keys"),
        ({"layers_to_transform": [0]}, "does not fit.*unexpected adapter keys"),
        ({"r": 8}, "does not fit"),
    ],
)
def test_load_rejects_unsupported_adapter(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(skerry.ModelError, match=message):
        skerry.load(adapter)


def test_load_rejects_stacked_adapters(adapter):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    with pytest.raises(skerry.ModelError, match="has an adapter itself"):
        skerry.load(adapter)


def test_load_rejects_pickled_adapter(adapter):
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(skerry.ModelError, match=r"has no adapter_model\.safetensors"):
        skerry.load(adapter)
