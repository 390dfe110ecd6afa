"""Creates a model's runner: a decoder on the prefix tree, with either head, or an encoder on full inputs."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from skerry.contract import NO_NOISE, BatchExecutor, LanguageModel, Noise
from skerry.engine.cache import StateCache
from skerry.engine.encoder import EncoderModel
from skerry.engine.labels import ScoreHeadRunner
from skerry.engine.model import TreeModel
from skerry.engine.runtime import DecoderRunner, EncoderRunner
from skerry.models.manifest import ModelFiles
from skerry.results import Precision

AnyRunner = DecoderRunner | EncoderRunner


def create_runner(
    files: ModelFiles,
    device: str,
    threads: int,
    graphs: Mapping[str, bytes] | None = None,
    extra_inputs: Mapping[str, Mapping[str, NDArray[Any]]] | None = None,
    precision: Precision = "float32",
) -> AnyRunner:
    """Create the runner for the model's kind. See `ModelRunner` for the parameters."""
    classifier = files.classifier
    runner_class = DecoderRunner if classifier is None else EncoderRunner if classifier.is_encoder else ScoreHeadRunner
    return runner_class(files, device, threads, graphs, extra_inputs, precision)


def create_model(
    runner: AnyRunner,
    low_precision: Callable[[BatchExecutor], Any] | None = None,
    cache: StateCache | None = None,
    noise: Noise = NO_NOISE,
    memory_bytes: int = 0,
) -> LanguageModel:
    """Wrap `runner` in a `LanguageModel`. `low_precision` returns a runner of the same class for the screen."""
    get_int8_runner: Callable[[BatchExecutor], Any] = low_precision or (lambda executor: runner)
    if isinstance(runner, EncoderRunner):
        return EncoderModel(runner, get_int8_runner, cache, noise)
    return TreeModel(runner, get_int8_runner, cache, noise, memory_bytes)
