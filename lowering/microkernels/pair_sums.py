"""x86 without VNNI, where products of bytes are added in 16 bits, and what keeps that exact.

Once ``bundles`` has arranged the weights, few of those sums can overflow. The weights that would
make them are moved out, to a sparse second pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graphq.ir import INT8, INT16, INT32, INT64, UINT8, Array
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import BYTE
from graphq.lowering.jit.values import Index, Value, intrinsic, where
from graphq.lowering.microkernels.bundles import FLIPPED, LARGEST_SUM, arranged, overflows
from graphq.lowering.microkernels.interface import BYTES_IN_WORD, Packed, Panel, Prefetch
from graphq.lowering.microkernels.lanewise import Lanewise, VectorSums
from graphq.lowering.plan.filters import Filter

_FEWEST_REPAIRED = 0.002
"""The share of pairs of bundles that overflow, above which arranging them pays."""
_MOST_LEFT = 0.012
"""The share that still overflow then, above which bundles of two steps are slower than of one."""
_SHORTEST_DOUBLED = 64
_SAMPLED = 1 << 14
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
    """Its tables are the ``orders`` of ``arranged``, and those of ``_entries``."""

    features = ("avx2",)
    dtypes = UINT8, INT8
    rate = 4 / 3
    spare = 3
    takes_any_weights = False

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        pairs = pair_sums(data, weights)
        return add_words(sums, pairs, pairs.like(1))

    def height(self, vectors: int) -> int:
        if self.steps_at_once == 1:
            return super().height(vectors)
        # Beside the sums: two lines of weights, two words of data and their products.
        return min(8, (self.target.registers - 2 * vectors - 4) // vectors)

    def pack(self, filter: Filter, taps: int) -> Packed:
        runs, tables = filter.runs(taps), {}
        steps, rearranges = self._bundling(runs)
        reader = replace(self, steps_at_once=steps)
        runs, flipped = reader._padded(runs), np.zeros((), INT32)
        if rearranges:
            runs, tables["orders"], flipped = arranged(runs, self.panel_width(runs.shape[1]), steps)
        tables |= _moved_out(runs.reshape(-1, *runs.shape[2:]), self.target.lanes, steps)
        turns = runs.shape[-1] * (taps if rearranges else 1) // (BYTES_IN_WORD * steps)
        packed = replace(reader, unrolled=2 - turns % 2)._in_panels(filter, runs)
        moved = tables["excess"].size if "excess" in tables else 0
        is_slow = moved > _MOST_MOVED_OUT * packed.weights.size
        first = packed.first + flipped * INT32.type(BYTE.high)
        return replace(packed, first=first, tables=tables, better_widened=is_slow)

    def _bundling(self, runs: Array) -> tuple[int, bool]:
        """How many steps a bundle of these weights should span, and whether to arrange them."""
        (_, outputs, taps, length), lanes = runs.shape, self.target.lanes
        panel = self.panel_width(outputs + -outputs % lanes)
        panels = np.arange(0, outputs, panel * max(runs[0].size // _SAMPLED, 1))
        chosen = (panels[:, None] + np.arange(panel)).ravel()
        sample = runs[:1, chosen[chosen < outputs], :, : _SAMPLED // panel]
        sample = replace(self, steps_at_once=2)._padded(sample)
        if taps * length >= _SHORTEST_DOUBLED and (length % 8 in (0, 5, 6, 7) or length > 64):
            if overflows(sample, 2).mean() < _FEWEST_REPAIRED:
                return 2, False
            if overflows(arranged(sample, panel, 2)[0], 2).mean() < _MOST_LEFT:
                return 2, True
        return 1, bool(overflows(sample, 1).mean() > _FEWEST_REPAIRED)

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
        block, run = self.target.block, packed.steps * BYTES_IN_WORD
        pitch = (packed.depth * BYTES_IN_WORD // block + 2) * block
        copies = panel.memory.scratch(UINT8, len(rows) * pitch)
        number = panel.group * packed.panels + panel.start // packed.panel
        with k.loop(0, packed.taps) as tap:
            offset = panel.tap_offset(tap)
            with k.loop(0, run, block) as at:
                order = (orders + (number * packed.taps + tap) * run + at).load(block)
                flips = where(order.view(INT8) >= FLIPPED, order.like(BYTE.high), 0)
                for i, row in enumerate(rows):
                    data = shuffle_bytes((row + offset + at).load(block), order) ^ flips
                    (copies + tap * run + at + i * pitch).store(data)
        return [copies + i * pitch for i in range(len(rows))]

    def _add_excess(self, sums: VectorSums, panel: Panel, rows: Sequence[Pointer]) -> None:
        packed, tables, lanes = panel.packed, panel.memory.tables, self.target.lanes

        def tap_offset(tap: Index) -> Index:
            if "orders" in tables and packed.taps > 1:
                return tap * packed.steps * BYTES_IN_WORD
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


def _moved_out(values: Array, lanes: int, steps: int) -> dict[str, Array]:
    """Zeroes enough of ``values``, which is [output][tap][input], and gives those weights."""
    turns = values.reshape(-1, 2 * steps, 2)
    if not len(chosen := np.flatnonzero(overflows(values, steps))):
        return {}
    pairs = turns[chosen].reshape(-1, 2)
    [at] = np.nonzero(abs(pairs.sum(1, INT16)) > LARGEST_SUM)
    moved = pairs[at] * np.array([0, 1], INT8)
    pairs[at] -= moved
    if steps == 2:
        wide = pairs.reshape(-1, 2, 2, 2).astype(INT16)
        number, half = np.nonzero(abs(wide.sum((1, 3))) + abs(wide).sum((1, 3)) > 2 * LARGEST_SUM)
        later = 4 * number + 2 + half
        at, moved = np.concatenate([at, later]), np.concatenate([moved, pairs[later]])
        pairs[later] = 0
    turns[chosen] = pairs.reshape(-1, 2 * steps, 2)
    at = chosen[at // (2 * steps)] * (2 * steps) + at % (2 * steps)
    words = np.zeros((len(at), 2, 2), INT8)
    words[np.arange(len(at)), at % 2] = moved
    in_order, shape = np.argsort(at), (*values.shape[:2], values.shape[2] // BYTES_IN_WORD)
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
    sources = np.stack([entry_tap, entry_window * lanes * BYTES_IN_WORD], 1).astype(INT32)
    return {"starts": starts, "sources": sources, "picks": picks, "excess": weights}
