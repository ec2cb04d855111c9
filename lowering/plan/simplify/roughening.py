"""Work whose result is soon rounded to levels, and so does not need float32's last digits."""

from __future__ import annotations

import math
from dataclasses import replace

from graphq.ir import FLOAT, Encoding, Graph, Node, ops
from graphq.lowering.plan.fixed import FixedValues

_MOST_BITS = {ops.sigmoid: 16, ops.silu: 16, ops.gelu: 8, ops.gelu_tanh: 8, ops.attention: 8}
"""The finest rounding that hides the error of each op's rough form."""
_ROUGH = {
    op: replace(op, name=f"rough_{op.name}", expand=None) for op in _MOST_BITS if op.elementwise
}
_KEEP_ERRORS_SMALL = (
    *(ops.reshape, ops.transpose, ops.slice_, ops.concat, ops.expand, ops.pad),
    *(ops.max_pool, ops.avg_pool, ops.adaptive_avg_pool, ops.mean, ops.reduce_max, ops.row_scale),
    *(ops.mul, ops.div, ops.minimum, ops.maximum, ops.absolute),
)
"""Unlike a difference or a comparison, which can make a large error of a small one."""


def may_be_rough(graph: Graph) -> set[int]:
    """The positions of the nodes that have a rough form, and reach no output but by rounding."""
    fixed, bits = FixedValues(), dict.fromkeys(graph.outputs, math.inf)

    def needed_by(reader: Node) -> float:
        if reader.op in (ops.quantize, ops.dequantize):
            return Encoding.of_dtype(reader.inputs[2].dtype).bits
        is_shift = reader.op in (ops.add, ops.sub) and any(map(fixed.is_constant, reader.inputs))
        return bits[reader] if is_shift or reader.op in _KEEP_ERRORS_SMALL else math.inf

    for node in reversed(graph.nodes):
        bits.setdefault(node, max(map(needed_by, graph.users(node)), default=math.inf))
    nodes = enumerate(graph.nodes)
    return {at for at, x in nodes if bits[x] <= _MOST_BITS.get(x.op, 0) and x.dtype == FLOAT}


def roughened(node: Node, rough: set[int]) -> Node:
    """An activation in its rough form. Attention has that by another kernel."""
    is_rough = node.op in _ROUGH and node.origin.position in rough
    return _ROUGH[node.op](*node.inputs) if is_rough else node
