"""Choosing each tensor's scales, by the noise that they would leave in its readers' results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, Array, Node, ops
from graphq.quant.config import QConfig
from graphq.quant.observers import checked_range
from graphq.quant.placement import Site, is_imported
from graphq.quant.schemes import PerRow, Scheme, Static
from graphq.quant.statistics import Statistics
from graphq.quant.weights import grouped

FEW_EXAMPLES = 8
_OUTPUTS_SAMPLED = 128
_PRIOR_ROWS = 16
_GOOD_ENOUGH = 10 ** (-38 / 10)
_NORMS = (ops.layer_norm, ops.rms_norm)


@dataclass(frozen=True)
class _Reader:
    """Of a weight op, by (group, output, input): its largest weight, and its sum of squares."""

    largest: Array
    power: Array
    taps: int
    axes: tuple[int, ...]

    @classmethod
    def of(cls, layer: Node, config: QConfig) -> _Reader:
        weight = grouped(layer)
        weight = weight[:, :: max(1, weight.shape[1] // _OUTPUTS_SAMPLED)]
        axes = (2,) if config.weight_granularity == "channel" else (0, 1, 2)
        power = np.einsum("goit,goit->gi", weight, weight, dtype=np.float64).ravel()
        return cls(abs(weight).max(3), power, weight.shape[3], axes)

    def weight_noise(self, step: Array, variance: Array) -> float:
        """What rounding adds once ``step`` is folded into the weights."""
        groups, outputs, _ = self.largest.shape
        step = np.broadcast_to(step / step.max(), variance.shape).reshape(groups, 1, -1)
        scale = (self.largest * step).max(self.axes, keepdims=True).astype(np.float64) / 127
        inputs = (variance.reshape(step.shape) / step**2).sum(2, keepdims=True)
        return (
            float(np.broadcast_to(scale**2 * inputs, (groups, outputs, 1)).sum()) * self.taps / 12
        )


class _Judge:
    """Estimates a scheme's noise as a share of the signal, summed over the site's readers."""

    def __init__(self, site: Site, statistics: Statistics) -> None:
        self.sample = statistics.sample
        self.readers = [_Reader.of(layer, site.config) for layer in site.layers]
        self.direct = bool(site.others or site.returned)
        # A channel that was quiet in a few rows may not be so in the next.
        trust = statistics.count / (statistics.count + _PRIOR_ROWS)
        typical = float(np.mean(statistics.variance + (1 - trust) * statistics.mean**2)) or 1.0
        self.variance = trust * statistics.variance + max(1 - trust, 1e-3) * typical
        self.centre = (trust * statistics.mean).astype(FLOAT)
        gains = [reader.power for reader in self.readers] + [
            np.ones_like(self.variance)
        ] * self.direct
        self.signals = [float(gain @ self.variance) or 1.0 for gain in gains]
        gain = sum(gain / signal for gain, signal in zip(gains, self.signals, strict=True))
        self.gain: Array = np.asarray(gain + 1e-3 * (np.mean(gain) or 1.0))

    def __call__(self, scheme: Scheme) -> float:
        error = (scheme.rounded(self.sample) - self.sample).var(0, dtype=np.float64)
        return float(self.gain @ error) + sum(
            reader.weight_noise(scheme.step, self.variance) / signal
            for reader, signal in zip(self.readers, self.signals, strict=False)
        )


def choose_scheme(site: Site, statistics: Statistics, examples: int) -> Scheme:
    """The best scheme that the site's settings allow, after ``examples`` calibration examples."""
    config = site.config
    wanted = config.activation_granularity
    low, high = _ranges(statistics, examples)
    # Channel scales are folded into the weights, which imported weights do not allow.
    fixed = any(is_imported(layer.inputs[1]) for layer in site.layers)
    if wanted == "tensor" or site.axis is None or fixed:
        return Static.spanning(low.min(), high.max(), config.activation_symmetric)
    judge = _Judge(site, statistics)
    by_row = wanted != "channel" and not judge.direct
    by_row &= all(layer.op is ops.linear for layer in site.layers)
    if wanted == "auto":  # whoever picks an observer wants the ranges that it gives
        by_row &= statistics.observer is None
    if by_row and (wanted == "row" or examples < FEW_EXAMPLES or site.tensor.op in _NORMS):
        return min(_row_schemes(judge), key=judge)
    static = min(_channel_schemes(low, high, config.activation_symmetric), key=judge)
    if by_row and (noise := judge(static)) > _GOOD_ENOUGH:
        row = min(_row_schemes(judge), key=judge)
        return row if judge(row) < noise / 1.5 else static
    return static


def equalizing_factors(site: Site, statistics: Statistics, examples: int) -> Array:
    """What to multiply each channel by, so that one scale suits them all."""
    low, high = _ranges(statistics, examples)
    share = np.maximum(low / (low.min() or -1), high / (high.max() or 1)).clip(1 / 64, 1)

    def scheme(own: float) -> Static:
        symmetric = site.config.activation_symmetric
        whole = Static.spanning(low.min(), high.max(), symmetric)
        return Static((whole.step * share**own).astype(FLOAT), whole.zero)

    step = min(map(scheme, (0, 0.25, 0.5, 0.75)), key=_Judge(site, statistics)).step
    return np.asarray(step.max() / step)


def _ranges(statistics: Statistics, examples: int) -> tuple[Array, Array]:
    """Each channel's range, with room for what calibration has not seen."""
    low, high = statistics.low.astype(np.float64), statistics.high.astype(np.float64)
    if not (low.any() or high.any()):
        return low, high + 1  # nothing ever fired, so there is nothing to go by
    if statistics.observer is not None:
        least, most = checked_range(statistics.observer)
        low = np.where(low == low.min(), least, np.maximum(low, least))
        return low, np.where(high == high.max(), most, np.minimum(high, most))
    room = 1 + 1 / math.sqrt(examples) if examples < FEW_EXAMPLES else 1
    return low * room, high * room


def _channel_schemes(low: Array, high: Array, symmetric: bool) -> Iterator[Static]:
    """From each channel's own range to ranges that are nearly the widest one's."""

    def blend(reach: Array, own: float) -> Array:
        widest = reach.max()
        return np.asarray(np.maximum(reach, widest / 64) ** own * widest ** (1 - own))

    for own in (0.25, 0.5, 0.75):
        yield Static.spanning(-blend(-low, own), blend(high, own), symmetric)


def _row_schemes(judge: _Judge) -> Iterator[PerRow]:
    """From leaving the unevenness of the channels in the rows to moving it into the weights."""
    spread, weight = np.sqrt(judge.variance), np.sqrt(judge.gain)
    for moved in (0.35, 0.5, 0.65, 0.8):
        step = spread**moved / weight ** (1 - moved)
        yield PerRow((step / step.max()).astype(FLOAT), judge.centre)
