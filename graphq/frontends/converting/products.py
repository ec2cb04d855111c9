"""Matrix products, which are linear ops where they have a weight, and the padding of windows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.frontends.converting.values import constant, ints
from graphq.frontends.converting.views import is_quantized_weight, swapped, view
from graphq.ir import FLOAT, Dim, Node, Shape, const, ops
from graphq.ir.ops.movement import Padding
from graphq.ir.size import ceil_div, larger, symbol_name


def matmul(x: Node, y: Node) -> Node:
    """NumPy's, which also takes vectors."""
    if y.rank == 1:
        result = matmul(x, view(y, (*y.shape, 1)))
        return view(result, result.shape[:-1])
    if y.rank == 2 and (is_quantized_weight(y) or (fixed := constant(y)) is not None):
        weight = y if is_quantized_weight(y) or y.is_const else const(fixed, y.dtype)
        rows = _with_features(x, y.shape[0])
        return ops.linear(rows, swapped(weight), np.zeros(ints(y.shape[1]), FLOAT))
    if x.rank == 1:
        result = ops.matmul(view(x, (1, *x.shape)), y)
        return view(result, (*result.shape[:-2], result.shape[-1]))
    return ops.matmul(x, y)


def _with_features(x: Node, count: Dim) -> Node:
    """After a flatten the last size is a formula, and kernels need the number that it must be."""
    if x.shape[-1] == count or symbol_name(x.shape[-1]):
        return x
    if x.op.elementwise and all(other.is_const for other in x.inputs[1:]):
        return x.with_inputs(_with_features(x.inputs[0], count), *x.inputs[1:])
    return view(x, (*x.shape[:-1], count))


def same_padding(shape: Shape, window: Shape, strides: Sequence[int]) -> Padding:
    """Enough for a window at each stride. An odd one goes at the end."""
    axes = zip(shape, window, strides, strict=True)
    totals = [larger((ceil_div(n, step) - 1) * step + k - n, 0) for n, k, step in axes]
    return tuple((total // 2, total - total // 2) for total in totals)
