"""Sorting, and finding the positions at which a mask holds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.ir.node import BOOL, INT64, Array, Needs, Node, TensorType, primitive
from graphq.ir.ops.movement import reshaped, take, with_size
from graphq.ir.ops.reductions import check_axes
from graphq.ir.ops.sources import arange, items
from graphq.ir.size import Dim, product, symbol_name


def _argsort(x: Array, *, axis: int, descending: bool, count: int) -> Array:
    if descending:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, "stable"), axis)
    else:
        order = x.argsort(axis, "stable")
    return np.asarray(order.take(np.arange(count), axis))


@primitive(_argsort)
def argsort(needs: Needs, x: TensorType, *, axis: int, descending: bool, count: Dim) -> TensorType:
    """Where the first ``count`` values in order are. Equal ones keep theirs, and NaN is largest."""
    check_axes(needs, x, (axis,))
    needs.that(x.dtype.kind in "fi" and x.dtype.itemsize >= 4, f"it cannot order {x}; cast first")
    needs.at_least(count, 0, "the count cannot be negative")
    needs.at_least(x.shape[axis], count, "there are fewer values than are asked for")
    return TensorType(INT64, with_size(x.shape, axis, count))


@primitive(lambda mask, *, results: [np.flatnonzero(mask)], has_items=True)
def nonzero(needs: Needs, mask: TensorType, *, results: tuple[TensorType, ...]) -> TensorType:
    """Its one result holds the positions at which a vector is true."""
    needs.that((mask.dtype, mask.rank) == (BOOL, 1), "the mask must be a vector of booleans")
    kinds = [(x.dtype, x.rank) for x in results]
    is_free = kinds == [(INT64, 1)] and symbol_name(results[0].shape[0]) is not None
    needs.that(is_free, "its result must be an int64 vector with a symbol for its size")
    return TensorType(BOOL, ())


def true_positions(mask: Node, count: Dim) -> Node:
    """In ``mask`` as one vector. ``count`` is the symbol for how many there are."""
    return items(nonzero(reshaped(mask, (-1,)), results=[TensorType(INT64, (count,))]))[0]


def numbered(shape: Sequence[Dim], axis: int) -> Node:
    """The positions along one axis, to broadcast against ``shape``."""
    return reshaped(arange(count=shape[axis]), with_size((1,) * len(shape), axis, shape[axis]))


def picked_along(x: Node, index: Node, axis: int) -> Node:
    """``x`` at positions along ``axis`` that are known to be valid, as those of a sort are."""
    stride = product(x.shape[axis + 1 :])
    flat = index if stride == 1 else index * stride
    for other in range(x.rank):
        if other != axis and x.shape[other] != 1:
            flat = flat + numbered(x.shape, other) * product(x.shape[other + 1 :])
    return take(reshaped(x, (product(x.shape),)), flat, axis=0)


def sorted_along(x: Node, axis: int, descending: bool, count: Dim) -> tuple[Node, Node]:
    """The first ``count`` values in order, and where they were."""
    order = argsort(x, axis=axis, descending=descending, count=count)
    return picked_along(x, order, axis), order
