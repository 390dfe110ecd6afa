"""Reads a safetensors file without copying it, and writes one a tensor at a time."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from skerry.models.manifest import make_corruption_error

GPT2_PREFIX = "transformer."  # Some checkpoints have it in their tensor names. The graphs never do.
_DTYPES = {"F32": np.float32, "F16": np.float16, "I8": np.int8, "U8": np.uint8}


def read_tensor_names(path: Path) -> list[str]:
    """Return the tensor names without any `transformer.` prefix. Raise `ModelError` if the file is corrupt."""
    try:
        names = safe_open(path, "np").keys()
    except (OSError, SafetensorError) as error:
        raise make_corruption_error(path, error) from error
    return [name.removeprefix(GPT2_PREFIX) for name in names]


def read_tensor_shapes(path: Path) -> dict[str, list[int]]:
    read_tensor_names(path)
    file = safe_open(path, "np")
    return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def map_weights(path: Path) -> dict[str, NDArray[Any]]:
    """Return the tensors as memory-mapped views, by name without any `transformer.` prefix.

    safetensors checks the file, but its NumPy reader copies each tensor, which adds 50% to the load time.
    """
    read_tensor_names(path)
    file = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    return {
        name.removeprefix(GPT2_PREFIX): np.ndarray(
            entry["shape"], _DTYPES[entry["dtype"]], file, start + entry["data_offsets"][0]
        )
        for name, entry in json.loads(file[8:start].tobytes()).items()
        if name != "__metadata__" and entry["dtype"] in _DTYPES
    }


def write_weights(path: Path, shapes: Mapping[str, Sequence[int]], tensors: Iterable[NDArray[np.float32]]) -> None:
    """Write float32 `tensors`, which come in the order of `shapes`. safetensors' writer needs them all at once."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor, "<f4").data)
