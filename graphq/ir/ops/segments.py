"""Runs of rows whose lengths are data: an embedding bag's, or a packed sequence's."""

from __future__ import annotations

import itertools

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.node import BOOL, DOUBLE, INT64, Array, Needs, TensorType, primitive
from graphq.ir.size import Dim, symbol_name

BOUNDS_OUT_OF_RANGE = (
    "A sequence's length or a bag's offset is out of range; each must lie within its input, and "
    "offsets must not fall."
)


def _count_to(count: Array, *, most: int, results: object) -> list[Array]:
    if not 0 <= count <= most:
        raise GraphqError(BOUNDS_OUT_OF_RANGE)
    return [np.arange(int(count), dtype=INT64)]


@primitive(_count_to, has_items=True)
def count_to(
    needs: Needs, count: TensorType, *, most: Dim, results: tuple[TensorType, ...]
) -> TensorType:
    """``arange`` of a count that is data, and so makes a size of it."""
    needs.that(count == TensorType(INT64, ()), "the count must be one int64")
    is_vector = [(x.dtype, x.rank) for x in results] == [(INT64, 1)]
    needs.that(is_vector and bool(symbol_name(results[0].shape[0])), "it gives one new size")
    return TensorType(BOOL, ())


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
