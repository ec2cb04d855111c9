"""Ops that read a tensor at positions that others hold, and those that find positions."""

from __future__ import annotations

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import (
    gathered,
    picked,
    positions,
    taken,
    triangle,
    wrapped,
)
from graphq.frontends.converting.values import ints, number, sizes
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.onnx.converters.table import Use, axis_in, converts
from graphq.frontends.spellings import typed
from graphq.ir import BOOL, INT32, INT64, Node, ops


@converts("Gather", ops.take)
def _gather(x: Node, index: Node, *, axis: int = 0) -> Node:
    axis = axis_in(axis, x.rank)
    if index.is_const and index.value.size == 1 and index.value.item() < 0:
        at = x.shape[axis] + index.value.item()
        row = ops.slice_(x, axis=axis, start=at, stop=at + 1)
        return view(row, ops.with_size(x.shape, axis, *index.shape))
    return taken(x, index, axis)


@converts("GatherElements", ops.take)
def _gather_elements(x: Node, index: Node, *, axis: int = 0) -> Node:
    require(x.rank == index.rank)
    axis = axis_in(axis, x.rank)
    return gathered(x, wrapped(index, x.shape[axis]), axis)


@converts("GatherND", ops.take)
def _gather_nd(x: Node, index: Node, *, batch_dims: int = 0) -> Node:
    (count,), rank = ints(index.shape[-1]), index.rank - 1
    require(count and 0 <= batch_dims <= rank)
    index = typed(index, INT64)
    batch = [positions(index.shape[axis], axis, rank) for axis in range(batch_dims)]
    is_joined = index.op is ops.concat and [part.shape[-1] for part in index.inputs] == [1] * count
    is_joined = is_joined and index.attrs["axis"] == rank
    parts = index.inputs if is_joined else spellings.pieces(index, rank, [1] * count)
    columns = (view(part, index.shape[:-1]) for part in parts)
    lengths = x.shape[batch_dims : batch_dims + count]
    return picked(x, 0, [*batch, *(wrapped(*each) for each in zip(columns, lengths, strict=True))])


@converts("Trilu")
def _triangle(x: Node, diagonal: Node | None = None, *, upper: int = 1) -> Node:
    return triangle(x, view(diagonal, ()) if diagonal else 0, bool(upper))


@converts("OneHot")
def _one_hot(x: Node, depth: Node, values: Node, *, axis: int = -1) -> Node:
    """A class that is out of range is on nowhere."""
    axis = axis_in(axis, x.rank + 1)
    (count,) = (int(number(depth)),) if depth.is_const else sizes(depth)
    index = view(wrapped(typed(x, INT64), count), (*x.shape[:axis], 1, *x.shape[axis:]))
    off, on = (view(part, ()) for part in spellings.pieces(view(values, [2]), 0, [1, 1]))
    return ops.where(ops.equal(index, positions(count, axis, index.rank)), on, off)


@converts("TopK", ops.argsort)
def _top(
    x: Node, count: Node, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Node, Node]:
    """Without ``sorted`` the order is open, and the model may still rely on onnxruntime's."""
    require(sorted)
    wide = x if x.dtype.itemsize >= INT32.itemsize else typed(x, INT32)
    values, order = ops.sorted_along(wide, axis_in(axis, x.rank), bool(largest), *sizes(count))
    return typed(values, x.dtype), order


@converts("NonZero", ops.nonzero)
def _nonzero(x: Node, *, use: Use) -> Node:
    require(x.rank and not x.is_const)  # as a host op, it is worked out at once
    return permuted(spellings.true_coordinates(x, next(use.facts.fresh)), (1, 0))


@converts("Compress", ops.nonzero)
def _compress(x: Node, condition: Node, *, axis: int | None = None, use: Use) -> Node:
    """The condition may be shorter than the axis."""
    require(condition.rank == 1 and condition.dtype == BOOL)
    x, axis = (view(x, [-1]), 0) if axis is None else (x, axis_in(axis, x.rank))
    if condition.is_const:
        return ops.take(x, condition.value.nonzero()[0], axis=axis)
    return ops.take(x, ops.true_positions(condition, next(use.facts.fresh)), axis=axis)
