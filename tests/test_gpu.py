"""`make test-gpu`: parity on a real GPU. Without one these fail, and say why.

All but the reference cases run on random weights, and download only tokenizers.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

import skerry
from classifier_support import HEADS, save_tiny_classifier
from launch import Server
from support import (
    SMOL,
    Oracle,
    approx,
    assert_matches,
    assert_reference_case,
    assert_same,
    build_scorer,
    load_reference,
    make_words,
    save_tiny_checkpoint,
)
from transformers5_cases import BASELINE_TOKEN, FAMILIES, MASKS, PROMPT, TARGET

pytestmark = pytest.mark.gpu

SHAPES = {  # Those of GPT-2 small and of SmolLM2-135M, with GPT-2's vocabulary.
    "gpt2": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
    "llama": {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    | {"intermediate_size": 1536, "max_position_embeddings": 8192},
}
CHAT = [{"role": "user", "content": make_words(200)}]
REQUESTS = {
    "exact": {"text": make_words(20), "all_pairs": True},
    "one side": {"text": make_words(20), "sides": "in_context"},
    "screen": {"text": make_words(24), "screen": True},
    "screen, one side": {"text": make_words(24), "screen": True, "sides": "in_context"},
    "contrast": {"text": make_words(12), "target": " far too late", "contrast": " early"},
    "delete": {"text": make_words(12), "delete": True},
    "focus": {"text": make_words(600)},
    "quick": {"text": make_words(600), "target": " far too late", "quick": True},
    "generated answer": {"messages": CHAT, "max_new_tokens": 8, "quick": True},
}


@pytest.fixture(scope="module", params=SHAPES)
def checkpoint(request, tmp_path_factory):
    return save_tiny_checkpoint(
        tmp_path_factory.mktemp(request.param), request.param, spread=0.03, **SHAPES[request.param]
    )


@pytest.fixture(scope="module")
def gpu_model(checkpoint):
    with skerry.load(checkpoint, device="cuda") as model:
        yield model


@pytest.fixture(scope="module")
def cpu_model(checkpoint):
    with skerry.load(checkpoint, device="cpu") as model:
        yield model


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOL])
def test_reference_cases(name):
    cases = [case for case in load_reference("explanations") if case["model"] == name]
    assert cases
    with skerry.load(name, device="cuda") as model:
        for case in cases:
            assert_reference_case(model, case)


@pytest.mark.parametrize("length", [3, 1000])
def test_prediction_matches_pytorch(checkpoint, gpu_model, length):
    oracle = Oracle(checkpoint)
    expected = oracle.logits(oracle.tokenizer.encode(make_words(length)))[-1].log_softmax(0).topk(20).values.tolist()
    actual = gpu_model.predict(make_words(length), max_candidates=20).candidates
    assert [candidate.log_prob for candidate in actual] == list(map(approx, expected))


@pytest.mark.parametrize("kind", REQUESTS)
def test_explain_matches_cpu(gpu_model, cpu_model, kind):
    actual, expected = (model.explain(**REQUESTS[kind]) for model in (gpu_model, cpu_model))
    assert actual.screened == ("screen" in kind)
    assert_same(actual, expected, ignore=["capped", "scan", "parts"])  # Rounding may reorder the weakest sources.
    assert_matches(asdict(actual.sources()[0]), asdict(expected.sources()[0]))


def test_concurrent_remote_calls_match_local_calls(checkpoint, gpu_model):
    requests = list(REQUESTS.values()) * 2
    with Server("--model", checkpoint, "--device", "cuda") as server, skerry.connect(server.address) as remote:
        assert remote.info().device == "cuda"
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda request: remote.explain(**request), requests))
    for request, result in zip(requests, results, strict=True):
        assert_same(result, gpu_model.explain(**request), ignore=["scan", "parts"])


@pytest.mark.parametrize("name", FAMILIES)
def test_family_scores_and_attention_match_transformers_5(transformers5_checkpoints, name):
    expected = json.loads((transformers5_checkpoints / f"{name}.json").read_text())
    request = {
        "token_ids": PROMPT,
        "target_token_ids": TARGET,
        "granularity": "token",
        "baseline_token_id": BASELINE_TOKEN,
    }
    with skerry.load(transformers5_checkpoints / name, device="cuda") as model:
        sample_scorer, _ = build_scorer(model, 7, **request)
        assert sample_scorer.score_masks(MASKS) == pytest.approx(expected["scores"], abs=2e-3)
        attention = np.array(expected["attention"])[:, : len(PROMPT)]
        assert sample_scorer.scorers[0].compute_attention() == pytest.approx(attention, abs=1e-4)


@pytest.mark.parametrize("family", HEADS)
def test_classifier_matches_cpu(tmp_path, family):
    directory = save_tiny_classifier(tmp_path, family, **HEADS[family])
    with skerry.load(directory, device="cuda") as gpu_model, skerry.load(directory, device="cpu") as cpu_model:
        assert_same(gpu_model.predict(make_words(90)), cpu_model.predict(make_words(90)))
        for options in [{"text": make_words(12), "text_pair": make_words(6)}, {"text": make_words(24), "screen": True}]:
            assert_same(
                gpu_model.explain(**options), cpu_model.explain(**options), ignore=["screened", "capped", "parts"]
            )
