"""How a tensor's values become levels: by fixed scales, or by one for each row or example."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, Array, Encoding, Node, const, ops
from graphq.ir.ops.quantization import SMALLEST_SCALE
from graphq.quant.config import QConfig
from graphq.quant.ranges import WIDE_HEADROOM, finest_step, symmetric_step


@dataclass(frozen=True)
class Quantized:
    """A tensor in levels. ``whole`` gives its values, and ``unscaled`` those over the steps."""

    whole: Node
    unscaled: Node


@dataclass(frozen=True)
class Static:
    """``step`` and ``zero`` are scalars, or hold a value for each channel."""

    encoding: Encoding
    step: Array
    zero: Array

    @classmethod
    def spanning(cls, low: Array, high: Array, config: QConfig) -> Static:
        """The finest steps for a range that holds zero."""
        encoding, symmetric = config.activation_encoding, config.activation_symmetric
        step = finest_step(encoding, -low, high, symmetric)
        zero = encoding.middle if symmetric else np.rint(-low / step) + encoding.low
        return cls.of(encoding, step, zero)

    @classmethod
    def of(cls, encoding: Encoding, step: Array, zero: Array | int) -> Static:
        """With one zero point, if all the channels have the same."""
        zero = np.asarray(zero, encoding.dtype)
        encoding = replace(encoding, sharing="channel" if step.ndim else "tensor")
        same = zero.min() == zero.max()
        return cls(encoding, np.asarray(step, FLOAT), np.asarray(zero.min()) if same else zero)

    @property
    def centre(self) -> Array:
        return np.zeros((), FLOAT)

    @property
    def limits(self) -> tuple[Array, Array]:
        zero = self.zero.astype(FLOAT)
        return (self.encoding.low - zero) * self.step, (self.encoding.high - zero) * self.step

    def widened(self, config: QConfig) -> Static:
        """The same ranges in ``config``'s 16 bits, with headroom."""
        low, high = self.limits
        return Static.spanning(low * WIDE_HEADROOM, high * WIDE_HEADROOM, config)

    def rounded(self, rows: Array) -> Array:
        return np.asarray(np.rint(rows.clip(*self.limits) / self.step) * self.step)

    def apply(self, x: Node, axis: int | None) -> Quantized:
        ones = () if axis is None else (1,) * (x.rank - 1 - axis)
        step, zero = (const(v.reshape(-1, *ones) if v.ndim else v) for v in (self.step, self.zero))
        q = ops.quantize(x, step, zero)
        return Quantized(ops.dequantize(q, step, zero), ops.dequantize(q, np.float32(1), zero))


@dataclass(frozen=True)
class PerRow:
    """Each channel loses its ``centre`` and is divided by its ``step``; then each row is scaled.

    A share of the levels lies ``below`` zero. After an activation, half would go nearly unused.
    """

    encoding: Encoding
    step: Array
    centre: Array
    below: float = 0.5

    @property
    def _zero(self) -> int:
        return self.encoding.low + round(self.below * (self.encoding.steps + 1))

    @property
    def _stretches(self) -> tuple[float, float]:
        """By how much more a negative and a positive value count than with zero in the middle."""
        below, above = self._zero - self.encoding.low - 1, self.encoding.high - self._zero
        return self.encoding.reach / below, self.encoding.reach / above

    def rounded(self, rows: Array) -> Array:
        level = (rows - self.centre) / self.step
        down, up = self._stretches
        reach = np.maximum(level * -down, level * up).max(1, keepdims=True)
        scale = symmetric_step(self.encoding, reach)
        return np.asarray(np.rint(level / scale) * scale * self.step + self.centre)

    def apply(self, x: Node, axis: int | None) -> Quantized:
        level = x - self.centre if self.centre.any() else x
        return self._levels(x, level * (1 / self.step) if self.step.ndim else level)

    def _levels(self, x: Node, level: Node) -> Quantized:
        down, up = self._stretches
        reach = level if down == up else ops.minimum(level * down, level * -up)
        scale, zero = self._scale(reach), const(self._zero, self.encoding.dtype)
        return Quantized(x, ops.dequantize(ops.quantize(level, scale, zero), scale, zero))

    def _scale(self, reach: Node) -> Node:
        return ops.row_scale(reach, bits=self.encoding.bits)


@dataclass(frozen=True)
class OfMap(PerRow):
    """The same for a feature map, with no centre. A position is its row, unless the encoding
    says that each example is scaled as a whole."""

    def apply(self, x: Node, axis: int | None) -> Quantized:
        return self._levels(x, x * (1 / self.step).reshape(-1, *[1] * (x.rank - 2)))

    def _scale(self, reach: Node) -> Node:
        axes = (1,) if self.encoding.sharing == "row" else tuple(range(1, reach.rank))
        largest = ops.reduce_max(ops.absolute(reach), axes=axes)
        return ops.maximum(largest / self.encoding.reach, SMALLEST_SCALE)


Scheme = Static | PerRow
