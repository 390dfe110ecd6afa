"""The onnxruntime sessions of a model. No other module imports onnxruntime."""

import io
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skerry.contract import BatchExecutor
from skerry.engine.sessions import ForkSafeSessions
from skerry.errors import ModelError
from skerry.models.manifest import BODY, HEAD, WEIGHTS, Classifier, ModelFiles
from skerry.models.weights import map_weights
from skerry.results import Precision

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read at import.

import onnxruntime

onnxruntime.disable_telemetry_events()  # For a host program that imported onnxruntime first.

Float32Array = NDArray[np.float32]
Indices = NDArray[np.int64]
KVTensors = list[Any]  # Two OrtValues a layer, on the device.

# Nodes per forward pass. A GPU needs more to be saturated, and more than this would double gpt2's memory there.
MAX_CHUNK_SIZE = {"cpu": 256, "cuda": 512}
MASKED_LOGIT = np.finfo(np.float32).min  # The value of a masked entry in an additive attention mask.

ATTEND, ATTENTION = "attend", "attention"  # An input and an output that only a loaded model's body has.
SHORTLIST, LOG_WEIGHTS = "shortlist", "log_weights"  # Inputs that only the screen's int8 head has.

_CUDA = "CUDAExecutionProvider"
_CUDA_ARENA_BYTES = 256 << 20  # The initial block, which fits gpt2 at its full context length.
_CUDA_OPTIONS = {
    "use_tf32": 0,  # TF32's rounding errors exceed second differences.
    "sdpa_kernel": 16,  # Unfused attention. The fused kernel, chosen by shape, ignores `use_tf32`.
}
# On a CPU, these fused operators are slower than the operators that they replace.
_SLOW_FUSIONS = ["SkipLayerNormFusion", "MatMulAddFusion"]


class Chunk(NamedTuple):
    """The inputs of one forward pass of a decoder's body."""

    tokens: Indices
    positions: Indices
    mask: Float32Array  # Additive: (nodes, kept rows of the past + nodes).
    scored: Indices  # The nodes whose hidden states are returned.
    keep: Indices  # The rows of the past that the nodes may attend to.
    attend: bool = False  # Whether to return the scored nodes' attention.


class Pack(NamedTuple):
    """The inputs of one forward pass of an encoder's body. `EncoderBody` documents the fields."""

    tokens: Indices
    positions: Indices
    types: Indices
    nodes: Indices
    slots: Indices
    places: Indices
    mask: Float32Array
    firsts: Indices
    first_mask: Float32Array


class HeadScores(NamedTuple):
    log_probs: NDArray[np.floating]
    logits: NDArray[np.floating]
    top_tokens: Indices
    top_log_probs: NDArray[np.floating]
    top_logits: NDArray[np.floating]


class ModelRunner:
    """A model's body and head, at one precision on one device."""

    def __init__(
        self,
        files: ModelFiles,
        device: str,
        threads: int,
        graphs: Mapping[str, bytes] | None = None,
        extra_inputs: Mapping[str, Mapping[str, NDArray[Any]]] | None = None,
        precision: Precision = "float32",
    ) -> None:
        """`graphs` override the files of the same names. `extra_inputs` has constant inputs for each graph."""
        self.classifier, self.precision = files.classifier, precision
        self.vocab_size = len(files.classifier.labels) if files.classifier else files.layout.vocab_size  # Of the head.
        self._extra_inputs = extra_inputs or {BODY: {}, HEAD: {}}
        sources: dict[str, Path | bytes] = {BODY: files.paths[BODY], HEAD: files.paths[HEAD], **(graphs or {})}
        factory = _SessionFactory(files, sources, device, threads)
        self._sessions = ForkSafeSessions(factory.open, survives_fork=device == "cpu" and threads == 1)
        inputs, outputs = self._sessions.run(lambda sessions: (sessions.body.get_inputs(), sessions.body.get_outputs()))
        self.device, self.max_chunk_size = device, MAX_CHUNK_SIZE[device]
        self._output_names = [item.name for item in outputs if item.name != ATTENTION]
        self.can_attend = len(self._output_names) < len(outputs)
        self._read_signature(inputs)

    @property
    def is_batch_invariant(self) -> bool:
        """Whether results are independent of the rest of the batch, up to float32 rounding.

        A chunk's layout changes the last bit of attention's sums. In int8 that can change a quantized value, and so all
        later layers. There the layout must depend on the request alone: chunks keep their size under load, and calls
        share neither forward passes nor the cache.
        """
        return self.precision == "float32"

    @property
    def screens_in_int8(self) -> bool:
        """Whether a screen's estimates run on a separate int8 copy of the model."""
        return (self.device, self.precision) == ("cpu", "float32")

    def get_chunk_size(self, executor: BatchExecutor) -> int:
        return executor.get_chunk_size(self.max_chunk_size) if self.is_batch_invariant else self.max_chunk_size

    def compute_logits(self, hidden: Float32Array) -> Float32Array:
        """Run a classifier's head."""
        inputs = {"hidden": hidden, **self._extra_inputs[HEAD]}
        logits: Float32Array = self._sessions.run(lambda sessions: sessions.head.run(None, inputs))[0]
        return logits

    def close(self) -> None:
        self._sessions.close()

    def _read_signature(self, inputs: list[Any]) -> None:
        """Set the attributes that depend on the body's `inputs`."""


