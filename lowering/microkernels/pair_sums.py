"""x86 without VNNI, where products of bytes are added in 16 bits, and what keeps that exact.

A *bundle* is the weights whose products meet in 16 bits: two neighbours in one step, or in each of
two steps. It overflows if its positive weights, or its negative ones, add up to more than 128. Most
overflows vanish once each panel has its inputs in an order of its own, and the rest are moved out.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphq.ir import INT8, INT16, INT32, INT64, UINT8, Array
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.math import across
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.targets import BYTE, TARGETS
from graphq.lowering.jit.values import Index, Value, intrinsic, maximum, minimum
from graphq.lowering.microkernels.interface import Packed, Panel, Prefetch
from graphq.lowering.microkernels.lanewise import Lanewise, VectorSums
from graphq.lowering.plan.filters import Filter

_IN_WORD = 4
_SHUFFLED = 16
"""How many neighbouring bytes a shuffle reorders among themselves."""
_LARGEST_SUM = np.iinfo(INT16).max // BYTE.high
_BUNDLES = {1: (0, 1), 2: (0, 1, 4, 5)}
"""The bytes of the first bundle, by how many steps it spans."""
_FEWEST_REPAIRED, _MOST_REPAIRED = 0.001, 0.045
"""The share of bundles that overflow. Reordering pays above one, and cures most below the other."""
_SHORTEST_DOUBLED = 96
_SAMPLED = 1 << 15
_MOST_MOVED_OUT = 0.25
"""Beyond this share of the weights, products of 16 bits are quicker."""


def add_words(sums: Value, data: Value, weights: Value) -> Value:
    name = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[sums.lanes]
    return sums + intrinsic(name, INT32, sums.lanes, data.view(INT16), weights.view(INT16))


def pair_sums(data: Value, weights: Value) -> Value:
    name = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[data.lanes]
    return intrinsic(name, INT16, data.lanes * 2, data.view(UINT8), weights.view(INT8))


def _permute_words(vector: Value, order: Value) -> Value:
    name = {8: "x86.avx2.permd", 16: "x86.avx512.permvar.si.512"}[vector.lanes]
    return intrinsic(name, INT32, vector.lanes, vector, order)


def shuffle_bytes(data: Value, order: Value) -> Value:
    name = {32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[data.lanes]
    return intrinsic(name, UINT8, data.lanes, data, order)


class PairedWords(Lanewise):
    """Pairs of these are added in 32 bits, so they need no repair."""

    features = ("avx2",)
    dtypes = INT16, INT16
    rate = 2 / 2
    spare = 3

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        return add_words(sums, data, weights)


class PairedBytes(Lanewise):
    """Its tables are the ``orders`` of ``_reordered``, and those of ``_entries``."""

    features = ("avx2",)
    dtypes = UINT8, INT8
    rate = 4 / 3
    spare = 3
    takes_any_weights = False

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        pairs = pair_sums(data, weights)
        return add_words(sums, pairs, pairs.like(1))

    def pack(self, filter: Filter, taps: int) -> Packed:
        runs, tables = filter.runs(taps), {}
        steps, reorder = _bundling(runs)
        reader = replace(self, steps_at_once=steps)
        runs = reader._padded(runs)
        if reorder:
            runs, tables["orders"] = _reordered(runs, self.panel_width(runs.shape[1]), steps)
        tables |= _moved_out(runs.reshape(-1, *runs.shape[2:]), self.target.lanes, steps)
        packed = reader._in_panels(filter, runs)
        moved = tables["excess"].size if "excess" in tables else 0
        is_slow = moved > _MOST_MOVED_OUT * packed.weights.size
        return replace(packed, tables=tables, better_widened=is_slow)

    def accumulators(self, k: Function, rows: int, first: Sequence[Value]) -> VectorSums:
        kind = _TwoStepSums if self.steps_at_once == 2 else VectorSums
        return kind(self, k, rows, first)

    def accumulate(
        self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None
    ) -> VectorSums:
        packed, summed = panel.packed, panel
        if "orders" in packed.tables:
            rows = self._reordered_copies(panel, rows)
            summed = replace(panel, packed=replace(packed, taps=1, steps=packed.depth))
        sums = super().accumulate(summed, rows, ahead)
        if "excess" in packed.tables:
            self._add_excess(sums, panel, rows)
        return sums

    def _reordered_copies(self, panel: Panel, rows: Sequence[Pointer]) -> list[Pointer]:
        """The rows' windows with their inputs in this panel's order, and one tap after another."""
        k, packed, orders = panel.k, panel.packed, panel.memory.tables["orders"]
        block, run = self.target.block, packed.steps * _IN_WORD
        pitch = (packed.depth * _IN_WORD // block + 2) * block
        copies = panel.memory.scratch(UINT8, len(rows) * pitch)
        number = panel.group * packed.panels + panel.start // packed.panel
        with k.loop(0, packed.taps) as tap:
            offset = panel.tap_offset(tap)
            with k.loop(0, run, block) as at:
                order = (orders + (number * packed.taps + tap) * run + at).load(block)
                for i, row in enumerate(rows):
                    data = (row + offset + at).load(block)
                    (copies + tap * run + at + i * pitch).store(shuffle_bytes(data, order))
        return [copies + i * pitch for i in range(len(rows))]

    def _add_excess(self, sums: VectorSums, panel: Panel, rows: Sequence[Pointer]) -> None:
        packed, tables, lanes = panel.packed, panel.memory.tables, self.target.lanes

        def tap_offset(tap: Index) -> Index:
            if "orders" in tables and packed.taps > 1:
                return tap * packed.steps * _IN_WORD
            return panel.tap_offset(tap)

        for vector in range(panel.vectors):
            bounds = tables["starts"] + panel.column // lanes + vector
            with panel.k.loop(bounds[0], bounds[1]) as entry:
                at = tables["sources"][entry * 2 + 1].cast(INT64)
                at += tap_offset(tables["sources"][entry * 2].cast(INT64))
                order = (tables["picks"] + entry * lanes).load(lanes).cast(INT32)
                weights = (tables["excess"] + entry * lanes).load(lanes)
                for i, row in enumerate(rows):
                    data = (row + at).view(INT32).load(lanes)
                    sums.add(i, vector, _permute_words(data, order), weights)


class _TwoStepSums(VectorSums):
    def add_all(self, data: Sequence[Pointer], weights: Sequence[Value]) -> None:
        """Two words of each row and two lines of weights, whose products meet in 16 bits."""
        count = len(weights) // 2
        for totals, words in zip(self._totals, data, strict=True):
            a, b = (words[step].stretched(weights[0].lanes) for step in (0, 1))
            for total, first, second in zip(totals, weights[:count], weights[count:], strict=True):
                both = pair_sums(a, first) + pair_sums(b, second)
                total.set(add_words(total.get(), both, both.like(1)))


def _bundling(runs: Array) -> tuple[int, bool]:
    """How many steps a bundle of these weights should span, and whether to reorder them."""
    if runs.shape[-1] < _SHUFFLED:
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


def _reordered(values: Array, panel: int, steps: int) -> tuple[Array, Array]:
    """``values``, which is [group][output][tap][input], and each panel's order of the inputs.

    An input stays within its own stretch of 16, and an order counts from the start of that.
    """
    groups, outputs, taps, length = values.shape
    whole = length // _SHUFFLED * _SHUFFLED
    padded = np.pad(values[..., :whole], ((0, 0), (0, -outputs % panel), (0, 0), (0, 0)))
    columns = np.ascontiguousarray(padded.reshape(-1, panel, taps * whole).swapaxes(1, 2))
    orders = np.tile(np.arange(_SHUFFLED, dtype=UINT8), (columns.size // panel // _SHUFFLED, 1))
    _search(panel, steps)(columns.ctypes.data, orders.ctypes.data, len(orders))
    sources = orders + _SHUFFLED * np.arange(len(orders))[:, None]
    moved = columns.reshape(-1, panel).take(sources, 0).reshape(columns.shape).swapaxes(1, 2)
    result = values.copy()
    result[..., :whole] = moved.reshape(groups, -1, taps, whole)[:, :outputs]
    rest = np.tile(np.arange(length - whole, dtype=UINT8), (len(columns), taps, 1))
    return result, np.concatenate([orders.reshape(-1, taps, whole), rest], 2)


@functools.cache
def _search(panel: int, steps: int) -> Callable[[int, int, int], object]:
    """Swaps two inputs of a stretch wherever that leaves fewer overflows."""
    f, bundle = Function(3), _BUNDLES[steps]
    with f.loop(0, f.parameters[2]) as stretch, f.loop(0, _SHUFFLED * steps) as turn:
        columns = at_address(f.parameters[0], INT8) + stretch * _SHUFFLED * panel
        order = at_address(f.parameters[1], UINT8) + stretch * _SHUFFLED
        here = f.index(turn) % _SHUFFLED

        def overflows(position: Index) -> Value:
            first = order + (f.index(position) & ~bundle[-1])
            return _count([columns + first[at].cast(INT64) * panel for at in bundle], panel)

        def swap(other: Index) -> None:
            order[here], order[other] = order[other], order[here]

        left = f.variable(overflows(here))
        with f.when(left.get() > 0), f.loop(0, _SHUFFLED) as other, f.when(left.get() > 0):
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


def _moved_out(values: Array, lanes: int, steps: int) -> dict[str, Array]:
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
        return {}
    words = np.zeros((len(at), 2, 2), INT8)
    words[np.arange(len(at)), at % 2] = moved
    in_order, shape = np.argsort(at), (*values.shape[:2], values.shape[2] // _IN_WORD)
    return _entries(at[in_order] // 2, words.reshape(-1).view(INT32)[in_order], shape, lanes)


def _entries(at: Array, words: Array, shape: tuple[int, ...], lanes: int) -> dict[str, Array]:
    """Tables for ``words``, which belong at the rising positions ``at`` of [output][tap][step].

    An entry serves one vector of outputs, with at most one word of ``excess`` for each lane. Its
    ``sources`` are a tap and the offset of a vector of data, and ``picks`` says which word of that
    each lane takes. A vector's entries run from its number in ``starts`` to the next.
    """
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
    sources = np.stack([entry_tap, entry_window * lanes * _IN_WORD], 1).astype(INT32)
    return {"starts": starts, "sources": sources, "picks": picks, "excess": weights}
