"""Paddle's int8 kernels have no zero point: a range is symmetric, or unsigned after a ReLU.

Each range is moved onto one of those, and the move is taken out of the bias, so that Paddle rounds
to the same levels as graphq.
"""

from __future__ import annotations

import numpy as np

from graphq.export.activations import is_per_tensor_rounding
from graphq.export.paddle.int8_kernels import has_int8_kernel
from graphq.frontends.converting.values import array
from graphq.frontends.converting.views import is_quantized_weight
from graphq.ir import ACTIVATION, FLOAT, Graph, Node, const, ops

# On CPUs without VNNI, oneDNN saturates on large unsigned values and rounds the weights to 7 bits
# for signed ones. Both hurt least when the usual value, zero, stays near the zero point.
_UNSIGNED_BELOW = ACTIVATION.middle * 3 // 4


def without_zero_points(graph: Graph, keeps_symmetric: bool) -> Graph:
    def is_moved(node: Node) -> bool:
        if not _is_lopsided(node):
            return False
        return not (keeps_symmetric and node.inputs[0].inputs[2].value == ACTIVATION.middle)

    return graph.rebuild(lambda old, new: _moved(new) if is_moved(new) else new)


def _is_lopsided(node: Node) -> bool:
    if not has_int8_kernel(node):
        return False
    x, weight, bias = node.inputs
    if not (is_per_tensor_rounding(x) and is_quantized_weight(weight) and bias.is_const):
        return False
    source, step, zero = x.inputs[0].inputs
    same = (step.value, zero.value) == (x.inputs[1].value, x.inputs[2].value)
    suits = zero.value.item() == (0 if source.op is ops.relu else ACTIVATION.middle)
    return bool(same and not suits and zero.dtype == ACTIVATION.dtype)


def _moved(node: Node) -> Node:
    x, weight, bias = node.inputs
    source, step, old = x.inputs[0].inputs
    is_depthwise = weight.shape[1] == 1  # its sums are exact
    unsigned = is_depthwise or old.value.item() < _UNSIGNED_BELOW
    zero = const(0 if unsigned else ACTIVATION.middle, ACTIVATION.dtype)
    shift = (old.value.item() - zero.value.item()) * step.value.item()
    moved, attrs = _shifted(source, shift) if shift else source, {}
    if shift and any(widths != (0, 0) for widths in node.attrs.get("padding", ())):
        moved = ops.pad(moved, padding=((0, 0), (0, 0), *node.attrs["padding"]), value=shift)
        attrs = {"padding": ((0, 0), (0, 0))}
    levels = ops.quantize(moved if zero.value else ops.relu(moved), step, zero)
    sums = array(weight).reshape(len(bias.value), -1).sum(1, np.float64)
    corrected = const(bias.value - shift * sums, FLOAT)
    return node.with_inputs(ops.dequantize(levels, step, zero), weight, corrected, **attrs)


def _shifted(x: Node, amount: float) -> Node:
    if x.op is ops.add and x.inputs[1].is_const and x.inputs[1].value.size == 1:
        return x.with_inputs(x.inputs[0], x.inputs[1].value + amount)
    return x + amount
