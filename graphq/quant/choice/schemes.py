"""How a tensor's values become 8 bits: by fixed scales, or by one taken from each row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, UINT8, Array, Node, const, ops
from graphq.ir.ops.quantization import SMALLEST_SCALE


@dataclass(frozen=True)
class Quantized:
    """A tensor in 8 bits. ``whole`` gives its values, and ``unscaled`` those over the steps."""

    whole: Node
    unscaled: Node


@dataclass(frozen=True)
class Static:
    """``step`` and ``zero`` are scalars, or hold a value for each channel."""

    step: Array
    zero: Array

    @classmethod
    def spanning(cls, low: Array, high: Array, symmetric: bool = False) -> Static:
        """The finest steps for a range that holds zero."""
        span = np.maximum(-low, high) * (255 / 127) if symmetric else high - low
        step = np.maximum(span / 255, SMALLEST_SCALE)
        zero = np.asarray(128 if symmetric else np.rint(-low / step), UINT8)
        same = zero.min() == zero.max()
        return cls(np.asarray(step, FLOAT), np.asarray(zero.min()) if same else zero)

    @property
    def name(self) -> str:
        return "per channel" if self.step.ndim else "per tensor"

    @property
    def centre(self) -> Array:
        return np.zeros((), FLOAT)

    @property
    def limits(self) -> tuple[Array, Array]:
        zero = self.zero.astype(FLOAT)
        return -zero * self.step, (255 - zero) * self.step

    def rounded(self, rows: Array) -> Array:
        return np.asarray(np.rint(rows.clip(*self.limits) / self.step) * self.step)

    def apply(self, x: Node, axis: int | None) -> Quantized:
        ones = () if axis is None else (1,) * (x.rank - 1 - axis)
        step, zero = (const(v.reshape(-1, *ones) if v.ndim else v) for v in (self.step, self.zero))
        q = ops.quantize(x, step, zero)
        return Quantized(ops.dequantize(q, step, zero), ops.dequantize(q, np.float32(1), zero))


@dataclass(frozen=True)
class PerRow:
    """Each channel loses its ``centre`` and is divided by its ``step``; then each row is scaled."""

    step: Array
    centre: Array

    name = "per row"

    def rounded(self, rows: Array) -> Array:
        level = (rows - self.centre) / self.step
        scale = np.maximum(abs(level).max(1, keepdims=True) / 127, SMALLEST_SCALE)
        return np.asarray(np.rint(level / scale) * scale * self.step + self.centre)

    def apply(self, x: Node, axis: int | None) -> Quantized:
        level = x - self.centre if self.centre.any() else x
        level = level * (1 / self.step) if self.step.ndim else level
        scale, zero = ops.row_scale(level), const(128, UINT8)
        return Quantized(x, ops.dequantize(ops.quantize(level, scale, zero), scale, zero))


Scheme = Static | PerRow
