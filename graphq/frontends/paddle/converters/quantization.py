"""Scales trained in Paddle, as quantize and dequantize nodes.

A Paddle scale is the largest magnitude, not the step, and its zero point is never used.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import array, constant
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.spellings import typed
from graphq.ir import ACTIVATION, FLOAT, INT8, Array, Encoding, Node, const, ops
from graphq.ir.ops.quantization import SMALLEST_SCALE

_TIES_AWAY = 1
_MIDDLE = ACTIVATION.dtype.type(ACTIVATION.middle)


def _top(bits: int) -> int:
    require(2 <= bits <= ACTIVATION.bits)
    return Encoding(bits).reach


def _step(scale: Array, top: int, rank: int, axis: int = -1) -> Array:
    shape = [] if scale.size == 1 else [-1 if i == axis else 1 for i in range(rank)]
    return np.asarray(np.maximum(scale.astype(FLOAT).reshape(shape) / top, SMALLEST_SCALE), FLOAT)


def _levels(x: Node, step: Array, low: int, top: int, round_type: int) -> tuple[Node, Node]:
    """``x`` as integers from ``low`` to ``top``, with their zero point."""
    if (weight := constant(x)) is not None:
        steps = weight / step
        whole = np.trunc(steps + np.copysign(0.5, steps)) if round_type else np.rint(steps)
        return const(np.clip(whole, low, top).astype(INT8)), const(0, INT8)
    if top < ACTIVATION.reach:
        x = ops.minimum(x, step * top)
    if low > -ACTIVATION.middle and x.op is not ops.relu:
        x = ops.maximum(x, step * low)
    return ops.quantize(x, step, _MIDDLE), const(_MIDDLE)


def _simulated(x: Node, scale: Array, top: int, round_type: int, axis: int = -1) -> Node:
    step = _step(scale, top, x.rank, axis)
    levels, zero = _levels(x, step, -top if round_type == _TIES_AWAY else -top - 1, top, round_type)
    return ops.dequantize(levels, step, zero)


@converts("fake_quantize_dequantize_abs_max", ops.quantize)
def _abs_max(x: Node, *, bit_length: int, round_type: int = _TIES_AWAY) -> Node:
    if (weight := constant(x)) is not None:
        return _simulated(x, np.abs(weight).max(), _top(bit_length), round_type)
    largest = ops.reshaped(ops.reduce_max(ops.absolute(x), axes=tuple(range(x.rank))), ())
    step = ops.maximum(largest / _top(bit_length), SMALLEST_SCALE)
    return ops.dequantize(ops.quantize(x, step, _MIDDLE), step, _MIDDLE)


@converts("fake_channel_wise_quantize_dequantize_abs_max", ops.quantize)
def _channel_wise(x: Node, *, bit_length: int, quant_axis: int, round_type: int = 1) -> Node:
    others = tuple(axis for axis in range(x.rank) if axis != quant_axis)
    return _simulated(x, np.abs(array(x)).max(others), _top(bit_length), round_type, quant_axis)


@converts("fake_quantize_dequantize_moving_average_abs_max", ops.quantize)
def _moving_average(
    x: Node, scale: Node, *state: Node | None, bit_length: int, round_type: int = _TIES_AWAY
) -> Node:
    return _simulated(x, array(scale), _top(bit_length), round_type)


def _whole(x: Node, scale: Array, bits: int, round_type: int, axis: int = -1) -> Node:
    """The levels alone, as whole numbers in float32."""
    y = _simulated(x, scale, _top(bits), round_type, axis)
    return ops.dequantize(y.inputs[0], const(1.0), y.inputs[2])


@converts("fake_quantize_moving_average_abs_max fake_quantize_range_abs_max", ops.quantize)
def _by_stored_scale(
    x: Node, scale: Node, *state: Node | None, bit_length: int, round_type: int = _TIES_AWAY
) -> Node:
    return _whole(x, array(scale), bit_length, round_type)


@converts("fake_quantize_abs_max fake_channel_wise_quantize_abs_max", ops.quantize)
def _by_own_scale(
    x: Node, *, bit_length: int, round_type: int = _TIES_AWAY, quant_axis: int | None = None
) -> tuple[Node, Node]:
    if quant_axis is None and constant(x) is None:
        require(bit_length == ACTIVATION.bits)
        levels, step, zero = _abs_max(x, bit_length=bit_length).inputs
        return ops.dequantize(levels, const(1.0), zero), view(step * ACTIVATION.reach, [1])
    largest = np.abs(array(x)).max(tuple(axis for axis in range(x.rank) if axis != quant_axis))
    return _whole(x, largest, bit_length, round_type, quant_axis or 0), const(largest.reshape(-1))


@converts("fake_dequantize_max_abs", ops.dequantize)
def _by_one_scale(x: Node, scale: Node, *, max_range: float) -> Node:
    if (fixed := constant(scale)) is None:
        return typed(x, FLOAT) * view(scale / max_range, ())
    return _after_product(x, np.asarray(fixed.reshape(()) / max_range, FLOAT), None)


@converts("fake_channel_wise_dequantize_max_abs", ops.dequantize)
def _by_channel(
    x: Node, scales: list[Node], *, quant_bits: Sequence[int], quant_axis: int, x_num_col_dims: int
) -> Node:
    """A second scale is that of the data, from which a product made ``x``."""
    require(len(quant_bits) >= len(scales))
    tops = [Encoding(bits).reach for bits in quant_bits]
    axis = x_num_col_dims if scales[1:] or x_num_col_dims > 1 else quant_axis
    step = _step(array(scales[0]), tops[0], x.rank, axis)
    if not scales[1:]:
        return _after_product(x, step, None)
    if (fixed := constant(scales[1])) is None:
        return _after_product(x, step, None) * view(scales[1] / tops[1], ())
    own = _step(fixed, tops[1], 0)
    return _after_product(x, step * own, own)


def _after_product(y: Node, step: Array, data_step: Array | None) -> Node:
    """``y * step``. A frozen program multiplies levels by levels, and scales only the sums."""
    if y.op not in ops.WEIGHT_OPS or y.inputs[0].op is not ops.dequantize:
        return _scaled(y, step)
    x, weight, bias = y.inputs
    channels = y.shape[-1 if y.op is ops.linear else 1]
    by_output = step.size == 1 or step.shape[-1 if y.op is ops.linear else 1] == step.size
    is_grouped = y.op is ops.conv_transpose and weight.shape[1] != channels and step.size > 1
    if not (by_output and bias.is_const and x.inputs[1].is_const) or is_grouped or bias.value.any():
        return _scaled(y, step)
    if data_step is None:
        source = x.inputs[0]
        is_known = source.op is ops.quantize and source.inputs[1].is_const
        data_step = source.inputs[1].value if is_known else np.ones((), FLOAT)
    if data_step.size != 1:
        return _scaled(y, step)
    axis = 1 if y.op is ops.conv_transpose else 0
    weight_step = _step(step / data_step.item(), 1, weight.rank, axis)
    return y.with_inputs(_scaled(x, data_step), _scaled(weight, weight_step), bias)


converts("moving_average_abs_max_scale")(lambda x, *state: x)


@converts("quantize_linear", ops.quantize)
def _quantize_linear(
    x: Node,
    scale: Node,
    *state: Node | None,
    quant_axis: int,
    qmax: int,
    round_type: int = 0,
    only_observer: bool = False,
) -> Node:
    """Paddle's result is whole numbers in float32. It reads neither ``bit_length`` nor ``qmin``."""
    if only_observer:
        return x
    if qmax == ACTIVATION.high and x.op is ops.relu:
        step, zero = _step(array(scale), qmax, x.rank, quant_axis), const(0, ACTIVATION.dtype)
        return ops.dequantize(ops.quantize(x, step, zero), const(1.0), zero)
    require(1 <= qmax <= ACTIVATION.reach)
    y = _simulated(x, array(scale), qmax, round_type, quant_axis)
    return ops.dequantize(y.inputs[0], const(1.0), y.inputs[2])


@converts("dequantize_linear", ops.dequantize)
def _dequantize_linear(
    x: Node,
    scale: Node,
    *state: Node | None,
    quant_axis: int,
    qmax: int,
    only_observer: bool = False,
) -> Node:
    """Never left to Paddle, whose op of this name in PIR quantizes."""
    if only_observer:
        return x
    if (fixed := constant(scale)) is not None:
        return _scaled(x, _step(fixed, qmax, x.rank, quant_axis))
    shape = [-1 if axis == quant_axis else 1 for axis in range(x.rank)]
    return typed(x, FLOAT) * view(scale / qmax, shape)


def _scaled(x: Node, step: Array) -> Node:
    if x.op is ops.dequantize and x.inputs[1].is_const:
        return ops.dequantize(x.inputs[0], const(x.inputs[1].value * step), x.inputs[2])
    if x.is_const and np.array_equal(x.value, x.value.astype(INT8)):
        return ops.dequantize(const(x.value.astype(INT8)), step, const(0, INT8))
    return typed(x, FLOAT) * step
