"""Keeping sums exact on targets that add products in 16 bits.

A *bundle* is the weights whose products meet in 16 bits: two neighbours in one step, or in each of
two steps. It overflows if its positive weights, or its negative ones, add up to more than 128. Most
overflows vanish once each panel has its inputs in an order of its own, and the rest are moved out.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import INT8, INT32, INT64, UINT8, Array
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.math import across
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.targets import DOT_DEPTH, SHUFFLED, TARGETS
from graphq.lowering.jit.values import INT16, Index, Value, maximum, minimum

_LARGEST_SUM = 128
"""255 times this still fits in 16 bits."""
_BUNDLES = {1: (0, 1), 2: (0, 1, 4, 5)}
"""The bytes of the first bundle, by how many steps it spans."""
_FEWEST_REPAIRED, _MOST_REPAIRED = 0.001, 0.045
"""The share of bundles that overflow. Reordering pays above one, and cures most below the other."""
_SHORTEST_DOUBLED = 96
_SAMPLED = 1 << 15


@dataclass(frozen=True)
class Excess:
    """Weights moved out of bundles that would overflow.

    An entry serves one vector of outputs, and has at most one step's weights for each lane.
    ``places`` holds its tap and the offset of a vector of data; ``picks`` says which word of that
    each lane takes. A vector's entries run from its place in ``starts`` to the next.
    """

    starts: Array
    places: Array
    picks: Array
    weights: Array


def bundling(runs: Array) -> tuple[int, bool]:
    """How many steps a bundle of these weights should span, and whether to reorder them."""
    if runs.shape[-1] < SHUFFLED:
        return 1, False
    rows = runs.reshape(-1, runs.shape[-1])
    sample = rows[:: max(rows.size // _SAMPLED, 1), : rows.shape[1] // 8 * 8].reshape(-1, 8)
    single, double = (
        _overflows([sample[:, at] for at in bundle]).mean() for bundle in _BUNDLES.values()
    )
    if runs.shape[-1] >= _SHORTEST_DOUBLED and double < _MOST_REPAIRED:
        return 2, bool(double > _FEWEST_REPAIRED)
    return 1, bool(single > _FEWEST_REPAIRED)


def _overflows(weights: Sequence[Array]) -> Array:
    """The positive weights add up to half of the sum and the magnitudes together."""
    wide = [each.astype(INT16) for each in weights]
    total, reach = (functools.reduce(np.add, terms) for terms in (wide, map(abs, wide)))
    return np.asarray(abs(total) + reach > 2 * _LARGEST_SUM)


def reordered(values: Array, panel: int, steps: int) -> tuple[Array, Array]:
    """``values``, which is [group][output][tap][input], and each panel's order of the inputs.

    An input stays within its own stretch of 16, and an order counts from the start of that.
    """
    groups, outputs, taps, length = values.shape
    whole = length // SHUFFLED * SHUFFLED
    padded = np.pad(values[..., :whole], ((0, 0), (0, -outputs % panel), (0, 0), (0, 0)))
    columns = np.ascontiguousarray(padded.reshape(-1, panel, taps * whole).swapaxes(1, 2))
    orders = np.tile(np.arange(SHUFFLED, dtype=UINT8), (columns.size // panel // SHUFFLED, 1))
    _search(panel, steps)(columns.ctypes.data, orders.ctypes.data, len(orders))
    sources = orders + SHUFFLED * np.arange(len(orders))[:, None]
    moved = columns.reshape(-1, panel).take(sources, 0).reshape(columns.shape).swapaxes(1, 2)
    result = values.copy()
    result[..., :whole] = moved.reshape(groups, -1, taps, whole)[:, :outputs]
    rest = np.tile(np.arange(length - whole, dtype=UINT8), (len(columns), taps, 1))
    return result, np.concatenate([orders.reshape(-1, taps, whole), rest], 2)


@functools.cache
def _search(panel: int, steps: int) -> Callable[[int, int, int], object]:
    """Swaps two inputs of a stretch wherever that leaves fewer overflows."""
    f, bundle = Function(3), _BUNDLES[steps]
    with f.loop(0, f.parameters[2]) as stretch, f.loop(0, SHUFFLED * steps) as turn:
        columns = at_address(f.parameters[0], INT8) + stretch * SHUFFLED * panel
        order = at_address(f.parameters[1], UINT8) + stretch * SHUFFLED
        here = f.index(turn) % SHUFFLED

        def overflows(position: Index) -> Value:
            first = order + (f.index(position) & ~bundle[-1])
            return _count([columns + first[at].cast(INT64) * panel for at in bundle], panel)

        def swap(other: Index) -> None:
            order[here], order[other] = order[other], order[here]

        left = f.variable(overflows(here))
        with f.when(left.get() > 0), f.loop(0, SHUFFLED) as other, f.when(left.get() > 0):
            before = left.get() + overflows(other)
            swap(other)
            after = overflows(here)
            better = after + overflows(other) < before
            with f.when(better):
                left.set(after)
            with f.when(~better):
                swap(other)
    return Library([f.source()], TARGETS["generic"]).function(0, 3)


def _count(columns: Sequence[Pointer], panel: int) -> Value:
    weights = [column.load(panel).cast(INT16) for column in columns]
    high, low = (
        functools.reduce(operator.add, [side(weight, 0) for weight in weights])
        for side in (maximum, minimum)
    )
    over = (maximum(high, -low) > _LARGEST_SUM).cast(INT16)
    return across(over.resized(1 << (panel - 1).bit_length()), operator.add)


def moved_out(values: Array, lanes: int, steps: int) -> Excess | None:
    """Zeroes enough of ``values``, which is [output][tap][input], and gives those weights."""
    pairs = values.reshape(-1, 2)
    [at] = np.nonzero(abs(np.add(pairs[:, 0], pairs[:, 1], dtype=INT16)) > _LARGEST_SUM)
    moved = pairs[at] * np.array([0, 1], INT8)
    pairs[at] -= moved
    if steps == 2:
        double = values.reshape(-1, 2, 2, 2)
        over = _overflows([double[:, step, :, byte] for step in (0, 1) for byte in (0, 1)])
        number, half = np.nonzero(over)
        later = 4 * number + 2 + half
        at, moved = np.concatenate([at, later]), np.concatenate([moved, pairs[later]])
        pairs[later] = 0
    if not len(at):
        return None
    words = np.zeros((len(at), 2, 2), INT8)
    words[np.arange(len(at)), at % 2] = moved
    in_order, shape = np.argsort(at), (*values.shape[:2], values.shape[2] // DOT_DEPTH)
    return _entries(at[in_order] // 2, words.reshape(-1).view(INT32)[in_order], shape, lanes)


def _entries(at: Array, words: Array, shape: tuple[int, ...], lanes: int) -> Excess:
    """``words`` belong at the rising places ``at`` in an array of [output][tap][step]."""
    output, tap, step = np.unravel_index(at, shape)
    sizes = (*shape[:2], -(-shape[2] // lanes))
    window = np.ravel_multi_index((output, tap, step // lanes), sizes)
    turn = np.arange(len(window)) - np.searchsorted(window, window)
    keys = np.ravel_multi_index((output // lanes, tap, step // lanes, turn), (*sizes, 4 * lanes))
    keys, entry = np.unique(keys, return_inverse=True)
    vector, entry_tap, entry_window, _ = np.unravel_index(keys, (*sizes, 4 * lanes))
    picks, weights = np.zeros((len(keys), lanes), UINT8), np.zeros((len(keys), lanes), INT32)
    picks[entry, output % lanes] = step % lanes
    weights[entry, output % lanes] = words
    starts = np.searchsorted(vector, np.arange(shape[0] // lanes + 1))
    places = np.stack([entry_tap, entry_window * lanes * DOT_DEPTH], 1).astype(INT32)
    return Excess(starts, places, picks, weights)
