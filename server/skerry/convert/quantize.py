"""A linear layer in int8, in which each row's result depends on that row alone.

A row's channels share one scale, so a few outliers would cost all others precision. Two exact transformations reduce
them: per-channel smoothing moves range into the weights (SmoothQuant, Xiao et al., 2023), and a Hadamard rotation
spreads the remaining outliers over a block of channels.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from skerry.convert.node_builder import NodeBuilder, Tensors
from skerry.convert.rewrite import CONTRIB_DOMAIN, Linear
from skerry.engine.runtime import Float32Array, Indices

_INT8_MAX = 127  # The largest magnitude of a quantized activation or weight.
_ZERO_POINT = np.array([128], np.uint8)  # onnxruntime's fast kernels take unsigned activations.
# Hadamard block sizes. Larger blocks are slower and more accurate. The head runs on few rows.
_FAST_BLOCK, _ACCURATE_BLOCK, _HEAD_BLOCK = 16, 32, 256
_OUTLIER_FACTOR = 4  # A first-position channel is an outlier above this multiple of the median channel's abs max.
_FLOAT_CHANNELS = 16
_TILE_COLUMNS = 1024  # A weight is quantized in tiles, so that it is never copied whole.
_LAST_AXIS = np.array([-1], np.int64)


class Activations(NamedTuple):
    """Calibration activations of a layer's input."""

    first: Float32Array  # At the first position, where a few channels can be thousands of times their typical size.
    later: Float32Array


class _QuantizedWeight(NamedTuple):
    weight: NDArray[np.int8]
    scale: Float32Array  # Per output channel.
    bias: Float32Array


def quantize_fast(samples: dict[str, Activations], layer: Linear, tensors: Tensors) -> list[onnx.NodeProto]:
    """Return the fastest nodes that compute `layer` in int8. They are not valid at an input's first position."""
    rows, emit, source = samples[layer.input].later, NodeBuilder(layer.weight_name, tensors), layer.input
    shift = _compute_shift(layer, rows)
    abs_max, weight = _apply_floor(_compute_abs_max(rows - shift, axis=0)), layer.get_weight(tensors)
    smoothing = np.sqrt(abs_max / _apply_floor(_compute_abs_max(weight, axis=1)))
    if layer.norm:
        gain, *offset = layer.norm.input[1:]
        tensors[gain] = tensors[gain] / smoothing
        tensors |= {name: (tensors[name] - shift) / smoothing for name in offset}
    else:
        source = emit("Mul", emit("Sub", source, shift) if shift.any() else source, 1 / smoothing)

    rotation = _create_hadamard(math.gcd(len(shift), _FAST_BLOCK))
    source, mean = _add_rotation(emit, source, rotation), rows.mean(axis=0)
    rows = _rotate_rows((rows - shift) / smoothing, rotation)
    bias = layer.get_bias(tensors) + mean @ weight
    quantized = _quantize_weight(weight, smoothing, rotation, rows.mean(axis=0), bias)
    if layer.norm:  # Normalized rows have similar magnitudes, so a static scale is enough.
        input_scale = _make_scalar(float(np.abs(rows).max() / _INT8_MAX))
        integers = emit("QuantizeLinear", source, input_scale, _ZERO_POINT)
        inputs = integers, quantized.weight, input_scale, quantized.scale, _ZERO_POINT
        emit("MatMulIntegerToFloat", *inputs, "", quantized.bias, domain=CONTRIB_DOMAIN)
    else:
        _add_dynamic_matmul(emit, source, quantized)
    return emit.build_nodes(layer.output)


def quantize_accurate(samples: dict[str, Activations], layer: Linear, tensors: Tensors) -> list[onnx.NodeProto]:
    """Return nodes that compute `layer` in int8 at any position. No row is clipped, whatever its size.

    The outlier channels of the first position stay in float32, as in LLM.int8() (Dettmers et al., 2022).
    """
    (first, rows), weight, emit = (
        samples[layer.input],
        layer.get_weight(tensors),
        NodeBuilder(layer.weight_name, tensors),
    )
    shift = _compute_shift(layer, rows)
    abs_max = _apply_floor(_compute_abs_max(rows - shift, axis=0))
    smoothing = np.sqrt(abs_max / _apply_floor(_compute_abs_max(weight, axis=1)))
    float_channels = _find_outliers(
        _compute_abs_max(first - shift, axis=0) / smoothing, typical=float(np.median(abs_max / smoothing))
    )
    int8_mask = np.ones_like(smoothing)
    int8_mask[float_channels] = 0

    rotation = _create_hadamard(math.gcd(len(shift), _HEAD_BLOCK if layer.is_head else _ACCURATE_BLOCK))
    source = emit("Mul", emit("Sub", layer.input, shift) if shift.any() else layer.input, int8_mask / smoothing)
    mean = rows.mean(axis=0)
    bias = layer.get_bias(tensors) + (mean * int8_mask) @ weight
    quantized = _quantize_weight(
        weight, smoothing * int8_mask, rotation, _rotate_rows((mean - shift) * int8_mask / smoothing, rotation), bias
    )
    product = _add_dynamic_matmul(emit, _add_rotation(emit, source, rotation), quantized)
    if len(float_channels):
        outliers = emit("Gather", layer.input, float_channels, axis=-1)
        emit("Add", product, emit("MatMul", outliers, weight[float_channels]))
    return emit.build_nodes(layer.output)


