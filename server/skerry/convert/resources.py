"""Checks that enough memory and disk space are free, before an export starts."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from skerry.errors import ModelError
from skerry.models.disk import format_size

_CGROUP = Path("/sys/fs/cgroup")
_OVERHEAD_BYTES = 256 << 20  # For the check's activations, keys and values.


def count_weight_bytes(model: Any) -> int:
    """Return the size of a model's weights in float32."""
    return 4 * sum(int(weight.numel()) for weight in model.parameters())


def check_resources(name: str, model: Any, destination: Path) -> None:
    """Raise `ModelError` if exporting `model` needs more memory or disk than is free. No weight is read."""
    weight_size = count_weight_bytes(model)
    layer = model.get_output_embeddings()  # A classifier has none.
    head_size = 4 * layer.weight.numel() if layer else 0
    # While onnxruntime packs the head's weight it holds two copies, and a tied head is also a copy of the embedding.
    required_memory = weight_size + head_size * (1 + model.config.tie_word_embeddings) + _OVERHEAD_BYTES
    if required_memory > (free := _get_free_memory()):
        raise ModelError(
            f"exporting {name} needs {format_size(required_memory)} of memory, and {format_size(free)} is free: "
            "run `skerry export` on a larger machine, or choose a smaller model"
        )
    if weight_size > (free := shutil.disk_usage(destination.parent).free):
        raise ModelError(
            f"exporting {name} needs {format_size(weight_size)} of disk in {destination.parent}, "
            f"and {format_size(free)} is free: free disk space there, or run `skerry export` with a directory on "
            "another disk"
        )


def _get_free_memory() -> int:
    """Return the free memory in bytes, within any cgroup limit. The page cache counts as free."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # There is no cgroup, or its limit is "max".
        usage = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(usage["anon"]))
    return free