class EncoderRunner(ModelRunner):
    """A classifier with bidirectional attention."""

    classifier: Classifier

    def _read_signature(self, inputs: list[Any]) -> None:
        self._input_names = [item.name for item in inputs]  # A graph omits unused inputs.

    def run_body(self, pack: Pack, attend: bool = False) -> list[Float32Array]:
        """Return each input's pooled hidden state, followed by any extra outputs."""
        available = {**pack._asdict(), **self._extra_inputs[BODY], ATTEND: np.array([attend])}
        inputs = {name: available[name] for name in self._input_names}
        names = self._output_names + [ATTENTION] * attend
        outputs: list[Float32Array] = self._sessions.run(lambda sessions: sessions.body.run(names, inputs))
        return outputs


class DecoderRunner(ModelRunner):
    """A decoder, whose chunks attend to the KV cache of earlier chunks."""

    def _read_signature(self, inputs: list[Any]) -> None:
        past = [item for item in inputs if item.name.startswith("past.")]
        _, heads, _, head_size = past[0].shape
        self.kv_bytes_per_token: int = len(past) * heads * head_size * 4
        # One dummy row that no chunk attends to: some devices do not support empty tensors.
        dummy_row = np.zeros((1, heads, 1, head_size), np.float32)
        self.empty_past: KVTensors = self.create_kv_tensors([dummy_row]) * len(past)
        head_inputs = {
            item.name: item.shape for item in self._sessions.run(lambda sessions: sessions.head.get_inputs())
        }
        self.state_bytes: int = 4 * head_inputs["hidden"][1]
        self.needs_shortlist = SHORTLIST in head_inputs

    def create_kv_tensors(self, arrays: list[Float32Array]) -> KVTensors:
        return [onnxruntime.OrtValue.ortvalue_from_numpy(array, self.device) for array in arrays]

    def run_body(self, chunk: Chunk, past: KVTensors) -> tuple[list[Float32Array], KVTensors]:
        """Return the scored nodes' hidden states and any extra outputs, then the KV tensors on the device."""
        # Up to the first attention, nodes with one token at one position are the same.
        _, distinct, nodes = np.unique(chunk.positions << 32 | chunk.tokens, return_index=True, return_inverse=True)
        inputs: dict[str, NDArray[Any]] = {
            "tokens": chunk.tokens[distinct],
            "positions": chunk.positions[distinct],
            "nodes": nodes,
            "mask": chunk.mask,
            "scored": chunk.scored if len(chunk.scored) else np.zeros(1, np.int64),  # Attention takes no empty query.
            "keep": chunk.keep,
            **self._extra_inputs[BODY],
        }
        if self.can_attend:
            inputs[ATTEND] = np.array([chunk.attend])
        outputs = self._output_names + [ATTENTION] * chunk.attend
        hidden, *rest = self._sessions.run(lambda sessions: self._run_body(sessions.body, inputs, past, outputs))
        present, extra_outputs = rest[: len(past)], rest[len(past) :]
        return [hidden.numpy()[: len(chunk.scored)], *(value.numpy() for value in extra_outputs)], present

    def _run_body(self, session: Any, inputs: Mapping[str, NDArray[Any]], past: KVTensors, outputs: list[str]) -> Any:
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for index, value in enumerate(past):
            binding.bind_ortvalue_input(f"past.{index}", value)
        for name in outputs:
            binding.bind_output(name, self.device if name.startswith("present.") else "cpu")
        session.run_with_iobinding(binding)
        binding.clear_binding_inputs()  # Otherwise the outputs retain the binding, and so every earlier chunk.
        return binding.get_outputs()

    def run_head(
        self, hidden: Float32Array, flat_indices: Indices, ranked: Indices, count: int, **extra_inputs: NDArray[Any]
    ) -> HeadScores:
        inputs = {"hidden": hidden, "reads": flat_indices, "ranked": ranked, "count": np.array([count], np.int64)}
        return HeadScores(
            *self._sessions.run(
                lambda sessions: sessions.head.run(None, {**inputs, **extra_inputs, **self._extra_inputs[HEAD]})
            )
        )


