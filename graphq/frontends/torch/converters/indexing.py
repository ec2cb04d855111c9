"""Operators that read a tensor at positions held in other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import (
    counts_along,
    gathered,
    is_all,
    picked,
    positions,
    wrapped,
)
from graphq.frontends.spellings import broadcast, compact, typed
from graphq.frontends.torch.converters.table import axis_of, converts, prefix
from graphq.ir import BOOL, INT64, Dim, Node, TensorType, ops
from graphq.ir.size import product


@converts("embedding", ops.take)
def embedding(out: TensorType, table: Node, index: Node, *training_options: Any) -> Node:
    rows = ops.take(table, compact(index), axis=0)
    return broadcast(rows, out.shape) if index.op is ops.expand else rows


@converts("index_select", ops.take)
def index_select(out: TensorType, x: Node, dim: int, index: Node) -> Node:
    return ops.take(x, ops.reshaped(index, (-1,)), axis=axis_of(x, dim))


@converts("flip", ops.take)
def flip(out: TensorType, x: Node, dims: Sequence[int]) -> Node:
    return spellings.flipped(x, [axis_of(x, dim) for dim in dims])


@converts("unfold", ops.take)
def unfold(out: TensorType, x: Node, dim: int, size: Dim, step: Dim) -> Node:
    axis = axis_of(x, dim)
    index = positions(out.shape[axis], 0, 2) * step + positions(size, 1, 2)
    order = [*range(axis + 1), *range(axis + 2, out.rank), axis + 1]
    return ops.permuted(ops.take(x, index, axis=axis), order)


@converts("im2col", ops.take)
def im2col(out: TensorType, x: Node, *pairs: Sequence[int]) -> Node:
    """The pairs are the window, dilation, padding and stride."""
    first = x.rank - 2
    if any(pairs[2]):
        x = ops.pad(x, padding=[(0, 0)] * first + [(width, width) for width in pairs[2]])
    for axis, size, gap, _, step in zip((first, first + 2), *pairs, strict=True):
        count = (x.shape[axis] - (size - 1) * gap - 1) // step + 1
        x = ops.take(x, positions(size, 0, 2) * gap + positions(count, 1, 2) * step, axis=axis)
    return ops.reshaped(ops.swapped(x, first + 1, first + 2), out.shape)


def _counts_in_order(indices: Sequence[Node]) -> bool:
    """Whether the indices are a grid of the first positions along each axis."""
    axes = [counts_along(index) for index in indices if not is_all(index, 0)]
    return None not in axes and axes == sorted(set(filter(None, axes)))


@converts("index _unsafe_index", ops.take)
def index(out: TensorType, x: Node, given: Sequence[Node | None]) -> Node:
    axes = [axis for axis, index in enumerate(given) if index is not None]
    if len(axes) == 1 and (mask := given[axes[0]]) and mask.dtype == BOOL and mask.rank:
        return spellings.masked(x, mask, axes[0], out.shape[axes[0]])
    require(all(index is None or index.dtype.kind == "i" for index in given))
    indices = [typed(index, INT64) for index in given if index is not None]
    sizes, first = [x.shape[axis] for axis in axes], axes[0]
    if axes[-1] - first >= len(axes):
        x, first = ops.permuted(x, [*axes, *(i for i in range(x.rank) if i not in axes)]), 0
    if _counts_in_order(indices):
        for axis, counted in enumerate(indices, first):
            x = prefix(x, axis, product(counted.shape))
        return ops.reshaped(x, out.shape)
    return picked(x, first, list(map(wrapped, indices, sizes)))


@converts("gather", ops.take)
def gather(out: TensorType, x: Node, dim: int, index: Node, **options: Any) -> Node:
    return gathered(x, index, axis_of(x, dim))


@converts("index_put", ops.where)
def index_put(
    out: TensorType, x: Node, given: Sequence[Node | None], value: Node, accumulate: bool = False
) -> Node:
    """Only ``x[mask] = number``."""
    *skipped, mask = given
    require(not any(skipped) and not accumulate and product(value.shape) == 1)
    assert mask is not None
    require(mask.dtype == BOOL)
    mask = ops.reshaped(mask, mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
    return ops.where(mask, typed(ops.reshaped(value, ()), x.dtype), x)


@converts("one_hot")
def one_hot(out: TensorType, x: Node, classes: int = -1) -> Node:
    require(classes != -1)
    return typed(spellings.one_hot(x, classes), out.dtype)
