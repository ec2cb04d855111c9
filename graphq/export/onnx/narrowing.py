"""Weights of 7 bits, with which ONNX runtimes' int8 sums saturate on no CPU.

Without VNNI, x86 adds each pair of products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 127 does
not. graphq's own kernels use that instruction too, but rearrange the weights that would overflow
it. onnxruntime and OpenVINO let the sums saturate.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import INT32, Array, Encoding, Graph, Node, encoding_of, ops
from graphq.quant.weights import is_depthwise

_NARROW = Encoding(bits=7, signed=True)


def with_narrow_weights(graph: Graph) -> Graph:
    def change(_: Node, node: Node) -> Node:
        # A depthwise convolution sums in 32 bits everywhere.
        if node.op not in (*ops.WEIGHT_OPS, ops.matmul) or is_depthwise(node):
            return node
        x, weight, *bias = node.inputs
        return node.with_inputs(x, _narrowed(weight), *bias)

    return graph.rebuild(change)


def _narrowed(weight: Node) -> Node:
    encoding = encoding_of(weight)
    if encoding is None or not all(x.is_const for x in weight.inputs):
        return weight
    values, scale, zero = (x.value for x in weight.inputs)
    # A runtime may move unsigned weights to the signed range.
    middle = encoding.middle
    values, zero = values.astype(INT32) - middle, zero.astype(INT32) - middle
    if np.abs(values).max(initial=0) <= _NARROW.largest:
        return weight
    new_zero = ((zero + 1) // 2).astype(_NARROW.dtype)
    narrow = (_halved(values - zero) + new_zero).astype(_NARROW.dtype)
    return weight.with_inputs(narrow, scale * 2, new_zero)


def _halved(values: Array) -> Array:
    """Odd values go down and up in turn, so that a filter's response to a flat input is kept."""
    sums = values.reshape(len(values), -1).cumsum(1) // 2
    return np.asarray(np.diff(sums, prepend=0)).reshape(values.shape)
