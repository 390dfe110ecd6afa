import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

import skerry
from classifier_support import LabelOracle, save_tiny_classifier
from launch import Server
from skerry.contract import NO_NOISE, Noise, Objective
from skerry.convert.quantize import Activations, quantize_accurate, quantize_fast
from skerry.convert.rewrite import Linear
from skerry.method.noise import filter_noisy_pairs
from skerry.scheduling.jobs import Job
from skerry.view.page import to_html
from support import SENTENCE, make_words, run_cli

INPUT_WIDTH, OUTPUT_WIDTH = 96, 40


@pytest.fixture(scope="module")
def int8():
    with skerry.load("gpt2", precision="int8") as model:
        yield model


@pytest.fixture(scope="module")
def tiny_int8(tiny_directory):
    return skerry.load(tiny_directory, precision="int8")


def build_int8_layer(quantize, weight, sample, has_norm):
    """Return a function that runs one int8 linear layer, optionally after an RMS norm, and the layer's tensors."""
    tensors = {"weight": weight, "gain": np.ones(INPUT_WIDTH, np.float32)}
    first = helper.make_node(*("RMSNormalization", ["x", "gain"]) if has_norm else ("Identity", ["x"]), ["rows"])
    layer = Linear(helper.make_node("MatMul", ["rows", "weight"], ["y"]), None, first if has_norm else None)
    nodes = [first, *quantize({"rows": sample}, layer, tensors)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None, None]) for name in "xy")
    graph = helper.make_graph(
        nodes, "layer", [x], [y], [numpy_helper.from_array(tensor, name) for name, tensor in tensors.items()]
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda rows: session.run(None, {"x": rows[None]})[0][0], tensors


def sample_unit_rows(rng, count):
    rows = rng.standard_normal((count, INPUT_WIDTH), np.float32)
    return rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True))


def create_sample(rng):
    return Activations(sample_unit_rows(rng, 5), sample_unit_rows(rng, 500))


@pytest.mark.parametrize("quantize", [quantize_fast, quantize_accurate])
@pytest.mark.parametrize("has_norm", [True, False])
def test_int8_matmul_is_accurate_and_batch_invariant(quantize, has_norm):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((INPUT_WIDTH, OUTPUT_WIDTH), np.float32)
    layer, _ = build_int8_layer(quantize, weight, create_sample(rng), has_norm)
    rows, sizes = sample_unit_rows(rng, 37), np.logspace(0, 4, 37, dtype=np.float32)[:, None]
    batch_output = layer(rows * sizes)
    errors = (batch_output if has_norm else batch_output / sizes) - rows @ weight
    assert np.abs(errors).max() < 0.08 * np.std(rows @ weight)
    for row_indices in [[0], [36], [5, 3], rng.permutation(37)[:19]]:
        assert np.array_equal(layer((rows * sizes)[row_indices]), batch_output[row_indices])
    assert np.isfinite(layer(0 * rows)).all()


def test_int8_sums_cannot_saturate_without_vnni():
    rng = np.random.default_rng(0)
    _, tensors = build_int8_layer(
        quantize_fast, rng.standard_normal((INPUT_WIDTH, OUTPUT_WIDTH), np.float32), create_sample(rng), True
    )
    (quantized,) = (tensor.astype(int) for tensor in tensors.values() if tensor.dtype == np.int8)
    for same_sign in (quantized.clip(min=0), -quantized.clip(max=0)):
        assert 2**14 < 255 * (same_sign[::2] + same_sign[1::2]).max() < 2**15


def test_first_position_outlier_keeps_other_channels_accurate():
    rng = np.random.default_rng(0)
    weight, sample = rng.standard_normal((INPUT_WIDTH, OUTPUT_WIDTH), np.float32), create_sample(rng)
    rows = sample_unit_rows(rng, 4)
    sample.first[:, 7] = rows[:, 7] = 20_000
    layer, _ = build_int8_layer(quantize_accurate, weight, sample, has_norm=False)
    assert np.abs(layer(rows) - rows @ weight).max() < 0.08 * INPUT_WIDTH**0.5


def test_int8_matches_transformers_and_reports_precision(int8, oracle):
    result = int8.explain(SENTENCE, target=" Super", top_k=0)
    assert (int8.info().precision, int8.info().device, result.usage.precision) == ("int8", "cpu", "int8")
    assert "ran in int8" in to_html(result)
    full_score, words = oracle.log_prob(SENTENCE, " Super"), SENTENCE.split()
    masked = [" ".join([*words[:index], "_", *words[index + 1 :]]) for index in range(len(words))]
    expected = [full_score - oracle.log_prob(text, " Super") for text in masked]
    assert result.full_score == pytest.approx(full_score, abs=0.15)
    assert 1e-3 < np.abs(np.subtract([feature.in_context for feature in result.features], expected)).max() < 0.2


def test_trace_and_screen_run_in_int8(int8, model, tiny_int8):
    request = {"text": "Ann has a cat. Bob has a dog. So the animal that Bob has is a", "target": " dog", "quick": True}
    actual, expected = (explainer.explain(**request).parts[0].sources[0] for explainer in (int8, model))
    assert (actual.start, actual.in_context) == (expected.start, pytest.approx(expected.in_context, abs=0.2))
    screened, exact = (tiny_int8.explain(make_words(28), screen=screen) for screen in (True, False))
    assert screened.screened
    assert screened.pairs[0].features == exact.pairs[0].features


