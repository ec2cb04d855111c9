"""Weights laid out in the order that the tile reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT8, INT32, UINT8, Array
from graphq.lowering.jit.targets import DOT_DEPTH, Target
from graphq.lowering.kernels.tile import widest_panel
from graphq.lowering.plan.filters import Filter

_LARGEST_PAIR = 128
"""255 times this still fits in 16 bits."""


@dataclass(frozen=True)
class Excess:
    """Weights moved out of pairs that would overflow 16 bits.

    An entry serves one vector of outputs, and has at most one step's weights for each lane.
    ``places`` holds its tap and the offset of a vector of data; ``picks`` says which word of that
    each lane takes. A vector's entries run from its place in ``starts`` to the next.
    """

    starts: Array
    places: Array
    picks: Array
    weights: Array


@dataclass(frozen=True)
class Packed:
    """``weights`` is [group][panel][tap][step][output], in words of one float or four bytes.

    Each group has ``outputs``, padded to ``padded``; ``first`` is what their sums start from.
    """

    weights: Array
    first: Array
    outputs: int
    padded: int
    panel: int
    taps: int
    steps: int
    excess: Excess | None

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
    length = runs.shape[-1] + -runs.shape[-1] % filter.in_word
    values = np.zeros((groups, padded, taps, length), runs.dtype)
    values[:, :outputs, :, : runs.shape[-1]] = runs
    excess = _moved_out(values, lanes) if values.dtype == INT8 and target.permute else None
    words = values.view(INT32) if filter.int8 else values
    panel = _panel_vectors(padded // lanes, target) * lanes
    panels = [words[:, at : at + panel].transpose(0, 2, 3, 1) for at in range(0, padded, panel)]
    weights = np.concatenate([part.reshape(groups, -1) for part in panels], 1)
    first = first_sums(filter, target.data_offset).reshape(groups, outputs)
    first = np.pad(first, ((0, 0), (0, padded - outputs)))
    return Packed(weights, first, outputs, padded, panel, taps, words.shape[-1], excess)


def _moved_out(values: Array, lanes: int) -> Excess | None:
    """Zeroes the second weight of each pair that is too large, and gives those weights."""
    pairs = values.reshape(-1, values.shape[2], values.shape[3] // 2, 2)
    large = np.abs(np.add(pairs[..., 0], pairs[..., 1], dtype=np.int16)) > _LARGEST_PAIR
    if not large.any():
        return None
    moved = np.zeros_like(pairs)
    np.multiply(pairs[..., 1], large, out=moved[..., 1])
    pairs -= moved
    words = moved.reshape(*pairs.shape[:2], -1).view(INT32)
    output, tap, step = np.nonzero(words)
    sizes = (len(words), words.shape[1], -(-words.shape[2] // lanes))
    window = np.ravel_multi_index((output, tap, step // lanes), sizes)
    turn = np.arange(len(window)) - np.searchsorted(window, window)
    keys = np.ravel_multi_index((output // lanes, tap, step // lanes, turn), (*sizes, lanes))
    keys, entry = np.unique(keys, return_inverse=True)
    vector, entry_tap, entry_window, _ = np.unravel_index(keys, (*sizes, lanes))
    picks, weights = np.zeros((len(keys), lanes), UINT8), np.zeros((len(keys), lanes), INT32)
    picks[entry, output % lanes] = step % lanes
    weights[entry, output % lanes] = words[output, tap, step]
    starts = np.searchsorted(vector, np.arange(len(words) // lanes + 1))
    places = np.stack([entry_tap, entry_window * lanes * DOT_DEPTH], 1).astype(INT32)
    return Excess(starts, places, picks, weights)
