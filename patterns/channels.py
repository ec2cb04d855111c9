"""What rules about weight ops share: which axis is which, and constants along one."""

from __future__ import annotations

from typing import cast

import numpy as np

from graphq.ir import Array, Node
from graphq.rewrite import Pattern, const, op, require


def weight_op(x: Pattern) -> Pattern:
    """A convolution, transposed convolution or linear op; captures ``weight`` and ``bias``."""
    operands = (x, const.weight, const.bias)
    return op.conv(*operands) | op.conv_transpose(*operands) | op.linear(*operands)


def channel_axis(node: Node) -> int:
    """The axis of a weight op's or a norm's channels, in its input and in its result."""
    return node.rank - 1 if node.op.name in ("linear", "layer_norm", "rms_norm") else 1


def per_channel(values: Array, x: Node, axis: int) -> Array:
    """One value for each channel of ``x``; declines a constant that varies along another axis."""
    shape = (1,) * (x.rank - values.ndim) + values.shape
    others = [size for i, size in enumerate(shape) if i != axis]
    count = x.shape[axis]
    fits = values.ndim <= x.rank and set(others) <= {1} and values.size in (1, count)
    require(fits and isinstance(count, int), "the constant must be one number, or one per channel")
    require(np.isfinite(values).all(), "the constant must be finite")
    return values.repeat(cast(int, count) if values.size == 1 else 1)


def per_output_channel(values: Array, layer: Node) -> Array:
    """A vector over a weight op's output channels, shaped to multiply its weight."""
    return _spread(values, layer, first_axis=layer.op.name != "conv_transpose")


def per_input_channel(values: Array, layer: Node) -> Array:
    """A vector over a weight op's input channels, shaped to multiply its weight."""
    return _spread(values, layer, first_axis=layer.op.name == "conv_transpose")


def _spread(values: Array, layer: Node, first_axis: bool) -> Array:
    rows, _, *window = layer.inputs[1].shape
    ones = [1] * len(window)
    if first_axis:
        return values.reshape(-1, 1, *ones)
    groups = layer.attrs.get("groups", 1)
    return np.repeat(values.reshape(groups, -1, *ones), rows // groups if groups > 1 else 1, 0)
