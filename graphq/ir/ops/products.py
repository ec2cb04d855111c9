"""Sums of products. Data is (batch, channels, ...), and a weight op always has a bias."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphq.ir.node import Array, Needs, Node, TensorType, primitive
from graphq.ir.ops.movement import Padding
from graphq.ir.ops.recurrence import recurrent, recurrent_weights
from graphq.ir.ops.windows import Ints, check_window, taps, trailing, window_counts
from graphq.ir.size import Dim, product

_Widths = Sequence[tuple[int, int]]


def _check_weights(needs: Needs, x: TensorType, weight: TensorType, bias: TensorType) -> None:
    needs.floats(x, weight, bias)
    fixed = all(isinstance(size, int) and size > 0 for size in weight.shape)
    needs.that(fixed and weight.rank >= 2, f"{weight} must have a fixed shape, and not be empty")
    needs.that(bias.rank == 1, "the bias must be a vector")


def _check_groups(needs: Needs, x: TensorType, weight: TensorType, groups: int) -> None:
    needs.that(x.rank == weight.rank, f"{x} and {weight} must be of one rank")
    divides = isinstance(groups, int) and groups >= 1 and weight.shape[0] % groups == 0
    needs.that(divides, f"{groups} groups do not divide {weight}")


def _conv(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    stride: Ints,
    padding: _Widths,
    dilation: Ints,
    groups: int,
) -> Array:
    kernel = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    total = bias.reshape(groups, -1, 1)
    for tap, values in taps(x, weight.shape[2:], stride, padding, dilation):
        columns = values.reshape(len(x), groups, weight.shape[1], math.prod(values.shape[2:]))
        matrix = np.ascontiguousarray(kernel[trailing(tap)])
        total = total + (matrix * columns if weight.shape[1] == 1 else matrix @ columns)
    return total.reshape(len(x), len(weight), *values.shape[2:])


@primitive(_conv)
def conv(
    needs: Needs,
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    *,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int = 1,
) -> TensorType:
    """In 1 to 3 dimensions. The weight is (out, in / groups, *window); padding is with zeros."""
    _check_weights(needs, x, weight, bias)
    _check_groups(needs, x, weight, groups)
    needs.equal(x.shape[1], weight.shape[1] * groups, "the input's channels must match the weight")
    needs.equal(bias.shape[0], weight.shape[0], "the bias must match the output channels")
    counts = window_counts(needs, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    return TensorType(x.dtype, (x.shape[0], weight.shape[0], *counts))


def _conv_transpose(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    stride: Ints,
    padding: _Widths,
    output_padding: Ints,
    dilation: Ints,
    groups: int,
) -> Array:
    sizes, window = x.shape[2:], weight.shape[2:]
    axes = zip(sizes, stride, window, dilation, output_padding, strict=True)
    full = [(n - 1) * s + (k - 1) * d + 1 + extra for n, s, k, d, extra in axes]
    y = np.zeros((len(x), len(bias), *full), x.dtype) + bias.reshape(-1, *[1] * len(full))
    kernel = weight.reshape(groups, len(weight) // groups, *weight.shape[1:])
    columns = x.reshape(len(x), groups, len(weight) // groups, math.prod(sizes))
    for tap in np.ndindex(*window):
        steps = zip(tap, dilation, sizes, stride, strict=True)
        index = (slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, n, s in steps)
        part = np.ascontiguousarray(kernel[trailing(tap)]).swapaxes(1, 2) @ columns
        y[trailing(index)] += part.reshape(len(x), len(bias), *sizes)
    kept = (slice(a, n - b) for (a, b), n in zip(padding, full, strict=True))
    return np.asarray(y[trailing(kept)])


@primitive(_conv_transpose)
def conv_transpose(
    needs: Needs,
    x: TensorType,
    weight: TensorType,
    bias: TensorType,
    *,
    stride: Ints,
    padding: Padding,
    output_padding: Ints,
    dilation: Ints,
    groups: int = 1,
) -> TensorType:
    """The weight is (in, out / groups, *window). ``padding`` is cut off the result."""
    _check_weights(needs, x, weight, bias)
    _check_groups(needs, x, weight, groups)
    extras = tuple(extra + 1 for extra in output_padding)
    check_window(needs, x.rank - 2, padding, stride, dilation, extras)
    needs.equal(x.shape[1], weight.shape[0], "the input's channels must match the weight")
    channels = needs.equal(
        bias.shape[0], weight.shape[1] * groups, "the bias must match the output"
    )
    axes = zip(x.shape[2:], stride, weight.shape[2:], dilation, extras, padding, strict=True)
    sizes = [(n - 1) * s + (k - 1) * d + extra - a - b for n, s, k, d, extra, (a, b) in axes]
    for size in (*x.shape[2:], *sizes):
        needs.at_least(size, 1, "the input is too small")
    return TensorType(x.dtype, (x.shape[0], channels, *sizes))


@primitive(lambda x, weight, bias: x @ weight.T + bias)
def linear(needs: Needs, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
    """Along the last axis. The weight is (out, in)."""
    _check_weights(needs, x, weight, bias)
    needs.that(weight.rank == 2 and x.rank >= 1, "the weight must be a matrix and the input rows")
    needs.equal(x.shape[-1], weight.shape[1], "the input's features must match the weight")
    needs.equal(bias.shape[0], weight.shape[0], "the bias must match the output features")
    return TensorType(x.dtype, (*x.shape[:-1], weight.shape[0]))


@primitive(np.matmul)
def matmul(needs: Needs, a: TensorType, b: TensorType) -> TensorType:
    """Over the last two axes; the others broadcast."""
    needs.floats(a, b)
    needs.that(min(a.rank, b.rank) >= 2, "its operands must have at least two axes")
    needs.equal(a.shape[-1], b.shape[-2], "the inner sizes must agree")
    batch = needs.broadcast(a.shape[:-2], b.shape[:-2])
    return TensorType(a.dtype, (*batch, a.shape[-2], b.shape[-1]))


WEIGHT_OPS = (conv, conv_transpose, linear)


def multiply_adds(node: Node) -> Dim:
    """The work of a weight op, or of a recurrent one."""
    if node.op is recurrent:
        weights = sum(product(weight.shape) for weight in recurrent_weights(node))
        return product(node.inputs[0].shape[:2]) * weights
    x, weight, _ = node.inputs
    return product((x if node.op is conv_transpose else node).shape) * product(weight.shape[1:])
