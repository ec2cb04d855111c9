"""Operators that the frameworks define alike, in the graph's ops. Axes are never negative."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphq.ir import BOOL, Dim, Node, Shape, Size, const, ops
from graphq.ir.size import product


def typed(value: Node | Dim | float, dtype: np.dtype[Any]) -> Node:
    """A tensor, a size or a number as a node of ``dtype``."""
    if isinstance(value, Size):
        value = ops.size(value=value)
    if isinstance(value, Node) and not (value.is_const and value.dtype != dtype):
        return value if value.dtype == dtype else ops.cast(value, dtype=dtype)
    with np.errstate(all="ignore"):
        return const(
            np.asarray(value.value if isinstance(value, Node) else value).astype(dtype), dtype
        )


def compact(x: Node) -> Node:
    """``x`` before it was broadcast."""
    return compact(x.inputs[0]) if x.op is ops.expand else x


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else ops.expand(compact(x), shape=shape)


def sign(x: Node) -> Node:
    return typed(ops.less(0, x), x.dtype) - typed(ops.less(x, 0), x.dtype)


def repeated(x: Node, axis: int, before: Shape, after: Shape) -> Node:
    shape = ops.with_size(x.shape, axis, product(after))
    if before == after or x.shape[axis] == 1:
        return broadcast(x, shape)
    spread = ops.reshaped(x, ops.with_size(x.shape, axis, *before))
    return ops.reshaped(broadcast(spread, ops.with_size(x.shape, axis, *after)), shape)


def tiled(x: Node, counts: Sequence[Dim]) -> Node:
    """``counts`` are for the last axes, and may add some in front."""
    x = ops.reshaped(x, (1,) * (len(counts) - x.rank) + x.shape)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = repeated(x, axis, (1, x.shape[axis]), (count, x.shape[axis]))
    return x


def pieces(x: Node, axis: int, lengths: Iterable[Dim]) -> list[Node]:
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [ops.slice_(x, axis=axis, start=start, stop=stop) for start, stop in edges]


def flipped(x: Node, axes: Iterable[int]) -> Node:
    for axis in axes:
        size = x.shape[axis]
        x = ops.take(x, ops.sub(size - 1, ops.arange(count=size)), axis=axis)
    return x


def rolled(x: Node, axes: Iterable[int], shifts: Iterable[Dim]) -> Node:
    for axis, shift in zip(axes, shifts, strict=True):
        if (cut := -shift % x.shape[axis]) != 0:
            x = ops.concat(*reversed(pieces(x, axis, [cut, x.shape[axis] - cut])), axis=axis)
    return x


def one_hot(x: Node, classes: Dim) -> Node:
    """In booleans. A class that is out of range is an error."""
    counted = ops.arange(count=classes)
    return ops.equal(ops.take(counted, ops.reshaped(x, (*x.shape, 1)), axis=0), counted)


def masked(x: Node, mask: Node, axis: int, count: Dim) -> Node:
    """``x[mask]`` from ``axis`` on. Here and below, ``count`` is the symbol for their number."""
    sizes = x.shape[axis : axis + mask.rank]
    merged = ops.reshaped(x, (*x.shape[:axis], product(sizes), *x.shape[axis + mask.rank :]))
    return ops.take(merged, ops.true_positions(broadcast(mask, sizes), count), axis=axis)


def masked_values(x: Node, mask: Node, count: Dim) -> Node:
    shape = ops.where(mask, x, x).shape
    return masked(broadcast(x, shape), broadcast(mask, shape), 0, count)


def true_coordinates(x: Node, count: Dim) -> Node:
    """A row for each value that is not zero."""
    flat, columns = ops.reshaped(ops.true_positions(typed(x, BOOL), count), (count, 1)), []
    for size in reversed(x.shape[1:]):
        above = ops.floor_div(flat, size)
        columns.append(flat - above * size)
        flat = above
    return ops.concat(flat, *reversed(columns), axis=1) if columns else flat


def channel_shuffle(x: Node, groups: int) -> Node:
    grouped = ops.reshaped(x, ops.with_size(x.shape, 1, groups, x.shape[1] // groups))
    return ops.reshaped(ops.swapped(grouped, 1, 2), x.shape)


def pixel_shuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    channels //= factor**2
    blocks = ops.reshaped(x, (product(batch), channels, factor, factor, height, width))
    shape = (*batch, channels, height * factor, width * factor)
    return ops.reshaped(ops.permuted(blocks, (0, 1, 4, 2, 5, 3)), shape)


def pixel_unshuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = ops.reshaped(x, (product(batch), channels, height, factor, width, factor))
    shape = (*batch, channels * factor**2, height, width)
    return ops.reshaped(ops.permuted(blocks, (0, 1, 3, 5, 2, 4)), shape)
