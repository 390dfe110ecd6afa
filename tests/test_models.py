import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

import skerry
from launch import Server
from skerry.convert.locate import export_model, locate_model
from skerry.models import families
from skerry.models.checkpoint import ALIASES, find_local_directory
from skerry.models.shipped import SHIPPED
from skerry.text.tokenizer import Tokenizer
from support import (
    ROOT,
    SENTENCE,
    Oracle,
    approx,
    assert_same,
    get_feature_texts,
    run_cli,
    wait_until,
)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_shipped_graph_matches_fresh_export(model, tmp_path):
    assert run_cli("export", "gpt2", tmp_path / "gpt2").returncode == 0
    fresh = skerry.load(tmp_path / "gpt2")
    assert fresh.info() == model.info()
    assert fresh.explain(SENTENCE).islands == model.explain(SENTENCE).islands
    assert fresh.predict(SENTENCE).candidates == model.predict(SENTENCE).candidates


def test_unrelated_directory_does_not_shadow_alias(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert find_local_directory("gpt2") is None
    assert locate_model("gpt2").name == "openai-community/gpt2"
    (tmp_path / "gpt2/adapter_config.json").touch()
    assert find_local_directory("gpt2") == tmp_path / "gpt2"


def test_each_alias_has_a_shipped_graph():
    assert {path.parent.name for path in SHIPPED.glob("*/body.onnx")} == set(ALIASES)


def test_first_load_needs_no_export_shows_progress_and_then_works_offline(tmp_path):
    env = {"HF_HUB_CACHE": str(tmp_path), "TQDM_POSITION": "-1"}  # The hub's switch for a bar without a terminal.
    script = """
import sys, skerry
print(skerry.load("distilgpt2").predict("Salt and").candidates[0].log_prob)
assert "torch" not in sys.modules
"""

    def run_script(**extra_env):
        return subprocess.run(
            [sys.executable, "-c", script], env=os.environ | env | extra_env, capture_output=True, text=True
        )

    assert "could not be downloaded" in run_script(HF_HUB_OFFLINE="1").stderr
    first = run_script()
    assert first.returncode == 0, first.stderr
    assert "100%" in first.stderr
    assert run_script(HF_HUB_OFFLINE="1").stdout == first.stdout
    (snapshot,) = tmp_path.glob("*/snapshots/*")
    assert float(first.stdout) == approx(float(Oracle(snapshot).logits([43061, 290])[-1].log_softmax(0).max()))

    with (snapshot / "model.safetensors").open("r+b") as weights:
        weights.seek(200_000_000)
        weights.write(bytes(4096))
    assert "checksum is wrong" in run_script(HF_HUB_OFFLINE="1").stderr


def test_shipped_graph_requires_matching_config(model, tmp_path, monkeypatch):
    source = locate_model("gpt2").paths["model.safetensors"].parent
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(source / name)
    config = json.loads((source / "config.json").read_text())
    monkeypatch.setitem(sys.modules, "skerry.convert.export", None)

    (tmp_path / "config.json").write_text(json.dumps(config))
    local_model = skerry.load(tmp_path)
    assert local_model.info().revision.startswith("sha256:")
    assert_same(local_model.predict(SENTENCE), model.predict(SENTENCE))
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_head": 6, "num_attention_heads": 12}))
    assert locate_model(tmp_path).paths["body.onnx"] == SHIPPED / "gpt2/body.onnx"
    for change in ({"scale_attn_by_inverse_layer_idx": True}, {"num_attention_heads": 6}, {"num_hidden_layers": 6}):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(skerry.ModelError, match="export extra"):
            skerry.load(tmp_path)

    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["GPT2ForTokenClassification"]}))
    with pytest.raises(skerry.ModelError, match="explain_function"):
        skerry.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(skerry.ModelError, match="export extra"):
        skerry.load(tmp_path)


