"""Arm's ``usmmla``: eight bytes of each of two rows, times eight of each of two outputs.

A turn of the loop reads two lines of a panel. Of each vector's four outputs, the first line holds
eight bytes of the first two, and the second line those of the other two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import INT8, INT32, INT64, UINT8
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, intrinsic, joined
from graphq.lowering.microkernels.dot_instructions import MixedSignBytes
from graphq.lowering.microkernels.interface import (
    Finished,
    Microkernel,
    Packed,
    Panel,
    Prefetch,
    Sums,
)
from graphq.lowering.plan.filters import Filter

_LANES = 4
_BYTES_IN_TURN = 8
_MOST_PAIRS = 4


@dataclass(frozen=True)
class MatrixBytes(Microkernel):
    steps_at_once: int = 2

    features = ("i8mm",)
    dtypes = UINT8, INT8
    rate = 8
    takes_planes = True

    def multiply(self, sums: Value, data: Value, weights: Value) -> Value:
        """The lanes are the first row's sums for the two outputs, and then the second row's."""
        operands = sums, data.view(UINT8), weights.view(INT8)
        return intrinsic("aarch64.neon.usmmla", INT32, _LANES, *operands)

    @property
    def lanewise(self) -> MixedSignBytes:
        return MixedSignBytes(self.target, self.steps_at_once)

    def height(self, vectors: int) -> int:
        # A pair of rows has its data and two sums for each vector. Weights pass through two more.
        return 2 * min(_MOST_PAIRS, (self.target.registers - 2) // (2 * vectors + 1))

    def pack(self, filter: Filter, taps: int) -> Packed:
        packed = self.lanewise.pack(filter, taps)
        size = packed.panel * packed.depth
        panels = np.split(packed.weights, range(size, packed.weights.shape[1], size), 1)
        # [turn][step][vector][pair][output] becomes [turn][pair][vector][output][step].
        turns = (x.reshape(len(x), packed.depth // 2, 2, -1, 2, 2) for x in panels)
        paired = [x.transpose(0, 1, 4, 3, 5, 2).reshape(len(x), -1) for x in turns]
        return replace(packed, microkernel=self, weights=np.concatenate(paired, 1))

    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        first = (panel.memory.first + panel.column).load(panel.vectors * _LANES).split(2)
        if len(rows) == 1:
            return Finished([self._one_row(panel, rows[0], first, ahead)])
        pairs = list(zip(rows[::2], [*rows[1::2], rows[-1]], strict=False))
        totals = [[panel.k.variable(joined([two, two])) for two in first] for _ in pairs]
        for at, lines in self._turns(panel, ahead):
            data = [joined([(row + at).load(_BYTES_IN_TURN) for row in pair]) for pair in pairs]
            for i, line in enumerate(lines):
                weights = line.load(_LANES)
                for own, both in zip(totals, data, strict=True):
                    own[i].set(self.multiply(own[i].get(), both, weights))
        squares = [joined([total.get() for total in own]) for own in totals]
        lanes = range(squares[0].lanes)
        sums = [x.pick(i for i in lanes if i // 2 % 2 == row) for x in squares for row in (0, 1)]
        return Finished(sums[: len(rows)])

    def _one_row(
        self, panel: Panel, row: Pointer, first: Sequence[Value], ahead: Prefetch | None
    ) -> Value:
        """By the dot, which wastes nothing on a second row, and which some cores issue faster.

        Each output has two lanes, one for each word of a turn.
        """
        totals = [panel.k.variable(two.pick((0, 2, 1, 2))) for two in first]
        for at, lines in self._turns(panel, ahead):
            data = (row + at).view(INT64).load().stretched(2).view(INT32)
            for total, line in zip(totals, lines, strict=True):
                total.set(self.lanewise.dot(total.get(), data, line.load(_LANES)))
        halves = joined([total.get() for total in totals])
        return halves.pick(range(0, halves.lanes, 2)) + halves.pick(range(1, halves.lanes, 2))

    def _turns(self, panel: Panel, ahead: Prefetch | None) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loops over a window: where the data lies in it, and each pair of outputs' weights."""
        k, packed, read = panel.k, panel.packed, panel.k.variable(0)
        lines = zip(panel.line(0), panel.line(panel.pitch), strict=True)
        starts = [start for vector in lines for start in vector]
        with k.loop(0, packed.taps) as tap:
            run = panel.tap_offset(tap)
            with k.loop(run, run + packed.steps // 2 * _BYTES_IN_TURN, _BYTES_IN_TURN) as at:
                offset = read.get()
                read.set(offset + 2 * panel.pitch)
                yield at, [start + offset for start in starts]
                if ahead:
                    ahead.step()


def paired(first: Sequence[Value], second: Sequence[Value]) -> Value:
    """A turn's two lines, from the vectors of two steps that have a word for each output."""
    vectors = list(zip(first, second, strict=True))
    return joined([a.pick(pair, b) for pair in ((0, 4, 1, 5), (2, 6, 3, 7)) for a, b in vectors])
