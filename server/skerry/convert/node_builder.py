"""Builds a sequence of ONNX nodes with generated names."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Tensors = dict[str, NDArray[Any]]


class NodeBuilder:
    """Collects nodes whose outputs are named after `prefix`, and adds their array inputs to `tensors`."""

    def __init__(self, prefix: str, tensors: Tensors) -> None:
        self._prefix, self._tensors = prefix, tensors
        self._nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node, and return its output's name. An int64 array becomes a `Constant`, and any other a tensor."""
        names = [item if isinstance(item, str) else self._add_array(item, index) for index, item in enumerate(inputs)]
        self._nodes.append(helper.make_node(operator, names, [self._make_name("out")], **attributes))
        return str(self._nodes[-1].output[0])

    def build_nodes(self, output: str) -> list[onnx.NodeProto]:
        """Return the nodes, with the last one's output renamed to `output`."""
        self._nodes[-1].output[0] = output
        return self._nodes

    def build_subgraph(self) -> onnx.GraphProto:
        """Return a graph without inputs, such as a branch of an `If`, whose output is the last node's."""
        output = helper.make_tensor_value_info(self._nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        initializers = [numpy_helper.from_array(array, name) for name, array in self._tensors.items()]
        return helper.make_graph(self._nodes, self._prefix, [], [output], initializers)

    def _add_array(self, array: NDArray[Any], input_index: int) -> str:
        if array.dtype == np.int64:
            return self("Constant", value=numpy_helper.from_array(array))
        name = self._make_name(input_index)
        self._tensors[name] = np.ascontiguousarray(array)
        return name

    def _make_name(self, suffix: object) -> str:
        return f"{self._prefix}.{len(self._nodes)}.{suffix}"