def test_load_rejects_unsupported_architecture(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    with pytest.raises(skerry.ModelError, match="'bloom' is not supported"):
        skerry.load(tmp_path)


def test_export_fails_if_it_differs_from_pytorch(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(families.Gpt2, "get_attention_scale", lambda self, index: 1.0)
    with pytest.raises(skerry.ModelError, match="does not match PyTorch"):
        export_model(str(tiny_checkpoint), tmp_path / "out")
    assert list_names(tmp_path) == []


def test_load_rejects_pickles_remote_code_and_missing_weights(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    weights = load_file(tiny_checkpoint / "model.safetensors")
    (directory / "model.safetensors").unlink()
    torch.save(weights, directory / "pytorch_model.bin")
    with pytest.raises(skerry.ModelError, match="no safetensors"):
        skerry.load(directory)

    save_file({name: value for name, value in weights.items() if "ln_f" not in name}, directory / "model.safetensors")
    with pytest.raises(skerry.ModelError, match=r"lacks weights.*ln_f"):
        skerry.load(directory)

    save_file(weights, directory / "model.safetensors")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}))
    with pytest.raises(skerry.ModelError, match="requires custom code"):
        skerry.load(directory)
    assert not (tmp_path / "ran").exists()


def test_export_rejects_nonempty_directory(tiny_checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(skerry.ModelError, match="already exists"):
        export_model(str(tiny_checkpoint), tmp_path)
    assert list_names(tmp_path) == ["notes.txt"]


def test_killed_export_leaves_no_model_and_retry_succeeds(tiny_checkpoint, tmp_path):
    command = [sys.executable, "-m", "skerry", "export", tiny_checkpoint, "--output", tmp_path / "out"]
    with subprocess.Popen(command) as process:
        wait_until((tmp_path / ".out.partial").exists)
        process.kill()
    assert not (tmp_path / "out").exists()
    with pytest.raises(skerry.ModelError, match="not a model directory"):
        skerry.load(tmp_path / "out")
    export_model(str(tiny_checkpoint), tmp_path / "out")
    assert list_names(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["model.safetensors", "body.onnx", "tokenizer.json", "skerry.json"])
@pytest.mark.parametrize("corruption", ["truncated", "zeroed", "deleted"])
def test_load_rejects_corrupt_directory(tiny_directory, tmp_path, name, corruption):
    path = shutil.copytree(tiny_directory, tmp_path / "model") / name
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] if corruption == "truncated" else content[:-64] + bytes(64))
    if corruption == "deleted":
        path.unlink()
    with pytest.raises(skerry.ModelError, match=f"{name} is corrupt|not a model directory"):
        skerry.load(path.parent)


def test_advice_fixes_corrupt_cached_export(tiny_checkpoint):
    os.truncate(locate_model(tiny_checkpoint).paths["model.safetensors"], 100_000)
    with pytest.raises(skerry.ModelError, match="is corrupt") as error:
        skerry.load(tiny_checkpoint)
    shutil.rmtree(re.search("delete the directory (.*), then", str(error.value))[1])
    assert skerry.load(tiny_checkpoint).predict("Salt and").candidates


def test_server_exits_on_corrupt_model(tiny_directory, tmp_path):
    directory = shutil.copytree(tiny_directory, tmp_path / "model")
    os.truncate(directory / "model.safetensors", 100_000)
    server = Server("--model", directory)
    assert server.wait_for_exit() == 1
    assert "model.safetensors is corrupt" in server.log[-1]


def test_load_rejects_newer_format(tmp_path):
    (tmp_path / "skerry.json").write_text('{"format": 5}')
    with pytest.raises(skerry.ModelError, match="upgrade"):
        skerry.load(tmp_path)


def test_stored_format_1_directory_opens():
    """stored/model-1 is a random Llama with a SentencePiece-style tokenizer; expected.json is PyTorch's."""
    directory = ROOT / "tests/stored/model-1"
    explanation = skerry.load(directory).explain("the cat sat", target="on", baseline="a")
    assert (get_feature_texts(explanation), explanation.features[0].token_start) == (["the", "cat", "sat"], 1)
    for name, value in json.loads((directory / "expected.json").read_text()).items():
        assert getattr(explanation, name) == (value if isinstance(value, str) else approx(value))


def test_tokenizer_with_start_token_and_prefix_space():
    path = ROOT / "tests/stored/model-1/tokenizer.json"
    tokenizer, name = Tokenizer(path), tokenizers.Tokenizer.from_file(str(path)).id_to_token
    assert [name(token) for token in tokenizer.encode_prompt("<s>at", special_tokens=True)[0]].count("<s>") == 1
    assert [name(token) for token in tokenizer.encode_prompt("at", special_tokens=False)[0]] == ["<s>", "▁a", "t"]
    assert [name(token) for token in tokenizer.encode_continuation("at", False)] == ["a", "t"]
    assert tokenizer.decode(tokenizer.encode_continuation(" at", False)) == " at"
