"""A stable sort of each row, on integer keys. For a short top, most values are sifted out."""

from __future__ import annotations

import numpy as np

from graphq.ir import INT64
from graphq.lowering.jit.math import across
from graphq.lowering.jit.memory import Pointer, lane_mask
from graphq.lowering.jit.values import Index, Value, literal, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import Frame, Point, finish
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid

_SHORTEST_SIFTED = 8  # values for each that is wanted
_FEWEST_FOR_RADIX, _DIGITS = 32, 256


def argsort(k: Kernel, fusion: Fusion) -> None:
    x, axis, lanes = fusion.operand_view(0), fusion.axis, k.target.lanes
    assert axis is not None
    frame, source = Frame.along(k, fusion.shape, axis), Frame.along(k, x.shape, axis)
    whole, room = np.dtype(f"i{x.buffer.dtype.itemsize}"), x.shape[axis] + lanes
    keys, places = k.scratch(whole, 2 * room), k.scratch(INT64, 2 * room)
    length, count = (k.index(k.size(shape[axis])) for shape in (x.shape, fusion.shape))
    half = k.index(k.size(room))
    task = k.task(Grid(1, frame.rows, 2 * x.shape[axis] + 60 * fusion.shape[axis]))
    with k.loop(*task.rows) as row:
        for span in k.spans(0, length, lanes):
            key = _key(Point(source, row, span).load(x).stretched(lanes), whole)
            (keys + half + span.start).store(~key if fusion.attrs["descending"] else key)
        limit = k.variable(literal(k, np.iinfo(whole).max, whole))
        with k.when(length >= count * _SHORTEST_SIFTED):
            limit.set(_bound(k, keys + half, length // count, count))
        sifted = _sifted(k, keys + half, length, limit.get(), keys, places)
        start = k.variable(0)
        with k.when(sifted < _FEWEST_FOR_RADIX):
            start.set(_merge_sort(k, keys, places, sifted, half))
        with k.when(sifted >= _FEWEST_FOR_RADIX):
            _radix_sort(k, keys, places, sifted, half)
        for span in k.spans(0, count, lanes):
            finish(
                frame,
                fusion,
                row,
                span,
                (places + start.get() + span.start).load(lanes, span.count),
            )


def _key(x: Value, whole: np.dtype[np.integer]) -> Value:
    """Integers in the order of ``x``, in which both zeros are equal and so are all NaNs."""
    if x.dtype.kind != "f":
        return x
    magnitude = abs(x).view(whole)
    return where(x.equals(x), where(x < 0, -magnitude, magnitude), np.iinfo(whole).max)


def _bound(k: Kernel, keys: Pointer, chunk: Value, count: Value) -> Value:
    """A key that ``count`` others are no larger than: the largest of as many chunks' least."""
    limits, lanes = np.iinfo(keys.dtype), k.target.lanes
    bound = k.variable(literal(k, limits.min, keys.dtype))
    with k.loop(0, count) as number:
        least = k.variable(literal(k, limits.max, keys.dtype, lanes))
        for span in k.spans(chunk * number, chunk, lanes):
            some = (keys + span.start).load(lanes)
            if span.count is not None:
                some = where(lane_mask(k, lanes, span.count), some, limits.max)
            least.set(minimum(least.get(), some))
        bound.set(maximum(bound.get(), across(least.get(), minimum)))
    return bound.get()


def _sifted(
    k: Kernel, given: Pointer, length: Value, limit: Value, keys: Pointer, places: Pointer
) -> Value:
    """Copies the keys up to ``limit``, with their places, and gives their number."""
    found, lanes = k.variable(0), k.target.lanes
    with (
        k.loop(0, length, lanes) as first,
        k.when(((given + first).load(lanes) <= limit).any()),
        k.loop(first, minimum(k.index(first + lanes), length)) as at,
    ):
        key = given[at]
        keys[found.get()], places[found.get()] = key, at
        found.set(found.get() + (key <= limit).cast(INT64))
    return found.get()


def _radix_sort(k: Kernel, keys: Pointer, places: Pointer, length: Value, half: Value) -> None:
    """A byte at a time, from one half to the other. An even number of passes ends in the first."""
    starts, count = k.scratch(INT64, _DIGITS), keys.dtype.itemsize
    with k.loop(0, count) as byte:
        old = k.index(byte) % 2 * half

        def digit(at: Index) -> Value:
            unsigned = keys[old + at] ^ np.iinfo(keys.dtype).min
            return unsigned.cast(INT64) >> k.index(byte) * 8 & _DIGITS - 1

        with k.loop(0, _DIGITS) as at:
            starts[at] = 0
        with k.loop(0, length) as at:
            which = digit(at)
            starts[which] = starts[which] + 1
        total = k.variable(half - old)
        with k.loop(0, _DIGITS) as at:
            some, starts[at] = starts[at], total.get()
            total.set(total.get() + some)
        with k.loop(0, length) as at:
            new = starts[which := digit(at)]
            keys[new], places[new], starts[which] = keys[old + at], places[old + at], new + 1


def _merge_sort(k: Kernel, keys: Pointer, places: Pointer, length: Value, half: Value) -> Value:
    """Runs double as they pass between two halves. Gives where the one that holds them starts."""
    width, source = k.variable(1), k.variable(0)
    with k.when(length > 1), k.repeat() as again:
        old, run = source.get(), width.get()
        with k.loop(0, length, 2 * run) as first:
            middle, end = (minimum(first + n * run, length) for n in (1, 2))
            left, right = k.variable(first), k.variable(middle)
            with k.loop(first, end) as at:
                i, j = left.get(), right.get()
                is_left = (j >= end) | (i < middle) & (keys[old + i] <= keys[old + j])
                taken = old + where(is_left, i, j)
                keys[half - old + at], places[half - old + at] = keys[taken], places[taken]
                left.set(i + is_left.cast(INT64))
                right.set(j + (~is_left).cast(INT64))
        source.set(half - old)
        width.set(2 * run)
        again.set(2 * run < length)
    return source.get()
