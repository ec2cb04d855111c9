"""How a tensor is held in integers: its levels, and what shares a scale."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from graphq.ir.node import Array, Node

Sharing: TypeAlias = Literal["tensor", "channel", "row", "example", "group"]


@dataclass(frozen=True)
class Encoding:
    """A value is ``(level - zero) * scale``.

    One scale serves the whole ``tensor``, each ``channel``, or each ``row`` or ``example`` as found
    at run time, or each ``group`` of one output's weights. A ``narrow`` encoding leaves out its
    lowest level, to reach as far down as up.
    """

    bits: int = 8
    signed: bool = False
    sharing: Sharing = "tensor"
    narrow: bool = False

    @classmethod
    def of_dtype(cls, dtype: np.dtype[Any]) -> Encoding:
        return cls(8 * dtype.itemsize, dtype.kind == "i")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{'i' if self.signed else 'u'}{-(-self.bits // 8)}")

    @property
    def is_wide(self) -> bool:
        """Whether a level takes more than a byte."""
        return self.bits > 8

    @property
    def reach(self) -> int:
        """The steps that there are on both sides of the middle."""
        return (1 << self.bits - 1) - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric range."""
        return 0 if self.signed else self.reach + 1

    @property
    def low(self) -> int:
        return self.middle - self.reach - (0 if self.narrow else 1)

    @property
    def high(self) -> int:
        return self.middle + self.reach

    @property
    def steps(self) -> int:
        return self.high - self.low

    @property
    def largest(self) -> int:
        """The greatest magnitude of a level."""
        return max(-self.low, self.high)

    def levels(self, x: Array, scale: Array, zero: Array) -> Array:
        """The nearest ones, with ties to even, still as floats."""
        return np.asarray(np.clip(np.rint(x / scale) + zero, self.low, self.high))


ACTIVATION = Encoding()
WEIGHT = Encoding(signed=True, sharing="channel", narrow=True)
NIBBLE = Encoding(4, signed=True, sharing="group")
GROUP = 32
"""The neighbouring inputs whose 4-bit weights share a scale."""
LARGEST_MULTIPLIER = WEIGHT.largest // NIBBLE.largest
"""A group's scale is its output's times a whole number, of either sign and up to this size."""


def encoding_of(operand: Node) -> Encoding | None:
    """Of what a ``dequantize`` node reads, with all the levels of its type. None for any other."""
    if operand.op.name != "dequantize":
        return None
    levels, scale, zero = operand.inputs
    if levels.op.name == "unpack_nibbles":
        return NIBBLE
    sharing: Sharing = "row"
    if scale.is_const and zero.is_const:
        sharing = "tensor" if scale.value.size == zero.value.size == 1 else "channel"
    return replace(Encoding.of_dtype(levels.dtype), sharing=sharing)


def encodings(product: Node) -> tuple[Encoding, Encoding] | None:
    """Those of a weight op's data and weight, or None unless both are quantized."""
    data, weight = map(encoding_of, product.inputs[:2])
    return (data, weight) if data and weight else None
