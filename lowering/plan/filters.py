"""The kernels' own op for a weight: bare sums of products."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, Array, Node, Op, TensorType, const, ops
from graphq.ir.node import Needs
from graphq.ir.ops.movement import Padding, bordered
from graphq.ir.ops.windows import Ints, window_counts

_EXACT_IN_FLOAT = 2**24
_WIDEST_HALO = 16


@dataclass(frozen=True, eq=False)
class Filter:
    """Sums ``(x - zero) * weight``. A linear layer has no window, and its channels last.

    ``weight`` is (out, in / groups, *window), and ``zero`` has a value for each input channel.
    """

    weight: Array
    zero: Array
    axis: int
    stride: Ints = ()
    padding: Padding = ()
    dilation: Ints = ()
    groups: int = 1

    @property
    def window(self) -> Ints:
        return self.weight.shape[2:]

    @property
    def int8(self) -> bool:
        return bool(self.weight.dtype != FLOAT)

    @property
    def in_word(self) -> int:
        """How many weights fill 32 bits."""
        return 4 // self.weight.itemsize

    @property
    def is_padded(self) -> bool:
        return any(widths != (0, 0) for widths in self.padding)

    @property
    def is_depthwise(self) -> bool:
        """Whether the depthwise kernel takes it, which may add its integers as floats."""
        exact = math.prod(self.window) * 255 * 128 < _EXACT_IN_FLOAT or not self.int8
        one_to_one = 1 < self.groups == len(self.weight) == len(self.zero)
        return one_to_one and len(self.window) <= 2 and exact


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
