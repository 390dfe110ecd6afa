import numpy as np
from numpy.typing import NDArray

_Int32Array = NDArray[np.int32]
_Float64Array = NDArray[np.float64]

def build_group_masks(n_features: int, members: _Int32Array, sizes: _Int32Array, n_sides: int) -> NDArray[np.bool_]: ...
def compute_interactions(pairs: _Int32Array, single: _Float64Array, joint: _Float64Array) -> _Float64Array: ...
def select_top_k(strengths: _Float64Array, top_k: int, floor: float) -> _Int32Array: ...
def merge_islands(n_features: int, pairs: _Int32Array) -> tuple[_Int32Array, NDArray[np.bool_]]: ...

class Tree:
    def __len__(self) -> int: ...
    def extend(self, starts: _Int32Array, tokens: _Int32Array) -> _Int32Array: ...
    def splice(self, start: int, masks: NDArray[np.uint8], tokens: _Int32Array, bounds: _Int32Array) -> _Int32Array: ...
    def get_paths(self, ends: _Int32Array) -> tuple[_Int32Array, _Int32Array]: ...
    def get_traversal_order(self, requested: _Int32Array, cached: _Int32Array) -> _Int32Array: ...
    def build_chunk(
        self, nodes: _Int32Array
    ) -> tuple[_Int32Array, NDArray[np.int64], NDArray[np.int64], NDArray[np.float32]]: ...

class SketchNodes:
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    scored: NDArray[np.uint8]
    bounds: _Int32Array
    def __init__(
        self,
        contexts: _Int32Array,
        context_tokens: _Int32Array,
        edits: _Int32Array,
        edit_bounds: _Int32Array,
        rows: _Int32Array,
        row_bounds: _Int32Array,
        new_tokens: _Int32Array,
        continuation_tokens: _Int32Array,
        continuation_bounds: _Int32Array,
        tails: _Int32Array,
        fallback_token: int,
    ) -> None: ...
    def build_mask(self, base: int, first: int, end: int, columns: _Int32Array, n_past: int) -> NDArray[np.float32]: ...
