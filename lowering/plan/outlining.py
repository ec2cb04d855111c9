"""Each body as a graph of its own, which is planned like any other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphq.ir import Graph, Node, Op, Size, TensorType, ops, rewired, symbol
from graphq.ir.blocks import Flows
from graphq.ir.node import symbols_of
from graphq.lowering.plan.fixed import FixedValues


@dataclass(frozen=True, eq=False)
class Bodies:
    """Of the loop or branch ``node``. Each graph takes any state, and then the outer values.

    ``symbols`` are the sizes that are fixed inside.
    """

    node: Node
    graphs: tuple[Graph, ...]
    symbols: frozenset[str]


def _call_type(
    needs: object,
    condition: TensorType,
    *operands: TensorType,
    bodies: Bodies,
    results: tuple[TensorType, ...],
    sizes: tuple[Size, ...],
) -> TensorType:
    """``operands`` are the inputs of the graphs, and ``sizes`` the outer ones that they need."""
    return condition


call_bodies = Op("call_bodies", _call_type, has_items=True)


def outlined(graph: Graph) -> Graph:
    if not any(node.op in ops.FLOW_OPS for node in graph.nodes):
        return graph
    return graph.with_outputs(_Outliner().rebuilt(graph.outputs, {}))


class _Outliner:
    def __init__(self) -> None:
        self._flows, self._fixed = Flows(), FixedValues()

    def rebuilt(self, results: Sequence[Node], given: Mapping[Node, Node]) -> tuple[Node, ...]:
        done = dict(given)
        for node in self._flows.order(results, given):
            done[node] = self._call(node, done) if node.op in ops.FLOW_OPS else rewired(node, done)
        return tuple(done[node] for node in results)

    def _call(self, node: Node, done: Mapping[Node, Node]) -> Node:
        """Constants stay in the bodies, whose kernels pack them."""
        flow, depth = self._flows[node], node.attrs["depth"]
        outer = {x: x for x in flow.reads if not self._fixed.is_fixed(x)}
        for x in (x for block in flow.blocks for x in block.nodes):
            if x.op is ops.captured and x.attrs["depth"] == depth and x.inputs[0] in flow.reads:
                outer[x] = x.inputs[0]
        state = node.attrs.get("state", ())
        types = [*state, *(x.type for x in outer)]
        inputs = tuple(ops.input_(name=f"x{at}", type=type_) for at, type_ in enumerate(types))
        given = {x: inputs[x.attrs["index"]] for x in flow.carried}
        given.update(zip(outer, inputs[len(state) :], strict=True))
        graphs = tuple(Graph(inputs, self.rebuilt(block.results, given)) for block in flow.blocks)
        sizes = {name for graph in graphs for x in graph.nodes for name in symbols_of(x)}
        return call_bodies(
            *(done[x] for x in (*flow.starts, *outer.values())),
            bodies=Bodies(node, graphs, flow.symbols),
            results=node.attrs["results"],
            sizes=tuple(map(symbol, sorted(sizes - flow.symbols))),
        ).at(node.origin)
