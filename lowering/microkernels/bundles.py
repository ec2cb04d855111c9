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

import numpy as np

from graphq.ir import INT8, INT16, INT64, UINT8, Array
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.targets import BYTE, TARGETS
from graphq.lowering.jit.values import Index, Value, minimum, where

STRETCH = 16
FLIPPED = STRETCH
"""Added to an input's entry in an order. A shuffle does not heed that bit."""
LARGEST_SUM = np.iinfo(INT16).max // BYTE.high
_BYTES = {1: (0, 1), 2: (0, 1, 4, 5)}
"""Those of the first bundle, by how many steps it spans."""
_ROUNDS = 3
_FLIP_BITS = 3


def overflows(values: Array, steps: int) -> Array:
    """For each bundle along the last axis, whether it does."""
    by_step = values.reshape(-1, steps, 2, 2)
    wide = [by_step[:, step, :, byte].astype(INT16) for step in range(steps) for byte in (0, 1)]
    # The positive weights add up to half of the sum and the magnitudes together.
    total, reach = (functools.reduce(np.add, terms) for terms in (wide, map(abs, wide)))
    return np.asarray(abs(total) + reach > 2 * LARGEST_SUM)


def arranged(values: Array, panel: int, steps: int) -> tuple[Array, Array]:
    """``values``, which is [group][output][tap][input], and each panel's order of the inputs.

    An order counts from the start of each stretch. The last of a tap's stretches may be short.
    """
    groups, outputs, taps, length = values.shape
    longer = length + -length % STRETCH
    padded = np.pad(values, ((0, 0), (0, -outputs % panel), (0, 0), (0, longer - length)))
    columns = np.ascontiguousarray(padded.reshape(-1, panel, taps * longer).swapaxes(1, 2))
    orders = np.tile(np.arange(STRETCH, dtype=UINT8), columns.size // panel // STRETCH)
    _search(panel, steps)(columns.ctypes.data, orders.ctypes.data, len(orders), longer, length)
    moved = columns.swapaxes(1, 2).reshape(groups, -1, taps, longer)[:, :outputs, :, :length]
    return np.ascontiguousarray(moved), orders.reshape(-1, taps, longer)[..., :length]


@functools.cache
def _search(panel: int, steps: int) -> Callable[..., object]:
    """Swaps two inputs of a stretch wherever that leaves no more overflows, with the best flips."""
    f, bundle = Function(5), _BYTES[steps]
    all_columns, orders, count, longer, length = f.parameters
    with f.loop(0, count, STRETCH) as start:
        columns = at_address(all_columns, INT8) + start * panel
        order = at_address(orders, UINT8) + start
        slots = minimum(length - f.index(start) % longer, STRETCH)

        def members(position: Index) -> list[Pointer]:
            return [order + (f.index(position) & ~bundle[-1]) + at for at in bundle]

        def weights(entry: Pointer) -> Value:
            return (columns + (entry.load() & STRETCH - 1).cast(INT64) * panel).load(panel)

        def best(position: Index) -> Value:
            return _best_flips([weights(entry).cast(INT16) for entry in members(position)])

        def swap(a: Index, b: Index) -> None:
            order[a], order[b] = order[b], order[a]

        is_clean = f.variable(0)
        with f.loop(0, _ROUNDS) as turn, f.when(is_clean.get().equals(0)):
            is_clean.set(1)
            with f.loop(0, slots) as here:
                left = f.variable(best(here) >> _FLIP_BITS)
                with f.when(left.get() > 0), f.loop(0, slots) as step, f.when(left.get() > 0):
                    other = f.index(here + step + 5 * turn) % slots
                    swap(here, other)
                    after, kept = best(here) >> _FLIP_BITS, f.variable(0)
                    # After the first round a swap that gains nothing is kept, to leave a dead end.
                    slack = minimum(f.index(turn), 1)
                    with f.when(after < left.get() + slack):
                        there = best(other) >> _FLIP_BITS
                        swap(here, other)
                        before = left.get() + (best(other) >> _FLIP_BITS)
                        swap(here, other)
                        kept.set((after + there < before + slack).cast(INT64))
                    with f.when(kept.get().equals(0)):
                        swap(here, other)
                    left.set(where(kept.get() > 0, after, left.get()))
                    is_clean.set(0)

        with f.loop(0, slots) as here, f.when((f.index(here) & bundle[-1]).equals(0)):
            flips = best(here)
            for bit, entry in enumerate(members(here)[1:]):
                can_flip = ~weights(entry).equals(np.iinfo(INT8).min).any()
                flipped = (flips >> bit & can_flip.cast(INT64)) * FLIPPED
                entry.store(entry.load() + flipped.cast(UINT8))
        final = [(weights(order + at), order[at] >= FLIPPED) for at in range(STRETCH)]
        for at, (column, is_flipped) in enumerate(final):
            (columns + at * panel).store(where(is_flipped, -column, column))
    return Library([f.source()], TARGETS["generic"]).function(0, 5)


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
