"""Adds an optional output to a body graph: the attention of its scored rows over the visible positions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from skerry.convert.node_builder import NodeBuilder
from skerry.engine.runtime import ATTEND, ATTENTION

_EPSILON = 1e-30  # Prevents division by zero in a head whose values are all zero.


class _LayerTensors(NamedTuple):
    """One layer's attributes, and the names of its tensors for the scored rows."""

    attributes: dict[str, Any]
    query: str
    keys: str  # (1, key heads, positions, head size), like the values.
    values: str
    mask: str
    head_size: int


def add_attention_output(body: bytes) -> bytes:
    """Return the graph with an input `attend` and an output `attention`, of shape (scored rows, visible positions).

    Each attention weight is multiplied by the norm of the value that it reads, and normalised within its head. The
    output is the mean of that over the heads, summed over the later half of the layers, which ranks as well as all do.
    An encoder's one scored row is its first token's, and the batch must have exactly one input.
    """
    model = onnx.load_from_string(body)
    graph, then_branch, else_branch = model.graph, NodeBuilder("attending", {}), NodeBuilder("skipped", {})
    layers = [node for node in graph.node if node.op_type == "Attention"]
    is_encoder = len(layers[0].output) == 1  # It outputs no KV cache.
    select_tensors = _select_encoder_tensors if is_encoder else _select_decoder_tensors
    layer_tensors = select_tensors(then_branch, graph, layers[len(layers) // 2 :])
    then_branch("Sum", *(_add_layer_attention(then_branch, tensors) for tensors in layer_tensors))
    else_branch("Identity", "hidden" if is_encoder else layers[-1].input[3])

    branches: dict[str, Any] = {
        "then_branch": then_branch.build_subgraph(),
        "else_branch": else_branch.build_subgraph(),
    }
    graph.node.append(helper.make_node("If", [ATTEND], [ATTENTION], **branches))
    graph.input.append(helper.make_tensor_value_info(ATTEND, TensorProto.BOOL, [1]))
    graph.output.append(helper.make_tensor_value_info(ATTENTION, TensorProto.FLOAT, None))
    return bytes(model.SerializeToString())


def _select_decoder_tensors(
    emit: NodeBuilder, graph: onnx.GraphProto, layers: list[onnx.NodeProto]
) -> Iterator[_LayerTensors]:
    head_size = next(item for item in graph.input if item.name == "past.0").type.tensor_type.shape.dim[3].dim_value
    for layer in layers:
        query, mask, (_, keys, values) = layer.input[0], layer.input[3], layer.output
        if layer is not layers[-1]:  # The last layer has only the scored rows.
            query, mask = emit("Gather", query, "scored", axis=1), emit("Gather", mask, "scored", axis=0)
        yield _LayerTensors(_get_attributes(layer), query, keys, values, mask, head_size)


def _select_encoder_tensors(
    emit: NodeBuilder, graph: onnx.GraphProto, layers: list[onnx.NodeProto]
) -> Iterator[_LayerTensors]:
    width = next(table for table in graph.initializer if "word_embeddings" in table.name).dims[1]
    for layer in layers:
        attributes = _get_attributes(layer)
        head_size = width // attributes["kv_num_heads"]
        by_head = np.array([1, -1, attributes["kv_num_heads"], head_size])
        keys, values = (
            emit("Transpose", emit("Reshape", rows, by_head), perm=[0, 2, 1, 3]) for rows in layer.input[1:3]
        )
        yield _LayerTensors(
            attributes, emit("Gather", layer.input[0], "firsts", axis=1), keys, values, "first_mask", head_size
        )


def _get_attributes(layer: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in layer.attribute}


def _add_layer_attention(emit: NodeBuilder, tensors: _LayerTensors) -> str:
    """Add the nodes of one layer's term. Sums are matmuls with ones: on a GPU, onnxruntime's reductions need cuDNN."""
    attributes, query, keys, values, mask, head_size = tensors
    head_count, kv_head_count = attributes["q_num_heads"], attributes["kv_num_heads"]
    by_head = emit("Reshape", query, np.array([-1, kv_head_count, head_count // kv_head_count, head_size]))
    scaled = emit("Mul", emit("Transpose", by_head, perm=[1, 2, 0, 3]), np.array(attributes["scale"], np.float32))
    logits = emit("MatMul", scaled, emit("Transpose", keys, perm=[1, 0, 3, 2]))
    if cap := attributes.get("softcap"):
        logits = emit("Mul", emit("Tanh", emit("Div", logits, np.array(cap, np.float32))), np.array(cap, np.float32))
    weights = emit("Softmax", emit("Add", logits, mask))  # (key heads, queries per key head, rows, positions)

    squares = emit("MatMul", emit("Mul", values, values), np.ones((head_size, 1), np.float32))
    norms = emit("Sqrt", emit("Add", squares, np.array(_EPSILON, np.float32)))  # (1, key heads, positions, 1)
    totals = emit("MatMul", weights, emit("Transpose", norms, perm=[1, 0, 2, 3]))
    normalized = emit("Div", emit("Mul", weights, emit("Transpose", norms, perm=[1, 0, 3, 2])), totals)

    by_row = emit("Transpose", emit("Reshape", normalized, np.array([1, head_count, 0, 0])), perm=[2, 0, 1, 3])
    mean = emit("MatMul", np.full((1, head_count), 1 / head_count, np.float32), by_row)
    return emit("Reshape", mean, np.array([0, -1]))
