"""The kernels' own op for a weight: bare sums of products."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from graphq.ir import FLOAT, INT16, INT32, INT64, Array, Encoding, Node, Op, TensorType, const, ops
from graphq.ir.node import Needs
from graphq.ir.ops.movement import Padding, bordered
from graphq.ir.ops.windows import Ints, window_counts

Encodings: TypeAlias = tuple[Encoding, Encoding]
"""Those of a product's data and weight."""
WORDS: Encodings = (Encoding(16, signed=True), Encoding(16, signed=True))
BYTES: Encodings = (Encoding(), Encoding(signed=True))

WIDE_PRODUCTS_IN_INT32 = 256
"""So many products of a 16-bit level and an 8-bit one always fit, whatever the zero point."""

_EXACT_IN_FLOAT, _EXACT_IN_INT32, _EXACT_IN_DOUBLE = 2**24, 2**31, 2**53
_WIDEST_HALO = 16


@dataclass(frozen=True, eq=False)
class Filter:
    """Sums ``(x - zero) * weight``. A linear layer has no window, and its channels last.

    ``weight`` is (out, in / groups, *window), and ``zero`` has a value for each input channel.
    With ``encodings`` both operands are levels, and without they are floats. Weights of 4 bits
    come multiplied out to bytes, with the ``multipliers`` of each output's groups.
    """

    weight: Array
    zero: Array
    encodings: Encodings | None
    axis: int
    stride: Ints = ()
    padding: Padding = ()
    dilation: Ints = ()
    groups: int = 1
    multipliers: Array | None = None

    @property
    def window(self) -> Ints:
        return self.weight.shape[2:]

    @property
    def bits(self) -> int:
        """Those of the wider operand's levels, or 0 for floats."""
        return max((x.bits for x in self.encodings or ()), default=0)

    @property
    def largest_sum(self) -> float:
        return _sum_bound(self.weight, self.encodings) if self.encodings else math.inf

    @property
    def is_padded(self) -> bool:
        return any(widths != (0, 0) for widths in self.padding)

    @property
    def is_depthwise(self) -> bool:
        """Whether the depthwise kernel takes it, which adds in floats or in one int32."""
        one_to_one = 1 < self.groups == len(self.weight) == len(self.zero)
        if self.bits > 8:
            exact = self.weight[0].size <= WIDE_PRODUCTS_IN_INT32
        else:
            exact = not self.encodings or _sum_bound(self.weight, self.encodings) < _EXACT_IN_FLOAT
        return one_to_one and len(self.window) <= 2 and exact

    def runs(self, taps: int) -> Array:
        """The weights as [group][output][tap][value], in the order that the data lies in."""
        outputs = len(self.weight) // self.groups
        return np.moveaxis(self.weight, 1, -1).reshape(self.groups, outputs, taps, -1)

    def zero_sums(self, offset: int, dtype: np.dtype[Any]) -> Array:
        """For each output, what takes the zero point off sums of ``(x - offset) * weight``."""
        grouped = self.weight.reshape(self.groups, -1, self.weight.shape[1], math.prod(self.window))
        zero = offset - self.zero.astype(dtype).reshape(self.groups, -1)
        return np.asarray(np.einsum("goit,gi->go", grouped, zero, dtype=dtype).reshape(-1))

    def in_words(self) -> Filter:
        """The same sums, of operands that are held as int16. Data of 16 bits is centred for it."""
        assert self.encodings
        middle = self.encodings[0].middle if self.encodings[0].is_wide else 0
        weight, zero = self.weight.astype(INT16), (self.zero.astype(INT32) - middle).astype(INT16)
        return replace(self, weight=weight, zero=zero, encodings=WORDS)


def sum_limit(encodings: Encodings) -> int:
    """The kernels' sums of such levels are exact while they stay below this."""
    return _EXACT_IN_DOUBLE if any(x.bits > 8 for x in encodings) else _EXACT_IN_INT32


def _sum_bound(weight: Array, encodings: Encodings) -> int:
    """For any weights of this shape."""
    held = encodings[1] if encodings[1].bits >= 8 else BYTES[1]
    return int(weight[0].size * encodings[0].largest * held.largest)


def has_sums_below(limit: int, weight: Array, encodings: Encodings) -> bool:
    """Whether no data can take an output's sum of levels to ``limit``."""
    if _sum_bound(weight, encodings) < limit:
        return True
    magnitudes = np.abs(weight, dtype=INT32).reshape(len(weight), -1)
    return bool(magnitudes.sum(1, INT64).max() * encodings[0].largest < limit)


def _sums_type(needs: Needs, x: TensorType, *, filter: Filter) -> TensorType:
    if not filter.window:
        return TensorType(FLOAT, (*x.shape[:-1], len(filter.weight)))
    steps = filter.window, filter.stride, filter.padding, filter.dilation
    counts = window_counts(needs, x.shape[2:], *steps)
    return TensorType(FLOAT, (x.shape[0], len(filter.weight), *counts))


sums = Op("sums", _sums_type)


def convolved(x: Node, filter: Filter) -> Node:
    channels, repeats = len(filter.zero), len(filter.weight) // filter.groups
    if 1 < filter.groups == channels and repeats > 1:
        # Several filters for each channel are a depthwise one on repeated channels.
        x = ops.take(x, np.repeat(np.arange(channels), repeats), axis=1)
        filter = replace(filter, zero=np.repeat(filter.zero, repeats), groups=len(filter.weight))
    halo = (filter.window[0] - 1) * filter.dilation[0]
    if halo > _WIDEST_HALO and len(filter.window) > 1 and not filter.is_depthwise:
        # Each task pads the lines that it reads; with so wide a halo, once for all is cheaper.
        fill = const(filter.zero.reshape(-1, *[1] * len(filter.window)))
        for axis, widths in enumerate(filter.padding, 2):
            x = bordered(x, axis, *widths, fill)
        filter = replace(filter, padding=((0, 0),) * len(filter.window))
    return sums(x, filter=filter)
