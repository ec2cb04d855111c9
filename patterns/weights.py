"""What can move into a weight op: batch norms, scales, shifts and padding."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphq.ir import FLOAT, Array, Node
from graphq.ir.ops import reshaped
from graphq.lowering.plan.fusion import can_be_epilogue
from graphq.patterns.channels import (
    channel_axis,
    per_channel,
    per_input_channel,
    per_output_channel,
    weight_op,
)
from graphq.patterns.ranges import require_harmless_factor, require_harmless_shift
from graphq.rewrite import Pattern, RuleSet, const, op, require, rule, scalar, value

x = value.x
_LAYER = weight_op(x).named("layer")
_ONE, _ZERO = np.ones((), FLOAT), np.zeros((), FLOAT)
# Past this, `x + shift / scale` would round x away.
_LARGEST_MOVED_SHIFT = 64
# Multiply-adds for each position that a merge may add.
_MOST_EXTRA_WORK = 8192


@rule(op.batch_norm(_LAYER, const.scale, const.shift))
def fold_batch_norm(
    x: Node, layer: Node, weight: Array, bias: Array, scale: Array, shift: Array
) -> Node:
    """A batch norm after a convolution or a linear op moves into its weights."""
    require(channel_axis(layer) == 1, "the norm must be along the layer's output channels")
    return layer.with_inputs(x, weight * per_output_channel(scale, layer), bias * scale + shift)


@rule((_LAYER + const.shift) | (_LAYER - const.offset))
def fold_bias(
    x: Node, layer: Node, bias: Array, shift: Array = _ZERO, offset: Array = _ZERO
) -> Node:
    """A constant added after a weight op joins its bias."""
    shift = per_channel(shift - offset, layer, channel_axis(layer))
    return layer.with_inputs(x, layer.inputs[1], bias + shift)


def _scaled(operand: Pattern) -> Pattern:
    return (operand * const.scale) | (operand / const.divisor.where(np.all, "hold no zero"))


@rule(_scaled(_LAYER))
def fold_output_scale(
    x: Node, layer: Node, weight: Array, bias: Array, scale: Array = _ONE, divisor: Array = _ONE
) -> Node:
    """A constant factor after a weight op moves into its weights."""
    scale = per_channel(scale / divisor, layer, channel_axis(layer))
    return layer.with_inputs(x, weight * per_output_channel(scale, layer), bias * scale)


@rule(weight_op(_scaled(x).named("scaled")).named("layer"))
def fold_input_scale(
    x: Node, scaled: Node, layer: Node, weight: Array, scale: Array = _ONE, divisor: Array = _ONE
) -> Node:
    """A constant factor before a weight op moves into its weights, if alike in all channels."""
    require(x.type == scaled.type, "the factor must not broadcast the input")
    scale = per_channel(scale / divisor, x, channel_axis(layer))
    require_harmless_factor(scale)
    return layer.with_inputs(x, weight * per_input_channel(scale, layer), layer.inputs[2])


def _sees_only_input(layer: Node) -> bool:
    """Padding is with zeros, which a shift of the input does not reach."""
    padded = any(widths != (0, 0) for widths in layer.attrs.get("padding", ()))
    return not padded and layer.op.name != "conv_transpose"


def _unpadded(operand: Pattern) -> Pattern:
    return weight_op(operand).where(_sees_only_input, "have no padding").named("layer")


def _response(layer: Node, weight: Array, shift: Array) -> Array:
    """What a weight op makes of an input that is ``shift`` in each channel."""
    products = weight * per_input_channel(shift, layer)
    return np.asarray(products.reshape(len(weight), -1).sum(1, np.float64))


@rule(_unpadded(((x + const.shift) | (x - const.offset)).named("shifted")))
def fold_input_shift(
    x: Node,
    shifted: Node,
    layer: Node,
    weight: Array,
    bias: Array,
    shift: Array = _ZERO,
    offset: Array = _ZERO,
) -> Node:
    """A shift from an activation to an unpadded weight op joins the bias, unless it centres."""
    require(x.type == shifted.type, "the constant must not broadcast the input")
    shift = per_channel(shift - offset, x, channel_axis(layer))
    require_harmless_shift(x, shift)
    return layer.with_inputs(x, layer.inputs[1], bias + _response(layer, weight, shift))


@rule(_unpadded(op.batch_norm(x, const.scale, const.shift)))
def fold_input_batch_norm(
    x: Node, layer: Node, weight: Array, bias: Array, scale: Array, shift: Array
) -> Node:
    """A batch norm before an unpadded weight op moves in, if its factor and shift both could."""
    require(channel_axis(layer) == 1, "the norm must be along the layer's input channels")
    require_harmless_factor(scale)
    require_harmless_shift(x, shift / scale)
    scaled = weight * per_input_channel(scale, layer)
    return layer.with_inputs(x, scaled, bias + _response(layer, weight, shift))


@rule(weight_op(x * scalar.scale + scalar.shift).named("layer"))
def fold_scale_past_shift(x: Node, layer: Node, weight: Array, scale: float, shift: float) -> Node:
    """Where a shift stays out of a weight op, the factor before it still moves in."""
    require(abs(shift) < abs(scale) * _LARGEST_MOVED_SHIFT, "the shift must not dwarf the factor")
    require_harmless_factor(np.asarray(scale))
    return layer.with_inputs(x + shift / scale, weight * scale, layer.inputs[2])


@rule(op.hardsigmoid(weight_op(x).named("layer")).named("gate") + scalar.shift)
def fold_shifted_gate(layer: Node, gate: Node, shift: float) -> Node:
    """A shifted hardsigmoid after a weight op is a clip, with its slope in the weights."""
    ramp: Node = layer * gate.attrs["slope"] + (gate.attrs["offset"] + shift)
    return op.clip(ramp, low=shift, high=shift + 1)


def _pointwise(operand: Pattern, weight: Pattern, bias: Pattern) -> Pattern:
    one_tap = weight.where(lambda values: set(values.shape[2:]) == {1}, "have a window of 1")
    conv = op.conv(operand, one_tap, bias, groups=1, stride=lambda stride: set(stride) == {1})
    return conv.where(_sees_only_input, "have no padding")


_FIRST = _pointwise(x, const.first, const.first_bias).named("layer")


@rule(_pointwise(_FIRST, const.second, const.second_bias))
def merge_pointwise_convolutions(
    x: Node, layer: Node, first: Array, first_bias: Array, second: Array, second_bias: Array
) -> Node:
    """Two 1x1 convolutions in a row are one, if that is little more work."""
    apart = first.size + second.size
    extra = len(second) * first.shape[1] - apart
    require(extra <= min(apart, _MOST_EXTRA_WORK), "the pair must not be a low-rank factorisation")
    matrix = second.reshape(second.shape[:2])
    return layer.with_inputs(x, np.tensordot(matrix, first, 1), matrix @ first_bias + second_bias)


@rule(op.matmul(x, const.weight).named("product"))
def matmul_as_linear(x: Node, weight: Array, product: Node) -> Node:
    """A product with a constant matrix is a linear op."""
    rows, columns = weight.shape[-2:]
    require(0 < weight.size == rows * columns, "the constant must be a single matrix")
    matrix = np.ascontiguousarray(weight.reshape(rows, columns).T)
    return reshaped(op.linear(x, matrix, np.zeros(columns, FLOAT)), product.shape)


@rule(op.matmul(value.a.where(lambda a: a.shape[-1] == 1, "be a column"), value.b))
def outer_product_as_multiply(a: Node, b: Node) -> Node:
    """A column times a row sums nothing, so it stays exact and out of int8."""
    require(b.shape[-2] == 1, "the second operand must be a row")
    return a * b


@rule(op.reshape(op.linear(op.reshape(x).shared(), ...).named("layer")).named("result"))
def unflatten_linear(x: Node, layer: Node, result: Node) -> Node:
    """A linear op takes rows in any arrangement, so they need no flattening around it."""
    row = layer.inputs[0].shape[-1:]
    if result.shape[-1:] == layer.shape[-1:]:
        x = reshaped(x, result.shape[:-1] + row)
    require(x.shape[-1:] == row, "one of the reshapes must keep the rows")
    return reshaped(layer.with_inputs(x, *layer.inputs[1:]), result.shape)


_ZERO_PAD = op.pad(x, mode="constant", value=0, padding=lambda p: p[:2] == ((0, 0), (0, 0)))


@rule(op.conv(_ZERO_PAD.shared().named("pad"), ...).named("conv"))
def fold_padding(x: Node, pad: Node, conv: Node) -> Node:
    """Zero padding before a convolution becomes the convolution's own."""
    pairs = zip(pad.attrs["padding"][2:], conv.attrs["padding"], strict=True)
    padding = [(a + c, b + d) for (a, b), (c, d) in pairs]
    return reshaped(conv.with_inputs(x, *conv.inputs[1:], padding=padding), conv.shape)


_ANY_LAYER = op.conv(...) | op.conv_transpose(...) | op.linear(...)


@rule((_ANY_LAYER.named("layer") + value.residual).named("total"))
def order_residual_add(
    layer: Node, residual: Node, total: Node, users: Callable[[Node], list[Node]]
) -> Node:
    """A weight op is computed after the residual that is added to it, so its kernel can add it."""
    require(total.inputs[1] is residual, "the weight op is already last")
    require(can_be_epilogue(total, layer), "the add must not broadcast the weight op")
    as_good = can_be_epilogue(total, residual) and len(users(residual)) == 1
    require(not as_good, "the other operand can take the add")
    return total.with_inputs(residual, layer)


LINEARS = RuleSet(outer_product_as_multiply, matmul_as_linear, unflatten_linear)
BATCH_NORMS = RuleSet(fold_bias, fold_batch_norm, fold_input_batch_norm)
SCALES = RuleSet(
    fold_bias, fold_output_scale, fold_input_scale, fold_input_shift, fold_scale_past_shift
)
