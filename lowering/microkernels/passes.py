"""Products in which the data, the weights or both have 16 bits, on any other microkernel's dot.

Where the dot cannot take an operand whole, that is cut into *digits* of a byte, and each pair of
digits has a pass of its own. A pass adds up only as many products as are sure to fit 32 bits, and
the passes meet in doubles, which hold their sum exactly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import DOUBLE, INT8, INT16, INT32, INT64, UINT8, UINT16, Array
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, fma, joined, literal, minimum
from graphq.lowering.microkernels.interface import Microkernel, Packed, Panel, Prefetch, Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.plan.filters import WIDE_PRODUCTS_IN_INT32, Encodings, Filter

_MOST_STEPS = WIDE_PRODUCTS_IN_INT32 // 2
"""Of one pass. A step has two products of words, or four far smaller ones of bytes."""
_FEWEST_WIDENED = 1 << 17
"""Fewer weights than this stay in the cache, and are quicker to hold as words."""
RADIX = 256
_WEIGHT_FACTORS = (1, RADIX, RADIX)
"""Two signed bytes reach only 32639, so on a dot of bytes a third takes what is left."""


@dataclass(frozen=True, kw_only=True)
class Passes(Microkernel):
    """A panel is laid out as [digit][tap][step][output].

    If it ``widens``, 8-bit weights stay bytes until a dot of words reads them, and each vector of
    words holds two of the dot's steps in turn.
    """

    inner: Lanewise
    encodings: Encodings
    widens: bool = False

    takes_planes = True

    @property
    def _takes_bytes(self) -> bool:
        return self.inner.dtypes[0] == UINT8

    @property
    def _in_step(self) -> int:
        return 2 if self.widens else 1

    @property
    def _data_factors(self) -> tuple[int, ...]:
        return (1, RADIX) if self._takes_bytes and self.encodings[0].bits > 8 else (1,)

    @property
    def weight_factors(self) -> tuple[int, ...]:
        """What each digit of a weight counts for."""
        of_data, of_weight = self.encodings
        if self._takes_bytes:
            return _WEIGHT_FACTORS[: 3 if of_weight.bits > 8 else 1]
        return _WEIGHT_FACTORS[: 2 if min(of_data.bits, of_weight.bits) > 8 else 1]

    @property
    def _pairs_of_digits(self) -> int:
        return len(self._data_factors) * len(self.weight_factors)

    @property
    def cost(self) -> float:
        """Instructions for one multiply-add in each lane."""
        return self._pairs_of_digits / self.inner.rate

    @property
    def data_offset(self) -> int:
        """The passes see each level of the data as this much less."""
        if self._takes_bytes:
            return self.inner.data_offset * sum(self._data_factors)
        return self.encodings[0].middle if self.encodings[0].bits > 8 else 0

    def data_digits(self, levels: Value) -> list[Value]:
        if self._takes_bytes:
            return [(levels >> 8 * at).cast(UINT8) for at in range(len(self._data_factors))]
        words = levels.cast(INT16)
        return [words ^ -self.data_offset if levels.dtype == UINT16 else words]

    def weight_digits(self, weight: Array) -> list[Array]:
        digits = [weight]
        if len(self.weight_factors) > 1:
            low, high = signed_digits(weight)
            held = high.clip(max=np.iinfo(self.inner.dtypes[1]).max)
            digits = [low, held, high - held][: len(self.weight_factors)]
        return [digit.astype(self.inner.dtypes[1]) for digit in digits]

    def height(self, vectors: int) -> int:
        return self.inner.height(vectors)

    def pack(self, filter: Filter, taps: int) -> Packed:
        runs = filter.runs(taps)
        is_large = (
            not filter.window and filter.groups == 1 and filter.weight.size >= _FEWEST_WIDENED
        )
        widens = is_large and not self._takes_bytes and not self.encodings[1].is_wide
        in_step = self.inner.in_word * (2 if widens else 1)
        runs = np.pad(runs, [(0, 0)] * 3 + [(0, -runs.shape[-1] % in_step)])
        flat = np.concatenate(self.weight_digits(runs.reshape(len(filter.weight), -1)), 1)
        no_zero = np.zeros(filter.groups * flat.shape[1], self.inner.dtypes[0])
        packed = self.inner.pack(replace(filter, weight=flat, zero=no_zero), 1)
        first = filter.zero_sums(self.data_offset, INT64).reshape(filter.groups, -1)
        first = np.pad(first, ((0, 0), (0, packed.padded - packed.outputs)))
        is_one_pass = self._pairs_of_digits == 1 and packed.depth <= _MOST_STEPS
        first = first.astype(INT32 if is_one_pass else DOUBLE)
        packed = replace(
            packed, microkernel=self, first=first, taps=taps, steps=packed.depth // taps
        )
        if not widens:
            return replace(packed, better_widened=is_one_pass and not self._takes_bytes)
        words, size = packed.weights.reshape(-1), packed.panel * packed.depth
        panels = np.split(words.view(INT16).astype(INT8), range(2 * size, 2 * len(words), 2 * size))
        pairs = (x.reshape(packed.depth // 2, 2, -1, 2 * self.target.lanes) for x in panels)
        weights = np.concatenate([x.swapaxes(1, 2).ravel() for x in pairs]).view(INT32)
        reader = replace(self, widens=True)
        return replace(packed, microkernel=reader, weights=weights, steps=packed.steps // 2)

    def for_tiles(self, panel: Panel, has_tiles: Value) -> Panel:
        if not self.widens:
            return panel
        packed, width = panel.packed, panel.vectors * self.target.lanes
        words = panel.memory.scratch(INT32, 2 * packed.depth * width)
        with panel.k.when(has_tiles), panel.k.loop(0, packed.depth) as step:
            for i, vectors in enumerate(self._steps(panel, step)):
                (words + (2 * step + i) * width).store(joined(vectors))
        return panel.unpacked(replace(self, widens=False), words, 2 * packed.steps)

    def _steps(self, panel: Panel, line: Index) -> list[list[Value]]:
        """The vectors of weights for each of the dot's steps in a line."""
        lanes, starts = self.target.lanes, panel.line(line * panel.pitch)
        if not self.widens:
            return [[start.load(lanes) for start in starts]]
        return [
            [(start.view(INT8) + at).load(2 * lanes).cast(INT16).view(INT32) for start in starts]
            for at in (0, 2 * lanes)
        ]

    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        k, packed, width = panel.k, panel.packed, panel.vectors * self.target.lanes
        first = (panel.memory.first + panel.column).load(width)
        in_step = self._in_step
        steps = packed.steps * in_step // len(self.weight_factors)
        if first.dtype == INT32:
            [copies] = self._copied(panel, rows, (0, packed.taps), 0, steps)
            return self._pass(panel, copies, 0, packed.depth * in_step, first, ahead)
        totals = _Totals(panel.memory.scratch(DOUBLE, len(rows) * width), len(rows), width)
        totals.fill(first)
        # A pass takes several whole taps, or a stretch of one.
        together, zeros = max(_MOST_STEPS // steps, 1), literal(k, 0, INT32, width)
        with k.loop(0, packed.taps, together) as tap, k.loop(0, steps, _MOST_STEPS) as step:
            stop = minimum(k.index(tap + together), packed.taps)
            length = minimum(k.index(steps - step), _MOST_STEPS)
            digits = self._copied(panel, rows, (tap, stop), step, length)
            for number, of_weight in enumerate(self.weight_factors):
                own = ((number * packed.taps + tap) * steps + step) // in_step
                for copies, of_data in zip(digits, self._data_factors, strict=True):
                    sums = self._pass(panel, copies, own, (stop - tap) * length, zeros, ahead)
                    totals.add(sums.rows(), of_data * of_weight)
        return totals

    def _copied(
        self,
        panel: Panel,
        rows: Sequence[Pointer],
        taps: tuple[Index, Index],
        step: Index,
        steps: Index,
    ) -> list[list[Pointer]]:
        """For each digit of the data and each row: ``steps`` words of each tap, from ``step``."""
        k, in_word = panel.k, self.inner.in_word
        lanes, pitch = self.target.lanes * in_word, (_MOST_STEPS + self.target.lanes) * in_word
        memories = [
            panel.memory.scratch(self.inner.dtypes[0], len(rows) * pitch)
            for _ in self._data_factors
        ]
        # What runs over is written again by the next tap, or meets no weight.
        with k.loop(*taps) as tap:
            source = panel.tap_offset(tap) + step * in_word
            place = (tap - taps[0]) * steps * in_word
            with k.loop(0, steps * in_word, lanes) as at:
                for i, row in enumerate(rows):
                    digits = self.data_digits((row + (source + at)).load(lanes))
                    for memory, digit in zip(memories, digits, strict=True):
                        (memory + (place + at) + i * pitch).store(digit)
        return [[(x + i * pitch).view(INT32) for i in range(len(rows))] for x in memories]

    def _pass(
        self,
        panel: Panel,
        rows: Sequence[Pointer],
        line: Index,
        steps: Index,
        first: Value,
        ahead: Prefetch | None,
    ) -> Sums:
        k, lanes = panel.k, self.target.lanes
        sums = self.inner.accumulators(k, len(rows), first.split(lanes))
        in_step = self._in_step
        lines = steps // in_step
        turn = 2 - lines % 2 if isinstance(lines, int) and len(rows) > 1 else 1
        with k.loop(0, lines, turn) as start:
            for step in (start + i for i in range(turn)):
                for i, weights in enumerate(self._steps(panel, line + step)):
                    sums.add_all([row + (step * in_step + i) for row in rows], weights)
                if ahead:
                    ahead.step()
        return sums


def signed_digits(weight: Array) -> list[Array]:
    """The lower and the upper digit of 16-bit weights. Neither is above 128 in size."""
    low = weight.astype(INT8).astype(INT16)
    return [low, (weight >> 8) + (low < 0)]


def joined_passes(sums: Sequence[Value], factors: Sequence[int]) -> Value:
    """The exact total. The first pass counts once, and is returned as it is if it is alone."""
    total = sums[0]
    for more, factor in zip(sums[1:], factors[1:], strict=True):
        total = fma(more.cast(DOUBLE), factor, total.cast(DOUBLE))
    return total


@dataclass(frozen=True)
class _Totals(Sums):
    memory: Pointer
    height: int
    width: int

    def _row(self, number: Index) -> Value:
        return (self.memory + number * self.width).load(self.width)

    def fill(self, first: Value) -> None:
        for i in range(self.height):
            (self.memory + i * self.width).store(first)

    def add(self, rows: Sequence[Value], factor: int) -> None:
        for i, sums in enumerate(rows):
            (self.memory + i * self.width).store(joined_passes([self._row(i), sums], [1, factor]))

    def rows(self) -> list[Value]:
        return [self._row(i) for i in range(self.height)]
