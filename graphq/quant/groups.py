"""Weights of 4 bits: which layers take them, and the scale of each group of inputs."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from graphq.ir import FLOAT, INT8, Array, Node, ops
from graphq.ir.encoding import GROUP, LARGEST_MULTIPLIER, NIBBLE
from graphq.ir.ops.nibbles import in_groups
from graphq.quant.ranges import symmetric_step

_EXTREME_LEVELS = (-8, -8.7, -9.5, -7.4, 7, 7.7)
"""Where a group's largest weight may land. Beyond the last level it is clipped, for finer steps."""
_VALUES_AT_ONCE = 2**16


def why_not_nibbles(layer: Node, tables: Collection[Node]) -> str:
    """Why ``layer`` keeps 8 bits where 4 are asked for; or nothing. ``tables`` are embeddings."""
    if layer.op is not ops.linear:
        return "only linear layers take 4 bits"
    weight = layer.inputs[1]
    if weight.shape[1] < GROUP:  # type: ignore[operator]
        return f"4 bits need at least {GROUP} inputs"
    alike = (x.value for x in tables if weight.is_const and x.shape == weight.shape)
    if any(np.array_equal(table, weight.value) for table in alike):
        return "it keeps the 8 bits of the embedding that it is tied to"
    return ""


def output_scales(largest: Array) -> Array:
    """With these, the ``largest`` weight is the lowest level times the largest multiplier."""
    step = symmetric_step(NIBBLE, largest) * NIBBLE.reach / NIBBLE.largest
    return np.asarray(step / LARGEST_MULTIPLIER, FLOAT)


def multipliers(exact: Array, power: Array) -> Array:
    """For each group of the matrix ``exact``, the one that leaves least noise.

    ``power`` is that of each input. A negative multiplier puts the spare level above zero.
    """
    power = in_groups((power / (power.max() or 1)).astype(FLOAT)[None])[0].T[:, None]
    parts = np.array_split(exact, min(len(exact), -(-exact.size // _VALUES_AT_ONCE)))
    return np.concatenate([_best(in_groups(x).transpose(2, 0, 1).copy(), power) for x in parts])


def _best(values: Array, power: Array) -> Array:
    """``values`` is (place in the group, outputs, groups)."""
    low, high = values.min(0), values.max(0)
    wanted = np.where(high > -low, high, low) / np.array(_EXTREME_LEVELS, FLOAT)[:, None, None]
    tried = np.copysign(np.rint(abs(wanted)).clip(1, LARGEST_MULTIPLIER), wanted)

    def noise(step: Array) -> Array:
        error = np.rint(values / step).clip(NIBBLE.low, NIBBLE.high) * step - values
        return np.asarray((error * error * power).sum(0))

    best = np.argmin([noise(step) for step in tried], 0)
    return np.asarray(np.take_along_axis(tried, best[None], 0)[0], INT8)
