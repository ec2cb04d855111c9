"""Reading a tensor at positions that other tensors hold."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.frontends.converting.values import ints, scalar, symbolic
from graphq.frontends.converting.views import view
from graphq.frontends.spellings import typed
from graphq.ir import INT64, Dim, Node, const, ops
from graphq.ir.size import product


def is_all(x: Node, value: float) -> bool:
    return x.is_const and x.value.size == 1 and bool(x.value.item() == value)


def positions(count: Dim, axis: int, rank: int) -> Node:
    """0 to ``count`` along one axis of ``rank``."""
    shape = ops.with_size((1,) * rank, axis, count)
    if isinstance(count, int):
        return const(np.arange(count).reshape(shape))
    return ops.reshaped(ops.arange(count=count), shape)


def counts_along(x: Node) -> int | None:
    """The axis, counted from the end as -1, if ``x`` is ``positions`` along it."""
    source = x
    while source.op is ops.reshape:
        source = source.inputs[0]
    if source.op is ops.arange:
        counting = True
    else:
        integers = source.is_const and source.dtype.kind == "i"
        counting = integers and np.array_equal(source.value.ravel(), np.arange(source.value.size))
    long = [axis - x.rank for axis, size in enumerate(x.shape) if size != 1]
    return long[0] if counting and len(long) == 1 else None


def is_unsigned(x: Node) -> bool:
    """Whether it is plain that no value is negative."""
    while x.op in (ops.reshape, ops.expand, ops.slice_, ops.take):
        x = x.inputs[0]
    return x.op is ops.arange or (x.is_const and bool((x.value >= 0).all()))


def wrapped(index: Node, size: Dim) -> Node:
    """Python's negative indices, counted from the start."""
    if is_unsigned(index):
        return index
    return ops.where(ops.less(index, 0), index + size, index)


def picked(x: Node, axis: int, indices: Sequence[Node]) -> Node:
    """``x`` at one index for each axis from ``axis`` on."""
    sizes = x.shape[axis : axis + len(indices)]
    flat = indices[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        # An index out of range must stay an error, and not reach into the next row.
        inside = ops.logical_and(ops.less_equal(0, index), ops.less(index, size))
        flat = ops.where(inside, flat * size + index, -1)
    merged = (*x.shape[:axis], product(sizes), *x.shape[axis + len(sizes) :])
    return ops.take(ops.reshaped(x, merged), flat, axis=axis)


def taken(x: Node, index: Node, axis: int) -> Node:
    return ops.take(x, wrapped(index, x.shape[axis]), axis=axis)


def gathered(x: Node, index: Node, axis: int) -> Node:
    """Each value of ``index`` picks along ``axis``, at its own place on the other axes."""
    if all(size == 1 for size in ops.with_size(x.shape, axis)):
        return ops.take(ops.reshaped(x, (-1,)), index, axis=0)
    indices = [positions(size, i, x.rank) for i, size in enumerate(index.shape)]
    indices[axis] = typed(index, INT64)
    return picked(x, 0, indices)


def triangle(x: Node, diagonal: Node | int, upper: bool) -> Node:
    rows, columns = (ops.arange(count=size) for size in x.shape[-2:])
    edge = view(rows, (x.shape[-2], 1)) + diagonal
    kept = ops.less_equal(edge, columns) if upper else ops.less_equal(columns, edge)
    return ops.where(kept, x, const(0, x.dtype))


def bounds(source: Node | list[Node]) -> list[Dim | Node]:
    """The integers in a tensor or a list of them: sizes where they can be, or else scalars."""
    if isinstance(source, list):
        return [bound for part in source for bound in bounds(part)]
    if (known := symbolic(source)) is not None:
        return list(known.flat)
    if source.op is ops.concat and source.rank == 1:
        return bounds(list(source.inputs))
    if source.shape in ((), (1,)):
        return [view(source, ())]
    return [view(ops.sliced(source, 0, at, at + 1), ()) for at in range(ints(source.shape)[0])]


def from_start(bound: Dim | Node, size: Dim) -> Node:
    at = typed(bound if isinstance(bound, Node) else scalar(bound), INT64)
    return ops.where(ops.less(at, 0), at + size, at)


def between(x: Node, axis: int, start: Dim | Node, end: Dim | Node, count: Dim) -> Node:
    """``start:end`` along an axis, for bounds that are data. ``count`` is its length's symbol."""
    at, (first, last) = (
        ops.arange(count=x.shape[axis]),
        (from_start(n, x.shape[axis]) for n in (start, end)),
    )
    inside = ops.logical_and(ops.less_equal(first, at), ops.less(at, last))
    return ops.take(x, ops.true_positions(inside, count), axis=axis)
