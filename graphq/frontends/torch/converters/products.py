"""Convolutions and matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.frontends.torch.converters.table import (
    compact,
    converts,
    permuted,
    require,
    swapped,
    vector,
)
from graphq.ir import Node, TensorType, const, ops
from graphq.ir.size import product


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
    return const(np.ascontiguousarray(x.value.T), x.dtype) if x.is_const else swapped(x, -1, -2)


@converts("linear", ops.linear)
def linear(out: TensorType, x: Node, weight: Node, bias: Node | None = None) -> Node:
    if _is_weight(weight) and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, vector(bias, weight.shape[0], 0, x))
    y = matmul(out, x, swapped(weight, 0, 1) if weight.rank == 2 else weight)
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
        return swapped(linear(out, swapped(b, -1, -2), a), -1, -2)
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
    a, b = (x if x.dtype == out.dtype else ops.cast(x, dtype=out.dtype) for x in (a, b))
    return ops.reshaped(a, (*a.shape, 1)) * b


def _labels(equation: str, operands: Sequence[Node]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits in the place of ``...``."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, x in zip(left.split(","), operands, strict=True):
        digits = "0123456789"[: x.rank - len(term) + 3][::-1] if "..." in term else ""
        terms.append(term.replace("...", digits))
        widest = max(widest, digits, key=len)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    require(all(len(set(term)) == len(term) for term in terms))
    return terms, result.replace("...", widest)


def _long_axes(x: Node, labels: str) -> set[str]:
    return {label for label, size in zip(labels, x.shape, strict=True) if size != 1}


def _arranged(x: Node, labels: str, *groups: str) -> Node:
    """``x`` with one axis for each group of labels, summed over the labels in no group."""
    wanted = "".join(groups)
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    shape = [product(x.shape[labels.index(label)] for label in group) for group in groups]
    order = [*map(labels.index, wanted), *summed]
    if x.is_const and not summed:
        return const(x.value.transpose(order).reshape(shape), x.dtype)
    return ops.reshaped(permuted(ops.reduce_sum(x, axes=summed) if summed else x, order), shape)


@converts("einsum", ops.matmul)
def einsum(out: TensorType, equation: str, operands: Sequence[Node], **options: Any) -> Node:
    terms, result = _labels(equation, operands)

    def contract(left: tuple[Node, str], position: int) -> tuple[Node, str]:
        (a, first), b, second = left, operands[position], terms[position]
        needed = result + "".join(terms[position + 1 :])
        batch = "".join(c for c in first if c in second and c in needed)
        # An axis that one operand broadcasts along is summed in the other alone.
        shared = _long_axes(a, first) & _long_axes(b, second)
        inner = "".join(c for c in first if c in shared and c not in needed)
        rows = "".join(c for c in first if c not in second and c in needed)
        columns = "".join(c for c in second if c not in first and c in needed)
        y = matmul(
            out,
            _arranged(a, first, *batch, rows, inner),
            _arranged(b, second, *batch, inner, columns),
        )
        sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
        shape = (*y.shape[:-2], *(sizes[c] for c in rows + columns))
        return ops.reshaped(y, shape), batch + rows + columns

    y, labels = functools.reduce(contract, range(1, len(terms)), (operands[0], terms[0]))
    return _arranged(y, labels, *result)
