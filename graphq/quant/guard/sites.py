"""Where the size of a model's inputs meets its quantized layers."""

from __future__ import annotations

from collections.abc import Mapping

from graphq.ir import Graph, Node, ancestors, encoding_of, ops
from graphq.ir.blocks import inner_nodes
from graphq.ir.ops.control import ARGUMENT_OPS
from graphq.quant.placement import Site

_BOUNDED = (ops.layer_norm, ops.rms_norm, ops.softmax, ops.tanh, ops.sigmoid, ops.sin, ops.cos)


def first_sites(graph: Graph, sites: tuple[Site, ...]) -> list[Site]:
    """Those that see the inputs' values before any other site does, and one for each input."""
    if any(node.op is ops.quantize for node in graph.nodes):
        return []  # the user's own model clips, and so gives the answer that is wanted
    inner = inner_nodes(graph.nodes)
    by_tensor = {x.tensor: x for x in reversed(sites) if x.layers and _is_visible(x, inner)}
    readers = {layer for site in sites for layer in site.layers}
    sources: dict[Node, set[Node]] = {}
    behind: set[Node] = set()
    covered: set[Node] = set()
    found = []
    for node in graph.nodes:
        reached = (sources[x] for x in _carried(node) if node not in readers)
        sources[node] = {node} if node.op is ops.input_ else set().union(*reached)
        if node in readers or not behind.isdisjoint(node.inputs):
            behind.add(node)
        if node in by_tensor and (sources[node] - covered if node in behind else sources[node]):
            found.append(by_tensor[node])
            covered |= sources[node]
    return found


def _is_visible(site: Site, inner: Mapping[Node, int]) -> bool:
    """A body's first pass is watched from outside, where that can neither fail nor cost much."""
    plain = (*ARGUMENT_OPS, ops.reshape, ops.transpose)
    before = ancestors([site.tensor]) if site.tensor in inner else []
    before = [node for node in before if node in inner]
    is_plain = all((node.op.elementwise or node.op in plain) and not node.guards for node in before)
    return is_plain and not inner.get(site.layers[0])


def _carried(node: Node) -> tuple[Node, ...]:
    """The operands whose size shows in ``node``. That of an index, a mask or a norm's does not."""
    if node.op in _BOUNDED or node.dtype.kind == "b":
        return ()
    if node.op is ops.attention:
        return node.inputs[2:3]
    return node.inputs[:1] if node.op is ops.take else node.inputs


def narrowest_range(graph: Graph, start: Node) -> int:
    """The fewest bits of any fixed range that the size of ``start`` shows in; 0 for none."""
    reached, bits = {start}, []
    for node in graph.nodes:
        if not reached.isdisjoint(_carried(node)):
            reached.add(node)
            if (encoding := encoding_of(node)) and encoding.sharing != "row":
                bits.append(encoding.bits)
    return min(bits, default=0)
