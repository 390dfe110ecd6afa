"""Replaces a graph's linear layers. Everything between them stays in float32."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from skerry.convert.node_builder import Tensors
from skerry.engine.runtime import Float32Array
from skerry.models.manifest import WEIGHTS

CONTRIB_DOMAIN = "com.microsoft"  # onnxruntime's own operators.
FLOAT16_SUFFIX = ".half"  # The body and the head use the same suffix, so that a tied embedding is stored once.


@dataclass(frozen=True)
class Linear:
    """A matmul with a weight, and its neighbours in the graph."""

    matmul: onnx.NodeProto
    add: onnx.NodeProto | None  # Adds its bias.
    norm: onnx.NodeProto | None  # Produces its input, and has no other consumer.

    @property
    def input(self) -> str:
        return str(self.matmul.input[0])

    @property
    def weight_name(self) -> str:
        return str(self.matmul.input[1])

    @property
    def is_head(self) -> bool:
        return bool(self.matmul.op_type == "Gemm")

    @property
    def output(self) -> str:
        return str((self.add or self.matmul).output[0])

    def get_weight(self, tensors: Tensors) -> Float32Array:
        """Return the weight with shape (inputs, outputs)."""
        weight = tensors[self.weight_name]
        return weight.T if self.is_head else weight

    def get_bias(self, tensors: Tensors) -> Float32Array:
        if self.add is None:
            return np.zeros(self.get_weight(tensors).shape[1], np.float32)
        return tensors[self.add.input[1]]


LayerRewriter = Callable[[Linear, Tensors], list[onnx.NodeProto]]


def find_linear_layers(model: onnx.ModelProto) -> list[Linear]:
    weights = {tensor.name for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL}
    producers = {name: node for node in model.graph.node for name in node.output}
    consumers: dict[str, list[onnx.NodeProto]] = {}
    for node in model.graph.node:
        for name in node.input:
            consumers.setdefault(name, []).append(node)

    def is_exclusive_norm(node: onnx.NodeProto) -> bool:
        """Return whether `node` is a norm whose output and weights have one consumer each.

        The exporter stores equal weights once, so two norms may share one.
        """
        if not node.op_type.endswith("Normalization") or not weights.issuperset(node.input[1:]):
            return False
        return all(len(consumers[name]) == 1 for name in [node.output[0], *node.input[1:]])

    layers = []
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights:
            producer, (consumer, *others) = producers.get(node.input[0]), consumers[node.output[0]]
            has_bias = not others and consumer.op_type == "Add" and consumer.input[1] in weights
            has_norm = producer is not None and is_exclusive_norm(producer)
            layers.append(Linear(node, consumer if has_bias else None, producer if has_norm else None))
    return layers


def rewrite_linear_layers(model: onnx.ModelProto, weights: Tensors, build_nodes: LayerRewriter) -> Tensors:
    """Replace each linear layer of `model` with `build_nodes`' result, and return the tensors that it then binds."""
    tensors = dict(weights)
    layers = find_linear_layers(model)
    replaced: dict[str, list[onnx.NodeProto]] = {layer.output: [] for layer in layers}
    replaced |= {layer.matmul.output[0]: build_nodes(layer, tensors) for layer in layers}
    nodes = [new for node in model.graph.node for new in replaced.get(node.output[0], [node])]
    used = {name: tensors[name] for node in nodes for name in node.input if name in tensors}
    initializers = [tensor for tensor in model.graph.initializer if tensor.data_location != onnx.TensorProto.EXTERNAL]
    for name, array in used.items():
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        initializers.append(
            onnx.TensorProto(name=name, dims=array.shape, data_type=data_type, data_location="EXTERNAL")
        )
        initializers[-1].external_data.add(key="location", value=WEIGHTS)
    model.graph.CopyFrom(helper.make_graph(nodes, "int8", model.graph.input, model.graph.output, initializers))
    model.opset_import.add(domain=CONTRIB_DOMAIN, version=1)
    return used


def convert_embeddings_to_float16(model: onnx.ModelProto, tensors: Tensors) -> None:
    """Store the embedding tables of `model` in float16. In float32 they can be larger than all its int8 layers."""
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "Gather" and node.input[0] in tensors:
            table, rows = node.input[0] + FLOAT16_SUFFIX, node.output[0] + FLOAT16_SUFFIX
            tensors[table] = tensors[node.input[0]].astype(np.float16)
            nodes.append(helper.make_node("Cast", [rows], node.output, to=onnx.TensorProto.FLOAT))
            node.input[0], node.output[0] = table, rows
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def convert_weights_to_inputs(model: onnx.ModelProto) -> list[str]:
    """Turn the weights of `model` into inputs, and return their names."""
    graph = model.graph
    weights = [tensor for tensor in graph.initializer if tensor.data_location == tensor.EXTERNAL]
    for tensor in weights:
        graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)
    return [tensor.name for tensor in weights]
