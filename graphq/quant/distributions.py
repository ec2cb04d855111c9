"""What a layer's note tells of the values that calibration saw."""

from __future__ import annotations

import numpy as np

from graphq.ir import Array
from graphq.quant.notes import Histogram
from graphq.quant.schemes import Scheme, Static
from graphq.quant.statistics import Statistics

_BINS = 48


def distribution(scheme: Scheme, seen: Statistics) -> tuple[float, Histogram | None]:
    """The share of the values ``seen`` that ``scheme`` clips, and their histogram."""
    sample = seen.sample
    least, most = float(sample.min()), float(sample.max())
    clipped, kept = 0.0, (least, most)
    if isinstance(scheme, Static):
        low, high = scheme.limits
        outside = (sample < low - scheme.step / 2) | (sample > high + scheme.step / 2)
        clipped, kept = float(outside.mean()), (float(low.min()), float(high.max()))
    edges = min(least, kept[0], 0), max(most, kept[1], 0)
    counts, bounds = np.histogram(sample.astype(np.float64), _BINS, edges)
    return clipped, Histogram((float(bounds[0]), float(bounds[-1])), tuple(counts.tolist()), kept)


def output_range(extremes: Array | None, seen: Statistics) -> Array | None:
    """The range to note for each output channel of a layer whose input was ``seen``."""
    return extremes
