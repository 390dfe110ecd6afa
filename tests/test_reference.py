"""Expected values from the Archipelago authors' implementation and PyTorch: see reference/README.md."""

import pytest

import skerry
from launch import Server
from support import approx, assert_reference_case, load_reference


def load_cases(name):
    return [case for case in load_reference("explanations") if name in case["model"].split("/")[1].split("-135M")]


@pytest.mark.parametrize("case", load_cases("gpt2"))
def test_gpt2(any_model, case):
    assert_reference_case(any_model, case)


def test_smollm2(smol):
    (case,) = load_cases("SmolLM2")
    assert_reference_case(smol, case)
    with Server("--model", case["model"]) as server, skerry.connect(server.address) as remote:
        assert_reference_case(remote, case)


@pytest.fixture(scope="module", params=["in process", "over gRPC"])
def large(request):
    if request.param == "in process":
        yield skerry.load("gpt2-large")
    else:
        with Server("--model", "gpt2-large") as server, skerry.connect(server.address) as remote:
            yield remote


@pytest.mark.slow
@pytest.mark.parametrize("case", load_cases("gpt2-large"))
def test_gpt2_large(large, case):
    assert_reference_case(large, case)


@pytest.mark.slow
@pytest.mark.parametrize("case", load_reference("predictions"))
def test_gpt2_large_predictions(large, case):
    candidates = large.predict(case["text"], max_candidates=len(case["candidates"])).candidates
    assert [candidate.text for candidate in candidates] == case["candidates"]
    assert [candidate.log_prob for candidate in candidates] == [approx(value) for value in case["log_probs"]]
