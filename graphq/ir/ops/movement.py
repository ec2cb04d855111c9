"""Ops that move values and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.node import Array, Needs, Node, TensorType, composite, const, primitive
from graphq.ir.ops.elementwise import absolute, less, maximum, minimum, where
from graphq.ir.ops.reductions import check_axes
from graphq.ir.ops.sources import arange
from graphq.ir.size import (
    Dim,
    Shape,
    Size,
    ceil_div,
    is_positive,
    larger,
    never_negative,
    product,
    smaller,
)

Padding = tuple[tuple[Dim, Dim], ...]


def with_size(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """``shape`` with ``sizes`` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _check_sizes(needs: Needs, shape: Shape) -> None:
    for size in shape:
        needs.at_least(size, 0, "a size cannot be negative")


@primitive(lambda x, *, shape: x.reshape(shape))
def reshape(needs: Needs, x: TensorType, *, shape: Shape) -> TensorType:
    _check_sizes(needs, shape)
    needs.equal(product(x.shape), product(shape), "the number of values must stay the same")
    return TensorType(x.dtype, shape)


@primitive(lambda x, *, axes: x.transpose(axes))
def transpose(needs: Needs, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    check_axes(needs, x, axes)
    needs.that(len(axes) == x.rank, f"{axes} must name every axis of {x}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


@primitive(lambda x, *, shape: np.broadcast_to(x, shape))
def expand(needs: Needs, x: TensorType, *, shape: Shape) -> TensorType:
    _check_sizes(needs, shape)
    needs.that(len(shape) >= x.rank, "it cannot drop axes")
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if size != 1:
            needs.equal(size, wanted, "only an axis of size 1 can stretch")
    return TensorType(x.dtype, shape)


def _slice(x: Array, *, axis: int, start: int, stop: int, step: int) -> Array:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


@primitive(_slice)
def slice_(
    needs: Needs, x: TensorType, *, axis: int, start: Dim, stop: Dim, step: int = 1
) -> TensorType:
    """Needs ``0 <= start <= stop <= size``; ``sliced`` takes Python's looser bounds."""
    check_axes(needs, x, (axis,))
    needs.that(isinstance(step, int) and step >= 1, "the step must be positive")
    for high, low in ((start, 0), (stop, start), (x.shape[axis], stop)):
        needs.at_least(high, low, "the slice must lie inside its axis")
    return TensorType(x.dtype, with_size(x.shape, axis, ceil_div(stop - start, step)))


@primitive(lambda *parts, axis: np.concatenate(parts, axis))
def concat(needs: Needs, first: TensorType, *others: TensorType, axis: int) -> TensorType:
    check_axes(needs, first, (axis,))
    shape = first.shape
    for part in others:
        needs.that(
            (part.dtype, part.rank) == (first.dtype, first.rank), f"{part} is unlike {first}"
        )
        shape = tuple(
            a + b if i == axis else needs.equal(a, b, "the parts' other sizes must agree")
            for i, (a, b) in enumerate(zip(shape, part.shape, strict=True))
        )
    return TensorType(first.dtype, shape)


INDEX_OUT_OF_RANGE = (
    "An index is out of range, such as a token id past the end of an embedding; check that the "
    "inputs come from this model's own tokenizer or preprocessing."
)


def _take(x: Array, index: Array, *, axis: int) -> Array:
    if index.size and not 0 <= index.min() <= index.max() < x.shape[axis]:
        raise GraphqError(INDEX_OUT_OF_RANGE)
    return np.asarray(np.take(x, index, axis))


@primitive(_take)
def take(needs: Needs, x: TensorType, index: TensorType, *, axis: int) -> TensorType:
    """Embedding and index selection. An index outside ``[0, size)`` is an error."""
    check_axes(needs, x, (axis,))
    needs.that(index.dtype.kind == "i" and index.dtype.itemsize >= 4, "indices are int32 or int64")
    return TensorType(x.dtype, with_size(x.shape, axis, *index.shape))


def _pad(x: Node, *, padding: Padding, mode: str, value: float) -> Node:
    for axis, (before, after) in enumerate(padding):
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            x = bordered(x, axis, before, after, const(value, x.dtype))
            continue
        size = x.shape[axis]
        index = arange(count=before + size + after) - before
        if mode == "replicate":
            index = minimum(maximum(index, 0), size - 1)
        elif mode == "reflect":
            index = -absolute(absolute(index) - (size - 1)) + (size - 1)
        else:
            index = where(
                less(index, 0), index + size, where(less(index, size), index, index - size)
            )
        x = take(x, index, axis=axis)
    return x


@composite(_pad)
def pad(
    needs: Needs, x: TensorType, *, padding: Padding, mode: str = "constant", value: float = 0
) -> TensorType:
    """``padding`` holds a (before, after) pair, never negative, for every axis."""
    needs.that(mode in ("constant", "reflect", "replicate", "circular"), f"unknown mode {mode!r}")
    needs.that(len(padding) == x.rank, "it needs a pair of widths for every axis")
    for size, widths in zip(x.shape, padding, strict=True):
        _check_sizes(needs, widths)
        for width in widths:
            if width != 0 and mode != "constant":
                least = {"reflect": width + 1, "circular": width, "replicate": 1}[mode]
                needs.at_least(size, least, "the padding is wider than the input")
    shape = (a + size + b for size, (a, b) in zip(x.shape, padding, strict=True))
    return TensorType(x.dtype, tuple(shape))


def bordered(x: Node, axis: int, before: Dim, after: Dim, fill: Node) -> Node:
    """``x`` with ``fill``, broadcast, on both sides along one axis."""

    def border(width: Dim) -> list[Node]:
        return [] if width == 0 else [expand(fill, shape=with_size(x.shape, axis, width))]

    return concat(*border(before), x, *border(after), axis=axis)


def reshaped(x: Node, shape: Sequence[Dim]) -> Node:
    """``x`` in a shape that may hold one -1; ``x`` itself if that is its shape."""
    rest = product(size for size in shape if size != -1)
    full = tuple(product(x.shape) // rest if size == -1 else size for size in shape)
    return x if full == x.shape else reshape(x, shape=full)


def permuted(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == list(range(x.rank)) else transpose(x, axes=tuple(axes))


def swapped(x: Node, a: int, b: int) -> Node:
    axes = list(range(x.rank))
    axes[a], axes[b] = axes[b], axes[a]
    return permuted(x, axes)


def refitted(part: Shape, old: Shape, new: Shape) -> list[Dim]:
    """The shape that broadcasts to ``new`` as ``part`` does to ``old``, which differs in 1s."""
    padded = (1,) * (len(old) - len(part)) + part
    kept = iter([size for size, full in zip(padded, old, strict=True) if full != 1])
    return [1 if size == 1 else next(kept) for size in new]


def sliced(x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """Python's ``start:stop:step`` along one axis, for a positive step.

    A slice of one position, such as ``-1:``, must find it: only a size of exactly 1 broadcasts.
    """
    size, start = x.shape[axis], start or 0
    stop = None if isinstance(stop, int) and stop >= 2**31 - 1 else stop
    if isinstance(size, Size) and isinstance(start, int) and stop == (start + 1 or None):
        at = start + size if start < 0 else start
        return slice_(x, axis=axis, start=at, stop=at + 1)

    def position(bound: Dim) -> Dim:
        if bound != 0 and never_negative(-bound):
            # A count from the end that comes to nothing is 0, which is the start.
            return larger(size * (1 if is_positive(-bound) else smaller(-bound, 1)) + bound, 0)
        return size if isinstance(bound, int) and bound >= 2**31 - 1 else smaller(bound, size)

    first, last = position(start), size if stop is None else position(stop)
    if (first, last, step) == (0, size, 1):
        return x
    ordered = first == 0 or last == size
    return slice_(
        x, axis=axis, start=first, stop=last if ordered else larger(first, last), step=step
    )
