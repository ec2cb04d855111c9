"""Running a graph in NumPy. This defines the right answer; it is not meant to be fast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphq.ir.binding import bind, bind_inputs, check_guards
from graphq.ir.graph import Graph, ancestors, expanded
from graphq.ir.node import Array, Node
from graphq.ir.size import resolve

# A stored graph may declare single precision for an op that always gives double, as float_power.
_NARROWED = {(np.dtype(a), np.dtype(b)) for a, b in (("f8", "f4"), ("c16", "c8"))}


def run(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The graph's outputs for one array per input."""
    known = bind_inputs(graph, arrays)
    return values_of(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)), known)


def values_of(nodes: Sequence[Node], given: Mapping[Node, Any], known: dict[str, int]) -> list[Any]:
    """The values of ``nodes``, from those ``given``."""
    return list(each_value(nodes, given, known))


def each_value(
    nodes: Sequence[Node], given: Mapping[Node, Any], known: dict[str, int]
) -> Iterator[Any]:
    """The same one by one, each worked out when it is asked for and dropped after its last use."""
    # Host ops go first, since a node may need a size that one of them finds and none of its data.
    hosts = [node for node in ancestors(nodes, stop=given) if node.op.name == "host"]
    order = ancestors([*hosts, *nodes], stop=given)
    uses = Counter([*nodes, *(operand for node in order for operand in node.inputs)])
    values, waiting = dict(given), iter(order)

    def used(node: Node) -> Any:
        uses[node] -= 1
        return values[node] if uses[node] else values.pop(node)

    for wanted in nodes:
        while wanted not in values:
            node = next(waiting)
            values[node] = compute(node, [used(operand) for operand in node.inputs], known)
        yield used(wanted)


def compute(node: Node, operands: Sequence[Any], known: dict[str, int]) -> Any:
    """One node's value. A host op gives a list of arrays, and may add sizes to ``known``."""
    check_guards(node, known)
    if node.op.name == "host":
        call, types = node.attrs["call"], node.attrs["results"]
        results = call(operands)
        for at, (y, declared) in enumerate(zip(results, types, strict=False)):
            if (y.dtype, declared.dtype) in _NARROWED:
                results[at] = y.astype(declared.dtype)
        bind([f"A result of {call.name}"] * len(types), types, results, known)
        return results
    if node.op.compute is None:
        return values_of([expanded(node)], dict(zip(node.inputs, operands, strict=True)), known)[0]
    attrs = {key: resolve(value, known) for key, value in node.attrs.items()}
    with np.errstate(all="ignore"):
        return np.asarray(node.op.compute(*operands, **attrs), node.dtype)
