"""16-bit data times 8-bit weights, where a product of bytes costs half as much as one of words.

A row's lower and upper bytes are two rows of one tile of bytes. So the weights are read once and
stay bytes, and sums need no pause to leave 32 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT32, UINT8
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Value, fma
from graphq.lowering.microkernels.interface import (
    BYTES_IN_WORD,
    Finished,
    Microkernel,
    Packed,
    Panel,
    Prefetch,
    Sums,
)
from graphq.lowering.plan.filters import BYTES, Filter, has_sums_below

_SHORTEST_RUN, _SHALLOWEST, _FEWEST_WEIGHTS = 32, 128, 32 << 10
"""Below these, splitting the rows and joining their sums costs more than it saves."""
_LARGEST_SUM = 2**30
"""Of one byte's products. It leaves room for the carry from the other's."""


@dataclass(frozen=True, kw_only=True)
class SplitRows(Microkernel):
    """The layout is ``inner``'s, and the table ``upper`` moves a sum's start to the upper byte's.

    Layers that it does not suit go to ``otherwise``.
    """

    inner: Microkernel
    otherwise: Microkernel

    takes_planes = True

    @property
    def steps_in_turn(self) -> int:
        return self.inner.steps_in_turn

    def height(self, vectors: int) -> int:
        return self.inner.height(vectors) // 2

    def pack(self, filter: Filter, taps: int) -> Packed:
        depth = filter.weight[0].size
        is_small = depth < _SHALLOWEST and filter.weight.size < _FEWEST_WEIGHTS
        is_short = is_small or depth < taps * _SHORTEST_RUN
        if is_short or not has_sums_below(_LARGEST_SUM, filter.weight, BYTES):
            return self.otherwise.pack(filter, taps)
        lower, upper = (
            replace(filter, zero=(filter.zero >> shift).astype(UINT8), encodings=BYTES)
            for shift in (0, 8)
        )
        packed = self.inner.pack(lower, taps)
        more = (upper.zero_sums(0, INT32) - lower.zero_sums(0, INT32)).reshape(filter.groups, -1)
        more = np.pad(more, ((0, 0), (0, packed.padded - packed.outputs)))
        reader = replace(self, inner=packed.microkernel)
        return replace(packed, microkernel=reader, tables={**packed.tables, "upper": more})

    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        packed = replace(panel.packed, taps=1, steps=panel.packed.depth)
        sums = self.inner.accumulate(replace(panel, packed=packed), self._split(panel, rows), ahead)
        more = (panel.memory.tables["upper"] + panel.column).load(panel.vectors * self.target.lanes)
        each = sums.rows()
        return Finished([_total(a, b + more) for a, b in zip(each[::2], each[1::2], strict=True)])

    def _split(self, panel: Panel, rows: Sequence[Pointer]) -> list[Pointer]:
        """Each row's lower bytes and then its upper ones, with one tap after another."""
        k, block, run = panel.k, self.target.block, panel.packed.steps * BYTES_IN_WORD
        pitch = (panel.packed.taps * run // block + 2) * block
        copies = panel.memory.scratch(UINT8, 2 * len(rows) * pitch)
        # What runs over is written again by the next tap, or meets no weight.
        with k.loop(0, panel.packed.taps) as tap:
            offset = panel.tap_offset(tap)
            with k.loop(0, run, block) as at:
                for i, row in enumerate(rows):
                    both = (row + (offset + at)).view(UINT8).load(2 * block)
                    for byte in (0, 1):
                        place = copies + (tap * run + at) + (2 * i + byte) * pitch
                        place.store(both.pick(range(byte, 2 * block, 2)))
        return [copies + i * pitch for i in range(2 * len(rows))]


def _total(lower: Value, upper: Value) -> Value:
    """``lower + 256 * upper``, rounded once: a float holds each of the two parts exactly."""
    above, below = (upper + (lower >> 8)) >> 8, (lower + (upper << 8)) & 0xFFFF
    return fma(above.cast(FLOAT), 1 << 16, below.cast(FLOAT))
