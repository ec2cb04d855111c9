"""Arranging weights so that few of their sums in 16 bits can overflow.

A *bundle* is the weights whose products meet in 16 bits: two neighbours in one step, or in each of
two steps. It overflows if its positive weights, or its negative ones, add up to more than 128. Two
things cure most of that, for each panel on its own. Inputs change places within a *stretch* of 16.
And an input may be *flipped*, from ``x`` to ``255 - x``, which negates its weights.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import BOOL, INT8, INT16, INT32, INT64, UINT8, Array
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.targets import BYTE, TARGETS
from graphq.lowering.jit.values import Index, Value, minimum, transposed, where

STRETCH = 16
FLIPPED = STRETCH
"""Added to an input's entry in an order. A shuffle does not heed that bit."""
LARGEST_SUM = np.iinfo(INT16).max // BYTE.high
_BYTES = {1: (0, 1), 2: (0, 1, 4, 5)}
"""Those of the first bundle, by how many steps it spans."""
_ROUNDS = 3
_FLIP_BITS = 3


def overflows(values: Array, steps: int) -> Array:
    """For each two bundles along the last axis, whether either does."""
    flat = np.ascontiguousarray(values, INT8).reshape(-1)
    found = np.empty(len(flat) // (4 * steps), np.bool_)
    _scan(steps)(flat.ctypes.data, found.ctypes.data, len(found))
    return found


@functools.cache
def _scan(steps: int) -> Callable[..., object]:
    f, size = Function(3), 4 * steps
    values, found = at_address(f.parameters[0], INT8), at_address(f.parameters[1], BOOL)

    def scan(at: Index, count: int) -> None:
        pairs = (values + at * size).load(count * size).view(INT16)
        low, high = (pairs << 8) >> 8, pairs >> 8
        sums = [low + high, abs(low) + abs(high)]
        if steps == 2:
            firsts = [i for i in range(pairs.lanes) if i % 4 < 2]
            sums = [x.pick(firsts) + x.pick(i + 2 for i in firsts) for x in sums]
        # The positive weights add up to half of the sum and the magnitudes together.
        over = (abs(sums[0]) + sums[1] > 2 * LARGEST_SUM).cast(INT16)
        (found + at).store(over.view(INT32).cast(BOOL))

    whole = f.parameters[2] // STRETCH * STRETCH
    with f.loop(0, whole, STRETCH) as at:
        scan(at, STRETCH)
    with f.loop(whole, f.parameters[2]) as at:
        scan(at, 1)
    return Library([f.source()], TARGETS["generic"]).function(0, 3)


def arranged(values: Array, panel: int, steps: int) -> tuple[Array, Array, Array]:
    """``values``, which is [group][output][tap][input], in their new order and with their signs.

    Then each panel's order, which counts from the start of each stretch, and each output's sum of
    the weights that were negated. The last of a tap's stretches may be short.
    """
    groups, outputs, taps, length = values.shape
    longer = length + -length % STRETCH
    padded = np.pad(values, ((0, 0), (0, -outputs % panel), (0, 0), (0, longer - length)))
    panels = padded.reshape(-1, panel, taps * longer)
    orders = np.tile(np.arange(STRETCH, dtype=UINT8), (len(panels), taps, longer // STRETCH))
    flipped, arrange = np.zeros((len(panels), panel), INT32), _arranger(panel, steps)
    addresses = (x.ctypes.data for x in (panels, orders, flipped))
    arrange(*addresses, len(panels), taps * longer, longer, length)
    moved = np.ascontiguousarray(padded[:, :outputs, :, :length])
    return moved, orders[..., :length], flipped.reshape(groups, -1)[:, :outputs]


@functools.cache
def _arranger(panel: int, steps: int) -> Callable[..., object]:
    f = Function(7)
    values, orders, flipped, panels, depth, longer, length = f.parameters
    width = panel + -panel % STRETCH
    columns, results = (f.local(INT8, STRETCH * width) for _ in range(2))
    with f.loop(0, panels) as number, f.loop(0, depth, STRETCH) as start:
        first = at_address(values, INT8) + number * depth * panel + start
        order = at_address(orders, UINT8) + number * depth + start
        rows = [first + depth * i for i in range(panel)]
        for at in range(0, panel, STRETCH):
            square = [row.load(STRETCH) for row in rows[at : at + STRETCH]]
            for i, column in enumerate(transposed((square * 2)[:STRETCH])):
                (columns + i * width + at).store(column)
        stretch = _Stretch(f, _BYTES[steps], order, columns, panel, width)
        stretch.arrange(minimum(length - f.index(start) % longer, STRETCH))
        sums = at_address(flipped, INT32) + number * panel
        with f.loop(0, STRETCH) as slot:
            column, is_flipped = stretch.weights(order + slot), order[slot] >= FLIPPED
            (results + slot * width).store(where(is_flipped, -column, column))
            sums.store(sums.load(panel) + where(is_flipped, column, 0).cast(INT32))
        for at in range(0, panel, STRETCH):
            square = [(results + i * width + at).load(STRETCH) for i in range(STRETCH)]
            for row, line in zip(rows[at:], transposed(square), strict=False):
                row.store(line)
    return Library([f.source()], TARGETS["generic"]).function(0, 7)


@dataclass(frozen=True)
class _Stretch:
    """Each input's weights for the ``panel`` lie in ``columns``, ``pitch`` apart."""

    f: Function
    bundle: Sequence[int]
    order: Pointer
    columns: Pointer
    panel: int
    pitch: int

    def weights(self, entry: Pointer) -> Value:
        number = (entry.load() & STRETCH - 1).cast(INT64)
        return (self.columns + number * self.pitch).load(self.panel)

    def _first(self, slot: Index) -> Value:
        return self.f.index(slot) & ~self.bundle[-1]

    def _members(self, slot: Index) -> list[Pointer]:
        return [self.order + self._first(slot) + at for at in self.bundle]

    def _best(self, slot: Index) -> Value:
        return _best_flips([self.weights(entry).cast(INT16) for entry in self._members(slot)])

    def _swap(self, a: Index, b: Index) -> None:
        self.order[a], self.order[b] = self.order[b], self.order[a]

    def arrange(self, slots: Value) -> None:
        """Swaps two inputs wherever that leaves no more overflows, and then flips what helps."""
        f, best, total = self.f, self.f.local(INT64, STRETCH), self.f.variable(0)

        def left(slot: Index) -> Value:
            return best[self._first(slot)] >> _FLIP_BITS

        with f.loop(0, slots) as slot, f.when(self._first(slot).equals(slot)):
            best[slot] = self._best(slot)
            total.set(total.get() + left(slot))
        with f.loop(0, _ROUNDS) as turn, f.when(total.get() > 0), f.loop(0, slots) as here:
            # After the first round a swap that gains nothing is kept, to leave a dead end.
            slack = minimum(f.index(turn), 1)
            with f.when(left(here) > 0), f.loop(0, slots) as step, f.when(left(here) > 0):
                other, is_kept = f.index(here + step + 5 * turn) % slots, f.variable(0)
                self._swap(here, other)
                ours = self._best(here)
                with f.when(ours >> _FLIP_BITS < left(here) + slack):
                    theirs = self._best(other)
                    gain = left(here) + left(other) - (ours >> _FLIP_BITS) - (theirs >> _FLIP_BITS)
                    with f.when(gain + slack > 0):
                        best[self._first(here)], best[self._first(other)] = ours, theirs
                        total.set(total.get() - gain)
                        is_kept.set(1)
                with f.when(is_kept.get().equals(0)):
                    self._swap(here, other)
        with f.loop(0, slots) as slot, f.when(self._first(slot).equals(slot)):
            for bit, entry in enumerate(self._members(slot)[1:]):
                can_flip = ~self.weights(entry).equals(np.iinfo(INT8).min).any()
                flip = (best[slot] >> bit & can_flip.cast(INT64)) * FLIPPED
                entry.store(entry.load() + flip.cast(UINT8))


def _best_flips(weights: Sequence[Value]) -> Value:
    """The fewest outputs that overflow, above a bit for each later input that is flipped."""
    room = 2 * LARGEST_SUM - functools.reduce(operator.add, map(abs, weights))
    found = []
    for flips in itertools.product((0, 1), repeat=len(weights) - 1):
        total = weights[0]
        for is_flipped, weight in zip(flips, weights[1:], strict=True):
            total = total - weight if is_flipped else total + weight
        bits = sum(is_flipped << bit for bit, is_flipped in enumerate(flips))
        found.append(((abs(total) > room).count() << _FLIP_BITS) + bits)
    return functools.reduce(minimum, found)
