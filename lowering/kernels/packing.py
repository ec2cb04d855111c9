"""Weights laid out in the order that the tile reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT8, INT32, Array
from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import overflow
from graphq.lowering.kernels.tile import widest_panel
from graphq.lowering.plan.filters import Filter


@dataclass(frozen=True)
class Packed:
    """``weights`` is [group][panel][tap][step][output], in words of one float or four bytes.

    Each group has ``outputs``, padded to ``padded``; ``first`` is what their sums start from.
    The last three fields are for targets that add in 16 bits: the steps that a bundle spans, the
    order of the inputs by [panel][tap], and the weights that were moved out.
    """

    weights: Array
    first: Array
    outputs: int
    padded: int
    panel: int
    taps: int
    steps: int
    bundle: int
    orders: Array | None
    excess: overflow.Excess | None

    @property
    def excess_share(self) -> float:
        return self.excess.weights.size / self.weights.size if self.excess else 0


def first_sums(filter: Filter, data_offset: int) -> Array:
    """What takes the zero point off the data, for each output."""
    if not filter.int8:
        return np.zeros(len(filter.weight), FLOAT)
    grouped = filter.weight.reshape(
        filter.groups, -1, filter.weight.shape[1], math.prod(filter.window)
    )
    zero = data_offset - filter.zero.astype(INT32).reshape(filter.groups, -1)
    return np.asarray(np.einsum("goit,gi->go", grouped, zero, dtype=INT32).reshape(-1))


def with_wide_groups(filter: Filter, lanes: int) -> Filter:
    """Narrow groups joined, with zeros between them, until they fill a vector."""
    outputs, inputs = len(filter.weight) // filter.groups, filter.weight.shape[1]
    joinable = [n for n in range(1, lanes // outputs + 1) if filter.groups % n == 0]
    if (count := max(joinable, default=1)) == 1:
        return filter
    blocks = filter.weight.reshape(-1, count, outputs, inputs, *filter.window)
    wide = np.zeros((len(blocks), count, outputs, count, *blocks.shape[3:]), blocks.dtype)
    for i in range(count):
        wide[:, i, :, i] = blocks[:, i]
    weight = wide.reshape(len(filter.weight), count * inputs, *filter.window)
    return replace(filter, weight=weight, groups=filter.groups // count)


def _panel_vectors(vectors: int, target: Target) -> int:
    widest = widest_panel(target)
    if vectors <= widest + 1:
        return vectors
    uneven = vectors % widest == 1 or (vectors % widest and vectors % (widest - 1) == 0)
    return widest - 1 if uneven and widest > 2 else widest


def packed(filter: Filter, taps: int, target: Target) -> Packed:
    """Each of ``taps`` is a run of data that is contiguous in memory."""
    groups, lanes = filter.groups, target.lanes
    outputs = len(filter.weight) // groups
    padded = outputs + -outputs % lanes
    runs = np.moveaxis(filter.weight, 1, -1).reshape(groups, outputs, taps, -1)
    panel = _panel_vectors(padded // lanes, target) * lanes
    in_pairs = runs.dtype == INT8 and target.pairs
    bundle, reorder = overflow.bundling(runs) if in_pairs else (1, False)
    length = runs.shape[-1] + -runs.shape[-1] % (filter.in_word * bundle)
    values = np.zeros((groups, padded, taps, length), runs.dtype)
    values[:, :outputs, :, : runs.shape[-1]] = runs
    values, orders = overflow.reordered(values, panel, bundle) if reorder else (values, None)
    excess = (
        overflow.moved_out(values.reshape(-1, taps, length), lanes, bundle) if in_pairs else None
    )
    words = values.view(INT32) if filter.int8 else values
    panels = [words[:, at : at + panel].transpose(0, 2, 3, 1) for at in range(0, padded, panel)]
    weights = np.concatenate([part.reshape(groups, -1) for part in panels], 1)
    first = first_sums(filter, target.data_offset).reshape(groups, outputs)
    first = np.pad(first, ((0, 0), (0, padded - outputs)))
    return Packed(
        weights, first, outputs, padded, panel, taps, words.shape[-1], bundle, orders, excess
    )
