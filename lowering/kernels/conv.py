"""Convolution in 1 to 3 dimensions, and linear layers, in int8 or float."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT32, INT64, UINT8, Dim
from graphq.ir.size import larger, product, smaller
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import DOT_DEPTH
from graphq.lowering.jit.values import INT16, Index
from graphq.lowering.kernels import padding
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.packing import Packed, packed, with_wide_groups
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.tasks import Grid
from graphq.lowering.kernels.tile import Prefetch, Sums, sweep, tile_height
from graphq.lowering.plan.filters import Filter
from graphq.lowering.plan.groups import Group
from graphq.lowering.plan.views import View

_L1_BYTES, _L2_BYTES = 24 << 10, 640 << 10
"""What a task's data may take of each cache."""
_SMALL_WEIGHTS = 64 << 10
"""Weights up to this size are not worth prefetching, and cheap to read again for each task."""
_MOST_EXCESS = 0.25
_LONGEST_UNROLLED, _LARGEST_UNROLLED_EPILOGUE = 72, 14


def convolution(k: Kernel, group: Group) -> None:
    x, filter = group.operand_view(0), with_wide_groups(group.attrs["filter"], k.target.lanes)
    frame = Frame.along(k, group.shape, filter.axis)
    copies = filter.is_padded
    window = _window_of_taps(x, filter, copies)
    weights = packed(filter, math.prod(window), k.target)
    if math.prod(filter.window) > 1 and weights.excess_share > _MOST_EXCESS:
        # 16-bit products are then quicker, and the copy that pads can widen the data as well.
        filter = replace(filter, weight=filter.weight.astype(INT16), zero=filter.zero.astype(INT16))
        copies, window = True, _window_of_taps(x, filter, True)
        weights = packed(filter, math.prod(window), k.target)
    grid = _grid(k, frame, filter, weights, copies)
    task = k.task(grid)
    if copies:
        source = padding.padded(frame, x, filter, task, grid.most_steps)
    else:
        source = padding.in_place(frame, x, filter, task)
    steps = [gap * stride for gap, stride in zip(filter.dilation, source.strides, strict=True)]
    taps: list[Dim] = [sum(map(operator.mul, tap, steps)) for tap in np.ndindex(*window)]
    panels = -(-weights.padded // weights.panel)
    memory = _Memory.of(k, weights, taps)
    with k.loop(*task.columns) as column:
        number = column // panels if filter.groups > 1 else 0
        for span in k.block_spans(column - number * panels, weights.outputs, weights.panel):
            _Panel(frame, group, filter, weights, memory, source, number, span).write()


def _window_of_taps(x: View, filter: Filter, copies: bool) -> tuple[int, ...]:
    """The window, without its last axis if neighbours along it follow on in memory."""
    if not filter.window or filter.groups > 1 or filter.dilation[-1] > 1:
        return filter.window
    follows = copies or x.strides[-1] == len(filter.zero)
    return filter.window[:-1] if follows else filter.window


def _grid(k: Kernel, frame: Frame, filter: Filter, weights: Packed, copies: bool) -> Grid:
    vectors = weights.panel // k.target.lanes
    height = tile_height(k.target, vectors, filter.int8, weights.bundle)
    columns = filter.groups * -(-weights.padded // weights.panel)
    cost = vectors * (weights.taps * weights.steps + 6)
    row_bytes = len(filter.zero) * filter.zero.itemsize
    # Each thread should read all of whichever is smaller, the data or the weights.
    bias = weights.weights.nbytes - frame.rows * row_bytes
    reread = weights.weights.nbytes > _SMALL_WEIGHTS or columns == 1
    most_rows = max((_L2_BYTES if reread else _L1_BYTES) // row_bytes, 8 * height)
    if not copies:
        if reread:
            most_rows = min(most_rows, max(_L2_BYTES // (4 * len(filter.weight)), 48 * height))
        return Grid(1, frame.rows, cost, columns, height, most_rows // height, bias)
    lines, in_line = frame.shape[2], product(frame.shape[3:])
    most_rows = max(_L2_BYTES // 4 // row_bytes // math.prod(filter.stride), 36 * height)
    most_lines = larger(most_rows // in_line, 1)
    return Grid(frame.shape[0], lines, cost * in_line, columns, 1, smaller(most_lines, lines), bias)


@dataclass(frozen=True)
class _Memory:
    weights: Pointer
    first: Pointer
    taps: Pointer
    orders: Pointer | None
    excess: tuple[Pointer, ...]

    @classmethod
    def of(cls, k: Kernel, weights: Packed, taps: list[Dim]) -> _Memory:
        excess, orders = weights.excess, weights.orders
        lists = (excess.starts, excess.places, excess.picks, excess.weights) if excess else ()
        tables = k.constant(weights.weights), k.constant(weights.first), k.sizes(taps)
        return cls(
            *tables, None if orders is None else k.constant(orders), tuple(map(k.constant, lists))
        )


@dataclass(frozen=True)
class _Panel:
    """A few vectors of the outputs of group ``number``, for all of a task's rows."""

    frame: Frame
    group: Group
    filter: Filter
    packed: Packed
    memory: _Memory
    source: padding.Source
    number: Index
    span: Span

    @property
    def k(self) -> Kernel:
        return self.frame.k

    @property
    def _vectors(self) -> int:
        return -(-self.span.lanes // self.k.target.lanes)

    @property
    def _depth(self) -> int:
        return self.packed.taps * self.packed.steps

    @property
    def _column(self) -> Index:
        return self.number * self.packed.padded + self.span.start

    def write(self) -> None:
        k, span, rows = self.k, self.span, self.source.rows
        height = tile_height(k.target, self._vectors, self.filter.int8, self.packed.bundle)
        outputs = Span(self.number * self.packed.outputs + span.start, span.lanes, span.count)
        ahead = None
        if self.packed.weights.nbytes > _SMALL_WEIGHTS:
            width = self._vectors * k.target.lanes
            following = self.memory.weights + (self._column + width) * self._depth
            tiles = k.index(rows[1] - rows[0]) // height
            ahead = Prefetch(k, following, width * self.packed.bundle, tiles)
        short = self._depth <= _LONGEST_UNROLLED and self.filter.int8
        sweep(
            k,
            rows,
            height,
            lambda tile: self._multiply(tile, ahead),
            lambda row, sums: finish(self.frame, self.group, row, outputs, sums.cast(FLOAT)),
            unrolled=short and self.group.is_cheap(_LARGEST_UNROLLED_EPILOGUE),
        )

    def _multiply(self, rows: Sequence[Index], ahead: Prefetch | None) -> Sums:
        k, memory, packed = self.k, self.memory, self.packed
        lanes, word = k.target.lanes, memory.weights.dtype
        width, in_word = self._vectors * lanes, self.filter.in_word
        channel = self.number * self.filter.weight.shape[1]
        corners = [self.source.corner(row) + channel for row in rows]
        if memory.orders:
            corners = self._reordered(corners, memory.orders)
        panel = memory.weights + self._column * self._depth
        first = (memory.first + self._column).load(width).split(lanes)
        sums = Sums(k, len(rows), first, k.target.word_dot if in_word == 2 else None)
        add = sums.add_all if packed.bundle == 1 else sums.add_two_steps
        read = k.variable(0)
        # Reordered taps lie one after another.
        taps, steps = (1, self._depth) if memory.orders else (packed.taps, packed.steps)
        with k.loop(0, taps) as tap:
            offset = self._tap(tap)
            with k.loop(offset, offset + steps * in_word, in_word * packed.bundle) as at:
                weights = panel + read.get()
                read.set(read.get() + width * packed.bundle)
                add(
                    [(corner + at).view(word) for corner in corners],
                    [(weights + i).load(lanes) for i in range(0, width * packed.bundle, lanes)],
                )
                if ahead:
                    ahead.step()
        if memory.excess:
            self._add_excess(sums, corners)
        return sums

    def _tap(self, tap: Index) -> Index:
        if self.packed.taps == 1:
            return 0
        return tap * self.packed.steps * DOT_DEPTH if self.memory.orders else self.memory.taps[tap]

    def _reordered(self, corners: Sequence[Pointer], orders: Pointer) -> list[Pointer]:
        """Copies of the rows' windows, with their inputs in this panel's order."""
        k, packed, pairs = self.k, self.packed, self.k.target.pairs
        assert pairs
        block, run = k.target.block, packed.steps * DOT_DEPTH
        pitch = (self._depth * DOT_DEPTH // block + 2) * block
        copies = k.scratch(UINT8, len(corners) * pitch)
        panel = self.number * -(-packed.padded // packed.panel) + self.span.start // packed.panel
        with k.loop(0, packed.taps) as tap:
            offset = self.memory.taps[tap] if packed.taps > 1 else 0
            with k.loop(0, run, block) as at:
                order = (orders + (panel * packed.taps + tap) * run + at).load(block)
                for row, corner in enumerate(corners):
                    data = (corner + offset + at).load(block)
                    (copies + tap * run + at + row * pitch).store(pairs.shuffle(data, order))
        return [copies + row * pitch for row in range(len(corners))]

    def _add_excess(self, sums: Sums, corners: Sequence[Pointer]) -> None:
        k, (starts, places, picks, weights) = self.k, self.memory.excess
        lanes, pairs = k.target.lanes, k.target.pairs
        assert pairs
        for vector in range(self._vectors):
            bounds = starts + self._column // lanes + vector
            with k.loop(bounds[0], bounds[1]) as entry:
                at = places[entry * 2 + 1].cast(INT64) + self._tap(places[entry * 2].cast(INT64))
                order = (picks + entry * lanes).load(lanes).cast(INT32)
                weight = (weights + entry * lanes).load(lanes)
                for row, corner in enumerate(corners):
                    data = (corner + at).view(INT32).load(lanes)
                    sums.add(row, vector, pairs.permute(data, order), weight)
