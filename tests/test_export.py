"""The export's inputs, resource checks and outputs."""

import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

import skerry
from checkpoint_support import compute_full_score, edit_json
from footprint import export_and_load
from skerry.convert import progress, resources
from skerry.convert.graphs import write_graphs
from skerry.convert.locate import export_model
from skerry.convert.pretrained import create_empty_model, load_config
from skerry.engine import probe
from skerry.models.source import ModelSource
from skerry.models.weights import write_weights
from support import SENTENCE, Oracle, approx, save_tiny_checkpoint

PYTHIA, LARGE = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_sharded_bfloat16_export_keeps_constants_and_shows_progress(tmp_path, monkeypatch, capsys):
    checkpoint = save_tiny_checkpoint(tmp_path / "checkpoint", "llama", head_dim=64, tie_word_embeddings=True)
    network = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    (checkpoint / "model.safetensors").unlink()
    network.save_pretrained(checkpoint, max_shard_size="50KB")
    assert len(list(checkpoint.glob("*.safetensors"))) > 2

    monkeypatch.setenv("FORCE_ONNX_EXTERNAL_DATA", "1")  # optimum then moves the rotary frequencies to a file.
    monkeypatch.setattr(progress, "_MIN_BAR_BYTES", 0)
    export_model(str(checkpoint), tmp_path / "out")
    stderr = capsys.readouterr().err
    assert "Exporting checkpoint: 0%" in stderr
    assert "Exporting checkpoint: 80%" in stderr
    assert compute_full_score(tmp_path / "out") == approx(Oracle(checkpoint).log_prob(SENTENCE, " a"))
    stored_bytes = (tmp_path / "out/model.safetensors").stat().st_size
    assert stored_bytes == pytest.approx(4 * network.num_parameters(), rel=0.01)  # The tied head is stored once.


def test_write_graphs_needs_no_weights(tiny_checkpoint, tiny_directory, tmp_path):
    model = create_empty_model(load_config(ModelSource.find(str(tiny_checkpoint))))
    assert all(weight.is_meta for weight in model.parameters())
    write_graphs(model, tmp_path)
    for graph in ("body.onnx", "head.onnx"):
        assert (tmp_path / graph).read_bytes() == (tiny_directory / graph).read_bytes()


def test_write_weights_matches_safetensors(tmp_path):
    """A local model is identified by this file's digest, as in a batch's stored results."""
    random = np.random.default_rng(0)
    tensors = {"a.bias": random.random(3, np.float32), "a.weight": random.random((5, 3), np.float32).T}
    write_weights(tmp_path / "actual", {name: tensor.shape for name, tensor in tensors.items()}, tensors.values())
    save_file({name: tensor.copy() for name, tensor in tensors.items()}, tmp_path / "expected")
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.fixture
def weightless(tiny_checkpoint, tmp_path):
    """A checkpoint without weight files."""
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint", ignore=shutil.ignore_patterns("*.safetensors"))


def test_export_rejects_insufficient_memory(weightless):
    edit_json(weightless / "config.json", n_embd=16384, n_layer=128)  # 413 billion parameters.
    with pytest.raises(skerry.ModelError, match=r"needs 1,6\d\d\.\d\d GB of memory, and [\d.,]+ GB is free"):
        skerry.load(weightless)


def test_export_respects_cgroup_memory_limit(weightless, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    (tmp_path / "memory.max").write_text("300000000\n")
    with pytest.raises(skerry.ModelError, match=r"of memory, and 0\.20 GB is free"):
        skerry.load(weightless)
    (tmp_path / "memory.max").write_text("max\n")
    with pytest.raises(skerry.ModelError, match="no safetensors"):
        skerry.load(weightless)


def test_export_rejects_insufficient_disk(weightless, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(skerry.ModelError, match=rf"needs 6\.57 MB of disk in {tmp_path}, and 0 B is free"):
        export_model(str(weightless), tmp_path / "out")


@pytest.mark.parametrize(
    ("errors", "is_accepted"), [([0.01] * 2, True), ([0.003] * 3, False), ([0.03], False), ([np.nan], False)]
)
def test_export_check_allows_only_two_small_outliers(
    transformers5_checkpoints, tmp_path, monkeypatch, errors, is_accepted
):
    def add_errors(network, probes, compute_log_probs=probe.compute_log_probs):
        actual = compute_log_probs(network, probes)
        actual[: len(errors)] += errors
        return actual

    monkeypatch.setattr(probe, "compute_log_probs", add_errors)
    with nullcontext() if is_accepted else pytest.raises(skerry.ModelError, match="does not match PyTorch"):
        export_model(str(transformers5_checkpoints / "olmo2"), tmp_path / "out")
    assert (tmp_path / "out").exists() == is_accepted


def test_pythia_matches_transformers_in_float64():
    """On these tokens, transformers in float32 is off by 0.07."""
    with skerry.load(PYTHIA) as model:
        (tokens, *_) = probe.build_sequences(50304, 300)
        actual = probe.compute_log_probs(model.backend.runner, [tokens])
        text = "Ann lives in Oslo. Bob lives in Lima. Ann lives in"
        assert "Oslo" in [
            source.text.strip() for source in model.explain(text, target=" Oslo", quick=True).sources()[:2]
        ]

    network = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float64).requires_grad_(False)
    rows = network(torch.from_numpy(tokens).long()[None]).logits[0, :-1].log_softmax(1).numpy()
    errors = np.sort(np.abs(actual - rows[range(len(rows)), tokens[1:]]))
    assert errors[-2] < 1e-3
    assert errors[-1] < 1e-2


@pytest.mark.slow
def test_large_export_peak_memory_is_near_weight_size(tmp_path):
    export, load = export_and_load(LARGE, tmp_path / "out")
    weights = (tmp_path / "out/model.safetensors").stat().st_size
    assert export.peak < 1.5 * weights
    assert export.allocated < 0.1 * weights
    assert load.allocated < 1.25 * weights
    with skerry.load(tmp_path / "out") as model:
        actual = model.explain(SENTENCE, target=" movie", quick=True).full_score
    assert actual == approx(Oracle(LARGE).log_prob(SENTENCE, " movie"))


@pytest.mark.slow
def test_export_supports_embedding_over_2_gib(tmp_path):
    sizes = {"vocab_size": 270_000, "hidden_size": 2048, "tie_word_embeddings": True}
    assert 4 * sizes["vocab_size"] * sizes["hidden_size"] > 2 << 30
    checkpoint = save_tiny_checkpoint(tmp_path / "checkpoint", "llama", spread=0, **sizes)
    export_model(str(checkpoint), tmp_path / "out")
    last_rows = [269_000, 5, 269_999]  # Past the first 2 GiB.
    with skerry.load(tmp_path / "out") as model:
        actual = model.explain(token_ids=last_rows, target_token_ids=[269_998], quick=True).full_score
    assert actual == approx(Oracle(checkpoint).log_prob(last_rows, [269_998]))
