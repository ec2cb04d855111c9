"""Made-up pictures, to widen the ranges that one example gives.

Noise has no shapes in it, and excites a vision network's deeper layers far less than a photo does.
Overlapping patches of every size do excite them.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array

_PATCHES = 300
_MOST_COLOURS, _SMALLEST_SIDE = 4, 24


def is_picture(array: Array) -> bool:
    if array.dtype != FLOAT or array.ndim != 4 or not np.isfinite(array).all():
        return False
    return bool(array.shape[1] <= _MOST_COLOURS and min(array.shape[2:]) >= _SMALLEST_SIDE)


def scene(like: Array, seed: int) -> Array:
    """Pictures with the shape, the mean and the spread of ``like``, and inside its range."""
    random = np.random.default_rng(seed)
    sides = np.array(like.shape[2:])
    result = np.zeros_like(like)
    for reach in np.geomspace(1, 0.02, _PATCHES):
        height, width = extent = np.maximum(1, reach * random.random(2) ** 2 * sides).astype(int)
        top, left = random.integers(0, sides - extent + 1)
        colour = 1.1 * random.normal() + 0.5 * random.normal(size=(like.shape[1], 1, 1))
        result[..., top : top + height, left : left + width] = colour.clip(-2.5, 2.5)
    return np.asarray((result * like.std() + like.mean()).clip(like.min(), like.max()))