def _compute_shift(layer: Linear, rows: Float32Array) -> Float32Array:
    """Return the vector to subtract from each row: the mean in layers where it is large, and otherwise zero."""
    is_centred = layer.is_head or (layer.norm is not None and layer.norm.op_type == "LayerNormalization")
    mean: Float32Array = rows.mean(axis=0)
    return mean if is_centred else np.zeros_like(mean)


def _find_outliers(abs_max: Float32Array, typical: float) -> Indices:
    """Return the largest channels if any is an outlier, and otherwise none. Several cost no more time than one."""
    count = min(_FLOAT_CHANNELS, len(abs_max) // 8) if abs_max.max() > _OUTLIER_FACTOR * typical else 0
    return np.argsort(-abs_max, kind="stable")[:count]


def _quantize_weight(
    weight: Float32Array, smoothing: Float32Array, rotation: Float32Array, mean: Float32Array, mean_output: Float32Array
) -> _QuantizedWeight:
    """Smooth, rotate and quantize `weight`. With the returned bias, the `mean` row gives exactly `mean_output`.

    Without VNNI, the products of rows 2i and 2i + 1 are added in 16 bits. They cannot saturate if neither weight nor
    their sum is over 128, so one file serves every processor.
    """
    quantized = _QuantizedWeight(np.empty(weight.shape, np.int8), np.empty_like(mean_output), mean_output.copy())
    for start in range(0, len(mean_output), _TILE_COLUMNS):
        columns = slice(start, start + _TILE_COLUMNS)
        tile = weight[:, columns] * smoothing[:, None]
        tile = (rotation.T @ tile.reshape(-1, len(rotation), tile.shape[1])).reshape(tile.shape)
        abs_max = np.maximum(_compute_abs_max(tile, axis=0), _compute_abs_max(tile[:-1:2] + tile[1::2], axis=0))
        scale = _apply_floor(abs_max) / _INT8_MAX
        tile = np.rint(tile / scale)
        quantized.weight[:, columns], quantized.scale[columns] = tile, scale
        quantized.bias[columns] -= mean @ tile * scale
    return quantized


def _add_rotation(emit: NodeBuilder, source: str, rotation: Float32Array) -> str:
    mixed = emit("MatMul", emit("Reshape", source, np.array([-1, len(rotation)], np.int64)), rotation)
    return emit("Reshape", mixed, emit("Shape", source))


def _rotate_rows(rows: Float32Array, rotation: Float32Array) -> Float32Array:
    rotated: Float32Array = rows.reshape(-1, len(rotation)) @ rotation
    return rotated.reshape(rows.shape)


def _add_dynamic_matmul(emit: NodeBuilder, source: str, quantized: _QuantizedWeight) -> str:
    """Add nodes that quantize each row with a dynamic abs-max scale, and multiply it by the weight."""
    row_max, row_min = emit("ReduceMax", source, _LAST_AXIS), emit("ReduceMin", source, _LAST_AXIS)
    row_scales = emit("Div", emit("Max", row_max, emit("Neg", row_min), _make_scalar(1e-12)), _make_scalar(_INT8_MAX))
    flat_scales = emit("Reshape", row_scales, _LAST_AXIS)
    zero_points = emit("Expand", _ZERO_POINT, emit("Shape", flat_scales))
    integers = emit("QuantizeLinear", source, flat_scales, zero_points, axis=-2)
    inputs = integers, quantized.weight, _make_scalar(1), quantized.scale, _ZERO_POINT
    product = emit("MatMulIntegerToFloat", *inputs, domain=CONTRIB_DOMAIN)
    return emit("Add", emit("Mul", product, row_scales), quantized.bias)


def _compute_abs_max(values: Float32Array, axis: int) -> Float32Array:
    """Return the largest magnitudes along `axis`, without copying `values`."""
    abs_max: Float32Array = np.maximum(values.max(axis=axis), -values.min(axis=axis))
    return abs_max


def _make_scalar(value: float) -> Float32Array:
    return np.array([value], np.float32)


def _apply_floor(abs_max: Float32Array) -> Float32Array:
    """Raise `abs_max` to a tenth of its median: a channel that is small in calibration may be large elsewhere."""
    floored: Float32Array = np.maximum(abs_max, 0.1 * np.median(abs_max) + 1e-12)
    return floored


def _create_hadamard(size: int) -> Float32Array:
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))  # Spreads the channels' common mean over all columns.
    return np.asarray(matrix * signs / math.sqrt(size), np.float32)
