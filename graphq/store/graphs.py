"""A graph to and from JSON.

No result's type is stored: each node is built again by its op's shape rule, so a graph that is
read is as sound as one that was traced.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import OPS, Graph, Guard, Node, Op, Origin, Shape, Size, TensorType, expanded, ops
from graphq.ir.blocks import Flows
from graphq.ir.size import symbol_name, symbols
from graphq.store import limits
from graphq.store.limits import at_most, require
from graphq.store.values import Reader, Writer, hints

_NAMES = tuple[str, ...]


def write_graph(graph: Graph, writer: Writer) -> dict[str, Any]:
    if not all(map(_is_builtin, graph.nodes)):
        graph = graph.rebuild(lambda _, node: expanded(node, keep=_is_builtin))
    at_most(len(graph.nodes), limits.NODES, "The number of nodes")
    _check_bodies(graph)
    places = {node: place for place, node in enumerate(graph.nodes)}

    def entry(node: Node) -> dict[str, Any]:
        require(_is_builtin(node), f"The op {node.op.name} is not written in graphq's own ops")
        fields = {
            "op": node.op.name,
            "inputs": [places[operand] for operand in node.inputs],
            "attrs": writer.write(node.attrs),
            "layer": node.layer,
            "fused": list(node.origin.fused),
        }
        return {key: value for key, value in fields.items() if value}

    return {
        "nodes": [entry(node) for node in graph.nodes],
        "outputs": [places[node] for node in graph.outputs],
        "output_names": list(graph.output_names),
        "guards": writer.write(graph.guards),
    }


def read_graph(data: dict[str, Any], reader: Reader) -> Graph:
    require(isinstance(data["nodes"], list), "The nodes must be a list")
    at_most(len(data["nodes"]), limits.NODES, "The number of nodes")
    nodes: list[Node] = []
    for entry in data["nodes"]:
        try:
            nodes.append(_node(entry, nodes, reader))
        except GraphqError as error:
            raise GraphqError(f"Node {len(nodes)}: {error}") from error.__cause__
    graph = Graph(
        tuple(node for node in nodes if node.op is ops.input_),
        _earlier(data["outputs"], nodes, reader),
        reader.read(data["guards"], tuple[Guard, ...]),
        reader.read(data["output_names"], _NAMES),
    )
    _check_graph(graph)
    return graph


def _is_builtin(node: Node) -> bool:
    return OPS.get(node.op.name) is node.op


@functools.cache
def attribute_types(op: Op) -> dict[str, Any]:
    """The annotations of an op's keyword-only parameters."""
    definitions = [function for function in (op.infer, op.expand) if function is not None]
    return {
        name: hints(function)[name]
        for function in reversed(definitions)
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def _earlier(data: Any, nodes: list[Node], reader: Reader) -> tuple[Node, ...]:
    places = reader.read(data, tuple[int, ...])
    require(all(0 <= place < len(nodes) for place in places), "It reads a node that is not there")
    return tuple(nodes[place] for place in places)


def _node(entry: Any, nodes: list[Node], reader: Reader) -> Node:
    require(isinstance(entry, dict), "A node must be a JSON object")
    name = reader.read(entry.get("op"), str)
    require(name in OPS, f"This graphq has no op {name[:40]!r}; upgrade graphq")
    op = OPS[name]
    operands = _earlier(entry.get("inputs", []), nodes, reader)
    attrs = reader.fields(entry.get("attrs", {}), attribute_types(op))
    for value in attrs.values():
        for shape in _shapes(value):
            at_most(len(shape), limits.RANK, "The length of an attribute")
            reader.sizes.admit(shape)
    for operand in operands:
        reader.sizes.admit(operand.shape)
    node = op(*operands, **attrs)
    _check_items(node)
    for type_ in (node.type, *_declared(node)):
        _check_type(type_, reader)
    layer = reader.read(entry.get("layer", ""), str)
    return node.at(Origin(layer, reader.read(entry.get("fused", []), _NAMES)))


def _shapes(value: Any) -> Iterator[Shape]:
    """The runs of numbers in an attribute: a shape rule may multiply each out."""
    if isinstance(value, TensorType):
        yield value.shape
    elif isinstance(value, Size):
        yield (value,)
    elif isinstance(value, tuple):
        yield tuple(item for item in value if isinstance(item, int | Size))
        yield from (shape for item in value for shape in _shapes(item))


def _check_type(type_: TensorType, reader: Reader) -> None:
    at_most(type_.rank, limits.RANK, "A tensor's rank")
    fixed = [size for size in type_.shape if isinstance(size, int)]
    require(min(fixed, default=0) >= 0, "A size cannot be negative")
    least = math.prod(size or 1 for size in fixed) * type_.dtype.itemsize
    at_most(least, limits.TENSOR_BYTES, "A tensor's size in bytes")
    reader.sizes.admit(type_.shape)


def _check_items(node: Node) -> None:
    reads_host = [operand.op.has_items for operand in node.inputs]
    require(node.op is ops.item or not any(reads_host), "Only an item can read a host op")
    if node.op is ops.item:
        require(all(reads_host), "An item must read a host op")
        results, index = node.inputs[0].attrs["results"], node.attrs["index"]
        valid = 0 <= index < len(results) and results[index] == node.type
        require(valid, "An item must be one of its host op's results")


def _check_graph(graph: Graph) -> None:
    require(graph.outputs, "The graph has no output")
    require(not any(node.op.has_items for node in graph.outputs), "A host op is no output")
    require(len(graph.output_names) in (0, len(graph.outputs)), "Each output needs one name")
    names = [node.attrs["name"] for node in graph.inputs]
    require(len(set(names)) == len(names), "Two inputs have one name")
    require(all(g.relation in ("==", "!=", ">=") for g in graph.guards), "A guard is not known")
    fixed = [node.type for node in graph.inputs]
    fixed += [type_ for node in graph.nodes for type_ in _declared(node)]
    used = {size for guard in graph.guards for size in (guard.left, guard.right)}
    for node in graph.nodes:
        used.update(size for shape in _shapes(tuple(node.attrs.values())) for size in shape)
    free = set().union(*map(symbols, used))
    free -= {symbol_name(size) for type_ in fixed for size in type_.shape}
    require(not free, f"No input fixes the size {min(free, default='')[:40]}")
    _check_bodies(graph)


def _declared(node: Node) -> tuple[TensorType, ...]:
    return (*node.attrs.get("state", ()), *node.attrs.get("results", ()))


def _check_bodies(graph: Graph) -> None:
    """Bodies may share nodes, and each is compiled by itself, so each counts towards the limit."""
    count = sum(node.op in ops.FLOW_OPS for node in graph.nodes)
    if not count and not any(node.op in ops.ARGUMENT_OPS for node in graph.nodes):
        return
    at_most(count * len(graph.nodes), limits.FLOW_WORK, "The loops and branches times the nodes")
    flows, total = Flows(), 0
    waiting = [(node, -1) for node in flows.order(graph.outputs)]
    while waiting:
        node, depth = waiting.pop()
        at_most(total := total + 1, limits.NODES, "The number of nodes in all bodies")
        if node.op in ops.ARGUMENT_OPS:
            is_inside = node.op is ops.captured and node.attrs["depth"] <= depth
            require(is_inside, "A body's value is read outside it")
        elif node.op in ops.FLOW_OPS:
            inner = (x for block in flows[node].blocks for x in block.nodes)
            waiting += [(x, node.attrs["depth"]) for x in inner]
