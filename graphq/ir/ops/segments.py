"""Reductions over runs of rows, as an embedding bag has."""

from __future__ import annotations

import itertools

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.node import DOUBLE, INT64, Array, Needs, Node, TensorType, const, primitive
from graphq.ir.ops.elementwise import cast, less, less_equal, logical_and, where
from graphq.ir.ops.movement import reshaped, slice_
from graphq.ir.ops.products import matmul
from graphq.ir.ops.reductions import reduce_max
from graphq.ir.ops.sources import arange

BOUNDS_OUT_OF_RANGE = (
    "A sequence's length or a bag's offset is out of range; each must lie within its input, and "
    "offsets must not fall."
)


def _reduce_segments(x: Array, bounds: Array, *, reduction: str) -> Array:
    if (np.diff(bounds, prepend=0, append=len(x)) < 0).any() and len(bounds) > 1:
        raise GraphqError(BOUNDS_OUT_OF_RANGE)
    runs = (x[start:stop] for start, stop in itertools.pairwise(bounds))
    rows = [r.sum(0, DOUBLE) if reduction == "sum" else r.max(0, initial=-np.inf) for r in runs]
    return np.reshape(rows, (len(rows), x.shape[1]))


@primitive(_reduce_segments)
def reduce_segments(
    needs: Needs, x: TensorType, bounds: TensorType, *, reduction: str
) -> TensorType:
    """The ``sum`` or ``max`` of the rows from each bound to the next. Of none it is 0, or -inf."""
    needs.floats(x)
    needs.that(reduction in ("sum", "max"), "the reduction must be 'sum' or 'max'")
    needs.that(x.rank == 2, "the data must be a matrix")
    needs.that((bounds.dtype, bounds.rank) == (INT64, 1), "the bounds must be a vector of int64")
    needs.at_least(bounds.shape[0], 1, "it needs a bound")
    return TensorType(x.dtype, (bounds.shape[0] - 1, x.shape[1]))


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
