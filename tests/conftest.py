import os
from functools import cache

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has a core, so its models and its servers get one thread.
    os.environ |= {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "1"}

import pytest
from filelock import FileLock
from hypothesis import settings

import skerry
from classifier_support import HEADS, RERANKER, SENTIMENT, STORED_CLASSIFIER, LabelOracle, save_tiny_classifier
from launch import Server
from support import SMOL, Oracle, save_tiny_checkpoint
from transformers5_cases import save_cases

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest file runs first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_packaging.py")


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory):
    """A temporary directory that all workers of this run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session", autouse=True)
def assets(run_directory):
    """Exports and screens are derived again, apart from the user's own cache."""
    directory = run_directory / "assets"
    directory.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(directory))
        patch.setattr("skerry.models.staging.HF_ASSETS_CACHE", directory)
        yield directory


@pytest.fixture(scope="session")
def model():
    return skerry.load("gpt2")


@pytest.fixture(scope="session")
def smol():
    return skerry.load(SMOL)


@pytest.fixture(scope="session")
def classifier():
    return skerry.load(STORED_CLASSIFIER)


@pytest.fixture(scope="session")
def sentiment():
    return skerry.load(SENTIMENT)


@pytest.fixture(scope="session")
def reranker():
    return skerry.load(RERANKER)


@pytest.fixture(scope="session")
def server(model):
    with Server("--metrics-port", 0, "--http-port", 0) as running:
        yield running


@pytest.fixture(scope="session")
def remote(server):
    with skerry.connect(server.address) as connected:
        yield connected


@pytest.fixture(params=["model", "remote"])
def any_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def oracle():
    return Oracle("openai-community/gpt2")


@pytest.fixture(scope="session")
def smol_oracle():
    return Oracle(SMOL)


@pytest.fixture(scope="session")
def smol_server(smol):
    with Server("--model", SMOL, "--http-port", 0) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A two-layer GPT-2 with random weights and the real tokenizer, for tests that need many runs."""
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "checkpoint", "gpt2", n_positions=256)


@pytest.fixture(scope="session")
def tiny_directory(tiny_checkpoint):
    from skerry.convert.locate import export_model

    export_model(str(tiny_checkpoint), tiny_checkpoint.with_name("exported"))
    return tiny_checkpoint.with_name("exported")


@pytest.fixture(scope="session")
def tiny(tiny_directory):
    return skerry.load(tiny_directory)


@pytest.fixture(scope="session")
def long_checkpoint(tmp_path_factory):
    """A one-layer Llama with random weights and a context of 8,192 tokens."""
    return save_tiny_checkpoint(
        tmp_path_factory.mktemp("long"), "llama", max_position_embeddings=8192, num_hidden_layers=1
    )


@pytest.fixture(scope="session")
def tiny_long(long_checkpoint):
    return skerry.load(long_checkpoint)


@pytest.fixture(scope="session")
def transformers5_checkpoints(run_directory, tmp_path_factory):
    """A directory with a checkpoint for each case in transformers5_cases.py, and its outputs in transformers 5."""
    directory = run_directory / "saved-by-5"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            save_cases(tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("packages")).rename(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    """A function from a family to a classifier with random weights, and its oracle."""

    @cache
    def make(family):
        directory = save_tiny_classifier(tmp_path_factory.mktemp(family), family, **HEADS[family])
        return skerry.load(directory), LabelOracle(directory)

    return make
