"""Convolutions that give several neighbouring pixels at once, as channels to be interleaved."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.ir import Array, Node, Op, Shape, TensorType, const, ops
from graphq.ir.node import Needs
from graphq.ir.ops.movement import reshaped
from graphq.ir.ops.windows import Ints
from graphq.lowering.plan.filters import Filter, convolved
from graphq.lowering.plan.fixed import FixedValues, is_by_channel

_FEW_OUTPUTS, _NARROWEST_EPILOGUE, _FULL_VECTOR = 4, 8, 16


def _interleaved_type(needs: Needs, x: TensorType, **attrs: Any) -> TensorType:
    result: TensorType = attrs["type"]
    return result


def _interleaved(x: Node, *, stride: Ints, groups: int, start: Ints, type: TensorType) -> Node:
    rank, (batch, channels) = len(stride), type.shape[:2]
    split = reshaped(x, (batch, groups, *stride, channels // groups, *x.shape[2:]))
    pairs = (axis for i in range(rank) for axis in (rank + 3 + i, 2 + i))
    woven = ops.transpose(split, axes=(0, *pairs, 1, rank + 2))
    sizes = (size * step for size, step in zip(x.shape[2:], stride, strict=True))
    x = reshaped(woven, (batch, *sizes, channels))
    for axis, (first, size) in enumerate(zip(start, type.shape[2:], strict=True), 1):
        if (first, size) != (0, x.shape[axis]):
            x = ops.slice_(x, axis=axis, start=first, stop=first + size)
    return ops.transpose(x, axes=(0, rank + 1, *range(1, rank + 1)))


interleave = Op("interleave", _interleaved_type, expand=_interleaved)
"""Channels of (groups, *stride, channels in a group) become neighbouring pixels."""


def transposed_convolution(x: Node, filter: Filter, node: Node) -> Node:
    """A plain convolution for each phase of the stride."""
    weight, rank = filter.weight, len(filter.window)
    padding = []
    axes = zip(filter.window, filter.stride, filter.dilation, strict=True)
    for i, (size, stride, gap) in enumerate(axes):
        taps = -(-((size - 1) * gap + 1) // stride)
        moved = np.moveaxis(weight, 2 + i, 0)
        spread = np.zeros((taps * stride, *moved.shape[1:]), weight.dtype)
        spread[: size * gap : gap] = moved
        by_phase = spread.reshape(taps, stride, *moved.shape[1:])[::-1]
        weight = np.moveaxis(by_phase, (0, 1), (2 + i, -1))
        extra = node.attrs["output_padding"][i] + (size - 1) * gap + 1 - taps * stride
        padding.append((taps - 1, taps - 1 + max(0, -(-extra // stride))))
    grouped = weight.reshape(filter.groups, -1, *weight.shape[1:])
    phases_first = np.moveaxis(grouped, range(-rank, 0), range(1, rank + 1))
    weight = phases_first.reshape(-1, *phases_first.shape[rank + 2 :])
    ones = (1,) * rank
    plain = replace(filter, weight=weight, stride=ones, padding=tuple(padding), dilation=ones)
    start = tuple(before for before, _ in filter.padding)
    return _woven(x, plain, filter.stride, start, node.type)


def convolution(x: Node, filter: Filter) -> Node:
    plain, rank = convolved(x, filter), len(filter.window)
    if _pixels_at_once(filter) == 1:
        return plain
    return _woven(x, filter, (1,) * rank, (0,) * rank, plain.type)


def _pixels_at_once(filter: Filter) -> int:
    """One with very few outputs fills its vectors with those of the next pixels along the line."""
    outputs, width, step = len(filter.weight), filter.window[-1], filter.stride[-1]
    if outputs > _FEW_OUTPUTS or filter.groups > 1 or filter.dilation[-1] > 1 or step > width:
        return 1
    return _FULL_VECTOR // outputs


def _woven(x: Node, filter: Filter, stride: Ints, start: Shape, type: TensorType) -> Node:
    """For a filter whose outputs are those of a block of ``stride`` pixels."""
    if (pixels := _pixels_at_once(filter)) > 1:
        filter, stride = _widened(filter, pixels, stride), (*stride[:-1], pixels * stride[-1])
    y = convolved(x, filter)
    return interleave(y, stride=stride, groups=filter.groups, start=start, type=type)


def _widened(filter: Filter, pixels: int, stride: Ints) -> Filter:
    """It gives so many blocks of ``stride`` pixels side by side, line after line."""
    step, (before, after) = filter.stride[-1], filter.padding[-1]
    reach, unpadded = (pixels - 1) * step, [(0, 0)] * (filter.weight.ndim - 1)
    shifted = [
        np.pad(filter.weight, [*unpadded, (at, reach - at)]) for at in range(0, reach + 1, step)
    ]
    by_line = [each.reshape(math.prod(stride[:-1]), -1) for each in shifted]
    return replace(
        filter,
        weight=np.stack(by_line, 1).reshape(-1, *shifted[0].shape[1:]),
        stride=(*filter.stride[:-1], pixels * step),
        padding=(*filter.padding[:-1], (before, after + reach)),
    )


def before_interleave(node: Node, fixed: FixedValues) -> Node:
    """An elementwise op moved ahead of the interleave that it reads, where it can be fused."""
    data = [x for x in node.inputs if not fixed.is_constant(x)]
    if not node.op.elementwise or node.op is ops.dequantize or not data:
        return node
    first = data[0]
    if any(x.op is not interleave or _layout(x) != _layout(first) for x in data):
        return node
    channels, groups = first.inputs[0].shape[1], first.attrs["groups"]
    constants = {x: fixed.of_rank(x, node.rank) for x in node.inputs if x not in data}
    wide = isinstance(channels, int) and channels >= _NARROWEST_EPILOGUE
    if not wide or first.shape != node.shape or not is_by_channel(*constants.values()):
        return node

    def spread(values: Array) -> Node:
        if values.size == 1:
            return const(values)
        tiled = np.tile(values.reshape(groups, -1), math.prod(first.attrs["stride"]))
        return const(tiled.reshape(-1, *values.shape[2:]))

    operands = [spread(constants[x]) if x in constants else x.inputs[0] for x in node.inputs]
    return first.with_inputs(node.with_inputs(*operands), type=node.type)


def _layout(node: Node) -> tuple[object, ...]:
    return node.inputs[0].shape, *(node.attrs[key] for key in ("stride", "groups", "start"))