class _SessionPair(NamedTuple):
    body: Any
    head: Any


class _SessionFactory:
    """Opens the sessions on load, and again in each forked child."""

    def __init__(self, files: ModelFiles, sources: Mapping[str, Path | bytes], device: str, threads: int) -> None:
        self._open_one = lambda name: _open_session(files, name, sources[name], device, threads)
        self._paths, self._device = [files.paths[name] for name in (BODY, HEAD, WEIGHTS)], device
        self._initial_file_versions: list[tuple[int, ...]] | None = None

    def open(self) -> _SessionPair:
        if self._initial_file_versions is not None and self._device == "cuda":
            raise ModelError("CUDA does not work after a fork: load the model in the child process")
        file_versions = list(map(_get_file_version, self._paths))
        self._initial_file_versions = self._initial_file_versions or file_versions
        if file_versions != self._initial_file_versions:
            raise ModelError("the model's files have changed since it was loaded, so a forked process cannot open it")
        with ThreadPoolExecutor(2) as pool:  # Opening a session packs its weights in a single thread.
            return _SessionPair(*pool.map(self._open_one, (BODY, HEAD)))


def _get_file_version(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return ()


def prepare_cuda() -> None:
    """Load CUDA's libraries, and create one arena for the body and the head, which never run concurrently."""
    if _CUDA not in onnxruntime.get_available_providers():
        raise ModelError("this onnxruntime has no CUDA provider; install onnxruntime-gpu")
    with redirect_stdout(io.StringIO()) as stdout:  # It reports failures only by printing them.
        onnxruntime.preload_dlls()
    if failure := re.search("Failed to load .*", stdout.getvalue()):
        raise ModelError(f"CUDA's libraries are missing; install Skerry's cuda extra ({failure[0]})")
    memory = onnxruntime.OrtMemoryInfo(
        "Cuda", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # The process has one already.
        arena = onnxruntime.OrtArenaCfg({"initial_chunk_size_bytes": _CUDA_ARENA_BYTES})
        onnxruntime.create_and_register_allocator_v2(_CUDA, memory, {}, arena)


def _open_session(files: ModelFiles, name: str, graph: Path | bytes, device: str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Failures arrive as exceptions.
    options.enable_mem_pattern = False  # It stores a plan for every input shape that it has seen.
    # Otherwise idle threads spin while the other graph runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    weights = map_weights(files.paths[WEIGHTS])
    names = files.layout.weights[name]
    providers: list[Any] = ["CPUExecutionProvider"]
    if device == "cuda":
        providers.insert(0, (_CUDA, _CUDA_OPTIONS))
        # Otherwise the weights go into an arena that grows by doubling.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        options.add_session_config_entry("session.use_env_allocators", "1")
    try:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(weights[tensor]) for tensor in names]
        options.add_external_initializers(names, values)
        session = onnxruntime.InferenceSession(
            graph, options, providers, disabled_optimizers=_SLOW_FUSIONS, enable_fallback=0
        )
    except Exception as error:  # onnxruntime's errors share no other base.
        raise ModelError(f"onnxruntime could not load {files.paths[name]} with its weights: {error}") from error
    if device == "cuda" and _CUDA not in session.get_providers():
        raise ModelError("onnxruntime's CUDA provider did not start; install Skerry's cuda extra")
    return session
