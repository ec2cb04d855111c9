"""Convolutions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.frontends.einsum import Einsum
from graphq.frontends.spellings import compact, typed
from graphq.frontends.torch.converters.table import converts, vector
from graphq.ir import Node, TensorType, const, ops


def each(values: Any, rank: int) -> tuple[Any, ...]:
    """torch lets one number stand for every axis."""
    given = tuple(values) if isinstance(values, list | tuple) else (values,)
    return given * rank if len(given) == 1 else given


def batched(x: Node, rank: int, layer: Callable[[Node], Node]) -> Node:
    """``layer`` on ``x``, which has ``rank`` axes after its channels and may lack the batch."""
    if x.rank == rank + 2:
        return layer(x)
    y = layer(ops.reshaped(x, (1, *x.shape)))
    return ops.reshaped(y, y.shape[1:])


@converts("conv1d conv2d conv3d", ops.conv)
def conv(
    out: TensorType,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    rank = weight.rank - 2
    dilation = each(dilation, rank)
    if padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(width, width) for width in each(0 if padding == "valid" else padding, rank)]
    window = {"stride": each(stride, rank), "padding": widths, "dilation": dilation}
    shift = vector(bias, weight.shape[0], 0, x)
    return batched(x, rank, lambda x: ops.conv(x, weight, shift, groups=groups, **window))


@converts("conv_transpose1d conv_transpose2d conv_transpose3d", ops.conv_transpose)
def conv_transpose(
    out: TensorType,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Node:
    rank = weight.rank - 2
    window = {
        "stride": each(stride, rank),
        "padding": [(width, width) for width in each(padding, rank)],
        "output_padding": each(output_padding, rank),
        "dilation": each(dilation, rank),
    }
    shift = vector(bias, weight.shape[1] * groups, 0, x)
    return batched(x, rank, lambda x: ops.conv_transpose(x, weight, shift, groups=groups, **window))


@converts("convolution _convolution", ops.conv)
def convolution(out: TensorType, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, dilation, transposed, extra, groups = options[:6]
    if transposed:
        return conv_transpose(out, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(out, x, weight, bias, stride, padding, dilation, groups)


def _is_weight(x: Node) -> bool:
    """A constant, perhaps quantized and dequantized, as a matrix."""
    while x.op in (ops.quantize, ops.dequantize):
        x = x.inputs[0]
    return x.is_const and x.rank == 2 and x.value.size > 0


def _transposed(x: Node) -> Node:
    return const(np.ascontiguousarray(x.value.T), x.dtype) if x.is_const else ops.swapped(x, -1, -2)


@converts("linear", ops.linear)
def linear(out: TensorType, x: Node, weight: Node, bias: Node | None = None) -> Node:
    if _is_weight(weight) and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, vector(bias, weight.shape[0], 0, x))
    y = matmul(out, x, ops.swapped(weight, 0, 1) if weight.rank == 2 else weight)
    return y if bias is None else y + bias


@converts("matmul mm bmm mv dot", ops.matmul)
def matmul(out: TensorType, a: Node, b: Node) -> Node:
    if b.rank == 1:
        column = const(b.value[:, None], b.dtype) if b.is_const else ops.reshaped(b, (*b.shape, 1))
        return ops.reshaped(matmul(out, a, column), a.shape[:-1])
    if b.is_const and _is_weight(b):
        return linear(out, a, _transposed(b))
    if a.rank == 1:
        row = ops.matmul(ops.reshaped(a, (1, *a.shape)), b)
        return ops.reshaped(row, ops.with_size(row.shape, row.rank - 2))
    if a.is_const and _is_weight(a):
        return ops.swapped(linear(out, ops.swapped(b, -1, -2), a), -1, -2)
    return ops.matmul(a, b)


@converts("addmm baddbmm", ops.linear)
def addmm(out: TensorType, x: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    if (alpha, beta) == (1, 1) and b.is_const and _is_weight(b):
        return linear(out, a, _transposed(b), x)
    y = matmul(out, a, b)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (compact(x) if beta == 1 else compact(x) * beta)


@converts("outer", ops.mul)
def outer(out: TensorType, a: Node, b: Node) -> Node:
    return ops.reshaped(typed(a, out.dtype), (*a.shape, 1)) * typed(b, out.dtype)


@converts("einsum", ops.matmul)
def einsum(out: TensorType, equation: str, operands: Sequence[Node], **options: Any) -> Node:
    return Einsum(functools.partial(matmul, out), ops.reshaped, ops.permuted)(equation, operands)
