"""Rewrites a head's graph to score a shortlist of the vocabulary, which is an input of each run."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from skerry.convert.node_builder import NodeBuilder, Tensors
from skerry.convert.rewrite import FLOAT16_SUFFIX, Linear, rewrite_linear_layers
from skerry.engine.runtime import LOG_WEIGHTS, SHORTLIST


def rewrite_shortlist_head(model: onnx.ModelProto, tensors: Tensors) -> Tensors:
    """Rewrite `model`, and return its tensors. Each shortlist token has a weight in the softmax's denominator."""
    nodes = list(model.graph.node)
    index, softmax = next((index, node) for index, node in enumerate(nodes) if node.op_type == "LogSoftmax")
    model.graph.node.insert(index, helper.make_node("Add", [softmax.input[0], LOG_WEIGHTS], ["weighted"]))
    softmax.input[0] = "weighted"
    model.graph.input.append(helper.make_tensor_value_info(SHORTLIST, TensorProto.INT64, ["shortlist"]))
    model.graph.input.append(helper.make_tensor_value_info(LOG_WEIGHTS, TensorProto.FLOAT, ["shortlist"]))
    return rewrite_linear_layers(model, tensors, _build_shortlist_matmul)


def _build_shortlist_matmul(layer: Linear, tensors: Tensors) -> list[onnx.NodeProto]:
    emit, name = NodeBuilder(layer.weight_name, tensors), layer.weight_name
    tensors[name + FLOAT16_SUFFIX] = tensors[name].astype(np.float16)
    rows = emit("Cast", emit("Gather", name + FLOAT16_SUFFIX, SHORTLIST), to=TensorProto.FLOAT)
    emit("Gemm", layer.input, rows, transB=1)
    return emit.build_nodes(layer.output)
