"""An embedding that shares its matrix with a linear layer, and so can share that layer's levels."""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array, Node, const, ops
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement
from graphq.quant.tables import NOISY, Int8Table, with_exact_rows

_ROWS_AT_ONCE = 4096
_SAME = 1e-10  # the share of a row's power that float32's rounding may take
_MOST_NOISE = 10 ** (-28 / 10)
_WORSE = 4  # times the typical row's noise


def ties(placement: Placement) -> dict[Node, Node]:
    """For each such lookup, the layer. Rewrites may have scaled the columns of either."""
    chosen = [x for x, choice in placement.choices.items() if isinstance(choice, QConfig)]
    layers = [x for x in chosen if x.op is ops.linear and x.inputs[1].is_const]
    return {
        lookup: layer
        for lookup in chosen
        if lookup.op is ops.take
        for layer in layers
        if _are_alike(lookup.inputs[0].value, layer.inputs[1].value)
    }


def tied_table(lookup: Node, config: QConfig, weight: Node) -> Int8Table | None:
    """On the levels of the quantized ``weight``, unless those are too coarse for a table."""
    levels, scale, zero = weight.inputs
    is_plain = levels.is_const and not zero.value.any() and levels.dtype.kind == "i"
    if not is_plain or levels.dtype.itemsize < config.weight_encoding.dtype.itemsize:
        return None
    table = lookup.inputs[0].value
    scales = np.broadcast_to(scale.value, (len(table), 1))
    factors, noise = _fitted(table, levels.value, scales)
    if (typical := np.median(noise)) > _MOST_NOISE:
        return None
    [noisy] = np.nonzero(noise > max(NOISY, _WORSE * typical))
    shared = Int8Table(levels, const(scales), factors=const(factors))
    return with_exact_rows(shared, table, noisy[np.argsort(-noise[noisy])])


def _are_alike(table: Array, weight: Array) -> bool:
    if table.shape != weight.shape:
        return False
    some = slice(None, None, -(-len(table) // _ROWS_AT_ONCE))
    _, noise = _fitted(table[some], weight[some], np.ones((len(table), 1)))
    return bool(np.quantile(noise, 0.9) < _SAME)


def _fitted(table: Array, values: Array, scales: Array) -> tuple[Array, Array]:
    """The factor for each column of ``values * scales`` that comes nearest to ``table``, and the
    share that is then noise of each row's power without its largest value."""
    blocks = [
        slice(at, min(at + _ROWS_AT_ONCE, len(table))) for at in range(0, len(table), _ROWS_AT_ONCE)
    ]
    sums, tiny = np.zeros((2, table.shape[1])), np.finfo(FLOAT).tiny
    for rows in blocks:
        near = values[rows] * scales[rows]
        sums += [np.einsum("rc,rc->c", near, x, dtype=float) for x in (table[rows], near)]
    factors = (sums[0] / np.maximum(sums[1], tiny)).astype(FLOAT)
    errors = (values[rows] * scales[rows] * factors - table[rows] for rows in blocks)
    noise = np.concatenate([np.einsum("rc,rc->r", x, x) for x in errors])
    power = np.einsum("rc,rc->r", table, table) - np.maximum(table.max(1), -table.min(1)) ** 2
    return factors, noise / np.maximum(power, noise + tiny)
