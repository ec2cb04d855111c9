"""Quantize and dequantize nodes, in the arrangement that ONNX runtimes turn into int8 kernels."""

from __future__ import annotations

import numpy as np

from graphq.export.activations import finer_scales, is_per_tensor, is_rounding
from graphq.export.onnx.builder import Builder
from graphq.export.wide_layers import is_wide
from graphq.ir import INT32, Array, Graph, Node, encoding_of, ops

# Half of int32, which leaves the other half for the sum of products.
_LARGEST_BIAS = 2**30


def check_portable(graph: Graph) -> None:
    for node in graph.nodes:
        if (node.op is ops.quantize or is_rounding(node)) and not is_per_tensor(node):
            raise finer_scales(graph, node, "ONNX runtimes cannot fuse into int8 kernels")


def _varying_axes(node: Node) -> set[int]:
    return {
        axis
        for x in node.inputs[1:]
        for axis, size in enumerate(x.shape, node.rank - x.rank)
        if size != 1
    }


def is_standard(node: Node) -> bool:
    """Whether DequantizeLinear can say it: bytes, with constants along one axis at most."""
    is_fixed = all(x.is_const for x in node.inputs[1:])
    return is_fixed and not is_wide(node) and len(_varying_axes(node)) <= 1


def _linear_op(b: Builder, op: str, x: str, node: Node, axis: int | None) -> str:
    scale, zero = np.broadcast_arrays(*(operand.value.ravel() for operand in node.inputs[1:]))
    # onnxruntime's exact mode for CPUs without VNNI fails if weights share a zero point.
    store = b.own_const if node.inputs[0].is_const else b.const
    if axis is None:
        return b(op, x, b.const(scale[0]), store(zero[0]))
    return b(op, x, b.const(scale), store(zero), axis=axis)


def quantize(b: Builder, node: Node) -> str:
    return _linear_op(b, "QuantizeLinear", b[node.inputs[0]], node, None)


def dequantize(b: Builder, node: Node) -> str:
    axis = min(_varying_axes(node), default=None)
    return _linear_op(b, "DequantizeLinear", b[node.inputs[0]], node, axis)


def _is_int8_weight(node: Node) -> bool:
    return encoding_of(node) is not None and node.inputs[0].is_const and is_standard(node)


def transposed(b: Builder, weight: Node) -> str:
    """A linear layer's weight as MatMul takes it."""
    if weight.is_const:
        return b.const(weight.value.T)
    if not _is_int8_weight(weight):
        return b("Transpose", b[weight], perm=(1, 0))
    axis = next((1 - axis for axis in _varying_axes(weight)), None)
    return _linear_op(b, "DequantizeLinear", b.const(weight.inputs[0].value.T), weight, axis)


def _sum_scale(node: Node) -> Array | None:
    """The value of one unit of an int8 op's sums; None for any other op."""
    x, weight, bias = node.inputs
    int8 = is_per_tensor(x) and _is_int8_weight(weight)
    if not (int8 and bias.is_const and _varying_axes(weight) <= {0}):
        return None
    return np.asarray(x.inputs[1].value.ravel() * weight.inputs[1].value.ravel())


def bias(b: Builder, node: Node) -> str:
    """In int32 where it fits, since onnxruntime's int8 kernels take no other."""
    scale, values = _sum_scale(node), node.inputs[2]
    if scale is None or not np.all(np.abs(values.value) < scale * _LARGEST_BIAS):
        return b[values]
    units = b.const(np.rint(values.value / scale.astype(np.float64)), INT32)
    if scale.size == 1:
        return b("DequantizeLinear", units, b.const(scale[0]))
    return b("DequantizeLinear", units, b.const(scale), axis=0)
