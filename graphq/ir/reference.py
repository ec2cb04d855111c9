"""Running a graph in NumPy. This defines the right answer; it is not meant to be fast."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphq.ir import ops
from graphq.ir.binding import bind_inputs, bind_results, check_guards
from graphq.ir.flow import interpreted
from graphq.ir.graph import Graph, expanded
from graphq.ir.node import Array, Node
from graphq.ir.size import resolve, symbol_name
from graphq.ir.walk import Walk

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
    return Walk(nodes, given).values(given, lambda node, operands: compute(node, operands, known))


def compute(node: Node, operands: Sequence[Any], known: dict[str, int]) -> Any:
    """One node's value. An op that has items gives a list, and may add sizes to ``known``."""
    check_guards(node, known)
    if node.op in ops.FLOW_OPS:
        return interpreted(node, operands, known, lambda sizes: partial(compute, known=sizes))
    if node.op is ops.carried:  # outside its loop
        sizes = zip(map(symbol_name, node.shape), operands[0].shape, strict=True)
        known.update({name: size for name, size in sizes if name})
    if node.op.name == "host":
        call, types = node.attrs["call"], node.attrs["results"]
        results = call(operands)
        for at, (y, declared) in enumerate(zip(results, types, strict=False)):
            if (y.dtype, declared.dtype) in _NARROWED:
                results[at] = y.astype(declared.dtype)
        bind_results(node, results, known)
        return results
    if node.op.compute is None:
        return values_of([expanded(node)], dict(zip(node.inputs, operands, strict=True)), known)[0]
    attrs = {key: resolve(value, known) for key, value in node.attrs.items()}
    with np.errstate(all="ignore"):
        result = node.op.compute(*operands, **attrs)
        if not node.op.has_items:
            return np.asarray(result, node.dtype)
    bind_results(node, result, known)
    return result
