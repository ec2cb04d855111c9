"""How far one float answer is from another, where only rounding should part them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphq.ir import Array

TOLERANCE = 1e-3
"""Reordered float32 sums differ by far less, and a wrong op or rule by more."""

_HUGE = 1e30
_CHUNK = 2**20


def distance(expected: Sequence[Array], found: Sequence[Array], flips: float = 0) -> float:
    """The typical error of a value as a share of its size, in the output that is furthest off.

    Each value is judged against itself or the usual one, so that boxes do not hide the scores
    beside them, nor a mask the logits. The worst share ``flips`` of the values is left out.
    """
    if [x.shape for x in expected] != [x.shape for x in found]:
        return math.inf
    return max((_distance(a, b, flips) for a, b in zip(expected, found, strict=True)), default=0)


def _distance(expected: Array, found: Array, flips: float) -> float:
    a, b = expected.ravel(), found.ravel()
    if not a.size:
        return 0
    usual = _usual(a[:: a.size // _CHUNK | 1]) if a.dtype.kind in "fc" else 0
    total = 0.0
    for start in range(0, a.size, _CHUNK):
        errors = _errors(a[start : start + _CHUNK], b[start : start + _CHUNK], usual)
        if kept := -int(flips * errors.size):
            errors = np.partition(errors, kept)[:kept]
        total += float(errors @ errors)
    return math.sqrt(total / a.size)


def _usual(values: Array) -> float:
    sizes = abs(values[values != 0]).astype(np.float64)
    if not (sizes := sizes[sizes < _HUGE]).size:
        return 1e-3  # an answer of zeros has no size of its own
    # Probabilities have a tiny median. The mean of a mask's values is cut down to stay out of it.
    median = float(np.median(sizes))
    return max(median, 0.01 * float(np.minimum(sizes, max(100 * median, 1)).mean()))


def _errors(a: Array, b: Array, usual: float) -> Array:
    if a.dtype.kind not in "fc":
        return np.asarray(a != b, np.float64)
    with np.errstate(all="ignore"):
        # float64's lowest value and float32's are the same mask.
        a, b = (x if x.dtype.kind == "c" else x.clip(-_HUGE, _HUGE) for x in (a, b))
        errors = np.nan_to_num(abs(a - b) / (abs(a) + usual), nan=1).clip(0, 1)
    return np.where(np.isnan(a), 0, errors).astype(np.float64)
