"""Attention whose two products are in 16-bit integers, for a result that is rounded to 8 bits.

Each query and key is scaled to one length, and each query's weights to a bounded total, so no sum
can overflow. Every scale is a single row's or a single query's, so a masked token costs no other
its precision. A query whose scores may be too large for 16 bits is done again in float.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, INT16, INT32, Dim
from graphq.lowering.jit.math import ROUNDER, across, rough_decay
from graphq.lowering.jit.memory import Pointer, lane_mask
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import Index, Value, call, fma, literal, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.products.blends import Blends
from graphq.lowering.kernels.products.heads import Block, Range, block_of, transpose_rows
from graphq.lowering.kernels.products.matmul import multiply
from graphq.lowering.kernels.products.one_query import attend_one
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import lanewise_for
from graphq.lowering.microkernels.interface import Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.plan.filters import WORDS
from graphq.lowering.plan.fusion import Fusion

_LEVELS = 32760
"""A little under a word's limit, which the rounding of a scale must not pass."""
_VALUE_LEVELS, _MOST_MASS = 8000, 8
"""Weights add up to at most so many times ``_LEVELS``. Small ones need the bits most."""
_TINY = 1e-30
_LARGEST_REACH = 512
"""Of a query's length times a key's, scaled. A score's error is about 1e-5 of that."""
_SCORE_BYTES = 18 << 10


def suits(fusion: Fusion, target: Target) -> bool:
    """A single query is quicker without converting the keys."""
    is_quick = lanewise_for(target, WORDS).rate >= lanewise_for(target, None).rate
    return fusion.kind == "attention" and is_quick and fusion.shape[-2] != 1


def word_attention(k: Kernel, fusion: Fusion) -> None:
    microkernel = lanewise_for(k.target, WORDS)
    width = microkernel.widest * k.target.lanes
    block, blends = block_of(k, fusion, width, shares_keys=True), Blends.of(k, fusion, width)
    with k.when(block.queries[0] < block.queries[1]):
        seen = block.keys_seen(block.queries[1])
        keys = _by_length(block, 1, (k.index(0), seen), block.most_keys)
        values = _by_peak(block, seen)
        with k.loop(*block.queries, width) as start:
            first, stop = k.index(start), minimum(block.queries[1], start + width)
            own = minimum(seen, stop) if block.is_causal else seen
            queries = _by_length(block, 0, (first, stop), width)
            head = _Head(
                k, microkernel, block, blends, fusion.attrs["scale"], queries, keys, values
            )
            for some, lanes in blends.groups(first, stop):
                head.attend(first, some, own, lanes)
            head.redo_large(first, stop, own)
            blends.finish(block.first_row + first, stop - first)


@dataclass(frozen=True)
class _Rows:
    """Lines of ``count`` words, ``pitch`` apart. ``sizes`` has each row's length or peak."""

    words: Pointer
    count: int
    pitch: int
    sizes: Pointer


def _paired(low: Value, high: Value) -> Value:
    """Words from two vectors of whole numbers, each with ``ROUNDER`` added."""
    halves = low.view(INT16), (high.view(INT32) << 16).view(INT16)
    return (
        halves[0]
        .pick((i + i % 2 * 2 * low.lanes for i in range(2 * low.lanes)), halves[1])
        .view(INT32)
    )


def _measured(
    k: Kernel,
    row: Callable[[Index], Pointer],
    count: Value,
    shape: tuple[Dim, int],
    by_length: bool,
) -> tuple[Pointer, Pointer]:
    """Each row's length or else its peak, and the factor that takes that to its levels."""
    (most, depth), lanes = shape, k.target.lanes
    sizes, factors = (k.scratch(FLOAT, most + 4 * lanes) for _ in range(2))
    with k.loop(0, count) as number:
        total = literal(k, 0, FLOAT if by_length else INT32, lanes)
        for at in range(0, depth, lanes):
            x = (row(number) + at).load(lanes, min(depth - at, lanes))
            # Without their signs floats compare as integers do, and NaN as the largest.
            total = fma(x, x, total) if by_length else maximum(total, abs(x).view(INT32))
        sizes[number] = across(total, operator.add if by_length else maximum).view(FLOAT)
    with k.loop(0, count + 3 * lanes, lanes) as first:
        found = where(lane_mask(k, lanes, count - first), (sizes + first).load(lanes), 0)
        size = call("sqrt", maximum(found, _TINY)) if by_length else maximum(found, _TINY**0.5)
        (sizes + first).store(size)
        (factors + first).store((_LEVELS if by_length else _VALUE_LEVELS) / size)
    return sizes, factors


