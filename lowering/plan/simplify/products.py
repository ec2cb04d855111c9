"""Weight ops as bare sums, followed by the elementwise ops that finish them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphq.ir import FLOAT, INT32, Array, Node, const, encodings, ops
from graphq.ir.encoding import LARGEST_MULTIPLIER, NIBBLE
from graphq.ir.ops.movement import bordered, reshaped, with_size
from graphq.lowering.plan.filters import BYTES, Encodings, Filter, has_sums_below, sum_limit, sums
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.simplify.interleaving import convolution, transposed_convolution


@dataclass(frozen=True)
class _Operands:
    """``(data - data_zero) * data_scale`` and ``(weight - weight_zero) * weight_scale``.

    The weight is (out, in / groups, *window), and its scale and zero are by output channel.
    """

    data: Node
    weight: Array
    encodings: Encodings | None = None
    data_scale: Node | None = None
    data_zero: Node | None = None
    weight_scale: Array | None = None
    weight_zero: Array | None = None


def lowered_product(node: Node, fixed: FixedValues) -> Node:
    """A conv, transposed conv or linear in kernel ops, where its weight is a constant."""
    x, weight, bias = node.inputs
    if not fixed.is_constant(weight):
        return _as_matmul(x, weight) + bias if node.op is ops.linear else node
    if _has_scales_under_window(node):
        return _tap_by_tap(node, fixed)
    operands = _integer_operands(node, fixed) or _Operands(x, _by_output(node, fixed.value(weight)))
    channels = operands.weight.shape[1] * node.attrs.get("groups", 1)
    if x.shape[_axis(node)] != channels:
        # After a flatten the count is a run-time size, which the op's guard holds to this one.
        data = ops.slice_(operands.data, axis=_axis(node), start=0, stop=channels)
        operands = replace(operands, data=data)
    zero, data_zero = np.zeros(channels, operands.data.dtype), operands.data_zero
    if data_zero is not None and fixed.is_constant(data_zero) and _by_channel(node, data_zero):
        zero, data_zero = zero + fixed.value(data_zero).reshape(-1), None

    def per_output(values: Array) -> Node:
        return const(values.astype(FLOAT).reshape(-1, *[1] * (x.rank - _axis(node) - 1)))

    def total(weights: Array, multipliers: Array | None = None) -> Node:
        filter = Filter(weights, zero, operands.encodings, _axis(node))
        if filter.encodings and multipliers is not None:
            narrow = filter.encodings[0], NIBBLE
            filter = replace(filter, encodings=narrow, multipliers=multipliers)
        result = _summed(node, operands.data, filter)
        if data_zero is None:
            return result
        return result - ops.cast(data_zero, dtype=FLOAT) * per_output(weights.sum(1, np.int64))

    y = total(operands.weight, _multipliers(node, operands, fixed))
    if operands.weight_zero is not None and operands.weight_zero.any():
        y = y - total(np.ones_like(operands.weight)) * per_output(operands.weight_zero)
    if operands.weight_scale is not None and (scale := operands.data_scale) is not None:
        if fixed.is_constant(scale) and _by_channel(node, scale):
            each = fixed.value(scale).reshape(-1)
            y = y * per_output(operands.weight_scale * np.repeat(each, _outputs(node) // len(each)))
        else:
            y = y * scale * per_output(operands.weight_scale)
    return y + reshaped(bias, (-1, *[1] * (x.rank - _axis(node) - 1)))


def _multipliers(node: Node, operands: _Operands, fixed: FixedValues) -> Array | None:
    """Those of a 4-bit weight, if a kernel can read it as one. Otherwise it is read as bytes."""
    if node.op is not ops.linear or not operands.encodings or operands.encodings[0].is_wide:
        return None
    if (levels := node.inputs[1].inputs[0]).op is not ops.unpack_nibbles:
        return None
    found = fixed.value(levels.inputs[1])
    sizes = np.abs(found, dtype=INT32)
    return found if sizes.min() > 0 and sizes.max() <= LARGEST_MULTIPLIER else None


def _has_scales_under_window(node: Node) -> bool:
    """Whether a convolution's data has a scale for each position, which its window moves over."""
    if node.op is not ops.conv or not encodings(node) or _is_pointwise(node):
        return False
    (_, scale, zero), weight = node.inputs[0].inputs, node.inputs[1]
    is_by_position = scale.shape == with_size(node.inputs[0].shape, 1, 1)
    is_plain = not zero.rank and not any(_varying_axes(weight, x) - {0} for x in weight.inputs[1:])
    return node.rank == 3 and is_by_position and scale.shape[2] != 1 and is_plain


def _is_pointwise(node: Node) -> bool:
    if node.op is not ops.conv:
        return False
    unpadded = all(widths == (0, 0) for widths in node.attrs["padding"])
    return unpadded and all(n == 1 for n in (*node.inputs[1].shape[2:], *node.attrs["stride"]))


