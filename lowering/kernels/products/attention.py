"""Attention for one head and one block of queries at a time, so that its scores stay in cache.

Scores are kept with the queries across the lanes. Softmax is then plain vector arithmetic down
the keys, and the keys need no copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT
from graphq.lowering.jit.math import exp
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, fma, literal, maximum, minimum
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.products.blends import Blends
from graphq.lowering.kernels.products.heads import Block, Range, block_of, transpose_rows
from graphq.lowering.kernels.products.matmul import multiply
from graphq.lowering.kernels.products.one_query import attend_one
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import lanewise_for
from graphq.lowering.microkernels.interface import Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.plan.fusion import Fusion

_KEYS_AT_ONCE = 66
_MOST_SINGLE_QUERIES = 3


def attention(k: Kernel, fusion: Fusion) -> None:
    microkernel, lanes, scale = lanewise_for(k.target, None), k.target.lanes, fusion.attrs["scale"]
    width = microkernel.widest * lanes
    block, blends = block_of(k, fusion, width), Blends.of(k, fusion, width)
    queries = k.scratch(FLOAT, (block.depth(0) + lanes) * width)
    scores, decay = k.scratch(FLOAT, (_KEYS_AT_ONCE + lanes) * width), k.scratch(FLOAT, width)
    head = _Head(k, microkernel, block, blends, scale, queries, scores, decay)
    first, stop = block.queries
    seen, fewest = block.keys_seen(stop), _MOST_SINGLE_QUERIES if block.is_step else 0
    with k.when(stop - first > fewest):
        for some, own_lanes in blends.groups(first, stop):
            (blends.totals + (some[0] - first)).store(head.attend(first, some, seen, own_lanes))
    if block.is_step:
        with k.when(stop - first <= fewest), k.loop(first, stop) as query:
            own, line = block.keys_seen(k.index(query + 1)), blends.line(query - first)
            blends.totals[query - first] = attend_one(block, query, own, scale, line)
    blends.finish(block.first_row + first, stop - first)


@dataclass(frozen=True)
class _Head:
    """The pointers are scratch."""

    k: Kernel
    microkernel: Lanewise
    block: Block
    blends: Blends
    scale: float
    queries: Pointer
    scores: Pointer
    decay: Pointer

    def attend(self, origin: Value, queries: Range, keys: Value, width: int) -> Value:
        """Fills the blends of ``queries``, counted from ``origin``; gives their total weights."""
        k, rows = self.k, (self.block.starts[0], self.block.views[0].strides[-2], *queries)
        transpose_rows(k, rows, self.block.depth(0), self.queries, width, self.scale)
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
            for span in k.spans(0, self.block.depth(2), self.blends.width):
                self._blend(queries[0] - origin, queries[1] - queries[0], some, width, span)
        return total.get()

    def _score(self, queries: Range, keys: Range, highest: Value) -> Value:
        """Fills the scores, and gives each query's highest so far."""
        k, width = self.k, highest.lanes
        self.block.lay_out_mask(queries, keys, self.scores, width)
        top = k.variable(highest)

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.block.row(1, line) for line in lines]
            return multiply(k, starts, 1, self.queries, width, self.block.depth(0), Span(0, width))

        def keep(key: Index, sums: Value) -> None:
            pointer = self.scores + (key - keys[0]) * width
            scores = self.block.masked(sums, None, queries[0], key, pointer)
            pointer.store(scores)
            top.set(maximum(top.get(), scores))

        height = self.microkernel.height(width // k.target.lanes)
        sweep(k, keys, height, tile, keep, unrolled=not self.block.mask_pitch)
        return top.get()

    def _blend(self, first: Value, count: Value, keys: Range, width: int, span: Span) -> None:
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
            pointer = self.blends.line(first + line) + span.start
            pointer.store(fma(pointer.load(sums.lanes), self.decay[line], sums))

        sweep(k, (0, count), self.microkernel.height(-(-span.lanes // k.target.lanes)), tile, keep)
