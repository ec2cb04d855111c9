"""A graph rewritten in the ops that have kernels.

Each node's origin has the position, in the user's graph, of the node that it came from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container

import numpy as np

from graphq.ir import FLOAT, INT64, Graph, Node, Origin, const, expanded, located, ops
from graphq.ir.ops.movement import reshaped
from graphq.ir.suppression import with_spelled_classes
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.simplify.interleaving import before_interleave, interleave
from graphq.lowering.plan.simplify.narrowing import (
    averaged_as_levels,
    dequantized_late,
    quantized_early,
)
from graphq.lowering.plan.simplify.products import lowered_product
from graphq.lowering.plan.simplify.recurrences import lowered_recurrence
from graphq.lowering.plan.simplify.roughening import may_be_rough, roughened

_Change = Callable[[Node, Container[Node]], Node]
"""From a node, and the nodes so far that have several readers, to its replacement."""


def simplified(graph: Graph) -> Graph:
    rough = may_be_rough(graph)
    at = {x: Origin(position=i) for i, x in enumerate(graph.nodes) if x.op is not ops.input_}
    graph = graph.rebuild(lambda old, new: new.at(at[old]) if old in at else new)
    graph, fixed = with_spelled_classes(graph), FixedValues()
    concats: dict[tuple[int, tuple[Node, ...]], Node] = {}
    changes: list[_Change] = [
        lambda node, _: _in_kernel_ops(roughened(averaged_as_levels(node, fixed), rough), fixed),
        lambda node, _: expanded(node, lambda inner: inner.op in (ops.dequantize, interleave)),
        lambda node, shared: before_interleave(quantized_early(node, fixed, shared), fixed),
        lambda node, _: dequantized_late(node, fixed),
        lambda node, _: _on_earlier_concat(node, concats),
        lambda node, _: expanded(node, lambda inner: inner.op is ops.dequantize),
    ]
    for change in changes:
        graph = _changed(graph, change, fixed)
    return graph


class _Located:
    """The nodes that have a position, which those of a new replacement do not."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.origin.position is not None


def _changed(graph: Graph, change: _Change, fixed: FixedValues) -> Graph:
    """``change`` made on each node that depends on data."""
    reads = Counter([*graph.outputs, *(x for node in graph.nodes for x in set(node.inputs))])
    shared: set[Node] = set()

    def changed(old: Node, new: Node) -> Node:
        if new.inputs and not fixed.is_fixed(new) and (result := change(new, shared)) is not new:
            new = located(result, _Located(), new.origin)
        if reads[old] > 1:
            shared.add(new)
        return new

    return graph.rebuild(changed)


def _in_kernel_ops(node: Node, fixed: FixedValues) -> Node:
    if node.op in ops.WEIGHT_OPS and node.dtype == FLOAT:
        return lowered_product(node, fixed)
    if node.op is ops.recurrent and node.dtype == FLOAT:
        return lowered_recurrence(node, fixed)
    if node.op is ops.argmax:
        return _argmax(node.inputs[0], node.attrs["axis"])
    if node.op is ops.attention and not all(isinstance(x.shape[-1], int) for x in node.inputs[:3]):
        return ops.spelled_attention(node)  # its kernel needs the features in its code
    if node.op is ops.attention and len(node.inputs) > 3:
        *given, mask = node.inputs
        if mask.shape[-1:] in ((), (1,)):
            keys = given[1].shape[-2]
            return node.with_inputs(*given, ops.expand(mask, shape=(*mask.shape[:-1], keys)))
    return node


def _argmax(x: Node, axis: int) -> Node:
    """A NaN counts as the largest value, as in NumPy."""
    count = x.shape[axis]
    best = ops.equal(x, ops.reduce_max(x, axes=(axis,)))
    if x.dtype.kind == "f":
        best = ops.logical_or(best, ops.logical_not(ops.equal(x, x)))
    positions = reshaped(ops.arange(count=count), (count, *[1] * (x.rank - axis - 1)))
    never = const(np.iinfo(INT64).max, INT64)
    return ops.reduce_min(ops.where(best, positions, never), axes=(axis,))


def _on_earlier_concat(node: Node, concats: dict[tuple[int, tuple[Node, ...]], Node]) -> Node:
    """A concat that extends an earlier one is written so, and then copies nothing again."""
    if node.op is not ops.concat:
        return node
    axis, parts = node.attrs["axis"], node.inputs
    if earlier := concats.get((axis, parts[:-1])):
        node = node.with_inputs(earlier, parts[-1])
    concats[axis, parts] = node
    return node
