"""Pooling and resizing of (batch, channels, ...) data, in 1 to 3 dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.ir.node import FLOAT, INT64, Array, Needs, Node, TensorType, composite, const, primitive
from graphq.ir.ops import sources
from graphq.ir.ops.elementwise import cast, equal, floor, maximum, minimum, where
from graphq.ir.ops.movement import Padding, reshaped, take
from graphq.ir.ops.windows import Ints, taps, trailing, window_counts
from graphq.ir.size import Dim, Shape, larger, smaller

_COORDINATES = (
    *("asymmetric", "asymmetric_or_whole", "align_corners"),
    *("half_pixel", "half_pixel_or_first", "half_pixel_or_same"),
)
_SMALL_RESULT = 128  # in height plus width; torch has another kernel for larger ones


def _check_overlap(needs: Needs, window: Ints, padding: Padding, dilation: Ints) -> None:
    for size, widths, gap in zip(window, padding, dilation, strict=True):
        for width in widths:
            needs.at_least((size - 1) * gap, width, "no window may lie wholly in the padding")


def _max_pool(x: Array, **window: Any) -> Array:
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    return functools.reduce(np.maximum, (values for _, values in taps(x, **window, fill=lowest)))


@primitive(_max_pool)
def max_pool(
    needs: Needs,
    x: TensorType,
    *,
    window: Ints,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool = False,
) -> TensorType:
    needs.that(x.dtype.kind in "fiu", "it needs numbers")
    counts = window_counts(needs, x.shape[2:], window, stride, padding, dilation, ceil_mode)
    _check_overlap(needs, window, padding, dilation)
    return TensorType(x.dtype, (*x.shape[:2], *counts))


def _avg_pool(
    x: Array,
    *,
    window: Ints,
    stride: Ints,
    padding: Sequence[tuple[int, int]],
    ceil_mode: bool,
    count_padding: bool,
) -> Array:
    def sums(values: Array, widths: Sequence[tuple[int, int]]) -> Array:
        parts = taps(values, window, stride, widths, (1,) * len(window), ceil_mode)
        return functools.reduce(np.add, (part for _, part in parts))

    total = sums(x, padding)
    ones = np.ones((1, 1, *x.shape[2:]), FLOAT)
    counted = np.pad(ones, [(0, 0), (0, 0), *padding], constant_values=count_padding)
    counts = sums(counted, [(0, 0)] * len(window))
    return np.asarray(total / counts[trailing(map(slice, total.shape[2:]))])


@primitive(_avg_pool)
def avg_pool(
    needs: Needs,
    x: TensorType,
    *,
    window: Ints,
    stride: Ints,
    padding: Padding,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> TensorType:
    """What ``ceil_mode`` adds past the padding is never counted."""
    needs.floats(x)
    dilation = (1,) * len(window)
    counts = window_counts(needs, x.shape[2:], window, stride, padding, dilation, ceil_mode)
    _check_overlap(needs, window, padding, dilation)
    return TensorType(x.dtype, (*x.shape[:2], *counts))


def _adaptive(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def pool(x: Array, *, size: Ints) -> Array:
        for axis, count in enumerate(size, 2):
            n = x.shape[axis]
            spans = (range(i * n // count, -(-(i + 1) * n // count)) for i in range(count))
            x = np.stack([reduce(x.take(span, axis), axis) for span in spans], axis)
        return x

    return pool


def _resized(needs: Needs, x: TensorType, size: Shape) -> TensorType:
    needs.floats(x)
    needs.that(
        1 <= len(size) == x.rank - 2 <= 3, "it needs a size for each axis after the channels"
    )
    for count in (*size, *x.shape[2:]):
        needs.at_least(count, 1, "an axis cannot be empty")
    return TensorType(x.dtype, (*x.shape[:2], *size))


@primitive(_adaptive(np.mean))
def adaptive_avg_pool(needs: Needs, x: TensorType, *, size: Shape) -> TensorType:
    return _resized(needs, x, size)


@primitive(_adaptive(np.max))
def adaptive_max_pool(needs: Needs, x: TensorType, *, size: Shape) -> TensorType:
    return _resized(needs, x, size)


def _cubic_weights(t: Node) -> list[Node]:
    """Keys' kernel with a = -0.75, as both frameworks use, at offsets -1, 0, 1 and 2."""
    near = [(d * 1.25 - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((d * -0.75 + 3.75) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _step(
    old: Dim, new: Dim, size: Shape, coordinates: str, factor: float | None, dtype: np.dtype[Any]
) -> Node:
    """How far the source position moves from one result to the next."""

    def as_float(value: Dim) -> Node:
        return cast(sources.size(value=value), dtype=dtype)

    if coordinates == "align_corners":
        return as_float(old - 1) / as_float(larger(new - 1, 1))
    step = const(1 / factor, dtype) if factor else as_float(old) / as_float(new)
    if coordinates == "half_pixel_or_first":
        return as_float(smaller(new - 1, 1)) * step
    if coordinates == "half_pixel_or_same":
        return where(_is_zero(new - old), 1, step)
    if coordinates == "asymmetric_or_whole":
        whole = where(_is_zero(new - old), 1, where(_is_zero(new - 2 * old), 0.5, step))
        return where(_is_zero(larger(sum(size) - _SMALL_RESULT, 0)), whole, step)
    return step


def _is_zero(value: Dim) -> Node:
    return equal(sources.size(value=value), 0)


def _samples(
    old: Dim, new: Dim, mode: str, coordinates: str, step: Node
) -> list[tuple[Node, Node | None]]:
    """Along one axis: the source index of each result, and its weight, for each tap."""
    position = cast(sources.arange(count=new), dtype=step.dtype)
    centred = coordinates.startswith("half_pixel")
    position = (position + 0.5) * step - 0.5 if centred else position * step

    def index(value: Node) -> Node:
        return minimum(maximum(cast(value, dtype=INT64), 0), old - 1)

    if mode == "nearest":
        rounds = not coordinates.startswith("asymmetric")
        return [(index(floor(position + 0.5 if rounds else position)), None)]
    first = floor(position)
    t = position - first
    if mode == "linear":
        return [(index(first), 1 - t), (index(first + 1), t)]
    return [(index(first + i), weight) for i, weight in enumerate(_cubic_weights(t), -1)]


def _resize(
    x: Node, *, size: Shape, mode: str, coordinates: str, factors: tuple[float, ...] | None
) -> Node:
    dtype = FLOAT if mode == "nearest" else x.dtype
    axes = [
        _samples(old, new, mode, coordinates, _step(old, new, size, coordinates, factor, dtype))
        for old, new, factor in zip(x.shape[2:], size, factors or [None] * len(size), strict=True)
    ]

    def blend(source: Node, axis: int) -> Node:
        if axis == x.rank:
            return source
        terms = []
        for index, weight in axes[axis - 2]:
            term = blend(take(source, index, axis=axis), axis + 1)
            shape = (size[axis - 2], *[1] * (x.rank - axis - 1))
            terms.append(term if weight is None else term * reshaped(weight, shape))
        return sum(terms[1:], terms[0])

    return blend(x, 2)


@composite(_resize)
def resize(
    needs: Needs,
    x: TensorType,
    *,
    size: Shape,
    mode: str = "nearest",
    coordinates: str = "asymmetric",
    factors: tuple[float, ...] | None = None,
) -> TensorType:
    """``factors``, where given, map coordinates in place of the ratio of the sizes.

    Of an axis that shrinks to 1, ``half_pixel`` takes the middle and ``half_pixel_or_first`` the
    start, as Paddle does. As torch does, ``half_pixel_or_same`` ignores the factor of an axis that
    keeps its size, and ``asymmetric_or_whole`` that of one which keeps or doubles it, if the result
    is small.
    """
    needs.that(mode in ("nearest", "linear", "cubic"), f"unknown mode {mode!r}")
    needs.that(coordinates in _COORDINATES, f"unknown coordinates {coordinates!r}")
    needs.that(factors is None or len(factors) == len(size), "it needs a factor for each axis")
    return _resized(needs, x, size)
