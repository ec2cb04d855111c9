"""Rounding the results of convolutions, without which onnxruntime runs them in float.

graphq's kernels keep a convolution's result in float through the add or activation after it.
onnxruntime's int8 convolution can only write 8 bits, so there the result needs a scale too.
One that leads to a 16-bit input is left as it is.
"""

from __future__ import annotations

from collections import defaultdict, deque

import numpy as np

from graphq.export.wide_layers import is_wide, is_wide_layer
from graphq.ir import ACTIVATION, FLOAT, Array, Graph, Node, Origin, encodings, located, ops
from graphq.ir.size import product
from graphq.notes import Notes
from graphq.quant.widths import bits_read

# Runtimes move a quantize above these by themselves.
_TRANSPARENT = (ops.relu, ops.clip, ops.max_pool)
_NARROWEST_CHANNEL = 1 / 16


def with_rounded_convs(graph: Graph, notes: Notes) -> Graph:
    ranges: dict[str, deque[Array]] = defaultdict(deque)
    for note in notes.layers:
        if note.output_range is not None:
            ranges[note.name].append(note.output_range)
    layers = (node for node in graph.nodes if node.op in ops.WEIGHT_OPS)
    needed = bits_read(graph, {node: 16 for node in layers if is_wide(node.inputs[0])})

    def change(old: Node, node: Node) -> Node:
        if not (node.op is ops.conv and encodings(node) and ranges[node.layer]):
            return node
        seen = ranges[node.layer].popleft()
        usable = seen.shape == (2, node.shape[1]) and np.isfinite(seen).all() and seen.any()
        if not usable or _is_rounded(graph, old):
            return node
        if is_wide_layer(old) or any(needed[user] for user in graph.users(old)):
            return node
        # With a free batch size, OpenVINO drops the channel factors of a map of one pixel.
        one_pixel = product(node.shape[2:]) == 1
        rounded = _rounded(node, seen, per_tensor=one_pixel or _feeds_int8_add(graph, old))
        return located(rounded, node.inputs, Origin(node.layer))

    return graph.rebuild(change)


def _only_user(graph: Graph, node: Node) -> Node | None:
    users = graph.users(node)
    return users[0] if len(users) == 1 and node not in graph.outputs else None


def _is_rounded(graph: Graph, node: Node) -> bool:
    user = _only_user(graph, node)
    while user and user.op in _TRANSPARENT:
        user = _only_user(graph, user)
    return user is not None and user.op is ops.quantize


def _feeds_int8_add(graph: Graph, node: Node) -> bool:
    user = _only_user(graph, node)
    return user is not None and user.op is ops.add and _is_rounded(graph, user)


def _rounded(conv: Node, seen: Array, per_tensor: bool) -> Node:
    """Unless ``per_tensor``, narrow channels are widened before and narrowed again after."""
    x, weight, bias = conv.inputs
    values, scale, zero = weight.inputs
    factor = np.ones_like(seen[0])
    if not per_tensor and scale.is_const and bias.is_const:
        widths = np.abs(seen).max(0)
        factor = np.maximum(np.sqrt(widths / widths.max()), _NARROWEST_CHANNEL, dtype=FLOAT)
        widened = scale.value / factor.reshape(-1, *[1] * (weight.rank - 1))
        conv = conv.with_inputs(x, weight.with_inputs(values, widened, zero), bias.value / factor)
    low, high = min((seen[0] / factor).min(), 0), max((seen[1] / factor).max(), 0)
    step = np.float32((high - low) / ACTIVATION.steps)
    middle = np.asarray(round(-low / step), ACTIVATION.dtype)
    y = ops.dequantize(ops.quantize(conv, step, middle), step, middle)
    return y if (factor == 1).all() else y * factor.reshape(-1, *[1] * (conv.rank - 2))
