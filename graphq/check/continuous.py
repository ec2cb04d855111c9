"""The tensors to judge a model by, where a small error changes an output wholly or not at all."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.check.original import Seeding
from graphq.ir import Array, Graph, Node, ancestors, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.blocks import inner_nodes
from graphq.ir.node import symbols_of
from graphq.ir.size import symbols


def continuous_outputs(graph: Graph) -> tuple[Node, ...]:
    """The outputs, but for labels, masks and chosen boxes: for those, the last floats before them.

    Only what comes after the last layers counts, so a choice among experts replaces nothing. A
    loop that feeds its choices back is judged by its first pass.
    """
    learned: set[Node] = set()
    discrete: set[Node] = set()
    for node in graph.nodes:
        if node.op in ops.WEIGHT_OPS:
            learned.add(node)
        elif not learned.isdisjoint(node.inputs):
            learned.add(node)
            # A condition only picks among values, as in an activation that is spelled out.
            operands = node.inputs[1:] if node.op in (ops.where, ops.branch) else node.inputs
            if _decides(node) or not discrete.isdisjoint(operands):
                discrete.add(node)
    continuous = learned - discrete
    found = [node for node in graph.outputs if node not in discrete]
    ends = [node for node in graph.outputs if node in discrete]
    for node in ancestors(ends, stop=set(graph.nodes) - discrete):
        found += [x for x in node.inputs if x in continuous and x.dtype.kind == "f"]
    return tuple(dict.fromkeys(found)) if ends else graph.outputs


def size_deciders(graph: Graph) -> set[Node]:
    """All that decides a size at which later layers work out a model's continuous results.

    A voice's durations are so. With one of them a step off, no later sample can be compared.
    """
    counters = [node for node in graph.nodes if node.op in (ops.count_to, ops.nonzero)]
    if not counters or continuous_outputs(graph) != graph.outputs:
        return set()
    layers = (node for node in graph.nodes if node.op in ops.WEIGHT_OPS)
    of_layers, of_results = (set().union(*map(symbols_of, x)) for x in (layers, graph.outputs))
    counts = {node: symbols(node.attrs["results"][0].shape[0]) for node in counters}
    return set(ancestors([node for node in counters if counts[node] & of_layers & of_results]))


def found_sizes(graph: Graph, arrays: Sequence[Array], seeded: Seeding) -> dict[str, int]:
    """The inputs' sizes, and any that the model finds for its later layers."""
    known = bind_inputs(graph, arrays)
    if deciders := size_deciders(graph):
        counters = [x for x in graph.nodes if x in deciders and x.op in (ops.count_to, ops.nonzero)]
        inner = inner_nodes(graph.nodes)
        given = dict(zip(graph.inputs, arrays, strict=True))
        with seeded():
            reference.values_of([x for x in counters if x not in inner], given, known)
    return known


def _decides(node: Node) -> bool:
    """Whether values decide an integer here, or how many results there are."""
    if node.op in ops.FLOW_OPS:
        return False
    if not node.op.has_items:
        return node.dtype.kind in "biu" and node.op is not ops.quantize
    given = {name for x in node.inputs for size in x.shape for name in symbols(size)}
    return any(
        result.dtype.kind in "biu" or any(symbols(size) - given for size in result.shape)
        for result in node.attrs["results"]
    )
