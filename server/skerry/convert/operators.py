"""A model's layers as ONNX operators for PyTorch's tracer. An operator names its weights, and never reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from skerry.models.decoder import get_base_model
from skerry.models.weights import GPT2_PREFIX

PLACEHOLDER_DOMAIN = "skerry"  # PyTorch's tracer stops at opset 20; opset 23 operators are traced in this domain.
_WEIGHT_NAMES = "weights"  # A placeholder's attribute: for each input, its weight's name, or "" if it is traced.
_GELUS = {"gelu": "none", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}


@dataclass(frozen=True)
class Weight:
    """A tensor of the exported directory."""

    name: str
    shape: Sequence[int]
    materialize: Callable[[], Tensor]  # Computes it from the model's parameters.


@dataclass(frozen=True)
class _OperatorCall:
    name: str
    attributes: dict[str, Any]
    outputs: list[tuple[list[int], torch.dtype]]  # Their shapes in the example that is traced, and their types.


class _Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _OperatorCall, *inputs: Tensor) -> Any:
        return tuple(torch.ones(shape, dtype=dtype) for shape, dtype in call.outputs)

    @staticmethod
    def symbolic(graph: Any, call: _OperatorCall, *inputs: Any) -> Any:
        output_count = len(call.outputs)
        outputs = graph.op(f"{PLACEHOLDER_DOMAIN}::{call.name}", *inputs, outputs=output_count, **call.attributes)
        for output, (shape, dtype) in zip(outputs if output_count > 1 else [outputs], call.outputs, strict=True):
            output.setType(inputs[0].type().with_dtype(dtype).with_sizes([None] * len(shape)))
        return outputs


def trace_operator(
    name: str, *inputs: Tensor | Weight, like: Sequence[Tensor], **attributes: Any
) -> tuple[Tensor, ...]:
    """Trace one ONNX operator, whose outputs have the shapes and types of `like`."""
    attributes[f"{_WEIGHT_NAMES}_s"] = [value.name if isinstance(value, Weight) else "" for value in inputs]
    call = _OperatorCall(name, attributes, [([int(size) for size in output.shape], output.dtype) for output in like])
    return tuple(_Placeholder.apply(call, *(value for value in inputs if isinstance(value, Tensor))))


def restore_operator(node: onnx.NodeProto) -> None:
    """Turn a traced placeholder into ONNX's own operator, with its weights among its inputs."""
    (names,) = (attribute for attribute in node.attribute if attribute.name == _WEIGHT_NAMES)
    traced = iter(list(node.input))
    node.input[:] = [name.decode() or next(traced) for name in names.strings]
    node.attribute.remove(names)
    node.domain = ""


class TracedLayers:
    """Traces the layers of `model`, and collects the weights that they need, under the checkpoint's own names."""

    def __init__(self, model: Any) -> None:
        self.weights: dict[str, Weight] = {}
        modules = [*model.named_modules(), *get_base_model(model).named_modules()]
        self._names = {module: name.removeprefix(GPT2_PREFIX) for name, module in modules}
        # Reading a parameter's shape during the trace would copy the parameter into the graph.
        self._shapes = {parameter: parameter.shape for parameter in model.parameters()}
        self._head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if self._head is not None:  # A tied head takes the embedding's name, so that the weight is stored once.
            self._names[self._head] = self._names[embedding] if self._head.weight is embedding.weight else "lm_head"

    def embed(self, table: Any, indices: Tensor) -> Tensor:
        rows = torch.empty(1, int(indices.shape[1]), table.embedding_dim)
        return trace_operator("Gather", self._register_parameter(table, "weight"), indices, like=[rows])[0]

    def linear(self, layer: Any, x: Tensor, reorder: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        return self._trace_matmul(self._names[layer], [layer], x, reorder or (lambda outputs: outputs))

    def fused_linear(self, name: str, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
        parent = self._names[layers[0]].rpartition(".")[0]
        product = self._trace_matmul(f"{parent}.{name}", layers, x, lambda outputs: outputs)
        return list(product.split([layer.out_features for layer in layers], dim=2))

    def norm(self, layer: Any, x: Tensor, offset: float = 0.0) -> Tensor:
        gain = self._register_weight(
            f"{self._names[layer]}.weight", self._shapes[layer.weight], lambda: layer.weight + offset
        )
        epsilon = float(layer.eps if hasattr(layer, "eps") else layer.variance_epsilon)
        if isinstance(layer, nn.LayerNorm):
            bias = self._register_parameter(layer, "bias")
            return trace_operator("LayerNormalization", x, gain, bias, like=[x], epsilon_f=epsilon)[0]
        return trace_operator("RMSNormalization", x, gain, like=[x], epsilon_f=epsilon)[0]

    def activate(self, name: str, x: Tensor) -> Tensor:
        if name in _GELUS:
            return trace_operator("Gelu", x, like=[x], approximate_s=_GELUS[name])[0]
        activated: Tensor = ACT2FN[name](x)
        return activated

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = torch.empty(int(hidden.shape[0]), self._head.out_features)
        return trace_operator(
            "Gemm", hidden, self._register_parameter(self._head, "weight"), like=[logits], transB_i=1
        )[0]

    def _trace_matmul(self, name: str, layers: Sequence[Any], x: Tensor, reorder: Callable[[Tensor], Tensor]) -> Tensor:
        """Trace `layers` as one matmul, with their weights concatenated to shape (inputs, outputs)."""
        width = sum(layer.out_features if isinstance(layer, nn.Linear) else layer.nf for layer in layers)

        def build_matrix() -> Tensor:  # GPT-2's Conv1D is a Linear whose weight is transposed.
            by_output = [layer.weight if isinstance(layer, nn.Linear) else layer.weight.T for layer in layers]
            return reorder(torch.cat(by_output)).T.contiguous()

        weight = self._register_weight(f"{name}.weight", (x.shape[2], width), build_matrix)
        (product,) = trace_operator("MatMul", x, weight, like=[torch.empty(1, int(x.shape[1]), width)])
        if layers[0].bias is None:
            return product
        bias = self._register_weight(
            f"{name}.bias", [width], lambda: reorder(torch.cat([layer.bias for layer in layers]))
        )
        return trace_operator("Add", product, bias, like=[product])[0]

    def _register_parameter(self, layer: Any, name: str) -> Weight:
        parameter = getattr(layer, name)
        return self._register_weight(f"{self._names[layer]}.{name}", self._shapes[parameter], lambda: parameter)

    def _register_weight(self, name: str, shape: Sequence[int], materialize: Callable[[], Tensor]) -> Weight:
        self.weights[name] = Weight(name, [int(size) for size in shape], materialize)
        return self.weights[name]
