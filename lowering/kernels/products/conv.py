"""Convolution in 1 to 3 dimensions, and linear layers, of levels or of floats."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphq.ir import FLOAT, Dim
from graphq.ir.size import larger, product, smaller
from graphq.lowering.jit.values import Index, Value
from graphq.lowering.kernels.kernel import Kernel, Span, constant_buffer
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products import padding
from graphq.lowering.kernels.products.fetching import Fetcher, Stretch, panel_after, weights_of
from graphq.lowering.kernels.products.tiles import has_tiles, sweep
from graphq.lowering.microkernels import microkernel_for
from graphq.lowering.microkernels.interface import Memory, Packed, Panel, Sums
from graphq.lowering.plan.filters import WORDS, Filter
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid

_L1_BYTES, _L2_BYTES = 24 << 10, 640 << 10
"""What a task's data may take of each cache."""
_SMALL_WEIGHTS = 64 << 10
"""Weights up to this size are not worth prefetching, and cheap to read again for each task."""
_LONGEST_UNROLLED = 72
_READING_COST = 2
"""The instructions that a vector of weights takes to come from memory, at the least."""


def convolution(k: Kernel, fusion: Fusion) -> None:
    x, filter = fusion.operand_view(0), _with_wide_groups(fusion.attrs["filter"], k.target.lanes)
    frame = Frame.along(k, fusion.shape, filter.axis)
    copies = filter.is_padded
    window = _window_of_taps(x, filter, copies)
    packed = microkernel_for(k.target, filter.encodings).pack(filter, math.prod(window))
    if packed.better_widened and math.prod(filter.window) > 1:
        # The copy that pads can widen the data as well.
        filter, copies = filter.in_words(), True
        window = _window_of_taps(x, filter, copies)
        packed = microkernel_for(k.target, WORDS).pack(filter, math.prod(window))
    is_streamed = not filter.window and packed.weights.nbytes > _SMALL_WEIGHTS
    if is_streamed and packed.microkernel.takes_planes:
        packed = packed.in_planes(k.target.lanes)
    grid = _grid(k, frame, filter, packed, copies)
    task, columns = k.task(grid), filter.groups * packed.panels
    if copies:
        source = padding.padded(frame, x, filter, task, grid.most_steps)
    else:
        source = padding.in_place(frame, x, filter, task)
    steps = [gap * stride for gap, stride in zip(filter.dilation, source.strides, strict=True)]
    taps: list[Dim] = [sum(map(operator.mul, tap, steps)) for tap in np.ndindex(*window)]
    own = weights_of(constant_buffer(packed.weights), packed, columns, grid.column_bias)
    later, k.weights = k.weights or own, own
    weights, first, offsets = k.pointer(own.buffer), k.constant(packed.first), k.sizes(taps)
    tables = {name: k.constant(table) for name, table in packed.tables.items()}
    memory = Memory(weights, first, offsets, tables, k.scratch)
    share = k.share() if packed.weights.nbytes > _SMALL_WEIGHTS else None
    with k.loop(*task.columns) as column:
        following = panel_after(k, own, later, share, column, task.columns[1]) if share else None
        number = column // packed.panels if filter.groups > 1 else 0
        for span in k.block_spans(column - number * packed.panels, packed.outputs, packed.panel):
            vectors = -(-span.lanes // k.target.lanes)
            panel = Panel(k, packed, memory, number, span.start, vectors)
            _write_panel(frame, fusion, filter, source, panel, span, following)


def _write_panel(
    frame: Frame,
    fusion: Fusion,
    filter: Filter,
    source: padding.Source,
    panel: Panel,
    span: Span,
    following: Stretch | None,
) -> None:
    """The outputs ``span`` of the panel's group, for all of a task's rows."""
    k, packed, microkernel = frame.k, panel.packed, panel.packed.microkernel
    height = microkernel.height(panel.vectors)
    outputs = replace(span, start=panel.group * packed.outputs + span.start)
    count = k.index(source.rows[1] - source.rows[0])
    # A picture has many rows, and what is pooled from one may have a single row.
    is_pooled = bool(filter.window) and all(size == 1 for size in frame.shape[2:])
    singles = is_pooled or len(filter.window) < 2
    tiled = microkernel.for_tiles(panel, has_tiles(count, height) if singles else count > 0)
    steps = -(-packed.depth // microkernel.steps_in_turn)
    fetcher = following and Fetcher(k, following, count // height, steps)

    def multiply(rows: Sequence[Index]) -> Sums:
        data = [source.corner(row) + panel.group * filter.weight.shape[1] for row in rows]
        own, ahead = panel if len(rows) == 1 else tiled, None
        # One row reads planes faster with the CPU's own fetching.
        if fetcher and (len(rows) > 1 or not packed.has_planes):
            ahead = fetcher.next_tile()
        if ahead and len(rows) > 1 and packed.taps == 1:
            # Threads divide a large layer's columns, so other cores wrote most of its rows.
            pace = height * -(-filter.weight[0].size // steps)
            ahead.add(source.corner(rows[-1] + 1), pace)
        return own.packed.microkernel.accumulate(own, data, ahead)

    def store(row: Index, sums: Value) -> None:
        finish(frame, fusion, row, outputs, sums.cast(FLOAT))

    is_short = packed.depth <= _LONGEST_UNROLLED and filter.encodings is not None
    unrolled = is_short and fusion.is_cheap and not is_pooled
    # A large layer has few rows as a rule, so those left over count.
    evenly = bool(following) and not (unrolled or is_pooled)
    sweep(k, source.rows, height, multiply, store, unrolled, evenly, singles)


def _with_wide_groups(filter: Filter, lanes: int) -> Filter:
    """Narrow groups joined, with zeros between them, until they fill a vector."""
    outputs, inputs = len(filter.weight) // filter.groups, filter.weight.shape[1]
    joinable = [n for n in range(1, lanes // outputs + 1) if filter.groups % n == 0]
    if (count := max(joinable, default=1)) == 1:
        return filter
    blocks = filter.weight.reshape(-1, count, outputs, inputs, *filter.window)
    wide = np.zeros((len(blocks), count, outputs, count, *blocks.shape[3:]), blocks.dtype)
    for i in range(count):
        wide[:, i, :, i] = blocks[:, i]
    weight = wide.reshape(len(filter.weight), count * inputs, *filter.window)
    return replace(filter, weight=weight, groups=filter.groups // count)


def _window_of_taps(x: View, filter: Filter, copies: bool) -> tuple[int, ...]:
    """The window, without its last axis if neighbours along it follow on in memory."""
    if not filter.window or filter.groups > 1 or filter.dilation[-1] > 1:
        return filter.window
    follows = copies or x.strides[-1] == len(filter.zero)
    return filter.window[:-1] if follows else filter.window


def _grid(k: Kernel, frame: Frame, filter: Filter, packed: Packed, copies: bool) -> Grid:
    vectors = packed.panel // k.target.lanes
    height = packed.microkernel.height(vectors)
    columns = filter.groups * packed.panels
    cost: Dim = vectors * (packed.depth + 6)
    if packed.has_planes and packed.weights.nbytes > 2 * _SMALL_WEIGHTS:
        # A few rows wait for the weights, and two cores read them twice as fast as one.
        cost += _READING_COST * vectors * packed.depth // larger(frame.rows, 1)
    row_bytes = len(filter.zero) * filter.zero.itemsize
    # Each thread should read all of whichever is smaller, the data or the weights.
    bias = packed.weights.nbytes - frame.rows * row_bytes
    reread = packed.weights.nbytes > _SMALL_WEIGHTS or columns == 1
    most_rows = max((_L2_BYTES if reread else _L1_BYTES) // row_bytes, 8 * height)
    if not copies:
        if reread:
            most_rows = min(most_rows, max(_L2_BYTES // (4 * len(filter.weight)), 48 * height))
        return Grid(1, frame.rows, cost, columns, height, most_rows // height, bias)
    lines, in_line = frame.shape[2], product(frame.shape[3:])
    most_rows = max(_L2_BYTES // 4 // row_bytes // math.prod(filter.stride), 36 * height)
    most_lines = larger(most_rows // in_line, 1)
    return Grid(frame.shape[0], lines, cost * in_line, columns, 1, smaller(most_lines, lines), bias)
