"""Device selection. A GPU is used only if its scores match the CPU's on the probe sequences."""

import ctypes
import logging
import os

import numpy as np

from skerry.engine import probe
from skerry.engine.evaluation import HEAD_ROWS, Evaluation
from skerry.engine.factory import AnyRunner, create_runner
from skerry.engine.packing import pack_inputs
from skerry.engine.runtime import EncoderRunner, prepare_cuda
from skerry.errors import ModelError
from skerry.models.manifest import BODY, ModelFiles

_PROBE_TOKENS = 40
_CUDA_ERROR_NO_DEVICE = 100

_log = logging.getLogger("skerry")


def load_runner(files: ModelFiles, body: bytes, device: str, threads: int) -> AnyRunner:
    """Load a model with `body` as its body graph. `device` is "auto", "cpu" or "cuda"."""
    use_gpu = device != "cpu" and _has_gpu()
    if device == "cuda" and not use_gpu:
        raise ModelError("device='cuda' was requested, but no NVIDIA driver with a GPU was found")
    cpu_runner = create_runner(files, "cpu", threads, {BODY: body})
    if not use_gpu:
        return cpu_runner
    try:
        return _load_verified_gpu_runner(files, body, threads, cpu_runner)
    except Exception as error:  # onnxruntime's errors share no other base.
        reason = " ".join(str(error).split())
        if device == "cuda":
            raise ModelError(f"device='cuda' was requested, but the GPU cannot be used: {reason}") from error
        _log.warning("The GPU cannot be used, so the model runs on the CPU: %s", reason)
        return cpu_runner


def warm_up(runner: AnyRunner, context_tokens: int) -> None:
    """Run the largest chunk, the largest head batch and the attention output.

    A memory arena that reaches these sizes in increments retains every increment.
    """
    length = min(context_tokens, max(runner.max_chunk_size, 2 * HEAD_ROWS))
    if isinstance(runner, EncoderRunner):
        packed = pack_inputs([np.zeros(length, np.int32)], runner.classifier)
        runner.compute_logits(runner.run_body(packed, attend=runner.can_attend)[0])
        return
    evaluation = Evaluation(runner)
    nodes = evaluation.add_path([0] * length)[1:]
    if not runner.needs_shortlist:
        evaluation.compute_scores(nodes, [0] * length, ranked=nodes[:32], count=1)
    for _ in evaluation.run_steps(nodes[-32:], attend=runner.can_attend):
        pass


def _has_gpu() -> bool:
    """Return whether a GPU is present. Other driver errors count as a GPU, so that its failure is reported."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) != _CUDA_ERROR_NO_DEVICE)


def _load_verified_gpu_runner(files: ModelFiles, body: bytes, threads: int, cpu_runner: AnyRunner) -> AnyRunner:
    prepare_cuda()
    gpu_runner = create_runner(files, "cuda", threads, {BODY: body})
    sequences = probe.build_sequences(files.layout.vocab_size, min(_PROBE_TOKENS, files.layout.context_tokens))
    error = probe.compute_errors(
        probe.compute_scores(gpu_runner, sequences), probe.compute_scores(cpu_runner, sequences)
    ).max()
    if not error <= probe.TOLERANCE:
        raise ModelError(f"its scores differ from the CPU's by {error:.2g}, over the tolerance of {probe.TOLERANCE:g}")
    warm_up(gpu_runner, files.layout.context_tokens)  # Fails on a GPU whose memory only fits the weights.
    return gpu_runner
