"""Attention for a single query, with the keys across the lanes. It copies no key or value."""

from __future__ import annotations

import math
import operator

import numpy as np

from graphq.ir import FLOAT
from graphq.lowering.jit.math import across, exp
from graphq.lowering.jit.memory import Pointer, lane_mask
from graphq.lowering.jit.values import Index, Value, fma, literal, maximum, minimum, where
from graphq.lowering.kernels.products.heads import Block
from graphq.lowering.kernels.products.matmul import multiply

_KEYS_AHEAD, _LINE_BYTES = 32, 64


def attend_one(block: Block, query: Index, keys: Value, scale: float, blend: Pointer) -> Value:
    """Fills ``blend`` with the weighted values of so many ``keys``, and gives the total weight."""
    k, lanes, depth, row = block.k, block.k.target.lanes, block.depth(0), block.row(0, query)
    counts = {at: depth - at if depth - at < lanes else None for at in range(0, depth, lanes)}
    pieces = {at: (row + at).load(lanes, count) * scale for at, count in counts.items()}

    def products(key: Value) -> Value:
        line, total = block.row(1, key), literal(k, 0, FLOAT, lanes)
        for at, count in counts.items():
            total = fma((line + at).load(lanes, count), pieces[at], total)
        for at in range(0, depth, _LINE_BYTES // line.dtype.itemsize):
            (line + _KEYS_AHEAD * k.size(block.views[1].strides[-2]) + at).prefetch()
            (block.row(2, key) + at).prefetch()
        return total

    scores = k.scratch(FLOAT, block.most_keys + lanes)
    highest = k.variable(literal(k, float(np.finfo(FLOAT).min), FLOAT, lanes))
    with k.loop(0, keys, lanes) as key:
        sums = _sum_of_each([products(minimum(keys - 1, key + i)) for i in range(lanes)])
        if block.mask_pitch is not None:
            sums += (block.row(3, query) + key).load(lanes, keys - key)
        (scores + key).store(sums := where(lane_mask(k, lanes, keys - key), sums, -math.inf))
        highest.set(maximum(highest.get(), sums))
    top, total = across(highest.get(), maximum), k.variable(literal(k, 0, FLOAT, lanes))
    with k.loop(0, keys, lanes) as key:
        (scores + key).store(weights := exp((scores + key).load(lanes) - top))
        total.set(total.get() + weights)
    for span in k.spans(0, block.depth(2), 4 * lanes):
        found = multiply(k, [scores], 1, block.starts[2], block.views[2].strides[-2], keys, span)
        (blend + span.start).store(found.rows()[0])
    return across(total.get(), operator.add)


def _sum_of_each(vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i. There are as many vectors as lanes."""
    while len(vectors) > 1:
        evens, odds = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick(evens, b) + a.pick(odds, b) for a, b in pairs]
    return vectors[0]
