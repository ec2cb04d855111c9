"""Signal-to-noise ratios: how near a quantized answer is to the float one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graphq.check.inputs import MASK
from graphq.ir import Array

_HUGE = 1e30
_EXACT_DB = 140.0  # float32's own precision


class Powers(NamedTuple):
    signal: float = 0
    noise: float = 0


def powers(exact: Array, near: Array) -> Powers:
    """Of a float tensor, leaving out masked values. One that ``near`` lacks is all noise."""
    if exact.dtype.kind != "f" or exact.shape != near.shape:
        return Powers()
    with np.errstate(invalid="ignore", over="ignore"):
        error = exact - near
        found = Powers(float(np.vdot(exact, exact)), float(np.vdot(error, error)))
        if np.isfinite(found).all() and not exact.min(initial=0) < MASK:
            return found
        real = (abs(exact) < _HUGE) & ~_masked(exact)
        error = np.where(np.isfinite(error), error, exact)[real].astype(np.float64)
    return Powers(float(np.square(exact[real], dtype=np.float64).sum()), float(error @ error))


def _masked(values: Array) -> Array:
    """A mask's values are all much the same, and far below the others."""
    lowest = values.min(initial=0, where=abs(values) < _HUGE)
    masked: Array = values < min(MASK, 0.95 * lowest)
    others = abs(values).max(initial=0, where=~masked & (abs(values) < _HUGE))
    return masked if 0 < others < -lowest / 20 else np.zeros_like(masked)


def pooled(parts: Iterable[Powers]) -> float | None:
    """In dB, or None where there is no signal."""
    signal, noise = map(sum, zip(Powers(), *parts, strict=True))
    if not signal:
        return None
    return min(10 * math.log10(signal / noise), _EXACT_DB) if noise else _EXACT_DB


def decibels(exact: Sequence[Array], near: Sequence[Array]) -> float | None:
    return pooled(powers(a, b) for a, b in zip(exact, near, strict=True))


def spread(examples: Sequence[Sequence[Powers]]) -> float:
    """The standard deviation of the examples' figures, for the output where it is largest."""
    return max((float(np.std(_each(x) or 0)) for x in zip(*examples, strict=False)), default=0)


def _each(output: Sequence[Powers]) -> list[float]:
    return [ratio for part in output if (ratio := pooled([part])) is not None]


def typical_and_worst(examples: Sequence[Sequence[Powers]]) -> tuple[float, float] | None:
    """Over the examples, for the output that does worst.

    The typical figure is the lower of the median example's and that of all examples together: the
    first alone would hide rare large errors, and the second the quiet examples.
    """
    typical, worst = [], []
    for output in zip(*examples, strict=False):
        each = _each(output)
        if (together := pooled(output)) is not None:
            typical.append(min(together, statistics.median(each)))
            worst.append(min(together, *each))
    return (min(typical), min(worst)) if typical else None
