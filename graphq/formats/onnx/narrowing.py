"""Weights of 7 bits, for CPUs on which ONNX runtimes' int8 sums saturate.

Without VNNI, x86 adds each pair of products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 127 does
not. graphq's own kernels avoid that instruction; onnxruntime's and OpenVINO's use it.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import INT8, Array, Graph, Node, ops
from graphq.lowering.jit import targets

_SATURATING_TARGETS = ("avx2", "avx512")


def saturates_here() -> bool:
    return targets.chosen().name in _SATURATING_TARGETS


def with_narrow_weights(graph: Graph) -> Graph:
    """``graph`` itself if it has no weight to narrow."""

    def change(_: Node, node: Node) -> Node:
        if not _can_saturate(node):
            return node
        x, weight, bias = node.inputs
        values, scale, zero = weight.inputs
        narrow = weight.with_inputs(_halved(values.value), scale.value * 2, zero)
        return node.with_inputs(x, narrow, bias)

    return graph.rebuild(change) if any(map(_can_saturate, graph.nodes)) else graph


def _can_saturate(node: Node) -> bool:
    """A depthwise convolution sums in 32 bits everywhere."""
    if node.op not in ops.WEIGHT_OPS or node.inputs[1].op is not ops.dequantize:
        return False
    values, _, zero = parts = node.inputs[1].inputs
    depthwise = node.op is ops.conv and values.shape[1] == 1 and node.attrs["groups"] > 1
    symmetric = all(x.is_const for x in parts) and zero.dtype == INT8 and not zero.value.any()
    return symmetric and not depthwise


def _halved(values: Array) -> Array:
    """Odd values go down and up in turn, so that a filter's response to a flat input is kept."""
    sums = values.reshape(len(values), -1).cumsum(1, np.int32) // 2
    return np.asarray(np.diff(sums, prepend=np.int32(0)), INT8).reshape(values.shape)
