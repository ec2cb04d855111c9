"""Microkernels whose accumulators are vectors, with one output's sum in each lane."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from graphq.ir import FLOAT, INT32, Array
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Value, joined
from graphq.lowering.microkernels.interface import Microkernel, Packed, Panel, Prefetch, Sums
from graphq.lowering.plan.filters import Filter

_MOST_ROWS = 8


class Lanewise(Microkernel):
    """All follows from ``dot``. A panel is laid out as [tap][step][output]."""

    takes_planes = True
    spare: ClassVar[int] = 1
    """The registers that ``dot`` needs beside those of the sums and the weights."""
    data_offset: ClassVar[int] = 0
    """``dot`` sees each level of the data as this much less."""
    takes_any_weights: ClassVar[bool] = True
    """Whether ``dot`` is exact on weights that did not come from ``pack``."""

    @abstractmethod
    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        """``sums`` plus, in each lane, the products of a word of data and a word of weights."""

    @property
    def in_word(self) -> int:
        """How many values fill 32 bits."""
        return 4 // self.dtypes[0].itemsize

    @property
    def widest(self) -> int:
        """How many vectors across make the best use of the registers."""
        return self.target.registers // 8

    def height(self, vectors: int) -> int:
        others = vectors + self.spare
        return min(_MOST_ROWS, (self.target.registers - others) // vectors)

    def first_sums(self, filter: Filter) -> Array:
        """What takes the zero point off the data, for each output."""
        if not filter.encodings:
            return np.zeros(len(filter.weight), FLOAT)
        return filter.zero_sums(self.data_offset, INT32)

    def pack(self, filter: Filter, taps: int) -> Packed:
        return self._in_panels(filter, self._padded(filter.runs(taps)))

    def _padded(self, runs: Array) -> Array:
        """A copy with whole vectors of outputs, and with runs of whole turns of the loop."""
        groups, outputs, taps, length = runs.shape
        more_outputs = -outputs % self.target.lanes
        longer = -length % (self.in_word * self.steps_at_once)
        padded = np.zeros((groups, outputs + more_outputs, taps, length + longer), runs.dtype)
        padded[:, :outputs, :, :length] = runs
        return padded

    def panel_width(self, outputs: int) -> int:
        vectors, widest = outputs // self.target.lanes, self.widest
        if vectors <= widest + 1:
            return outputs
        uneven = vectors % widest == 1 or (vectors % widest and vectors % (widest - 1) == 0)
        return (widest - 1 if uneven and widest > 2 else widest) * self.target.lanes

    def _in_panels(self, filter: Filter, runs: Array) -> Packed:
        words = runs.view(INT32) if filter.encodings else runs
        groups, padded, taps, steps = words.shape
        outputs, width = len(filter.weight) // groups, self.panel_width(padded)
        panels = [words[:, at : at + width].transpose(0, 2, 3, 1) for at in range(0, padded, width)]
        weights = np.concatenate([panel.reshape(groups, -1) for panel in panels], 1)
        first = self.first_sums(filter).reshape(groups, outputs)
        first = np.pad(first, ((0, 0), (0, padded - outputs)))
        return Packed(self, weights, first, outputs, padded, width, taps, steps)

    def accumulators(self, k: Function, rows: int, first: Sequence[Value]) -> VectorSums:
        """Each row starts from the vectors ``first``."""
        return VectorSums(self, k, rows, first)

    def accumulate(
        self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None
    ) -> VectorSums:
        k, packed, memory, lanes = panel.k, panel.packed, panel.memory, self.target.lanes
        width, in_word = panel.vectors * lanes, self.in_word
        at_once, turn = self.steps_at_once, self.steps_in_turn
        starts = [x for step in range(turn) for x in panel.line(step * panel.pitch)]
        first = (memory.first + panel.column).load(width).split(lanes)
        sums = self.accumulators(k, len(rows), first)
        read = k.variable(0)
        with k.loop(0, packed.taps) as tap:
            run = panel.tap_offset(tap)
            with k.loop(run, run + packed.steps * in_word, in_word * turn) as at:
                offset = read.get()
                read.set(offset + panel.pitch * turn)
                for step in range(0, turn, at_once):
                    lines = starts[step * panel.vectors :][: at_once * panel.vectors]
                    sums.add_all(
                        [(row + at).view(memory.weights.dtype) + step for row in rows],
                        [(start + offset).load(lanes) for start in lines],
                    )
                if ahead:
                    ahead.step()
        return sums


class VectorSums(Sums):
    def __init__(
        self, microkernel: Lanewise, k: Function, rows: int, first: Sequence[Value]
    ) -> None:
        self._totals = [[k.variable(value) for value in first] for _ in range(rows)]
        self._dot = microkernel.dot

    def add(self, row: int, vector: int, data: Value, weights: Value) -> None:
        total = self._totals[row][vector]
        total.set(self._dot(total.get(), data, weights))

    def add_all(self, data: Sequence[Pointer], weights: Sequence[Value]) -> None:
        """The word at each row's pointer, times each vector of weights."""
        for row, word in enumerate(data):
            stretched = word.load().stretched(weights[0].lanes)
            for vector, weight in enumerate(weights):
                self.add(row, vector, stretched, weight)

    def rows(self) -> list[Value]:
        return [joined([total.get() for total in row]) for row in self._totals]
