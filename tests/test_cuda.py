"""onnxruntime's real CUDA provider over cuda/stub.c: placement, copies and memory, but no numbers."""

import importlib.util
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import skerry
from skerry.batch.cluster import plan_actor_resources
from skerry.convert.locate import locate_model
from skerry.engine import device, runtime
from support import ROOT, STORED_MODEL, assert_matches, run_cli
from transformers5_cases import FAMILIES

PROVIDER = Path(importlib.util.find_spec("onnxruntime").origin).with_name("capi") / "libonnxruntime_providers_cuda.so"
needs_provider = pytest.mark.skipif(not PROVIDER.exists(), reason="needs onnxruntime-gpu on Linux")


def compile_library(directory, name, symbols, *sources):
    """Compile a shared library. Each of `symbols` that `sources` do not define is a no-op that returns success."""
    defaults = "".join(f"__attribute__((weak)) int {symbol}() {{ return 0; }}\n" for symbol in symbols)
    (directory / "defaults.c").write_text(defaults)
    (directory / "exports").write_text(f"{name} {{ global: {'; '.join(symbols)}; local: *; }};")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--version-script=exports"]
    subprocess.run(["cc", *flags, "defaults.c", *sources, "-o", name], cwd=directory, check=True)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    directory, symbols_by_library = (
        tmp_path_factory.mktemp("cuda"),
        defaultdict(list, {"libcurand.so.10": ["curandGetVersion"]}),
    )
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", PROVIDER], text=True)
    for symbol, _, library in (word.partition("@") for word in listing.split() if word.startswith(("cu", "__cuda"))):
        symbols_by_library[library or "libcuda.so.1"].append(symbol)
    for name, symbols in symbols_by_library.items():
        compile_library(directory, name, symbols, ROOT / "tests/cuda/stub.c")
    return directory


@pytest.fixture
def stub_cuda_env(libraries, tmp_path):
    """Import onnxruntime through a symlink, or it would load the NVIDIA packages that PyTorch installs beside it."""
    (tmp_path / "onnxruntime").symlink_to(PROVIDER.parents[1])
    return {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": str(tmp_path), "FAKE_CUDA_LOG": str(tmp_path / "log")}


@needs_provider
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("libraries", "CUDA's libraries are missing"),
        ("driver", "driver version is insufficient"),
        ("memory", "out of memory"),
        ("kernels", "no kernel image|differ from the CPU's"),
        ("numbers", "differ from the CPU's"),  # The stubs compute nothing.
    ],
)
def test_gpu_that_fails_verification_is_not_used(stub_cuda_env, tmp_path, fault, reason):
    env = stub_cuda_env | {"FAKE_CUDA_FAULT": fault}
    if fault == "libraries":
        compile_library(tmp_path, "libcuda.so.1", ["cuInit"])
        (tmp_path / "libcublas.so.13").touch()  # Hides one that this machine may have.
        env["LD_LIBRARY_PATH"] = str(tmp_path)
    command = ("explain", "the cat sat", "--target", "on", "--baseline", "a", "--model", STORED_MODEL, "--json")

    automatic = run_cli(*command, env=env)
    assert_matches(json.loads(automatic.stdout), json.loads((STORED_MODEL / "expected.json").read_text()))
    (line,) = automatic.stderr.splitlines()
    assert "runs on the CPU" in line
    assert any(item in line for item in reason.split("|"))

    explicit = run_cli(*command, "--device", "cuda", env=env)
    assert (explicit.returncode, explicit.stdout) == (1, "")
    (line,) = explicit.stderr.splitlines()
    assert any(item in line for item in reason.split("|"))


def test_without_a_gpu_auto_is_silent_and_cuda_fails(monkeypatch, caplog):
    monkeypatch.setattr(device, "_has_gpu", lambda: False)
    assert skerry.load(STORED_MODEL).info().device == "cpu"
    assert not caplog.records
    with pytest.raises(skerry.ModelError, match="no NVIDIA driver"):
        skerry.load(STORED_MODEL, device="cuda")


SETUP_SCRIPT = """
import json, os, sys
import numpy as np
import skerry
from skerry.engine import probe, runtime

probe.compute_scores = lambda *args, real=probe.compute_scores: np.zeros_like(real(*args))  # Makes the GPU check pass.

class Options(runtime.onnxruntime.SessionOptions):
    def __init__(self):
        super().__init__()
        self.add_session_config_entry("session.record_ep_graph_assignment_info", "1")

runtime.onnxruntime.SessionOptions = Options

def get_providers(model):
    sessions = model.backend.runner._sessions.run(tuple)
    return sorted({part.ep_name for session in sessions for part in session.get_provider_graph_assignment_info()})
"""
MODEL_SCRIPT = """
model = skerry.load(sys.argv[1])
runner = model.backend.runner

def log_run_body(chunk, past, body=runner.run_body):
    with open(os.environ["FAKE_CUDA_LOG"], "a", buffering=1) as log:
        log.write(f"{'attending' if chunk.attend else 'chunk'} {len(chunk.tokens)}\\n")
        outputs = body(chunk, past)
        log.write("chunk_end 0\\n")
    return outputs

runner.run_body = log_run_body
model.predict(token_ids=[5] * 1000, targets=[" a"], max_candidates=0)
for screen in (False, True):
    result = model.explain(token_ids=range(300, 332), target=" a b", granularity="token", screen=screen)
    assert result.screened == screen
assert model.explain(token_ids=range(300, 900), target=" a b", quick=True).parts[1].sources
print(json.dumps([model.info().device, get_providers(model)]))
"""


