"""Computes nodes of the prefix tree in depth-first order, one chunk per forward pass."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skerry._native import Tree
from skerry.contract import BatchExecutor
from skerry.engine.runtime import Chunk, DecoderRunner, Float32Array, Indices, KVTensors

Nodes = NDArray[np.int32]
NO_NODES: Nodes = np.empty(0, np.int32)


class KVCache(NamedTuple):
    """The keys and values of `nodes`. Those of a chunk and its ancestors are all that the next chunk can need."""

    nodes: Nodes
    kv_tensors: KVTensors

    def find_rows(self, nodes: Nodes) -> Indices:
        by_node = np.argsort(self.nodes)
        return by_node[np.searchsorted(self.nodes, nodes, sorter=by_node)]


class Step(NamedTuple):
    """The result of one chunk's forward pass."""

    nodes: Nodes  # The chunk's requested nodes.
    outputs: list[Float32Array]  # Their hidden states, followed by their attention if it was requested.
    kv_cache: KVCache


def gather_kv_cache(runner: DecoderRunner, nodes: Nodes, caches: Iterable[KVCache]) -> KVCache:
    """Copy the keys and values of `nodes`, which ascend, out of a traversal's `caches`. CPU only."""
    shapes = [value.shape() for value in runner.empty_past]
    arrays = [np.empty((1, heads, len(nodes), size), np.float32) for _, heads, _, size in shapes]
    is_missing = np.ones(len(nodes), bool)
    for cache in caches:
        indices = np.flatnonzero(is_missing & np.isin(nodes, cache.nodes))
        rows, is_missing[indices] = cache.find_rows(nodes[indices]), False
        for array, value in zip(arrays, cache.kv_tensors, strict=True):
            array[:, :, indices] = value.numpy()[:, :, rows]
    return KVCache(nodes, runner.create_kv_tensors(arrays))


def get_batch_size(remaining: int, max_size: int) -> int:
    """Return the next batch's size, such that all batches are about equal: a small last one wastes a forward pass."""
    return ceil(remaining / ceil(remaining / max_size))


def run_chunks(
    runner: DecoderRunner,
    executor: BatchExecutor,
    tree: Tree,
    requested: Nodes,
    kv_cache: KVCache,
    get_max_chunk_size: Callable[[], int],
    attend: bool,
) -> Iterator[Step]:
    order = tree.get_traversal_order(requested, kv_cache.nodes)
    is_requested = np.isin(order, requested, kind="table")
    offset = 0
    while offset < len(order):
        size = get_batch_size(len(order) - offset, get_max_chunk_size())
        nodes, scored = order[offset : offset + size], np.flatnonzero(is_requested[offset : offset + size])
        ancestors, tokens, positions, mask = tree.build_chunk(nodes)
        chunk = Chunk(tokens, positions, mask, scored, kv_cache.find_rows(ancestors), attend and len(scored) > 0)
        outputs, kv_tensors = executor.run(partial(runner.run_body, chunk, kv_cache.kv_tensors), size)
        kv_cache = KVCache(np.concatenate([ancestors, nodes]), kv_tensors)
        offset += size
        yield Step(nodes[scored], outputs, kv_cache)