def test_int8_results_are_independent_of_load_and_cache(int8, monkeypatch):
    def run_call(method, options):
        return replace(getattr(int8, method)(**options), usage=None)

    calls = [
        ("explain", {"text": make_words(9), "cache_scope": "a"}),
        ("explain", {"text": make_words(9), "cache_scope": "a", "top_k": 0}),
        ("explain", {"text": make_words(30), "quick": True, "target": " a", "cache_scope": "a"}),
        *(("predict", {"text": " ".join(SENTENCE.split()[start:])}) for start in range(6)),
    ]
    expected = [
        run_call(method, options | {"cache_scope": ""} if method == "explain" else options) for method, options in calls
    ]
    assert [run_call(*call) for call in calls] == expected
    sizes = cycle([7, 128, 50])
    monkeypatch.setattr(Job, "get_chunk_size", lambda job, full: next(sizes))
    with ThreadPoolExecutor(len(calls)) as pool:
        assert list(pool.map(run_call, *zip(*calls, strict=True))) == expected


@pytest.mark.parametrize("options", [{}, {"score": "probability"}, {"score": "logit"}, {"contrast": " World"}])
def test_no_pair_is_selected_from_quantization_noise(int8, model, options):
    request = {"text": SENTENCE, "target": " Super", "sides": "in_context", "top_k": 55, "all_pairs": True} | options
    exact = {pair.features: pair.in_context for pair in model.explain(**request).all_pairs}
    result = int8.explain(**request)
    is_noise = {pair.features: abs(exact[pair.features] / pair.in_context - 1) > 1 for pair in result.all_pairs}
    assert any(is_noise.values())
    assert result.pairs
    assert not any(is_noise[pair.features] for pair in result.pairs)


def test_filter_drops_pairs_within_noise():
    effects = {(0,): 0.1, (1,): 0.1, (2,): 0.1, (0, 1): 0.05, (0, 2): -0.15, (1, 2): 0.9}
    objective = Objective([(7,)], "log_prob", Noise(log_prob=0.05, logit=1))

    def select_pairs(objective, log_prob):
        return [group for group in filter_noisy_pairs(effects, objective, np.array([log_prob])) if len(group) == 2]

    assert select_pairs(objective, -5) == [(1, 2)]
    assert select_pairs(objective, -0.01) == [(0, 2), (1, 2)]  # A likely token's log-probability has less noise.
    assert select_pairs(replace(objective, noise=NO_NOISE), -5) == [(0, 1), (0, 2), (1, 2)]


def test_inaccurate_int8_model_is_rejected_and_not_cached(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path)
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "sharp")
    weights = load_file(directory / "model.safetensors")
    weights["transformer.ln_f.weight"] *= 300
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(skerry.ModelError, match=r"int8 RMS error .* exceeds 0\.5; .*float32"):
        skerry.load(directory, precision="int8")
    assert not list(tmp_path.glob("skerry/int8-*/*/*"))


def save_regression_model(directory, scale, offset=0.0, embedding_offset=0.0):
    """Save a one-output BERT whose output is multiplied by `scale` and then shifted by `offset`."""
    save_tiny_classifier(directory, "bert", num_labels=1, num_hidden_layers=1, problem_type="regression")
    weights = load_file(directory / "model.safetensors")
    weights["classifier.weight"] *= scale
    weights["classifier.bias"] = weights["classifier.bias"] * scale + offset
    weights["bert.embeddings.word_embeddings.weight"] += embedding_offset
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


def test_regression_tolerance_scales_with_outputs(tmp_path):
    scale = 1000
    checkpoint = save_regression_model(tmp_path, scale, offset=95)
    model, oracle = skerry.load(checkpoint, precision="int8"), LabelOracle(checkpoint)
    texts = [make_words(count) for count in range(3, 12)]
    errors = [model.predict(text).candidates[0].logit - oracle.logits(text)[0] for text in texts]
    assert 0.5 < np.sqrt(np.mean(np.square(errors))) < 0.02 * scale


def test_regression_head_with_large_relative_error_is_rejected(tmp_path):
    # LayerNorm removes the embeddings' offset, but float16 has already rounded most of their differences away.
    checkpoint = save_regression_model(tmp_path, scale=0.01, embedding_offset=1100)
    with pytest.raises(skerry.ModelError, match=r"exceeds 0\.25 standard deviations"):
        skerry.load(checkpoint, precision="int8")


def test_int8_model_is_cached_and_rebuilt_if_corrupt(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.models.staging.HF_ASSETS_CACHE", tmp_path)
    first = skerry.load(tiny_directory, precision="int8").predict("Salt and").candidates
    (noise,) = tmp_path.glob("skerry/int8-*/*/noise.json")
    measured = noise.read_text()
    with monkeypatch.context() as patch:
        patch.setattr("skerry.convert.derive.derive_int8", None)
        assert skerry.load(tiny_directory, precision="int8").predict("Salt and").candidates == first
    noise.write_text("")
    skerry.load(tiny_directory, precision="int8")
    assert noise.read_text() == measured


def test_int8_is_rejected_on_cuda():
    with pytest.raises(skerry.InvalidRequest, match="int8 runs only on a CPU") as error:
        skerry.load("gpt2", device="cuda", precision="int8")
    assert error.value.field == "precision"


def test_server_and_cli_accept_precision(tiny_int8, tiny_directory, tmp_path):
    with Server("--model", tiny_directory, "--precision", "int8") as server, skerry.connect(server.address) as remote:
        assert remote.info().precision == remote.predict("Salt and").usage.precision == "int8"

    (tmp_path / "in.txt").write_text("Salt and\n")
    batch = "batch", tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--model", tiny_directory
    assert run_cli(*batch, "--precision", "int8").returncode == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["usage"]["precision"] == "int8"
    assert "options differed" in run_cli(*batch).stderr
