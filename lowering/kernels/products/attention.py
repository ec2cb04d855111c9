"""Attention for one head and one block of queries at a time, so that its scores stay in cache.

Scores are kept with the queries across the lanes. Softmax is then plain vector arithmetic down
the keys, and the keys need no copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, INT32, Dim
from graphq.lowering.jit.math import exp
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import (
    Index,
    Value,
    fma,
    iota,
    literal,
    maximum,
    minimum,
    transposed,
    where,
)
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products.heads import Block, block_of
from graphq.lowering.kernels.products.matmul import multiply
from graphq.lowering.kernels.products.one_query import attend_one
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import lanewise_for
from graphq.lowering.microkernels.interface import Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.plan.fusion import Fusion

_KEYS_AT_ONCE = 66
_MOST_SINGLE_QUERIES = 3
_Range = tuple[Value, Value]


def attention(k: Kernel, fusion: Fusion) -> None:
    features, lanes = fusion.shape[-1], k.target.lanes
    microkernel = lanewise_for(k.target, None)
    width = microkernel.widest * lanes
    block = block_of(k, fusion, width)
    assert isinstance(features, int)
    pitch = features + -features % lanes
    head = _Head(
        k,
        microkernel,
        fusion,
        block,
        k.scratch(FLOAT, (block.views[0].shape[-1] + lanes) * width),
        k.scratch(FLOAT, (_KEYS_AT_ONCE + lanes) * width),
        k.scratch(FLOAT, width),
        (k.scratch(FLOAT, width * pitch), pitch),
    )
    first, stop = block.queries
    seen, totals = block.keys_seen(stop), k.scratch(FLOAT, width)
    fewest = _MOST_SINGLE_QUERIES if block.is_step else 0
    with k.when(stop - first > fewest):
        with k.loop(0, width * pitch, lanes) as at:
            (head.blends[0] + at).store(literal(k, 0, FLOAT, lanes))
        with k.when(stop - first > width // 2):
            totals.store(head.attend(first, (first, stop), seen, width))
        with k.when(stop - first <= width // 2), k.loop(first, stop, lanes) as start:
            some = k.index(start), minimum(stop, start + lanes)
            (totals + (start - first)).store(head.attend(first, some, seen, lanes))
    if block.is_step:
        with k.when(stop - first <= fewest), k.loop(first, stop) as query:
            own, scale = block.keys_seen(k.index(query + 1)), fusion.attrs["scale"]
            place = head.blends[0] + (query - first) * pitch
            total = attend_one(k, block.views, block.starts, query, own, scale, place)
            totals[query - first] = total

    frame = Frame.along(k, fusion.shape, len(fusion.shape) - 1)
    with k.loop(0, stop - first) as line:
        inverse = literal(k, 1, FLOAT) / maximum(totals[line], 1)
        for span in k.spans(0, features):
            blend = (head.blends[0] + line * pitch + span.start).load(span.lanes)
            finish(frame, fusion, block.first_row + first + line, span, blend * inverse)


@dataclass(frozen=True)
class _Head:
    """The pointers are scratch. ``blends`` holds each query's weighted values so far, with their
    pitch. When later keys raise a query's highest score, what it has shrinks by its ``decay``.
    """

    k: Kernel
    microkernel: Lanewise
    fusion: Fusion
    block: Block
    queries: Pointer
    scores: Pointer
    decay: Pointer
    blends: tuple[Pointer, int]

    def attend(self, origin: Value, queries: _Range, keys: Value, width: int) -> Value:
        """Fills the blends of ``queries``, counted from ``origin``; gives their total weights."""
        k, q, scale = self.k, self.block.views[0], self.fusion.attrs["scale"]
        rows = self.block.starts[0], q.strides[-2], *queries
        _transpose(k, rows, k.size(q.shape[-1]), self.queries, width, scale)
        highest = k.variable(literal(k, float(np.finfo(FLOAT).min), FLOAT, width))
        total = k.variable(literal(k, 0, FLOAT, width))
        with k.loop(0, keys, _KEYS_AT_ONCE) as key:
            some = k.index(key), minimum(keys, key + _KEYS_AT_ONCE)
            top = self._score(queries, some, highest.get())
            self.decay.store(decay := exp(highest.get() - top))
            highest.set(top)
            total.set(total.get() * decay)
            with k.loop(0, some[1] - key) as line:
                weights = exp((self.scores + line * width).load(width) - top)
                (self.scores + line * width).store(weights)
                total.set(total.get() + weights)
            features = k.size(self.fusion.shape[-1])
            for span in k.spans(0, features, self.microkernel.widest * k.target.lanes):
                self._blend(queries[0] - origin, queries[1] - queries[0], some, width, span)
        return total.get()

    def _score(self, queries: _Range, keys: _Range, highest: Value) -> Value:
        """Fills the scores, and gives each query's highest so far."""
        k, width, pitch = self.k, highest.lanes, self.block.mask_pitch
        key_pitch, depth = (
            k.size(self.block.views[1].strides[-2]),
            k.size(self.block.views[0].shape[-1]),
        )
        if pitch:
            rows = self.block.starts[3] + keys[0], pitch, *queries
            _transpose(k, rows, keys[1] - keys[0], self.scores, width)
        top = k.scratch(FLOAT, width)
        top.store(highest)

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.block.starts[1] + line * key_pitch for line in lines]
            return multiply(k, starts, 1, self.queries, width, depth, Span(0, width))

        def keep(key: Index, scores: Value) -> None:
            pointer = self.scores + (key - keys[0]) * width
            if pitch is not None:
                scores += pointer.load(width) if pitch else self.block.starts[3][key]
            if self.fusion.attrs["causal"]:
                unseen = iota(k, width) < (key - queries[0] - self.block.past).cast(INT32)
                scores = where(unseen, -math.inf, scores)
            pointer.store(scores)
            top.store(maximum(top.load(width), scores))

        height = self.microkernel.height(width // k.target.lanes)
        sweep(k, keys, height, tile, keep, unrolled=not pitch)
        return top.load(width)

    def _blend(self, first: Value, count: Value, keys: _Range, width: int, span: Span) -> None:
        k, pitch = self.k, self.block.views[2].strides[-2]
        values, read = self.block.starts[2] + keys[0] * k.size(pitch), span
        if width > k.target.lanes:
            # One head's rows lie so far apart that they crowd into a few sets of the cache.
            near = k.scratch(FLOAT, _KEYS_AT_ONCE * span.lanes)
            with k.loop(0, keys[1] - keys[0]) as key:
                row = values + key * k.size(pitch) + span.start
                (near + key * span.lanes).store(row.load(span.lanes, span.count))
            values, pitch, read = near, span.lanes, Span(0, span.lanes)

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.scores + lines[0] + i for i in range(len(lines))]
            return multiply(k, starts, width, values, pitch, keys[1] - keys[0], read)

        def keep(line: Index, sums: Value) -> None:
            pointer = self.blends[0] + (first + line) * self.blends[1] + span.start
            pointer.store(fma(pointer.load(sums.lanes), self.decay[line], sums))

        sweep(k, (0, count), self.microkernel.height(-(-span.lanes // k.target.lanes)), tile, keep)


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
            for i, vector in enumerate(transposed(square)):
                pointer = target + (span.start + i) * width + column
                pointer.store(vector if scale == 1 else vector * scale)
