"""Ops in simpler ones, for the corners that other runtimes lack or get wrong."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.ir.node import Node, const
from graphq.ir.ops.elementwise import cast, less, less_equal, logical_and, maximum, where
from graphq.ir.ops.movement import expand, pad, reshaped, slice_
from graphq.ir.ops.pooling import avg_pool, max_pool
from graphq.ir.ops.products import conv, conv_transpose, matmul
from graphq.ir.ops.quantization import dequantize, quantize
from graphq.ir.ops.reductions import reduce_max
from graphq.ir.ops.sources import arange
from graphq.ir.ops.windows import floor_padding
from graphq.ir.size import Dim, Size

_Widths = Sequence[tuple[Dim, Dim]]


def has_run_time_padding(node: Node) -> bool:
    """Of a convolution or a pool. A program for another runtime can hold no such op."""
    if node.op not in (conv, conv_transpose, max_pool, avg_pool):
        return False
    return any(isinstance(width, Size) for width in itertools.chain(*node.attrs["padding"]))


def pool_padding(node: Node) -> _Widths:
    """A pool's ``floor_padding``."""
    window, stride, padding = (node.attrs[key] for key in ("window", "stride", "padding"))
    dilation = node.attrs.get("dilation", [1] * len(window))
    return floor_padding(window, stride, padding, dilation, node.attrs["ceil_mode"])


def padded_apart(node: Node, round_again: bool = False) -> Node:
    """A convolution or a pool as one with no padding or ``ceil_mode``, and ops that pad or cut."""
    (x, *weights), padding = node.inputs, node.attrs["padding"]
    none = [(0, 0)] * len(padding)
    if node.op is conv:
        y = node.with_inputs(zero_padded(x, padding, round_again), *weights, padding=none)
    elif node.op is conv_transpose:
        y = node.with_inputs(x, *weights, padding=none)
        for axis, (before, after) in enumerate(padding, 2):
            y = slice_(y, axis=axis, start=before, stop=y.shape[axis] - after)
    elif node.op is max_pool:
        y = node.with_inputs(_padded_for_max(node), padding=none, ceil_mode=False)
    else:
        ones = expand(const(1, x.dtype), shape=(1, 1, *x.shape[2:]))
        y = _means(node, x, 0) / _means(node, ones, float(node.attrs["count_padding"]))
    return reshaped(y, node.shape)


def zero_padded(x: Node, padding: _Widths, round_again: bool) -> Node:
    """Zero is exact on the grid, so to ``round_again`` changes no value and keeps int8 in sight."""
    padded = _padded(x, padding, 0)
    if round_again and x.op is dequantize and x.inputs[0].op is quantize:
        return x.with_inputs(quantize(padded, *x.inputs[1:]), *x.inputs[1:])
    return padded


def _padded(x: Node, padding: _Widths, value: float) -> Node:
    if all(widths == (0, 0) for widths in padding):
        return x
    return pad(x, padding=((0, 0), (0, 0), *padding), value=value)


def _padded_for_max(node: Node) -> Node:
    lowest: Any = -np.inf if node.dtype.kind == "f" else np.iinfo(node.dtype).min
    return _padded(node.inputs[0], pool_padding(node), lowest)


def _means(pool: Node, x: Node, fill: float) -> Node:
    """Over whole windows, with ``fill`` in the padding and zero where ``ceil_mode`` passes it."""
    padding = pool.attrs["padding"]
    past = [(0, far - b) for (_, far), (_, b) in zip(pool_padding(pool), padding, strict=True)]
    x = _padded(_padded(x, padding, fill), past, 0)
    return pool.with_inputs(x, padding=[(0, 0)] * len(padding), ceil_mode=False)


def spelled_max_pool(node: Node) -> Node:
    """The largest of one slice for each position in the window, an axis at a time."""
    x = _padded_for_max(node)
    axes = zip(*(node.attrs[key] for key in ("window", "stride", "dilation")), strict=True)
    for axis, (size, step, gap) in enumerate(axes, 2):
        span = (node.shape[axis] - 1) * step + 1
        starts = range(0, size * gap, gap)
        taps = [slice_(x, axis=axis, start=at, stop=at + span, step=step) for at in starts]
        x = functools.reduce(maximum, taps)
    return x


def unit_axes(node: Node) -> tuple[list[int], list[int]] | None:
    """The axes of size 1 that a reshape drops, and those it then adds, if it does nothing else.

    Such a reshape needs no size arithmetic at run time.
    """
    old, new = node.inputs[0].shape, node.shape
    dropped, added = [], []
    i = j = 0
    while i < len(old) or j < len(new):
        if old[i : i + 1] == new[j : j + 1]:
            i, j = i + 1, j + 1
        elif old[i : i + 1] == (1,):
            dropped.append(i)
            i += 1
        elif new[j : j + 1] == (1,):
            added.append(j)
            j += 1
        else:
            return None
    return dropped, added


def whole_factors(node: Node) -> list[int] | None:
    """How many times larger a resize makes each axis, if that is a whole number."""
    factors = []
    for old, new in zip(node.inputs[0].shape[2:], node.shape[2:], strict=True):
        factor = new // old if old != 0 else None
        if not isinstance(factor, int) or factor * old != new:
            return None
        factors.append(factor)
    return factors if node.attrs["factors"] in (None, tuple(factors)) else None


def spelled_segments(node: Node) -> Node:
    """In simpler ops, with work for every pair of a segment and a row."""
    (x, bounds), count = node.inputs, node.shape[0]
    starts, stops = (
        reshaped(slice_(bounds, axis=0, start=at, stop=at + count), (count, 1)) for at in (0, 1)
    )
    rows = arange(count=x.shape[0])
    inside = logical_and(less_equal(starts, rows), less(rows, stops))
    if node.attrs["reduction"] == "sum":
        return matmul(cast(inside, dtype=x.dtype), x)
    spread = where(reshaped(inside, (*inside.shape, 1)), x, const(-np.inf, x.dtype))
    return reshaped(reduce_max(spread, axes=(1,)), node.shape)
