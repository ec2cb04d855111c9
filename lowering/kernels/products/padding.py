"""The data that a convolution's task reads: in place, or copied to scratch with its padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from graphq.ir import INT16, INT64, UINT16, Dim, Shape
from graphq.ir.size import product
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, clamp, iota, where
from graphq.lowering.kernels.kernel import Kernel, Task, is_outside
from graphq.lowering.kernels.points import Frame
from graphq.lowering.plan.filters import Filter
from graphq.lowering.plan.views import View


@dataclass(frozen=True)
class Source:
    """Row ``r`` of the result reads the window whose corner is at ``corner(r)``.

    ``strides`` are those of the data along the window's axes.
    """

    rows: tuple[Index, Index]
    strides: Shape
    corner: Callable[[Index], Pointer]


def _stepped(strides: Shape, filter: Filter) -> Shape:
    return tuple(a * b for a, b in zip(strides, filter.stride, strict=True))


def in_place(frame: Frame, x: View, filter: Filter, task: Task) -> Source:
    k, strides = frame.k, x.strides[2:] if filter.window else ()
    corners = (*x.strides[:2], *_stepped(strides, filter)) if filter.window else x.strides
    start = k.pointer(x.buffer) + k.size(x.offset)
    view = View(x.buffer, frame.shape, corners)
    return Source(task.rows, strides, lambda row: start + frame.offset(view, row))


def extent(filter: Filter, axis: int, count: Dim) -> Dim:
    """How many positions ``count`` windows cover along one of the window's axes."""
    return (count - 1) * filter.stride[axis] + (filter.window[axis] - 1) * filter.dilation[axis] + 1


def padded(frame: Frame, x: View, filter: Filter, task: Task, most_lines: Dim) -> Source:
    """The task's rows count lines: positions along the window's first axis."""
    k, channels, counts = frame.k, len(filter.zero), frame.shape[2:]
    sizes = [extent(filter, i, count) for i, count in enumerate((most_lines, *counts[1:]))]
    strides = tuple(product(sizes[i + 1 :]) * channels for i in range(len(sizes)))
    scratch = k.scratch(filter.zero.dtype, product(sizes) * channels)
    first, stop = task.rows
    lines = (stop - first - 1) * filter.stride[0] + k.size(extent(filter, 0, 1))
    lengths = [lines, *map(k.size, sizes[1:])]
    origins = [-k.index(k.size(before)) for before, _ in filter.padding]
    origins[0] += first * filter.stride[0]

    source = k.pointer(x.buffer) + k.size(x.offset) + task.batch * k.size(x.strides[0])
    target, outside = scratch, k.index(0) > 0
    with ExitStack() as loops:
        for i in range(len(sizes) - 1):
            at = loops.enter_context(k.loop(0, lengths[i]))
            outside |= is_outside(origins[i] + at, k.size(x.shape[2 + i]))
            source += (origins[i] + at) * k.size(x.strides[2 + i])
            target += at * k.size(strides[i])
        _copy_line(k, x, filter, source, target, (origins[-1], lengths[-1]), outside)

    in_line = k.size(product(counts[1:]))
    rows = [(task.batch * k.size(counts[0]) + line) * in_line for line in task.rows]
    table = k.scratch(INT64, most_lines * product(counts[1:]) + k.target.lanes)
    _list_corners(k, table, [stop - first, *map(k.size, counts[1:])], _stepped(strides, filter))
    return Source((rows[0], rows[1]), strides, lambda row: scratch + table[row - rows[0]])


def _list_corners(k: Kernel, table: Pointer, counts: Sequence[Index], steps: Shape) -> None:
    """Each row's offset, which would otherwise take a tile a division for each of its rows."""
    lanes, number, offset = k.target.lanes, k.index(0), k.index(0)
    with ExitStack() as loops:
        for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
            at = loops.enter_context(k.loop(0, count, lanes if axis == len(steps) - 1 else 1))
            number, offset = number * count + at, offset + at * k.size(step)
        (table + number).store(iota(k, lanes, INT64) * k.size(steps[-1]) + offset)


def inside_range(origin: Value, length: Index, size: Index) -> tuple[Value, Value]:
    """Which of ``length`` positions from ``origin`` lie within ``[0, size)``."""
    low = clamp(-origin, 0, length)
    return low, clamp(size - origin, low, length)


def zero_pixel(k: Kernel, filter: Filter) -> Pointer:
    """What padding holds, in each channel."""
    return k.constant(np.pad(filter.zero, (0, k.target.block)))


def _copy_line(
    k: Kernel,
    x: View,
    filter: Filter,
    source: Pointer,
    target: Pointer,
    stretch: tuple[Value, Index],
    outside: Value,
) -> None:
    channels, pitch, (origin, length) = len(filter.zero), k.size(x.strides[-1]), stretch
    low, high = inside_range(origin, length, k.size(x.shape[-1]))
    high = where(outside, low, high)
    zeros = zero_pixel(k, filter)
    with k.loop(0, low) as at:
        _copy(k, zeros, target + at * channels, channels)
    if x.strides[-1] == channels:
        count = (high - low) * channels
        _copy(k, source + (origin + low) * channels, target + low * channels, count)
    else:
        with k.loop(low, high) as at:
            _copy(k, source + (origin + at) * pitch, target + at * channels, channels)
    with k.loop(high, length) as at:
        _copy(k, zeros, target + at * channels, channels)


def _copy(k: Kernel, source: Pointer, target: Pointer, count: Index) -> None:
    """In whole registers. What runs over is written again by the next copy, or is slack."""
    lanes = k.target.block // target.dtype.itemsize
    with k.loop(0, count, lanes) as at:
        levels = (source + at).load(lanes)
        is_centred = (source.dtype, target.dtype) == (UINT16, INT16)  # as `Filter.in_words` has it
        (target + at).store((levels ^ -(1 << 15) if is_centred else levels).cast(target.dtype))
