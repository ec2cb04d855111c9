"""Paddle's int8 kernels have no zero point, so a lopsided range is moved to the middle.

Otherwise the symmetric range that holds it would leave up to half of the levels unused.
"""

from __future__ import annotations

import numpy as np

from graphq.frameworks.paddle.converters.sizes import array
from graphq.frameworks.paddle.converters.views import is_quantized_weight
from graphq.ir import FLOAT, UINT8, Graph, Node, const, ops

_MIDDLE = 128
_TOLERATED = 32  # levels off centre; the move costs an op between two int8 kernels


def is_per_tensor(x: Node) -> bool:
    """Whether ``x`` is ``dequantize(quantize(...))`` with one fixed scale."""
    pair = x.op is ops.dequantize and x.inputs[0].op is ops.quantize
    settings = (*x.inputs[1:], *x.inputs[0].inputs[1:]) if pair else ()
    return pair and all(part.is_const and part.value.size == 1 for part in settings)


def has_int8_kernel(node: Node) -> bool:
    """Paddle's passes would leave a transposed or a 3-D convolution with integer weights."""
    return node.op is ops.linear or (node.op is ops.conv and node.rank == 4)


def centred(graph: Graph) -> Graph:
    return graph.rebuild(lambda old, new: _centred(new) if _is_lopsided(new) else new)


def _is_lopsided(node: Node) -> bool:
    if not has_int8_kernel(node):
        return False
    x, weight, bias = node.inputs
    if not (is_per_tensor(x) and is_quantized_weight(weight) and bias.is_const):
        return False
    source, step, zero = x.inputs[0].inputs
    same = (step.value, zero.value) == (x.inputs[1].value, x.inputs[2].value)
    # Paddle itself makes the result of a ReLU unsigned.
    off = abs(zero.value.item() - _MIDDLE) > _TOLERATED and source.op is not ops.relu
    return bool(same and off and zero.dtype == UINT8)


def _centred(node: Node) -> Node:
    x, weight, bias = node.inputs
    source, step, zero = x.inputs[0].inputs
    centre = (_MIDDLE - zero.value.item()) * step.value.item()
    moved, attrs = _shifted(source, -centre), {}
    if any(widths != (0, 0) for widths in node.attrs.get("padding", ())):
        moved = ops.pad(moved, padding=((0, 0), (0, 0), *node.attrs["padding"]), value=-centre)
        attrs = {"padding": ((0, 0), (0, 0))}
    middle = const(_MIDDLE, UINT8)
    levels = ops.dequantize(ops.quantize(moved, step, middle), step, middle)
    sums = array(weight).reshape(len(bias.value), -1).sum(1, np.float64)
    return node.with_inputs(levels, weight, const(bias.value + centre * sums, FLOAT), **attrs)


def _shifted(x: Node, amount: float) -> Node:
    if x.op is ops.add and x.inputs[1].is_const and x.inputs[1].value.size == 1:
        return x.with_inputs(x.inputs[0], x.inputs[1].value + amount)
    return x + amount
