"""Attention for one head and one block of queries at a time, so that its scores stay in cache.

Scores are kept with the queries across the lanes. Softmax is then plain vector arithmetic down
the keys, and neither keys nor values need a copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, INT32, Dim
from graphq.ir.size import ceil_div
from graphq.lowering.jit.math import exp
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, iota, literal, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.matmul import matrix, multiply
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.tasks import Grid
from graphq.lowering.kernels.tile import Sums, sweep, tile_height, widest_panel
from graphq.lowering.plan.groups import Group
from graphq.lowering.plan.views import View

_HIDDEN = 1e8
"""A key whose mask is this far below the highest gets a weight of exactly zero."""


def attention(k: Kernel, group: Group) -> None:
    views = [group.operand_view(i) for i in range(len(group.operands))]
    *batch_shape, queries, features = group.shape
    keys, lanes = views[1].shape[-2], k.target.lanes
    width = widest_panel(k.target) * lanes
    batches = Frame(k, group.shape, None, range(len(batch_shape))).rows
    cost = ceil_div(keys * (views[0].shape[-1] + features + 20), lanes)
    task = k.task(Grid(batches, queries, cost, step=width, most_steps=1))
    head = _Head(
        Frame.along(k, group.shape, len(group.shape) - 1),
        group,
        [view.broadcast((1, 1, *view.shape)[-max(2, len(view.shape)) :]) for view in views],
        [matrix(k, view, tuple(batch_shape), task.batch) for view in views],
        task.batch * k.size(queries),
        k.scratch(FLOAT, (views[0].shape[-1] + lanes) * width),
        k.scratch(FLOAT, (keys + lanes) * width),
        k.scratch(FLOAT, width),
    )
    first, stop = task.rows
    seen = head.keys_seen(stop)
    with k.when(stop - first > width // 2):
        head.write(first, stop, seen, width)
    with k.when(stop - first <= width // 2), k.loop(first, stop, lanes) as start:
        head.write(k.index(start), minimum(stop, start + lanes), seen, lanes)


@dataclass(frozen=True)
class _Head:
    """``views`` and ``starts`` are those of the queries, keys, values and mask."""

    frame: Frame
    group: Group
    views: Sequence[View]
    starts: Sequence[Pointer]
    first_row: Value
    queries: Pointer
    scores: Pointer
    inverses: Pointer

    @property
    def _mask_strides(self) -> tuple[Dim, ...]:
        """Along the queries and the keys; nothing if there is no mask."""
        return self.views[3].strides[-2:] if len(self.views) > 3 else ()

    def keys_seen(self, stop: Value) -> Value:
        """How many keys matter to the queries before ``stop``. Padding at the end does not."""
        k = self.frame.k
        keys = k.index(k.size(self.views[1].shape[-2]))
        if self.group.attrs["causal"]:
            return minimum(keys, stop)
        if self._mask_strides != (0, 1):
            return keys
        highest, seen = k.variable(literal(k, -math.inf, FLOAT)), k.variable(0)
        with k.loop(0, keys) as key:
            mask = self.starts[3][key]
            highest.set(maximum(highest.get(), mask))
            seen.set(where(mask - highest.get() < -_HIDDEN, seen.get(), k.index(key + 1)))
        return seen.get()

    def write(self, first: Value, stop: Value, keys: Value, width: int) -> None:
        k, (q, *_) = self.frame.k, self.views
        rows = self.starts[0], q.strides[-2], first, stop
        _transpose(k, rows, k.size(q.shape[-1]), self.queries, width, self.group.attrs["scale"])
        highest = self._score(first, stop, keys, width)
        total = k.variable(highest.like(0))
        with k.loop(0, keys) as key:
            weights = exp((self.scores + key * width).load(width) - highest)
            (self.scores + key * width).store(weights)
            total.set(total.get() + weights)
        self.inverses.store(highest.like(1) / maximum(total.get(), 1))
        features = self.group.shape[-1]
        assert isinstance(features, int)
        for span in k.spans(0, features, widest_panel(k.target) * k.target.lanes):
            self._blend(first, stop, keys, width, span)

    def _score(self, first: Value, stop: Value, keys: Value, width: int) -> Value:
        """Fills the scores, and gives each query's highest."""
        k, (q, key_view, *_), strides = self.frame.k, self.views, self._mask_strides
        by_query = bool(strides) and strides[0] != 0
        if by_query and strides[1] != 0:
            _transpose(k, (self.starts[3], strides[0], first, stop), keys, self.scores, width)
        elif by_query:
            _transpose(k, (self.starts[3], strides[0], first, stop), 1, self.scores, width)
            with k.loop(1, keys) as key:
                (self.scores + key * width).store(self.scores.load(width))
        self.inverses.store(literal(k, float(np.finfo(FLOAT).min), FLOAT, width))

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.starts[1] + line * k.size(key_view.strides[-2]) for line in lines]
            return multiply(k, starts, 1, self.queries, width, k.size(q.shape[-1]), Span(0, width))

        def keep(key: Index, scores: Value) -> None:
            place = self.scores + key * width
            if strides:
                scores += (
                    place.load(width) if by_query else self.starts[3][key * k.size(strides[1])]
                )
            if self.group.attrs["causal"]:
                unseen = iota(k, width) < (key - first).cast(INT32)
                scores = where(unseen, -math.inf, scores)
            place.store(scores)
            self.inverses.store(maximum(self.inverses.load(width), scores))

        sweep(k, (0, keys), tile_height(k.target, width // k.target.lanes), tile, keep)
        return self.inverses.load(width)

    def _blend(self, first: Value, stop: Value, keys: Value, width: int, span: Span) -> None:
        k, pitch = self.frame.k, self.views[2].strides[-2]

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.scores + line for line in lines]
            return multiply(k, starts, width, self.starts[2], pitch, keys, span)

        def keep(line: Index, sums: Value) -> None:
            row = self.first_row + first + line
            finish(self.frame, self.group, row, span, sums * self.inverses[line])

        height = tile_height(k.target, -(-span.lanes // k.target.lanes))
        sweep(k, (0, stop - first), height, tile, keep)


def _transpose(
    k: Kernel,
    rows: tuple[Pointer, Dim, Value, Value],
    length: Index,
    target: Pointer,
    width: int,
    scale: float = 1,
) -> None:
    """``target[i][j]`` is value ``i`` of row ``first + j``; the last row fills the lanes left."""
    (start, pitch, first, stop), lanes = rows, k.target.lanes
    with k.loop(0, width, lanes) as column:
        for span in k.spans(0, length, lanes):
            lines = [minimum(first + column + i, stop - 1) * k.size(pitch) for i in range(lanes)]
            square = [
                (start + line + span.start).load(span.lanes, span.count).resized(lanes)
                for line in lines
            ]
            for i, vector in enumerate(_transposed(square)):
                place = target + (span.start + i) * width + column
                place.store(vector if scale == 1 else vector * scale)


def _transposed(square: list[Value]) -> list[Value]:
    """Riffling the top half with the bottom half, once for each bit of the size, transposes."""
    size, half = len(square), len(square) // 2
    riffles = [[at + i + side for i in range(half) for side in (0, size)] for at in (0, half)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.pick(riffle, b) for a, b in pairs for riffle in riffles]
    return square
