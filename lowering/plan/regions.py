"""Cutting a graph at the ops that have no kernel. What lies between is one native call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from graphq.ir import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    LEVEL_DTYPES,
    Graph,
    Node,
    Op,
    ancestors,
    ops,
    rewired,
)
from graphq.ir.node import symbols_of
from graphq.lowering.jit.elementwise import VECTOR_FORMS
from graphq.lowering.plan.fixed import FixedValues

_KERNEL_DTYPES = (FLOAT, DOUBLE, INT64, INT32, *LEVEL_DTYPES, BOOL)
_FIXERS = (ops.item, ops.carried)
_FLOAT32_ONLY = (ops.matmul, ops.attention, ops.avg_pool, ops.adaptive_avg_pool)


@dataclass(frozen=True)
class Region:
    """``graph`` takes the values of ``reads``, and gives those of ``writes``."""

    graph: Graph
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]


def _has_kernel(node: Node) -> bool:
    if node.op.has_items or node.op in (ops.item, *ops.ARGUMENT_OPS):
        return False
    if node.op in (ops.recurrent, *ops.WEIGHT_OPS):
        return False
    if node.dtype == DOUBLE and not _takes_doubles(node.op):
        return False
    return all(x.dtype in _KERNEL_DTYPES for x in (node, *node.inputs))


def _takes_doubles(op: Op) -> bool:
    form = VECTOR_FORMS.get(op.name)
    return form.takes_doubles if form else op not in _FLOAT32_ONLY


def stages(graph: Graph) -> list[Region | Node]:
    """Regions, and the nodes that run in NumPy or their framework, in an order that works."""
    fixed = FixedValues()
    levels = _levels(graph, fixed)
    wanted = set(graph.outputs)
    for node, level in levels.items():
        for operand in node.inputs:
            if _is_host(level) or (levels[operand] < level and not fixed.is_fixed(operand)):
                wanted.add(operand)
    by_level: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes[len(graph.inputs) :]:
        if node in wanted or _is_host(levels[node]):
            by_level[levels[node]].append(node)
    result: list[Region | Node] = []
    done = set(graph.inputs)
    for level, nodes in sorted(by_level.items()):
        data = [node for node in nodes if not fixed.is_fixed(node)]
        if _is_host(level):
            result += nodes
        else:
            if data:
                result.append(_region(data, done))
            result += [node for node in nodes if fixed.is_fixed(node)]
        done.update(data)
    return result


def _is_host(level: int) -> bool:
    """Stages take turns: a region, and then the ops that have no kernel."""
    return level % 2 == 1


def _levels(graph: Graph, fixed: FixedValues) -> dict[Node, int]:
    """The earliest stage for each node."""
    levels = dict.fromkeys(graph.inputs, 0)
    bound = {name: 0 for node in graph.inputs for name in symbols_of(node)}
    # Host ops go first, since a node may need a size that one of them finds and none of its data.
    items = [node for node in graph.nodes if node.op in _FIXERS]
    for node in ancestors([*items, *graph.nodes], stop=graph.inputs):
        sizes = symbols_of(node)
        level = max([0, *(levels[x] for x in node.inputs), *(bound.get(s, 0) for s in sizes)])
        native = fixed.is_fixed(node) or _has_kernel(node)
        fits = not _is_host(level) if native else _is_host(level)
        levels[node] = level if fits else level + 1
        if node.op in _FIXERS:
            for name in sizes:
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
