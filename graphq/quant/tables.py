"""Embedding tables in integers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT32, Array, Encoding, Node, Origin, const, located, ops
from graphq.quant.config import QConfig
from graphq.quant.weights import rounded

NOISY = 10 ** (-35 / 10)
_ROWS_FOR_EACH_EXACT = 64


@dataclass(frozen=True)
class Int8Table:
    """``values`` have a scale for each row, and ``slots`` name each one's row of ``errors``.

    Levels that are a linear layer's too have ``factors`` for their columns.
    """

    values: Node
    scales: Node
    slots: Node | None = None
    errors: Node | None = None
    factors: Node | None = None

    def apply(self, lookup: Node) -> Node:
        ids = lookup.inputs[1]
        taken = (lookup.with_inputs(part, ids) for part in (self.values, self.scales))
        rows = ops.dequantize(*taken, const(0, self.values.dtype)).at(lookup.origin)
        if self.factors:
            rows = located(rows * self.factors, (rows,), Origin(lookup.layer))
        if not (self.slots and self.errors):
            return rows
        errors = ops.take(self.errors, ops.take(self.slots, ids, axis=0), axis=0)
        return located(rows + errors, (rows, ids), Origin(lookup.layer))


def int8_table(lookup: Node, config: QConfig, exact_rows: bool = True) -> Int8Table:
    """A few rows have one value far above the rest, and round badly. They are kept exact.

    Those are often the special tokens, which every input has.
    """
    table = lookup.inputs[0].value
    config = replace(config, weight_granularity="channel", weight_symmetric=True)
    result = rounded(table[None, :, :, None], config)
    values, scales = result.values.reshape(table.shape), result.scale.reshape(-1, 1)
    plain = Int8Table(const(values), const(scales))
    if not exact_rows:
        return plain
    return with_exact_rows(plain, table, _noisiest(values, config.weight_encoding))


def with_exact_rows(plain: Int8Table, table: Array, noisy: Array) -> Int8Table:
    """As many of the ``noisy`` rows as there is room for, which are in order of need."""
    if not len(noisy := noisy[: len(table) // _ROWS_FOR_EACH_EXACT]):
        return plain
    slots = np.zeros(len(table), INT32)
    slots[noisy] = 1 + np.arange(len(noisy))
    near = plain.values.value[noisy] * plain.scales.value[noisy]
    near *= plain.factors.value if plain.factors else 1
    errors = np.pad(table[noisy] - near, ((1, 0), (0, 0)))
    return replace(plain, slots=const(slots), errors=const(errors.astype(FLOAT)))


def _noisiest(values: Array, encoding: Encoding) -> Array:
    """By the power that a row has without its largest value, which is at an extreme level."""
    squares = np.einsum("rc,rc->r", values, values, dtype=FLOAT)
    power = (squares - encoding.reach**2) / values.shape[1]
    [noisy] = np.nonzero((power >= 0) & (power * NOISY < 1 / 12))
    return np.asarray(noisy[np.argsort(power[noisy])])