@needs_provider
@pytest.mark.parametrize(("name", "weights_mb"), [("gpt2", 498), ("HuggingFaceTB/SmolLM2-135M-Instruct", 538)])
def test_model_runs_entirely_on_cuda_in_float32(stub_cuda_env, name, weights_mb):
    locate_model(name)  # An export needs the real probe.
    command = [sys.executable, "-c", SETUP_SCRIPT + MODEL_SCRIPT, name]
    output = subprocess.check_output(command, env=os.environ | stub_cuda_env)
    assert json.loads(output) == ["cuda", ["CUDAExecutionProvider"]]

    log, amounts = Path(stub_cuda_env["FAKE_CUDA_LOG"]).read_text(), defaultdict(list)
    for event, amount in map(str.split, log.splitlines()):
        amounts[event].append(int(amount))
    chunks = [rest.split("chunk_end")[0] for rest in log.split("chunk ")[1:]]
    assert {chunk.count("copy_back") for chunk in chunks} == {1}
    (attending,) = (rest.split("chunk_end")[0] for rest in log.split("attending ")[1:])
    assert attending.count("copy_back") == 2  # The hidden states, and the attention once it has been reduced.
    assert attending.count("product") > chunks[0].count("product")
    assert len({chunk.count("product") for chunk in chunks}) == 1  # No fused kernel replaces attention's matmuls.
    assert set(amounts["product"]) == {0}
    assert not amounts["bad_launch"]
    assert runtime.MAX_CHUNK_SIZE["cpu"] < max(amounts["chunk"]) <= runtime.MAX_CHUNK_SIZE["cuda"]
    assert weights_mb < sum(amounts["allocate"]) / 1e6 < 2 * weights_mb


FAMILY_SCRIPT = """
for directory in sys.argv[1:]:
    model = skerry.load(directory, device="cuda")
    assert model.explain(token_ids=range(40, 60), target_token_ids=[70, 71], baseline_token_id=9, quick=True).parts
    print(*get_providers(model))
"""


@needs_provider
def test_each_family_runs_entirely_on_cuda(stub_cuda_env, transformers5_checkpoints):
    directories = [locate_model(transformers5_checkpoints / name).paths["body.onnx"].parent for name in FAMILIES]
    command = [sys.executable, "-c", SETUP_SCRIPT + FAMILY_SCRIPT, *directories]
    output = subprocess.check_output(command, env=os.environ | stub_cuda_env, text=True)
    assert dict(zip(FAMILIES, output.splitlines(), strict=True)) == dict.fromkeys(FAMILIES, "CUDAExecutionProvider")
    assert "bad_launch" not in Path(stub_cuda_env["FAKE_CUDA_LOG"]).read_text()


CLASSIFIER_SCRIPT = """
for directory in sys.argv[1:]:
    model = skerry.load(directory, device="cuda")
    assert model.explain("one two three", text_pair="unbelievably long", target_token_ids=[0]).features
    assert model.explain("one two three", target_token_ids=[0], quick=True).parts
    print(*get_providers(model))
"""


@needs_provider
def test_each_classifier_family_runs_entirely_on_cuda(stub_cuda_env, tiny_classifier):
    checkpoints = [
        tiny_classifier(family)[1].network.name_or_path for family in ("bert", "distilbert", "roberta", "llama")
    ]
    command = [sys.executable, "-c", SETUP_SCRIPT + CLASSIFIER_SCRIPT, *checkpoints]
    output = subprocess.check_output(command, env=os.environ | stub_cuda_env, text=True)
    assert output.splitlines() == ["CUDAExecutionProvider"] * len(checkpoints)
    assert "bad_launch" not in Path(stub_cuda_env["FAKE_CUDA_LOG"]).read_text()


def test_ray_actor_uses_only_reserved_resources():
    for settings in ({}, {"device": "auto"}, {"device": "cpu"}):
        assert plan_actor_resources(settings) == ({"threads": 1, "device": "cpu"}, {"CPU": 1})
    assert plan_actor_resources({"device": "cuda", "threads": 3}) == (
        {"threads": 3, "device": "cuda"},
        {"CPU": 3, "GPU": 1},
    )
