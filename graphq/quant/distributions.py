"""What a layer's note tells of the values that calibration saw."""

from __future__ import annotations

import numpy as np

from graphq.ir import Array
from graphq.notes import Histogram
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import Scheme, Static

_BINS = 48
_FEWEST_IN_BIN, _POOLED_BINS = 8, 8


def distribution(scheme: Scheme, seen: Statistics) -> tuple[float, Histogram | None]:
    """The share of the values ``seen`` that ``scheme`` clips, and their histogram."""
    sample, profile = seen.sample, Profile.of(seen)
    least, most = float(profile.low.min()), float(profile.high.max())
    clipped, kept = 0.0, (least, most)
    if isinstance(scheme, Static):
        low, high = scheme.limits
        outside = (sample < low - scheme.step / 2) | (sample > high + scheme.step / 2)
        clipped, kept = float(outside.mean()), (float(low.min()), float(high.max()))
    if not profile.has_histogram:
        return clipped, None
    edges = min(least, kept[0]), max(most, kept[1])
    counts, bounds = np.histogram(sample.astype(np.float64), _BINS, edges)
    return clipped, Histogram((float(bounds[0]), float(bounds[-1])), _smoothed(counts), kept)


def _smoothed(counts: Array) -> tuple[int, ...]:
    """Nearly empty bins share their counts with their neighbours, so that none places a value."""
    groups = counts.reshape(-1, _POOLED_BINS)
    sparse = groups < _FEWEST_IN_BIN
    shared = np.ceil((groups * sparse).sum(1, keepdims=True) / _POOLED_BINS).astype(int)
    return tuple(np.where(sparse, shared, groups).ravel().tolist())


def output_range(extremes: Array | None, seen: Statistics) -> Array | None:
    """The range to note for each output channel of a layer whose input was ``seen``."""
    return None if extremes is None else Profile.of(seen).of_results(extremes)
