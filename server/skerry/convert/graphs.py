"""Exports a model's body and head with optimum, as ONNX graphs that only name their weights."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from optimum.exporters.onnx import OnnxConfig, export
from optimum.utils import NormalizedConfig

from skerry.convert.operators import PLACEHOLDER_DOMAIN, TracedLayers, Weight, restore_operator
from skerry.convert.tracing import DecoderBody, ScoreHead, TokenHead, get_max_context
from skerry.convert.tracing_encoder import EncoderBody, EncoderHead
from skerry.models.config import is_classifier
from skerry.models.decoder import Decoder
from skerry.models.encoders import ENCODERS, Bert
from skerry.models.families import FAMILIES
from skerry.models.manifest import BODY, HEAD, WEIGHTS, Layout

_TRACED_OPSET, _OPSET, _IR_VERSION = 18, 23, 11


class _Signature(OnnxConfig):
    """Example inputs, the axes along which they vary, and the outputs' names."""

    NORMALIZED_CONFIG_CLASS = NormalizedConfig

    def __init__(self, config: Any, examples: dict[str, Any], axes: dict[str, dict[int, str]], outputs: list[str]):
        super().__init__(config, task="text-generation")
        self._examples, self._axes, self._outputs = examples, axes, outputs

    @property
    def inputs(self) -> dict[str, dict[int, str]]:
        return self._axes

    @property
    def outputs(self) -> dict[str, dict[int, str]]:
        return {name: {} for name in self._outputs}

    def generate_dummy_inputs(self, framework: str = "pt", **shapes: int) -> dict[str, Any]:
        return self._examples


_Graph = tuple[torch.nn.Module, _Signature]


def write_graphs(model: Any, directory: Path) -> tuple[Layout, dict[str, Weight]]:
    """Write the graphs to `directory`, and return the weights that they name. `model` may have no weights."""
    config, layers = model.config, TracedLayers(model)
    if config.model_type in ENCODERS:
        encoder = ENCODERS[config.model_type](model, layers)
        body, head = _describe_encoder_body(encoder), _describe_label_head(EncoderHead(encoder), 2 * config.hidden_size)
    else:
        decoder = FAMILIES[config.model_type](model, layers)
        body = _describe_decoder_body(decoder)
        has_labels = is_classifier(config.architectures)
        head = (
            _describe_label_head(ScoreHead(decoder), config.hidden_size)
            if has_labels
            else _describe_token_head(TokenHead(decoder, layers))
        )
    bound = {
        name: _export_graph(*graph, layers.weights, directory / name) for name, graph in [(BODY, body), (HEAD, head)]
    }
    return Layout(config.vocab_size, get_max_context(config), bound), dict(sorted(layers.weights.items()))


def _describe_decoder_body(decoder: Decoder) -> _Graph:
    body = DecoderBody(decoder)
    indices = torch.tensor([0, 1])
    cache_indices = range(body.cache_count)
    return body, _Signature(
        decoder.config,
        {
            "tokens": torch.tensor([0, 1, 2]),
            "positions": torch.tensor([2, 3, 4]),
            "nodes": torch.tensor([0, 1, 2]),
            "mask": torch.zeros(3, 5),
            "scored": indices.clone(),
            "keep": indices.clone(),
            "past": [torch.zeros(1, decoder.kv_head_count, 4, decoder.head_size) for _ in cache_indices],
        },
        {"tokens": {0: "distinct"}, "positions": {0: "distinct"}, "nodes": {0: "n_nodes"}}
        | {"mask": {0: "n_nodes", 1: "visible"}, "scored": {0: "rows"}, "keep": {0: "ancestors"}}
        | {f"past.{index}": {2: "held"} for index in cache_indices},
        ["hidden", *(f"present.{index}" for index in cache_indices)],
    )


def _describe_token_head(head: TokenHead) -> _Graph:
    indices = torch.tensor([0, 1])
    return head, _Signature(
        head.config,
        {
            "hidden": torch.zeros(3, head.config.hidden_size),
            "reads": indices.clone(),
            "ranked": indices.clone(),
            "count": torch.tensor([1]),
        },
        {"hidden": {0: "rows"}, "reads": {0: "n_reads"}, "ranked": {0: "n_ranked"}, "count": {}},
        ["log_probs", "logits", "top_tokens", "top_log_probs", "top_logits"],
    )


def _describe_encoder_body(encoder: Bert) -> _Graph:
    examples = {name: torch.tensor([0, 1, 0, 1]) for name in ("tokens", "positions", "types")} | {
        "nodes": torch.tensor([0, 1, 2, 3, 1]),
        "slots": torch.tensor([[0, 1, 2], [3, 4, 4]]),
        "places": torch.arange(5),
        "mask": torch.zeros(2, 1, 3, 3),
        "firsts": torch.tensor([0, 3]),
        "first_mask": torch.zeros(2, 1, 1, 3),
    }
    axes = {name: {0: "distinct"} for name in ("tokens", "positions", "types")} | {
        "nodes": {0: "n_nodes"},
        "slots": {0: "inputs", 1: "longest"},
        "places": {0: "n_nodes"},
        "mask": {0: "inputs", 2: "longest", 3: "longest"},
        "firsts": {0: "inputs"},
        "first_mask": {0: "inputs", 3: "longest"},
    }
    return EncoderBody(encoder), _Signature(encoder.config, examples, axes, ["hidden"])


def _describe_label_head(head: ScoreHead | EncoderHead, width: int) -> _Graph:
    return head, _Signature(head.config, {"hidden": torch.zeros(3, width)}, {"hidden": {0: "rows"}}, ["logits"])


def _export_graph(module: Any, signature: _Signature, weights: dict[str, Weight], path: Path) -> list[str]:
    """Write one graph, and return the names of its weights. The trace adds them to `weights`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory, warnings.catch_warnings(action="ignore"):
        traced = Path(temporary_directory, path.name)
        export(module, signature, traced, _TRACED_OPSET, disable_dynamic_axes_fix=True, do_constant_folding=False)
        model = onnx.load(traced)  # With any constants that optimum has moved to external data.
    model.ir_version = _IR_VERSION
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.add(domain="", version=_OPSET)
    for node in model.graph.node:
        if node.domain == PLACEHOLDER_DOMAIN:
            restore_operator(node)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")

    names = sorted({name for node in model.graph.node for name in node.input if name in weights})
    for name in names:
        tensor = model.graph.initializer.add(name=name, dims=weights[name].shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=WEIGHTS)
    path.write_bytes(model.SerializeToString())
    return names