def _by_length(block: Block, operand: int, rows: Range, most: Dim) -> _Rows:
    """A line for each query or key. A word has one feature from each half of the row."""
    k, depth, lanes = block.k, block.depth(operand), block.k.target.lanes
    half, count = -(-depth // 2), rows[1] - rows[0]
    pitch = half + -half % lanes

    def row(number: Index) -> Pointer:
        return block.row(operand, rows[0] + number)

    sizes, factors = _measured(k, row, count, (most, depth), by_length=True)
    words = k.scratch(INT32, most * pitch)
    with k.loop(0, count) as number:
        for at in range(0, half, lanes):
            low = (row(number) + at).load(lanes, min(half - at, lanes))
            high = low.like(0)
            if rest := min(depth - half - at, lanes):
                high = (row(number) + half + at).load(lanes, rest)
            both = (fma(x, factors[number], ROUNDER) for x in (low, high))
            (words + number * pitch + at).store(_paired(*both))
    return _Rows(words, half, pitch, sizes)


def _by_peak(block: Block, count: Value) -> _Rows:
    """A line for each two keys' values. A word has one feature of both."""
    k, depth, lanes = block.k, block.depth(2), block.k.target.lanes
    most, pitch = block.most_keys, depth + -depth % lanes
    sizes, factors = _measured(k, lambda at: block.row(2, at), count, (most, depth), False)
    words = k.scratch(INT32, (most + 1) // 2 * pitch)
    with k.loop(0, count, 2) as key:
        for at in range(0, depth, lanes):
            both = (
                fma((block.row(2, x) + at).load(lanes, min(depth - at, lanes)), factors[x], ROUNDER)
                for x in (key, minimum(count - 1, key + 1))
            )
            (words + key // 2 * pitch + at).store(_paired(*both))
    return _Rows(words, depth, pitch, sizes)


@dataclass(frozen=True)
class _Head:
    k: Kernel
    microkernel: Lanewise
    block: Block
    blends: Blends
    scale: float
    queries: _Rows
    keys: _Rows
    values: _Rows

    def attend(self, origin: Value, queries: Range, keys: Value, width: int) -> None:
        """Fills the blends and totals of ``queries``, counted from ``origin``."""
        k, own = self.k, (queries[0] - origin, queries[1] - origin)
        # The same for any width, so that an answer does not depend on the queries beside it.
        turn = 2 * self.microkernel.height(self.microkernel.widest)
        at_once = _SCORE_BYTES // (4 * self.blends.width) // turn * turn
        columns = k.scratch(INT32, self.queries.pitch * width)
        scores = k.scratch(FLOAT, (at_once + k.target.lanes) * width)
        decay, gain = k.scratch(FLOAT, width), k.scratch(FLOAT, width)
        rows = self.queries.words, self.queries.pitch, *own
        transpose_rows(k, rows, self.queries.pitch, columns, width)
        highest = k.variable(literal(k, float(np.finfo(FLOAT).min), FLOAT, width))
        total = k.variable(literal(k, 0, FLOAT, width))
        with k.loop(0, keys, at_once) as key:
            some = k.index(key), minimum(keys, key + at_once)
            units = (self.queries.sizes + own[0]).load(width) * (self.scale / _LEVELS**2)
            top = self._score(queries, some, (columns, units), scores, highest.get())
            decay.store(shrunk := rough_decay(highest.get() - top))
            highest.set(top)
            added, unit = self._weigh(scores, some, top)
            total.set(fma(total.get(), shrunk, added))
            gain.store(unit * (1 / (_LEVELS * _VALUE_LEVELS)))
            for span in k.spans(0, self.values.pitch, self.blends.width):
                self._blend(own, some, (scores.view(INT32), width), span, (decay, gain))
        (self.blends.totals + own[0]).store(total.get())

    def _score(
        self,
        queries: Range,
        keys: Range,
        turned: tuple[Pointer, Value],
        scores: Pointer,
        highest: Value,
    ) -> Value:
        """Fills the scores, and gives each query's highest so far."""
        k, width, (columns, units) = self.k, highest.lanes, turned
        self.block.lay_out_mask(queries, keys, scores, width)
        top, kept_units = k.variable(highest), k.scratch(FLOAT, width)
        kept_units.store(units)

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [self.keys.words + line * self.keys.pitch for line in lines]
            return multiply(k, starts, 1, columns, width, self.keys.count, Span(0, width), WORDS)

        def keep(key: Index, sums: Value) -> None:
            pointer = scores + (key - keys[0]) * width
            unscaled = sums.cast(FLOAT) * kept_units.load(width)
            found = self.block.masked(unscaled, self.keys.sizes[key], queries[0], key, pointer)
            pointer.store(found)
            top.set(maximum(top.get(), found))

        height = self.microkernel.height(width // k.target.lanes)
        sweep(k, keys, height, tile, keep, unrolled=not self.block.mask_pitch)
        return top.get()

    def _weigh(self, scores: Pointer, keys: Range, top: Value) -> tuple[Value, Value]:
        """Turns the scores into words of two keys' weights, times the sizes of their values.

        It gives the weights' total, and what ``_LEVELS`` stands for in the words.
        """
        k, width, count = self.k, top.lanes, keys[1] - keys[0]
        total, mass, peak = (k.variable(top.like(start)) for start in (0, 0, _TINY))
        with k.loop(0, count) as line:
            weights = rough_decay((scores + line * width).load(width) - top)
            total.set(total.get() + weights)
            (scores + line * width).store(weights := weights * self.values.sizes[keys[0] + line])
            mass.set(mass.get() + weights)
            peak.set(maximum(peak.get(), weights))
        (scores + count * width).store(top.like(0))
        unit = maximum(mass.get() * (1 / _MOST_MASS), peak.get())
        factor = _LEVELS / unit
        with k.loop(0, (count + 1) // 2) as pair:
            lines = (scores + pair * 2 * width + at for at in (0, width))
            both = (fma(line.load(width), factor, ROUNDER) for line in lines)
            (scores.view(INT32) + pair * width).store(_paired(*both))
        return total.get(), unit

    def _blend(
        self,
        queries: Range,
        keys: Range,
        weights: tuple[Pointer, int],
        span: Span,
        factors: tuple[Pointer, Pointer],
    ) -> None:
        k, pitch, (words, width), (decay, gain) = self.k, self.values.pitch, weights, factors
        values, pairs = self.values.words + keys[0] // 2 * pitch, (keys[1] - keys[0] + 1) // 2

        def tile(lines: Sequence[Index]) -> Sums:
            starts = [words + lines[0] + i for i in range(len(lines))]
            return multiply(k, starts, width, values, pitch, pairs, span, WORDS)

        def keep(line: Index, sums: Value) -> None:
            pointer = self.blends.line(queries[0] + line) + span.start
            added = sums.cast(FLOAT) * gain[line]
            pointer.store(fma(pointer.load(sums.lanes), decay[line], added))

        height = self.microkernel.height(span.lanes // k.target.lanes)
        sweep(k, (0, queries[1] - queries[0]), height, tile, keep)

    def redo_large(self, first: Value, stop: Value, keys: Value) -> None:
        k, lanes = self.k, self.k.target.lanes
        longest = k.variable(literal(k, 0, FLOAT, lanes))
        with k.loop(0, keys, lanes) as key:
            longest.set(maximum(longest.get(), (self.keys.sizes + key).load(lanes, keys - key)))
        reach = across(longest.get(), maximum) * abs(self.scale)
        with k.loop(0, stop - first) as i, k.when(self.queries.sizes[i] * reach > _LARGEST_REACH):
            own = minimum(keys, first + i + 1) if self.block.is_causal else keys
            found = attend_one(self.block, first + i, own, self.scale, self.blends.line(i))
            self.blends.totals[i] = found
