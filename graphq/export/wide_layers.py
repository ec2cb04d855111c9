"""Layers with 16 bits, for which other runtimes have no kernels, as float ones.

Their weights are written as plain floats, and their inputs are clipped but not rounded. A runtime
that finds a dequantize on either side may round the other side to 8 bits by itself.
"""

from __future__ import annotations

import numpy as np

from graphq.errors import GraphqError
from graphq.export.activations import is_rounding
from graphq.ir import FLOAT, Encoding, Graph, Node, Origin, encoding_of, located, ops
from graphq.quant.weights import grouped, ungrouped


def is_wide(operand: Node) -> bool:
    """Whether ``operand`` dequantizes 16-bit levels."""
    encoding = encoding_of(operand)
    return encoding is not None and encoding.is_wide


def is_wide_layer(node: Node) -> bool:
    return node.op in ops.WEIGHT_OPS and any(map(is_wide, node.inputs[:2]))


def with_wide_layers_in_float(graph: Graph) -> Graph:
    graph = graph.rebuild(lambda _, node: _in_float(node) if is_wide_layer(node) else node)
    graph = graph.rebuild(lambda _, node: _unrounded(node) if is_wide(node) else node)
    for node in graph.nodes:
        if node.op is ops.quantize and Encoding.of_dtype(node.dtype).is_wide:
            raise GraphqError(
                f"Other runtimes cannot hold the 16-bit levels of {node!r}; dequantize them at "
                "once, or use graphq.save."
            )
    return graph


def _in_float(layer: Node) -> Node:
    """Steps that were folded into the weight come out again: levels would overflow float16."""
    x, weight, bias = layer.inputs
    if weight.op is not ops.dequantize or not all(part.is_const for part in weight.inputs):
        return layer.with_inputs(_unrounded(x), weight, bias)
    values = grouped(layer)
    if _has_folded_steps(x, layer):
        levels, _, zero = x.inputs
        step = levels.inputs[1]
        values = values / step.value.reshape(len(values), 1, -1, 1)
        x = x.with_inputs(levels, step, zero)
    return layer.with_inputs(_unrounded(x), ungrouped(layer, values), bias)


def _has_folded_steps(x: Node, layer: Node) -> bool:
    if not is_rounding(x):
        return False
    step, scale = x.inputs[0].inputs[1], x.inputs[1]
    if not (step.is_const and scale.is_const and step.value.size > 1):
        return False
    axes_after = 0 if layer.op is ops.linear else x.rank - 2
    return step.shape == (step.value.size, *[1] * axes_after) and bool((scale.value == 1).all())


def _unrounded(x: Node) -> Node:
    """``x`` itself, unless it is ``dequantize(quantize(...))``."""
    if not is_rounding(x):
        return x
    (source, step, zero), (_, new_step, new_zero) = x.inputs[0].inputs, x.inputs
    result = source
    if step.is_const and zero.is_const:  # a scale that is found at run time clips nothing
        result = _clipped(source, step, zero)
    if not _is_same(step, new_step):
        result = result / step * new_step
    if not _is_same(zero, new_zero):
        result = result + (ops.cast(zero, dtype=FLOAT) - ops.cast(new_zero, dtype=FLOAT)) * new_step
    return located(result, (source, step, zero, new_step, new_zero), Origin(x.layer))


def _is_same(a: Node, b: Node) -> bool:
    return a is b or (a.is_const and b.is_const and np.array_equal(a.value, b.value))


def _clipped(x: Node, step: Node, zero: Node) -> Node:
    encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.astype(FLOAT)
    low, high = (encoding.low - middle) * step.value, (encoding.high - middle) * step.value
    if low.size == 1:
        return ops.clip(x, low=low.item(), high=high.item())
    return ops.minimum(ops.maximum(x, low), high)
