"""Reading feature maps at positions that other tensors give."""

from __future__ import annotations

import functools
import itertools
import math
import operator

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.node import INT32, INT64, Array, Needs, Node, TensorType, composite, primitive
from graphq.ir.ops.elementwise import (
    absolute,
    cast,
    floor,
    less,
    less_equal,
    logical_and,
    minimum,
    rint,
    where,
)
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE, permuted, reshaped, slice_, take
from graphq.ir.ops.ordering import numbered
from graphq.ir.size import Dim, larger, product

LARGEST_BIN = 2**20
BAD_REGION = (
    "A region of interest is not finite, or is over a million pixels across; clip the boxes to the "
    "image."
)
_CUBIC = -0.75


def _inside(at: Node, size: Dim, padding: str, align_corners: bool) -> Node:
    """``at``, brought between the first pixel and the last. NaN goes to the first."""
    if padding == "reflection":
        start, span = (0.0, larger(size - 1, 1)) if align_corners else (-0.5, size)
        away = absolute(at - start)
        away = away - floor(away / (2 * span)) * (2 * span)
        at = minimum(away, -away + 2 * span) + start
    return minimum(where(less(0, at), at, 0), size - 1)


def _taps(at: Node, mode: str) -> list[tuple[Node, Node | None]]:
    """The whole positions around ``at``, with their weights."""
    if mode == "nearest":
        return [(rint(at), None)]
    low = floor(at)
    past = at - low
    if mode == "linear":
        return [(low, 1 - past), (low + 1, past)]

    def near(d: Node) -> Node:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Node) -> Node:
        return (((d - 5) * d + 8) * d - 4) * _CUBIC

    weights = far(past + 1), near(past), near(1 - past), far(2 - past)
    return [(low + shift, weight) for shift, weight in enumerate(weights, -1)]


def _grid_sample(x: Node, grid: Node, *, mode: str, padding: str, align_corners: bool) -> Node:
    """Each tap is a row of channels, which a kernel looks up as it sums."""
    last, sizes = x.rank - 1, x.shape[2:]
    rows = permuted(x, (0, *range(2, x.rank), 1))
    rows = reshaped(rows, (product(rows.shape[:-1]), x.shape[1]))
    axes = []
    for axis, size in enumerate(sizes):
        at = slice_(grid, axis=last, start=last - 2 - axis, stop=last - 1 - axis) + 1
        at = at * (size - 1) * 0.5 if align_corners else (at * size - 1) * 0.5
        if padding != "zeros" and mode != "cubic":
            at = _inside(at, size, padding, align_corners)
        taps = []
        for tap, weight in _taps(at, mode):
            if padding != "zeros" and mode == "cubic":
                tap = rint(_inside(tap, size, padding, align_corners))
            exists = logical_and(less_equal(0, tap), less(tap, size))
            offset = cast(where(exists, tap, 0), dtype=INT64) * product(sizes[axis + 1 :])
            taps.append((offset, exists, weight))
        axes.append(taps)
    terms = []
    for corner in itertools.product(*axes):
        offsets, exist, weights = zip(*corner, strict=True)
        index = functools.reduce(operator.add, offsets, numbered(grid.shape, 0) * product(sizes))
        values = take(rows, reshaped(index, index.shape[:-1]), axis=0)
        values = where(functools.reduce(logical_and, exist), values, 0)
        terms.append(
            values if mode == "nearest" else values * functools.reduce(operator.mul, weights)
        )
    return permuted(functools.reduce(operator.add, terms), (0, last, *range(1, last)))


@composite(_grid_sample)
def grid_sample(
    needs: Needs, x: TensorType, grid: TensorType, *, mode: str, padding: str, align_corners: bool
) -> TensorType:
    """``grid`` is (batch, *positions, coordinates), from -1 to 1 and with the last axis's first."""
    needs.floats(x, grid)
    needs.that(x.rank == grid.rank and x.rank in (4, 5), "it takes images or volumes")
    needs.that(mode in ("nearest", "linear", "cubic"), f"unknown mode {mode!r}")
    needs.that(padding in ("zeros", "border", "reflection"), f"unknown padding {padding!r}")
    needs.equal(grid.shape[-1], x.rank - 2, "the grid needs a coordinate for each axis")
    for size in x.shape[2:]:
        needs.at_least(size, 1, "the input cannot be empty")
    batch = needs.equal(x.shape[0], grid.shape[0], "the input and the grid must be of one batch")
    return TensorType(x.dtype, (batch, x.shape[1], *grid.shape[1:-1]))


def _bin_weights(start: Array, length: Array, bins: int, samples: int, size: int) -> Array:
    """(bins, size): the share of each pixel along one axis in each bin's mean."""
    step, number = length / bins, length.dtype.type
    if not (np.isfinite(start) and abs(step) <= LARGEST_BIN):
        raise GraphqError(BAD_REGION)
    count = samples or max(math.ceil(step), 0)
    within = (np.arange(count, dtype=number) + 0.5) * step / number(count)
    at = (start + np.arange(bins, dtype=number) * step)[:, None] + within
    row, column = np.nonzero((at >= -1) & (at <= size))
    at = at[row, column].clip(0, size - 1)
    low, weights = at.astype(int), np.zeros((bins, size + 1))
    np.add.at(weights, (row, low), 1 - (at - low))
    np.add.at(weights, (row, low + 1), at - low)
    return weights[:, :size] / max(count, 1)


def _roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    size: tuple[int, int],
    scale: float,
    samples: int,
    aligned: bool,
) -> Array:
    if images.size and not 0 <= images.min() <= images.max() < len(x):
        raise GraphqError(INDEX_OUT_OF_RANGE)
    y = np.zeros((len(boxes), x.shape[1], *size), x.dtype)
    for at, corners in enumerate(boxes * x.dtype.type(scale) - 0.5 * aligned):
        lengths = np.maximum(corners[2:] - corners[:2], -np.inf if aligned else 1)
        down, across = (
            _bin_weights(corners[1 - axis], lengths[1 - axis], bins, samples, x.shape[2 + axis])
            for axis, bins in enumerate(size)
        )
        rows, columns = (np.flatnonzero(weights.any(0)) for weights in (down, across))
        y[at] = down[:, rows] @ x[images[at]][:, rows[:, None], columns] @ across[:, columns].T
    return y


@primitive(_roi_align)
def roi_align(
    needs: Needs,
    x: TensorType,
    boxes: TensorType,
    images: TensorType,
    *,
    size: tuple[int, int],
    scale: float,
    samples: int,
    aligned: bool,
) -> TensorType:
    """Each box of its own of the ``images``, times ``scale``, in ``size`` bins.

    A bin is the mean of ``samples`` interpolated values each way, or with 0 of one for each pixel.
    """
    needs.floats(x, boxes)
    needs.that(
        x.rank == 4 and boxes.shape[1:] == (4,), "it takes images, and boxes of four numbers"
    )
    needs.that(images.dtype in (INT32, INT64) and images.rank == 1, "it needs each box's image")
    needs.that(
        len(size) == 2 and min(size) > 0 and samples >= 0, "it needs bins, and samples in them"
    )
    for side in x.shape[2:]:
        needs.at_least(side, 1, "the input cannot be empty")
    count = needs.equal(boxes.shape[0], images.shape[0], "each box must have an image")
    return TensorType(x.dtype, (count, x.shape[1], *size))
