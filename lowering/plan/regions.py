"""Cutting a graph at the ops that have no kernel. What lies between is one native call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from graphq.ir import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT8,
    INT32,
    INT64,
    UINT8,
    Graph,
    Node,
    ancestors,
    ops,
    rewired,
)
from graphq.ir.ops.products import WEIGHT_OPS
from graphq.lowering.plan.fixed import FixedValues, symbols_of

_KERNEL_DTYPES = (FLOAT, DOUBLE, INT64, INT32, INT8, UINT8, BOOL)
_FLOAT32_ONLY = {
    *(ops.exp, ops.log, ops.sin, ops.cos, ops.tanh, ops.erf),
    *(ops.matmul, ops.attention, ops.avg_pool, ops.adaptive_avg_pool),
}


@dataclass(frozen=True)
class Region:
    """``graph`` takes the values of ``reads``, and gives those of ``writes``."""

    graph: Graph
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]


def _has_kernel(node: Node) -> bool:
    if node.op in (ops.host, ops.item, *WEIGHT_OPS):
        return False
    if node.dtype == DOUBLE and node.op in _FLOAT32_ONLY:
        return False
    return all(x.dtype in _KERNEL_DTYPES for x in (node, *node.inputs))


def stages(graph: Graph) -> list[Region | Node]:
    """Regions, and the nodes that run in NumPy or their framework, in an order that works."""
    fixed = FixedValues()
    levels = _levels(graph, fixed)
    wanted = set(graph.outputs)
    for node, level in levels.items():
        for operand in node.inputs:
            if level % 2 or (levels[operand] < level and not fixed.is_fixed(operand)):
                wanted.add(operand)
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes[len(graph.inputs) :]:
        if node in wanted or levels[node] % 2:
            by_level[levels[node]].append(node)
    result: list[Region | Node] = []
    done = set(graph.inputs)
    for level, nodes in sorted(by_level.items()):
        data = [] if level % 2 else [node for node in nodes if not fixed.is_fixed(node)]
        if data:
            result.append(_region(data, done))
        result += nodes if level % 2 else [node for node in nodes if fixed.is_fixed(node)]
        done.update(node for node in nodes if not fixed.is_fixed(node))
    return result


def _levels(graph: Graph, fixed: FixedValues) -> dict[Node, int]:
    """The earliest stage for each node: even for a region, odd for what has no kernel."""
    levels = dict.fromkeys(graph.inputs, 0)
    bound = {name: 0 for node in graph.inputs for name in symbols_of(node)}
    # Host ops go first, since a node may need a size that one of them finds and none of its data.
    items = [node for node in graph.nodes if node.op is ops.item]
    for node in ancestors([*items, *graph.nodes], stop=graph.inputs):
        sizes = symbols_of(node)
        level = max([0, *(levels[x] for x in node.inputs), *(bound.get(s, 0) for s in sizes)])
        native = fixed.is_fixed(node) or _has_kernel(node)
        levels[node] = level + level % 2 if native else level | 1
        for name in sizes if node.op is ops.item else ():
            bound.setdefault(name, levels[node])
    return levels


def _region(writes: Sequence[Node], done: set[Node]) -> Region:
    nodes = ancestors(writes, stop=done)
    reads = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x in done))
    new = {x: ops.input_(name=f"x{i}", type=x.type) for i, x in enumerate(reads)}
    inputs = tuple(new.values())
    for node in nodes:
        new[node] = rewired(node, new)
    return Region(Graph(inputs, tuple(new[node] for node in writes)), reads, tuple(writes))
