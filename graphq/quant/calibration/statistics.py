"""What calibration remembers of one tensor, in constant memory."""

from __future__ import annotations

import copy
import math
import zlib
from collections import Counter

import numpy as np

from graphq.check.inputs import MASK
from graphq.ir import FLOAT, Array
from graphq.quant.config import QConfig
from graphq.quant.observers import fresh

_SAMPLE_VALUES = 2**18
_FEWEST_ROWS, _MOST_ROWS = 256, 2048
_FEWEST_FOR_NIBBLES = 1024  # whose error feedback needs the channels' correlations well measured
_MOST_FINGERPRINTS, _FINGERPRINT_ROWS = 1024, 8


def as_rows(values: Array, axis: int) -> Array:
    """``values`` with one channel in each column."""
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def _octaves(sizes: Array) -> list[int]:
    return list(map(int, np.frexp(sizes[sizes > 0])[1] - 1))


class Statistics:
    """Each channel's extremes and moments, and a uniform sample of whole rows.

    They are exact, so what a model stores is made from their ``Profile`` instead.
    """

    def __init__(self, channels: int, config: QConfig) -> None:
        observer = config.activation_observer
        self.observer = None if observer == "auto" else fresh(observer, config.activation_encoding)
        self._fewest_rows = _FEWEST_FOR_NIBBLES if config.weight_bits == 4 else _FEWEST_ROWS
        self.count = 0
        self.examples = 0  # the different ones, up to a limit
        self.positions = 0  # the most rows in one example
        self.sizes: Counter[int] = Counter()  # examples, by the octave of their largest value
        self.contrasts: Counter[int] = Counter()  # and by that of their widest channel's span
        self.finite = True
        self._peaks = np.zeros((2, 2, channels), FLOAT)  # below and above zero; second and first
        self.sample = np.empty((0, channels), FLOAT)
        self._sums = np.zeros((3, channels))  # of values, squares, and products of neighbours
        self._fingerprints = np.zeros(_MOST_FINGERPRINTS, np.uint32)  # the first ``examples``
        self._keys = np.empty(0)
        self._random = np.random.default_rng(0)

    def observe(self, rows: Array, examples: int = 1, real: Array | None = None) -> None:
        """``rows`` come from so many ``examples``, one after another.

        Those that are not ``real`` are padding: they must fit the range, but count for no more.
        """
        if not rows.size:
            return
        each = rows.reshape(math.gcd(examples, len(rows)), -1, rows.shape[1])
        peaks = np.stack([-each.min(1), each.max(1)])
        if not np.isfinite(peaks).all():
            self.finite = False
            return
        self.positions = max(self.positions, each.shape[1])
        self._keep_peaks(peaks[:, ~self._repeats(each, peaks)])
        largest = peaks.max((0, 2))
        if real is not None and real.any():
            largest = abs(each).max((1, 2), where=real.reshape(len(each), -1, 1), initial=0)
            rows = rows[real]
        self.sizes.update(_octaves(largest))
        self.contrasts.update(_octaves((peaks[0] / 2 + peaks[1] / 2).max(1)))
        self.count += len(rows)
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.einsum("rc,rc->c", rows, rows)
            self._sums += (
                np.einsum("rc->c", rows),
                squares,
                np.einsum("rc,rc->c", rows[1:], rows[:-1]),
            )
        self._keep(self._random.random(len(rows)), rows)
        if self.observer is not None:
            self.observer.observe(rows)

    def merge(self, other: Statistics) -> None:
        self.count += other.count
        self.positions = max(self.positions, other.positions)
        self.sizes += other.sizes
        self.contrasts += other.contrasts
        self.finite &= other.finite
        self._keep_peaks(other._peaks)
        for fingerprint in other._fingerprints[: other.examples]:
            self._is_repeat(fingerprint)
        self._sums += other._sums
        self._keep(other._keys, other.sample)
        if self.observer is not None and other.observer is not None:
            self.observer.merge(other.observer)

    def scaled(self, factors: Array) -> Statistics:
        """The statistics of the tensor with each channel multiplied by a positive factor."""
        result = copy.copy(self)
        result._peaks, result.sample = self._peaks * factors, self.sample * factors
        result._sums = self._sums * factors ** np.array([[1], [2], [2]])
        return result

    def _repeats(self, each: Array, peaks: Array) -> Array:
        """Which examples were seen before. One example given many times is still one."""
        repeats = np.zeros(len(each), bool)
        stride = max(1, each.shape[1] // _FINGERPRINT_ROWS) | 1
        for index, example in enumerate(each):
            if self.examples == _MOST_FINGERPRINTS:
                break
            telling = peaks[:, index].tobytes() + example[::stride].tobytes()
            repeats[index] = self._is_repeat(zlib.crc32(telling))
        return repeats

    def _is_repeat(self, fingerprint: int) -> bool:
        """A new one is remembered."""
        known = fingerprint in self._fingerprints[: self.examples]
        if not known and self.examples < _MOST_FINGERPRINTS:
            self._fingerprints[self.examples] = fingerprint
            self.examples += 1
        return known

    def _keep_peaks(self, peaks: Array) -> None:
        self._peaks = np.sort(np.concatenate([self._peaks, peaks], 1), 1)[:, -2:].copy()

    def _keep(self, keys: Array, rows: Array) -> None:
        """The rows with the smallest random keys are a uniform sample, however they arrive."""
        size = int(np.clip(_SAMPLE_VALUES // rows.shape[1], self._fewest_rows, _MOST_ROWS))
        held = len(self._keys)
        every = np.concatenate([self._keys, keys])
        if len(every) <= size:
            self._keys, self.sample = every, np.concatenate([self.sample, rows])
            return
        kept = np.zeros(len(every), bool)
        kept[np.argpartition(every, size)[:size]] = True
        if held < size:
            self._keys, self.sample = np.resize(self._keys, size), self._padded(size)
        free = np.setdiff1d(np.arange(size), np.flatnonzero(kept[:held]))
        self._keys[free], self.sample[free] = keys[kept[held:]], rows[kept[held:]]

    def _padded(self, size: int) -> Array:
        return np.pad(self.sample, ((0, size - len(self.sample)), (0, 0)))

    @property
    def low(self) -> Array:
        """Each channel's least value, or zero if that is less."""
        return np.asarray(-self._peaks[0, 1])

    @property
    def high(self) -> Array:
        return np.asarray(self._peaks[1, 1])

    @property
    def runners_up(self) -> tuple[Array, Array]:
        """``low`` and ``high`` without the example that set each."""
        return -self._peaks[0, 0].astype(np.float64), self._peaks[1, 0].astype(np.float64)

    @property
    def mean(self) -> Array:
        return np.asarray(self._sums[0] / self.count)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._sums[1] / self.count - self.mean**2, 0))

    @property
    def modes(self) -> Array:
        """Each channel's most common value, or zero where none stands out."""
        ordered = np.sort(self.sample.T)
        reach = max(ordered.shape[1] // 64, 4)
        if ordered.shape[1] <= reach:
            return np.zeros(len(ordered), FLOAT)
        rows = np.arange(ordered.shape[1])
        starts = np.where(np.diff(ordered, prepend=np.nan) != 0, rows, 0)
        runs = (rows - np.maximum.accumulate(starts, 1)) * (ordered != 0)
        commonest = np.take_along_axis(ordered, runs.argmax(1, keepdims=True), 1)[:, 0]
        return np.where(runs.max(1) >= reach, commonest, 0)

    @property
    def correlation(self) -> float:
        """Between a value and its neighbour along the last axis of a feature map."""
        total = self.variance.sum()
        return float((self._sums[2] / self.count - self.mean**2).sum() / total) if total else 0.0

    @property
    def masked(self) -> bool:
        """Whether some values stand for minus infinity, far below all the others."""
        lowest = self.low.min()
        if not self.finite or lowest > min(MASK, -100 * float(self.high.max())):
            return not self.finite
        return not ((self.sample > lowest / 2) & (self.sample < lowest / 100)).any()
