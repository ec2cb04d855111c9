"""Products of bytes with 4-bit weights, which stay two to a byte until they are in registers.

A panel's first lines hold its multipliers: in each vector, four groups' bytes in turn. The others
have a word for each output. Its bytes' lower halves are one step, and their upper ones the next.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import INT8, INT16, INT32, UINT8, UINT16, Array
from graphq.ir.encoding import GROUP, NIBBLE
from graphq.ir.ops.nibbles import in_groups
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, iota, joined, literal, where
from graphq.lowering.microkernels.interface import (
    BYTES_IN_WORD,
    WORDS_IN_LINE,
    Finished,
    Microkernel,
    Packed,
    Panel,
    Prefetch,
    Sums,
)
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.microkernels.matrix_instructions import MatrixBytes, paired
from graphq.lowering.microkernels.pair_sums import add_words, pair_sums, shuffle_bytes
from graphq.lowering.plan.filters import Filter

_STEPS = GROUP // BYTES_IN_WORD
_LINES = _STEPS // 2
_MASK = NIBBLE.steps
_WORDS_AHEAD = 512


@dataclass(frozen=True, kw_only=True)
class Nibbles(Microkernel):
    """``inner`` is the target's own microkernel for bytes."""

    inner: Lanewise

    takes_planes = True

    @abstractmethod
    def codes(self, levels: Array, multipliers: Array) -> Array:
        """The four bits that stand for each level."""

    def pack(self, filter: Filter, taps: int) -> Packed:
        assert filter.multipliers is not None
        outputs, multipliers = len(filter.weight), filter.multipliers[..., None]
        codes = self.codes(in_groups(filter.weight) // multipliers, multipliers).view(UINT8)
        steps = codes.reshape(outputs, -1, 2, BYTES_IN_WORD)
        lines = (steps[:, :, 0] | steps[:, :, 1] << NIBBLE.bits).view(INT32)[..., 0]
        lanes = self.target.lanes
        spare = 0, -outputs % lanes
        lines = np.pad(lines, (spare, (0, 0)))
        heads = np.pad(filter.multipliers, (spare, (0, -multipliers.shape[1] % BYTES_IN_WORD)))
        heads = heads.reshape(-1, lanes, heads.shape[1] // BYTES_IN_WORD, BYTES_IN_WORD).transpose(
            2, 0, 3, 1
        )
        words = np.concatenate([heads.reshape(len(heads), -1).view(INT32), lines.T])
        depth, padded = words.shape
        width = self.inner.panel_width(padded)
        weights = np.concatenate(
            [words[:, at : at + width].ravel() for at in range(0, padded, width)]
        )
        first = np.pad(self.inner.first_sums(filter), spare)
        return Packed(self, weights, first, outputs, padded, width, 1, depth)

    def _groups(self, panel: Panel) -> Iterator[tuple[Index, list[Value]]]:
        """Loops over the groups: each one's number and its vectors of multipliers."""
        lanes = self.target.lanes
        with panel.k.loop(0, _group_count(panel.packed)) as group:
            heads = panel.line(group // BYTES_IN_WORD * panel.pitch)
            yield (
                group,
                [(x.view(INT8) + (group & BYTES_IN_WORD - 1) * lanes).load(lanes) for x in heads],
            )

    def _steps(self, panel: Panel, group: Index, ahead: Prefetch | None) -> Iterator[list[Value]]:
        """For each step of a group, its vectors of codes, one to a byte."""
        first = panel.packed.depth - _group_count(panel.packed) * _LINES
        starts = panel.line((first + group * _LINES) * panel.pitch)
        # Unpacking keeps the CPU from running far enough ahead of itself.
        if panel.packed.has_planes and not ahead:
            for start, at in itertools.product(
                starts, range(0, _LINES * panel.pitch, WORDS_IN_LINE)
            ):
                (start + (_WORDS_AHEAD + at)).prefetch()
        for line in range(_LINES):
            if ahead:
                ahead.step()
            words = [(x + line * panel.pitch).load(self.target.lanes).view(UINT16) for x in starts]
            yield [word.view(UINT8) & _MASK for word in words]
            yield [(word >> NIBBLE.bits).view(UINT8) & _MASK for word in words]


def _group_count(packed: Packed) -> int:
    """Each has its lines, and a quarter of a word for its multiplier."""
    return packed.depth * BYTES_IN_WORD // (_LINES * BYTES_IN_WORD + 1)


class WidenedNibbles(Nibbles):
    """Each level is multiplied out to a byte, for any dot that is exact on all bytes.

    A code counts up from the group's lowest weight, so that no product reaches the next byte.
    """

    def height(self, vectors: int) -> int:
        return self.inner.height(vectors)

    def codes(self, levels: Array, multipliers: Array) -> Array:
        return np.where(multipliers < 0, NIBBLE.high - levels, levels - NIBBLE.low)

    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        first = (panel.memory.first + panel.column).load(panel.vectors * self.target.lanes)
        sums = self.inner.accumulators(panel.k, len(rows), first.split(self.target.lanes))
        for step, weights in self._widened(panel, ahead):
            sums.add_all([row.view(INT32) + step for row in rows], weights)
        return sums

    def for_tiles(self, panel: Panel, has_tiles: Value) -> Panel:
        """Bytes in the thread's own memory, so that all the tiles share the unpacking."""
        steps, lanes = _group_count(panel.packed) * _STEPS, self.target.lanes
        weights = panel.memory.scratch(INT32, steps * panel.vectors * lanes)
        with panel.k.when(has_tiles):
            for step, vectors in self._widened(panel, None):
                for i, vector in enumerate(vectors):
                    (weights + (step * panel.vectors + i) * lanes).store(vector)
        return panel.unpacked(self.inner, weights, steps)

    def _widened(self, panel: Panel, ahead: Prefetch | None) -> Iterator[tuple[Index, list[Value]]]:
        for group, multipliers in self._groups(panel):
            widenings = list(map(_widening, multipliers))
            for step, codes in enumerate(self._steps(panel, group, ahead)):
                weights = [widen(each) for widen, each in zip(widenings, codes, strict=True)]
                yield group * _STEPS + step, weights


class MatrixNibbles(WidenedNibbles):
    """Its tiles unpack for Arm's matrix instruction."""

    def height(self, vectors: int) -> int:
        return MatrixBytes(self.target).height(vectors)

    def for_tiles(self, panel: Panel, has_tiles: Value) -> Panel:
        steps, width = _group_count(panel.packed) * _STEPS, panel.vectors * self.target.lanes
        weights = panel.memory.scratch(INT32, steps * width)
        with panel.k.when(has_tiles):
            widened = self._widened(panel, None)
            for (step, first), (_, second) in zip(widened, widened, strict=True):
                (weights + step * width).store(paired(first, second))
        return panel.unpacked(MatrixBytes(self.target), weights, steps)


def _widening(multipliers: Value) -> Callable[[Value], Value]:
    """From a vector of codes to words of weights."""
    size = abs(signed := multipliers.cast(INT32))
    lowest = (size * -NIBBLE.low) + where(signed < 0, signed, 0)
    twice = (size | size << 16).view(UINT16)
    offset = ((lowest | lowest << 16).view(UINT16) * 0x101).view(UINT8)
    return lambda codes: ((codes.view(UINT16) * twice).view(UINT8) - offset).view(INT32)


class PairedNibbles(Nibbles):
    """x86 without VNNI. A whole group's products fit in 16 bits, so there is nothing to repair,
    and the instruction that widens their sum applies the multiplier."""

    def height(self, vectors: int) -> int:
        # Beside the sums: a line of weights and its upper half, two constants, data and a product.
        return min(8, (self.target.registers - 2 * vectors - 4) // vectors)

    def codes(self, levels: Array, multipliers: Array) -> Array:
        return levels - NIBBLE.low

    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        k, lanes = panel.k, self.target.lanes
        first = (panel.memory.first + panel.column).load(panel.vectors * lanes).split(lanes)
        totals = [[k.variable(value) for value in first] for _ in rows]
        table = (iota(k, self.target.block, UINT8) & _MASK) + NIBBLE.low
        for group, multipliers in self._groups(panel):
            sums = [[literal(k, 0, INT16, 2 * lanes)] * panel.vectors for _ in rows]
            for step, codes in enumerate(self._steps(panel, group, ahead)):
                levels = [shuffle_bytes(table, each) for each in codes]
                for row, own in zip(rows, sums, strict=True):
                    data = row.view(INT32)[group * _STEPS + step].stretched(lanes)
                    own[:] = (x + pair_sums(data, y) for x, y in zip(own, levels, strict=True))
            for i, each in enumerate(multipliers):
                twice = each.pick(lane // 2 for lane in range(2 * lanes)).cast(INT16)
                for total, own in zip(totals, sums, strict=True):
                    total[i].set(add_words(total[i].get(), own[i], twice))
        return Finished([joined([x.get() for x in total]) for total in totals])
