"""Quantized models: Q/DQ pairs, and the integer ops, each as a float op between such nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.levels import along, restored
from graphq.frontends.converting.products import matmul
from graphq.frontends.converting.values import ints
from graphq.frontends.converting.views import view
from graphq.frontends.onnx.converters.movement import concat
from graphq.frontends.onnx.converters.products import biased, gemm
from graphq.frontends.onnx.converters.table import Use, axis_in, converts
from graphq.frontends.onnx.converters.windows import average_pool, conv
from graphq.frontends.onnx.protos import DTYPES
from graphq.frontends.spellings import typed
from graphq.ir import ACTIVATION, FLOAT, INT32, LEVEL_DTYPES, UINT8, Dim, Node, const, ops
from graphq.ir.size import product

_WORDS = "int16 uint16"
_EXACT_IN_FLOAT = 2**24


def _spread(x: Node, axis: int, parameter: Node) -> Node:
    """A scale or zero point that broadcasts against ``x``."""
    require(parameter.rank <= 1)
    if parameter.shape in ((), (1,)):
        return view(parameter, ())
    axis = axis_in(axis, x.rank)
    if parameter.is_const:
        return const(along(x, axis, parameter.value), parameter.dtype)
    return view(parameter, ops.with_size((1,) * x.rank, axis, -1))


@converts("QuantizeLinear com.microsoft.QuantizeLinear", ops.quantize, dtypes=_WORDS)
def _quantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 1,
    saturate: int = 1,
) -> Node:
    require(not block_size and precision in (0, 1))
    zero = zero or const(0, DTYPES[output_dtype] if output_dtype else UINT8)
    return ops.quantize(x, _spread(x, axis, scale), _spread(x, axis, zero))


@converts(
    "DequantizeLinear com.microsoft.DequantizeLinear",
    ops.dequantize,
    dtypes=_WORDS,
    takes_held=True,
)
def _dequantize(
    q: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    require(not block_size and output_dtype in (0, 1) and scale.dtype == FLOAT)
    scale, zero = (_spread(q, axis, x) for x in (scale, zero or const(0, q.dtype)))
    if q.dtype not in LEVEL_DTYPES:
        return typed(q - zero, FLOAT) * scale
    has_fixed_zero = q.op is not ops.quantize or q.inputs[2].is_const
    if scale.is_const and zero.is_const and has_fixed_zero and q.dtype == zero.dtype:
        return restored(q, scale.value, zero.value)
    return ops.dequantize(q, scale, zero)


@converts("DynamicQuantizeLinear", ops.quantize)
def _quantize_dynamically(x: Node) -> tuple[Node, Node, Node]:
    def extreme(reduce: Callable[..., Node]) -> Node:
        rows = reduce(x, axes=(x.rank - 1,)) if x.rank > 1 else x  # which threads can share
        return view(reduce(rows, axes=tuple(range(x.rank))), ())

    low, high = ops.minimum(extreme(ops.reduce_min), 0), ops.maximum(extreme(ops.reduce_max), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / ACTIVATION.steps)
    zero = ops.quantize(-low, scale, const(0, UINT8))
    return ops.quantize(x, scale, zero), scale, zero


def _as_sums(y: Node, depth: Dim, use: Use) -> Node:
    """Kernels round their exact sums to float32, so they must be cast to it anyway, or be small."""
    require(use.is_cast or ints(depth)[0] * ACTIVATION.steps**2 < _EXACT_IN_FLOAT)
    return y if use.is_cast else typed(ops.rint(y), INT32)


@converts("MatMulInteger", ops.linear)
def _integer_product(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None, *, use: Use
) -> Node:
    y = matmul(
        _dequantize(a, const(1.0), a_zero, axis=-2), _dequantize(b, const(1.0), b_zero, axis=-1)
    )
    return _as_sums(y, b.shape[-min(b.rank, 2)], use)


@converts("ConvInteger", ops.conv)
def _integer_conv(
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    use: Use,
    **attrs: Any,
) -> Node:
    y = conv(
        _dequantize(x, const(1.0), x_zero), _dequantize(w, const(1.0), w_zero, axis=0), **attrs
    )
    return _as_sums(y, product(w.shape[1:]), use)


@converts("com.microsoft.MatMulIntegerToFloat", ops.linear)
def _scaled_product(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    left, right = _dequantize(a, a_scale, a_zero, axis=-2), _dequantize(b, b_scale, b_zero, axis=-1)
    return biased(matmul(left, right), bias)


@converts("com.microsoft.DynamicQuantizeMatMul", ops.linear)
def _dynamic_product(x: Node, b: Node, b_scale: Node, *others: Node | None) -> Node:
    a, a_scale, a_zero = _quantize_dynamically(x)
    return _scaled_product(a, b, a_scale, b_scale, a_zero, *others)


@converts("QLinearMatMul", ops.linear)
def _quantized_product(*operands: Node) -> Node:
    a, b = _dequantize(*operands[:3], axis=-2), _dequantize(*operands[3:6], axis=-1)
    return _quantize(matmul(a, b), *operands[6:])


def _bias(sums: Node | None, operands: tuple[Node, ...]) -> Node | None:
    return sums and typed(sums, FLOAT) * (view(operands[1], ()) * view(operands[4], [-1]))


@converts("QLinearConv", ops.conv)
def _quantized_conv(*operands: Node, **attrs: Any) -> Node:
    x, weight = _dequantize(*operands[:3]), _dequantize(*operands[3:6], axis=0)
    y = conv(x, weight, _bias(next(iter(operands[8:]), None), operands), **attrs)
    return _quantize(y, *operands[6:8])


@converts("com.microsoft.QGemm", ops.linear)
def _quantized_gemm(*operands: Node, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Node:
    a, b = _dequantize(*operands[:3]), _dequantize(*operands[3:6], axis=0 if transB else 1)
    bias = _bias(next(iter(operands[6:]), None), operands)
    y = gemm(a, b, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantize(y, *operands[7:]) if operands[7:] else y


def _between_levels(compute: Callable[..., Node], count: int, *operands: Any, **attrs: Any) -> Node:
    """Each of ``count`` tensors comes with its scale and zero point, and then the result's do."""
    require(not attrs.pop("channels_last", 0))
    floats = [_dequantize(*operands[at : at + 3]) for at in range(0, 3 * count, 3)]
    scale, *zero = operands[3 * count :]
    return _quantize(compute(*floats, **attrs), scale, *zero or [const(0, operands[0].dtype)])


_FLOAT_FORMS: dict[str, tuple[Callable[..., Node], int]] = {
    "Add": (ops.add, 2),
    "Mul": (ops.mul, 2),
    "Sigmoid": (ops.sigmoid, 1),
    "LeakyRelu": (lambda x, *, alpha=0.01: ops.leaky_relu(x, slope=alpha), 1),
    "AveragePool": (average_pool, 1),
    "GlobalAveragePool": (lambda x: ops.mean(x, axes=tuple(range(2, x.rank))), 1),
}
for _name, _form in _FLOAT_FORMS.items():
    converts(f"com.microsoft.QLinear{_name}")(functools.partial(_between_levels, *_form))


@converts("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Node, zero: Node, *parts: Node, axis: int) -> Node:
    return _between_levels(concat, len(parts) // 3, *parts, scale, zero, axis=axis)
