import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from skerry.call import Call
from skerry.engine import sketch
from skerry.engine.evaluation import InlineExecutor
from skerry.explainer.context import ExplainContext
from skerry.explainer.resolve import resolve_explain
from skerry.method.samples import SampleScorer
from skerry.options import parse_options
from skerry.requests import ExplainRequest

ROOT = Path(__file__).parent.parent
STORED_MODEL = ROOT / "tests/stored/model-1"  # A random Llama of 37 tokens, which needs no PyTorch and no download.
SENTENCE = "yesterday my buddies and I stayed up all night watching the"
WORDS = "the quick brown fox jumps over a lazy dog while my old friend reads his long letter near our warm fire"

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_words(count):
    return " ".join((WORDS.split() * count)[:count])


def load_reference(name):
    return json.loads((ROOT / "tests/reference" / f"{name}.json").read_text())


def get_feature_texts(explanation):
    return [feature.text for feature in explanation.features]


def approx(value, floor=2e-3):
    """Return `value` with the tolerance of the reference values."""
    return pytest.approx(value, abs=1e-3 * abs(value) + floor)


def assert_matches(actual, expected, floor=2e-3):
    """Assert that `actual` matches `expected`, which is plain data and may omit fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches(actual[key], value, floor)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for left, right in zip(actual, expected, strict=True):
            assert_matches(left, right, floor)
    else:
        assert actual == (approx(expected, floor) if isinstance(expected, float) else expected)


def assert_same(left, right, ignore=()):
    assert_matches(asdict(left), {key: value for key, value in asdict(right).items() if key not in ("usage", *ignore)})


def assert_reference_case(model, case):
    explanation = model.explain(**case["request"])
    assert get_feature_texts(explanation) == case["features"]
    expected = {key: case[key] for key in ("full_score", "baseline_score", "pairs", "islands")}
    assert_matches(asdict(explanation), expected, 1e-6 if explanation.score == "probability" else 2e-3)


def build_context(model, max_chunk_size=None, get_sketch_runner=None, **options):
    """Return the context that Explain would build, without the engine loop. Sketches run in float32 by default."""
    backend, request = model.backend, parse_options(ExplainRequest, options)
    parsed = backend.parser.parse_explain(request, Call())
    tree_model = replace(backend.model, get_int8_runner=lambda executor: get_sketch_runner or backend.runner)
    session = tree_model.open_session(InlineExecutor(max_chunk_size))
    text, units = resolve_explain(parsed, session.run_queries), parsed.split_units(request)
    return ExplainContext(backend, request, text, units, parsed.masking, session, Call())


def build_scorer(*arguments, **options):
    """Return the sample scorer and the game that Explain would use."""
    context = build_context(*arguments, **options)
    sample_scorer = SampleScorer(context.create_scorers(context.units), context.objective, context.call)
    return sample_scorer, sample_scorer.create_game(len(context.units), context.request.sides)


def patch_exact_sketches():
    """Make the screen's sketches recompute every position after a toggle, so that they are exact."""
    short_tail, long_tail = sketch.Size(window=64, tail=1), sketch.Size(window=64, tail=2)
    return patch.multiple(sketch, MASKING=short_tail, KEEPING_FAR=short_tail, KEEPING_NEAR=long_tail)


def record_chunks(model, monkeypatch):
    """Return a list that receives every chunk that the model's body runs, in either precision."""
    chunks, runner_class = [], type(model.backend.runner)
    run_body = runner_class.run_body
    monkeypatch.setattr(
        runner_class, "run_body", lambda *arguments: chunks.append(arguments[1]) or run_body(*arguments)
    )
    return chunks


def assert_attention_is_transformers(model, oracle, text, target):
    from attention_shares import attention_shares

    context = build_context(model, 5, text=text, target=target)
    actual = context.create_scorers(context.units)[0].compute_attention()

    shares = attention_shares(oracle.network, context.text.prompt.tokens + context.target[:-1], len(context.target))
    expected = [shares[:, span.token_start : span.token_end].sum(axis=1) for span in context.units]
    assert actual == pytest.approx(np.transpose(expected), abs=1e-4)


def run_cli(*arguments, env=None, **options):
    command = [sys.executable, "-m", "skerry", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600, **options)


def find_program(name):
    """Return the path of a program that `.ci/run` installs and `make test` does not, or skip the test."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def fetch_metrics(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.serving['metrics_port']}/metrics") as response:
        return response.read().decode()


def fetch_metric(server, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", fetch_metrics(server), re.MULTILINE)[1])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def save_tiny_checkpoint(directory, model_type, spread=0.2, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"vocab_size": 50257, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    torch_model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | config))
    with torch.no_grad():
        for weight in torch_model.parameters():
            weight.add_(spread * torch.randn_like(weight))
    torch_model.save_pretrained(directory)
    AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=TINY_TEMPLATE).save_pretrained(directory)
    return directory


class Oracle:
    """PyTorch, one plain sequence at a time."""

    def __init__(self, name):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
        self.network.eval().requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def logits(self, tokens):
        import torch

        return self.network(torch.tensor([list(tokens)])).logits[0]

    def log_prob(self, prompt, target):
        prompt, target = (
            self.tokenizer.encode(sequence) if isinstance(sequence, str) else sequence for sequence in (prompt, target)
        )
        rows = self.logits([*prompt, *target]).log_softmax(1)[len(prompt) - 1 : -1].numpy()
        return float(rows[np.arange(len(target)), list(target)].sum())
