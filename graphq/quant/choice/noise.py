"""Estimating the noise that a way of quantizing a tensor leaves in its readers' results."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, Array, Encoding, Node
from graphq.quant.calibration.padding import has_zero_rows
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import PerRow, Static
from graphq.quant.config import QConfig
from graphq.quant.placement import Site
from graphq.quant.weights import grouped

_OUTPUTS_SAMPLED = 24
_ROWS_SAMPLED = 128
_PRIOR_ROWS = 16

# Rounding errors cancel one another further on. Clipped values come in clumps, and do not.
_CLIPPING_WEIGHT = 16


@dataclass(frozen=True)
class _Reader:
    """Of a weight op: each input's power, and the largest weight by (group, output, input).

    Only the outputs with the largest weights and a sample of the rest are kept, each with the
    number of outputs that it ``stands_for``.
    """

    largest: Array
    stands_for: Array
    power: Array
    taps: int
    encoding: Encoding

    @classmethod
    def of(cls, layer: Node, config: QConfig) -> _Reader:
        weight = grouped(layer)
        ranked = np.argsort(np.minimum(weight.min((0, 2, 3)), -weight.max((0, 2, 3))))
        stride = max(1, len(ranked) // _OUTPUTS_SAMPLED)
        top, rest = ranked[:_OUTPUTS_SAMPLED], ranked[_OUTPUTS_SAMPLED::stride]
        stands_for = np.repeat([1, stride], [len(top), len(rest)])
        power = np.einsum("goit,goit->gi", weight, weight).ravel().astype(np.float64)
        largest = abs(weight[:, [*top, *rest]]).max(3)
        return cls(largest, stands_for, power, weight.shape[3], config.weight_encoding)

    def weight_noise(self, step: Array, variance: Array) -> float:
        """What rounding adds once ``step`` is folded into the weights."""
        step = np.broadcast_to(step / step.max(), variance.shape).reshape(len(self.largest), 1, -1)
        axes = (0, 1, 2) if self.encoding.sharing == "tensor" else (2,)
        reach = (self.largest * step).max(axes, keepdims=True).astype(np.float64)
        scale = reach / self.encoding.reach
        inputs = (variance.reshape(step.shape) / step**2).sum(2, keepdims=True)
        total = (scale**2 * inputs * self.stands_for[:, None]).sum()
        return float(total) * self.taps / 12


class Noise:
    """Each figure is a share of the signal's power, summed over the site's readers.

    ``gain`` is what an error of one in each channel adds to it.
    """

    def __init__(self, site: Site, statistics: Statistics) -> None:
        self._statistics = statistics
        self.profile = profile = Profile.of(statistics)
        self._readers = [_Reader.of(layer, site.config) for layer in site.layers]
        # A channel that was quiet in a few rows may not be so in the next.
        trust = statistics.count / (statistics.count + _PRIOR_ROWS)
        typical = float(np.mean(profile.variance + (1 - trust) * profile.mean**2)) or 1.0
        self.variance = trust * profile.variance + max(1 - trust, 1e-3) * typical
        self.centre = (trust * profile.mean * (not has_zero_rows(site))).astype(FLOAT)
        gains = [reader.power for reader in self._readers]
        if site.others or site.returned:
            gains.append(np.ones_like(self.variance))
        self._signals = [float(gain @ self.variance) or 1.0 for gain in gains]
        gain = sum(gain / signal for gain, signal in zip(gains, self._signals, strict=True))
        self.gain: Array = np.asarray(gain + 1e-3 * (np.mean(gain) or 1.0))
        # Until the sample is full, its first rows are all from the first examples.
        self._rows = statistics.sample[:: max(1, len(statistics.sample) // _ROWS_SAMPLED)]
        self._active = np.maximum((statistics.sample != 0).mean(0), 0.01)  # zero is exact

    def of_weights(self, step: Array) -> float:
        pairs = zip(self._readers, self._signals, strict=False)
        return sum(reader.weight_noise(step, self.variance) / signal for reader, signal in pairs)

    def of_static(self, scheme: Static) -> float:
        rounding = self.gain @ (self._active * scheme.step.astype(np.float64) ** 2) / 12
        return float(rounding) + self.of_weights(scheme.step)

    def of_rows(self, scheme: PerRow) -> float:
        rows = self._rows
        rounding = self.gain @ np.square(scheme.rounded(rows) - rows, dtype=np.float64).mean(0)
        return float(rounding) + self.of_weights(scheme.step)

    def usual_peak(self, scheme: PerRow) -> float:
        """The median row's largest value over the steps, to a quarter of an octave."""
        peak = np.median(abs((self._rows - scheme.centre) / scheme.step).max(1))
        return float(2 ** (np.rint(4 * np.log2(peak)) / 4)) if peak else 0

    def in_typical_row(self, scheme: Static) -> float:
        """By medians over the rows, so that a few huge ones do not hide the noise in the rest."""
        rows = self._rows
        noise = np.square(scheme.rounded(rows) - rows, dtype=np.float64) @ self.gain
        signal = np.square(rows - np.median(rows, 0), dtype=np.float64) @ self.gain
        return float(np.median(noise) / (np.median(signal) or 1))

    def of_clipping(self, low: Array, high: Array) -> float:
        """What cutting the most extreme values seen down to these limits costs."""
        seen = self._statistics
        excess = np.maximum(seen.high - high, 0) ** 2 + np.maximum(low - seen.low, 0) ** 2
        return float(self.gain @ excess) * _CLIPPING_WEIGHT / seen.count
