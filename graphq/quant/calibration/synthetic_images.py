"""Made-up pictures, to widen the ranges that one example gives.

Noise has no shapes in it, and excites a vision network's deeper layers far less than a photo does.
Overlapping patches of every size do excite them.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array

_PATCHES = 300
_UNLIKE = 4  # the whole picture's spread over one channel's
_MOST_COLOURS, _SMALLEST_SIDE = 4, 24


def is_picture(array: Array) -> bool:
    if array.dtype != FLOAT or array.ndim != 4 or not np.isfinite(array).all():
        return False
    return bool(array.shape[1] <= _MOST_COLOURS and min(array.shape[2:]) >= _SMALLEST_SIDE)


def synthetic_image(like: Array, seed: int) -> Array:
    """Pictures with the shape, the mean and the spread of ``like``, and inside its range."""
    random = np.random.default_rng(seed)
    sides = np.array(like.shape[2:])
    result = np.zeros_like(like)
    for reach in np.geomspace(1, 0.02, _PATCHES):
        height, width = extent = np.maximum(1, reach * random.random(2) ** 2 * sides).astype(int)
        top, left = random.integers(0, sides - extent + 1)
        colour = 1.1 * random.normal() + 0.5 * random.normal(size=(like.shape[1], 1, 1))
        result[..., top : top + height, left : left + width] = colour.clip(-2.5, 2.5)
    axes = _alike_axes(like)
    mean, spread, low, high = (
        summary(like, axes, keepdims=True) for summary in (np.mean, np.std, np.min, np.max)
    )
    return np.asarray((result * spread + mean).clip(low, high))


def _alike_axes(like: Array) -> tuple[int, ...]:
    """Colours share a range. Raw bands, such as a height and a temperature, each have their own."""
    spreads = like.std((0, 2, 3))
    unlike = ((spreads > 0) & (spreads * _UNLIKE < like.std())).any()
    return (0, 2, 3) if unlike else (0, 1, 2, 3)
