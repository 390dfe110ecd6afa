"""The GPT-2 graphs that ship with Skerry, and which checkpoints they fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from skerry.models import hub
from skerry.models.checkpoint import VOCABULARIES, WEIGHT_INDEX
from skerry.models.config import drop_buffers
from skerry.models.generation import read_generation
from skerry.models.manifest import BODY, HEAD, TOKENIZER, WEIGHTS, Layout, ModelFiles, read_json
from skerry.models.source import ModelSource
from skerry.models.weights import map_weights, read_tensor_names

SHIPPED = Path(__file__).parent.parent / "graphs"
SHIPPED_MANIFEST = "graph.json"

# The config keys that affect GPT-2's graph, with transformers' defaults.
_GPT2_CONFIG = {
    "model_type": None,
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ShippedGraph:
    config: dict[str, Any]
    layout: Layout


def get_graph_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config.get(key, default) for key, default in _GPT2_CONFIG.items()}


def find_shipped_graph(source: ModelSource) -> ModelFiles | None:
    """Return the files of `source` with a shipped graph, or None if it needs an export."""
    if source.adapter or source.is_classifier:
        return None
    for manifest in SHIPPED.glob(f"*/{SHIPPED_MANIFEST}"):
        graph = read_json(manifest, ShippedGraph)
        if graph.config == get_graph_config(source.config):
            return _bind_graph(source, manifest.parent, graph.layout)
    return None


def _bind_graph(source: ModelSource, graph_directory: Path, layout: Layout) -> ModelFiles | None:
    checkpoint = source.base
    tokenizer, weights = checkpoint.directory / TOKENIZER, checkpoint.directory / WEIGHTS
    if checkpoint.fetch_file(*VOCABULARIES) != tokenizer or checkpoint.fetch_file(WEIGHTS, WEIGHT_INDEX) != weights:
        return None
    if not _matches_layout(weights, layout):
        return None
    checkpoint.verify_file(tokenizer)
    digest = hub.get_recorded_sha256(weights) if checkpoint.commit else None  # Checked later, while the graphs load.
    if digest is None:
        checkpoint.verify_file(weights)
    paths = {BODY: graph_directory / BODY, HEAD: graph_directory / HEAD, WEIGHTS: weights, TOKENIZER: tokenizer}
    digests = {WEIGHTS: digest} if digest else {}
    return ModelFiles(checkpoint.name, checkpoint.commit, layout, paths, digests, read_generation(source))


def _matches_layout(weights: Path, layout: Layout) -> bool:
    """Return whether the file has the graph's tensors in float32, and no others, such as an untied head."""
    expected_names, stored = layout.weights[BODY], map_weights(weights)
    if drop_buffers(read_tensor_names(weights)) != expected_names:
        return False
    return all(name in stored and stored[name].dtype == np.float32 for name in expected_names)