def _tap_by_tap(node: Node, fixed: FixedValues) -> Node:
    """Only one tap's sums have a scale in common, so each tap is a product of its own."""
    x, weight, bias = node.inputs
    stride, gap = node.attrs["stride"][0], node.attrs["dilation"][0]
    before, after = node.attrs["padding"][0]
    levels, scale, zero = x.inputs
    padded = (
        bordered(levels, 2, before, after, zero),
        bordered(scale, 2, before, after, const(1, FLOAT)),
    )
    whole = fixed.value(weight.inputs[0])
    attrs = {**node.attrs, "stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    total = reshaped(bias, (-1, 1))
    for tap in range(whole.shape[2]):
        stop = tap * gap + (node.shape[2] - 1) * stride + 1
        under = (ops.slice_(y, axis=2, start=tap * gap, stop=stop, step=stride) for y in padded)
        own = weight.with_inputs(whole[..., tap, None], *weight.inputs[1:])
        operands = ops.dequantize(*under, zero), own, np.zeros(len(whole), FLOAT)
        total = lowered_product(ops.conv(*operands, **attrs), fixed) + total
    return total


def _as_matmul(x: Node, weight: Node) -> Node:
    rows = x if x.rank > 1 else reshaped(x, (1, *x.shape))
    product = ops.matmul(rows, ops.transpose(weight, axes=(1, 0)))
    return reshaped(product, (*x.shape[:-1], weight.shape[0]))


def _axis(node: Node) -> int:
    return node.rank - 1 if node.op is ops.linear else 1


def _outputs(node: Node) -> Any:
    return node.shape[_axis(node)]


def _varying_axes(node: Node, parameter: Node) -> set[int]:
    return {i for i, n in enumerate(parameter.shape, node.rank - parameter.rank) if n != 1}


def _by_channel(node: Node, parameter: Node) -> bool:
    return _varying_axes(node, parameter) <= {_axis(node)}


def _by_output(node: Node, weight: Array) -> Array:
    """The weight as (out, in / groups, *window)."""
    if node.op is not ops.conv_transpose:
        return weight
    grouped = weight.reshape(node.attrs["groups"], -1, *weight.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def _integer_operands(node: Node, fixed: FixedValues) -> _Operands | None:
    """The operands as integers, if every scale can be taken out of the sums.

    The data is made unsigned and the weight signed, which is what microkernels multiply.
    """
    x, weight, _ = node.inputs
    if not (given := encodings(node)):
        return None
    data, scale, zero = x.inputs
    by_position = node.op is ops.linear or _is_pointwise(node)
    summed = {_axis(node)} if by_position else set(range(1, x.rank))
    depthwise = node.attrs.get("groups", 1) == x.shape[_axis(node)]
    scale_by_output = depthwise and fixed.is_constant(scale) and _by_channel(node, scale)
    zero_by_channel = fixed.is_constant(zero) and _by_channel(node, zero)
    zero_by_row = node.op is ops.linear and not _varying_axes(node, zero) & summed
    if _varying_axes(node, scale) & summed and not scale_by_output:
        return None
    if not (zero_by_channel or zero_by_row):
        return None
    whole, *parameters = (fixed.of_rank(part, weight.rank) for part in weight.inputs)
    by_output = [_one_for_each_output(node, values, whole) for values in parameters]
    weight_scale, weight_zero = by_output
    if weight_scale is None or weight_zero is None:
        return None
    of_data, of_weight = given[0], BYTES[1] if given[1] == NIBBLE else given[1]
    unsigned, signed = replace(of_data, signed=False), replace(of_weight, signed=True)
    if not of_weight.signed:
        whole = (whole - of_weight.middle).view(signed.dtype)
        weight_zero = weight_zero.astype(INT32) - of_weight.middle
    whole = _by_output(node, whole)
    if not has_sums_below(sum_limit(given), whole, (unsigned, signed)):
        return None
    if of_data.signed:
        shifted = (ops.cast(levels, dtype=INT32) + unsigned.middle for levels in (data, zero))
        data, zero = (ops.cast(levels, dtype=unsigned.dtype) for levels in shifted)
    return _Operands(data, whole, (unsigned, signed), scale, zero, weight_scale, weight_zero)


def _one_for_each_output(node: Node, values: Array, weight: Array) -> Array | None:
    if node.op is not ops.conv_transpose and values[0].size == 1:
        return np.broadcast_to(values.reshape(-1), len(weight))
    rows = _by_output(node, np.broadcast_to(values, weight.shape)).reshape(_outputs(node), -1)
    return rows[:, 0] if (rows == rows[:, :1]).all() else None


def _summed(node: Node, x: Node, filter: Filter) -> Node:
    if node.op is ops.linear:
        return sums(x, filter=filter)
    geometry = {key: node.attrs[key] for key in ("stride", "padding", "dilation", "groups")}
    filter = replace(filter, **geometry)
    if node.op is ops.conv_transpose:
        return transposed_convolution(x, filter, node)
    return convolution(x, filter)
