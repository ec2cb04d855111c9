"""Observers watch a tensor's values and say which range of them to keep."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, Self, runtime_checkable

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import ACTIVATION, Array, Encoding

__all__ = ["KL", "MSE", "MinMax", "Observer", "Percentile"]

_BINS = 4096


@runtime_checkable
class Observer(Protocol):
    """What ``QConfig`` takes as an observer. Each tensor is watched by its own copy."""

    def observe(self, values: Array) -> None:
        """Take in some finite float32 values, of any shape, without keeping or changing them."""

    def merge(self, other: Self) -> None:
        """Take in everything that ``other`` has observed."""

    def range(self) -> tuple[float, float]:
        """The lowest and the highest value to represent."""


class MinMax:
    """Keeps every value seen."""

    def __init__(self) -> None:
        self._low, self._high = math.inf, -math.inf

    def observe(self, values: Array) -> None:
        self._low = float(values.min(initial=self._low))
        self._high = float(values.max(initial=self._high))

    def merge(self, other: Self) -> None:
        self._low, self._high = min(self._low, other._low), max(self._high, other._high)

    def range(self) -> tuple[float, float]:
        return self._low, self._high


class _Binned(MinMax):
    """Counts values in bins around zero whose width is a power of two.

    Bins then only ever join, so the counts do not depend on how the data was ordered or split.
    """

    _encoding = ACTIVATION  # ``fresh`` sets that of the tensor

    def __init__(self) -> None:
        super().__init__()
        self._exponent = -100  # the bins span +-2**exponent
        self._counts = np.zeros(_BINS, np.int64)
        self._zeros = 0

    def observe(self, values: Array) -> None:
        super().observe(values)
        if largest := max(-self._low, self._high, 0):
            self._widen(max(self._exponent, math.frexp(largest)[1]))
        others = values[values != 0]
        self._zeros += values.size - others.size
        bins = np.floor(others / np.float32(self._width)).astype(np.intp) + _BINS // 2
        self._counts += np.bincount(bins, minlength=_BINS)

    def merge(self, other: Self) -> None:
        super().merge(other)
        other = copy.copy(other)
        exponent = max(self._exponent, other._exponent)
        self._widen(exponent)
        other._widen(exponent)
        self._counts += other._counts
        self._zeros += other._zeros

    @property
    def _width(self) -> float:
        return math.ldexp(2 / _BINS, self._exponent)

    @property
    def _edges(self) -> Array:
        return np.arange(-_BINS // 2, _BINS // 2 + 1) * self._width

    def _widen(self, exponent: int) -> None:
        if shift := min(exponent - self._exponent, _BINS.bit_length()):
            bins = (np.arange(-_BINS // 2, _BINS // 2) >> shift) + _BINS // 2
            self._counts = np.bincount(bins, self._counts, _BINS).astype(np.int64)
            self._exponent = exponent

    def _search(self, cost: Callable[[Array, Array, float, float], float]) -> tuple[float, float]:
        """The range, shrunk one end at a time, of least ``cost(centres, counts, low, high)``."""
        low, high = min(self._low, 0), max(self._high, 0)
        if low == high:
            return low, high
        filled = self._counts > 0
        centres, counts = (self._edges[:-1] + self._width / 2)[filled], self._counts[filled]
        shares = np.geomspace(1, 1 / 16, 33).tolist()
        if high:
            high *= min(shares, key=lambda share: cost(centres, counts, low, high * share))
        if low:
            low *= min(shares, key=lambda share: cost(centres, counts, low * share, high))
        return low, high


class Percentile(_Binned):
    """Clips ``100 - percent`` percent of the values at each end."""

    def __init__(self, percent: float = 99.999) -> None:
        if not 50 < percent <= 100:
            raise GraphqError(f"Percentile takes a percent above 50 and up to 100, not {percent}.")
        super().__init__()
        self._percent = percent

    def range(self) -> tuple[float, float]:
        counts = self._counts.copy()
        counts[_BINS // 2] += self._zeros
        tail = counts.sum() * (100 - self._percent) / 100
        below, above = (np.searchsorted(c.cumsum(), tail, "right") for c in (counts, counts[::-1]))
        return max(self._edges[below], self._low), min(self._edges[-1 - above], self._high)


class MSE(_Binned):
    """Keeps the range with the least squared error of rounding and clipping together."""

    def range(self) -> tuple[float, float]:
        steps = self._encoding.steps

        def error(centres: Array, counts: Array, low: float, high: float) -> float:
            outside = np.maximum(abs(centres - centres.clip(low, high)) - self._width / 2, 0)
            return float(counts @ (outside**2 + ((high - low) / steps) ** 2 / 12))

        return self._search(error)


class KL(_Binned):
    """Keeps the range whose quantized distribution diverges least from the real one."""

    def range(self) -> tuple[float, float]:
        steps = self._encoding.steps

        def divergence(centres: Array, counts: Array, low: float, high: float) -> float:
            inside = (centres >= low - self._width) & (centres <= high + self._width)
            if inside.sum() < min(len(centres), steps):
                return math.inf
            # A spike, as of a constant channel, would outweigh the whole distribution's shape.
            around = np.pad(counts, 1, mode="reflect")
            counts = np.minimum(counts, 2 * np.maximum(around[:-2], around[2:]))
            kept, positions = counts[inside], centres[inside]
            real = kept.astype(np.float64)
            real[0] += counts[centres < positions[0]].sum()
            real[-1] += counts[centres > positions[-1]].sum()
            levels = np.rint((positions.clip(low, high) - low) / (high - low) * steps).astype(int)
            spread = np.bincount(levels, kept)[levels] / np.bincount(levels)[levels]
            real, spread = real / real.sum(), spread / spread.sum()
            return float(real @ np.log(real / spread))

        return self._search(divergence)


BY_NAME: dict[str, Callable[[], Observer]] = {
    "minmax": MinMax,
    "percentile": Percentile,
    "mse": MSE,
    "kl": KL,
}


def fresh(observer: str | Observer, encoding: Encoding) -> Observer:
    """An observer for one tensor, from its name or from the user's own."""
    result = BY_NAME[observer]() if isinstance(observer, str) else copy.deepcopy(observer)
    if isinstance(result, _Binned):
        result._encoding = replace(encoding, narrow=False)
    return result


def checked_range(observer: Observer) -> tuple[float, float]:
    """The observer's range, stretched to hold zero, which padding and ReLU need exactly."""
    answer = observer.range()
    if np.shape(answer) != (2,) or not np.isfinite(answer).all() or answer[0] > answer[1]:
        raise GraphqError(
            f"{type(observer).__name__}.range() gave {answer!r}; it must give two finite numbers, "
            "the lower one first."
        )
    return min(float(answer[0]), 0), max(float(answer[1]), 0)
