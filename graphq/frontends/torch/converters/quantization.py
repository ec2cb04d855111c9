"""Scales trained in torch: its fake-quantize operators, and the pairs in a PT2E graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.levels import along, restored
from graphq.frontends.torch.converters.table import converts
from graphq.ir import FLOAT, INT8, UINT8, Array, Encoding, Node, TensorType, const, ops


def _values(x: Node | float | None) -> Array:
    if isinstance(x, Node):
        require(x.is_const)
        return x.value
    return np.asarray(x or 0)


def _along(x: Node, axis: int, parameter: Node | float | None) -> Array:
    return along(x, axis, _values(parameter))


def _levels(x: Node, scale: Array, zero: Array, least: int, most: int, dtype: Any) -> Node:
    encoding, scale = Encoding.of_dtype(dtype), scale.astype(FLOAT)
    require(dtype in (INT8, UINT8) and encoding.low <= least <= most <= encoding.high)
    if x.is_const:
        return const(np.clip(np.rint(x.value * (1 / scale)) + zero, least, most).astype(dtype))
    if least > encoding.low:
        x = ops.maximum(x, ((least - zero) * scale).astype(FLOAT))
    if most < encoding.high:
        x = ops.minimum(x, ((most - zero) * scale).astype(FLOAT))
    return ops.quantize(x, scale, zero.astype(dtype))


@converts("fake_quantize_per_channel_affine graphq.fake_quantize")
def fake_quantize_per_channel(
    out: TensorType, x: Node, scale: Any, zero: Any, axis: int, least: int, most: int
) -> Node:
    scale, zero = _along(x, axis, scale), _along(x, axis, zero)
    require(np.array_equal(zero, np.rint(zero)))
    return restored(_levels(x, scale, zero, least, most, INT8 if least < 0 else UINT8), scale, zero)


@converts("fake_quantize_per_tensor_affine")
def fake_quantize(out: TensorType, x: Node, scale: Any, zero: Any, least: int, most: int) -> Node:
    return fake_quantize_per_channel(out, x, scale, zero, 0, least, most)


@converts("quantized_decomposed.quantize_per_channel", ops.quantize)
def quantize_per_channel(
    out: TensorType, x: Node, scale: Any, zero: Any, axis: int, least: int, most: int, dtype: Any
) -> Node:
    return _levels(x, _along(x, axis, scale), _along(x, axis, zero), least, most, out.dtype)


@converts("quantized_decomposed.quantize_per_tensor", ops.quantize)
def quantize(out: TensorType, x: Node, scale: Any, zero: Any, *limits: Any) -> Node:
    return quantize_per_channel(out, x, scale, zero, 0, *limits)


@converts("quantized_decomposed.dequantize_per_channel", ops.dequantize)
def dequantize_per_channel(
    out: TensorType, q: Node, scale: Any, zero: Any, axis: int, *limits: Any, out_dtype: Any = None
) -> Node:
    return restored(q, _along(q, axis, scale), _along(q, axis, zero))


@converts("quantized_decomposed.dequantize_per_tensor", ops.dequantize)
def dequantize(
    out: TensorType, q: Node, scale: Any, zero: Any, *limits: Any, out_dtype: Any = None
) -> Node:
    return dequantize_per_channel(out, q, scale, zero, 0)
