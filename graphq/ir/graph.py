"""A model as an immutable graph. A pass makes a new graph and leaves the old one whole."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.forking import NO_FORK
from graphq.ir.blocks import Flows
from graphq.ir.node import Array, Node, ancestors, const
from graphq.ir.ops.control import FLOW_OPS
from graphq.ir.origin import NOWHERE, Origin
from graphq.ir.size import Guard
from graphq.ir.text import graph_text
from graphq.ir.walk import Walk

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Whatever ``outputs`` need, from ``inputs``. Dead nodes are simply not part of it.

    ``guards`` are the conditions on input sizes under which tracing was valid.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    guards: tuple[Guard, ...] = ()
    output_names: tuple[str, ...] = ()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after its operands."""
        nodes = ancestors([*self.inputs, *self.outputs])
        for node in nodes[len(self.inputs) :]:
            if node.op.name == "input":
                raise GraphqError(f"The graph reads {node.attrs['name']!r}, which is not an input.")
        return tuple(nodes)

    @cached_property
    def constants(self) -> tuple[Node, ...]:
        return tuple(node for node in self.nodes if node.is_const)

    @cached_property
    def guarded(self) -> tuple[Node, ...]:
        """Outside all bodies: a guard in one is checked only when that runs."""
        has_bodies = any(node.op in FLOW_OPS for node in self.nodes)
        return guarded(Flows().order(self.outputs) if has_bodies else self.nodes)

    @cached_property
    def walk(self) -> Walk:
        """To the outputs, from a value for each input and constant."""
        return Walk(self.outputs, {*self.inputs, *self.constants})

    @cached_property
    def network(self) -> nx.MultiDiGraph[Node]:
        """The graph in networkx: an edge runs from operand to user, keyed by its position."""
        with NO_FORK:  # only now, as it takes longer to import than a model does to load
            import networkx as nx

        network: nx.MultiDiGraph[Node] = nx.MultiDiGraph()
        network.add_nodes_from(self.nodes)
        for node in self.nodes:
            for position, operand in enumerate(node.inputs):
                network.add_edge(operand, node, key=position)
        return network

    def users(self, node: Node) -> list[Node]:
        """The distinct nodes that read ``node``. Being an output is not counted."""
        return list(self.network.successors(node))

    def rebuild(self, change: Callable[[Node, Node], Node]) -> Graph:
        """A new graph with ``change(old, new)`` in the place of each node.

        ``new`` is ``old`` on its operands' replacements; returning it changes nothing.
        """
        done: dict[Node, Node] = {}
        for node in self.nodes:
            done[node] = change(node, rewired(node, done))
        return replace(self, outputs=tuple(done[node] for node in self.outputs))

    def with_constants(self, values: Iterable[Array]) -> Graph:
        """The same graph with other ``values`` for its ``constants``."""
        pairs = zip(self.constants, values, strict=True)
        new = {old: const(value, old.dtype).at(old.origin) for old, value in pairs}
        return self.rebuild(lambda old, node: new.get(old, node))

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        """The graph that computes other values, inner ones for instance, from the same inputs."""
        return Graph(self.inputs, tuple(outputs), self.guards)

    def __str__(self) -> str:
        return graph_text(self.inputs, self.nodes, self.outputs, self.guards)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"

    def _repr_svg_(self) -> str:
        from graphq.ir.drawing import graph_svg

        return graph_svg(self.nodes)


def guarded(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """For each set of guards among ``nodes``, the first that has it, without its operands."""
    first: dict[tuple[Guard, ...], Node] = {}
    for node in nodes:
        first.setdefault(node.guards, node)
    return tuple(replace(node, inputs=(), attrs={}) for guards, node in first.items() if guards)


def rewired(node: Node, replacements: Mapping[Node, Node]) -> Node:
    """``node`` on its operands' replacements; ``node`` itself if none has one."""
    inputs = tuple(replacements.get(operand, operand) for operand in node.inputs)
    if inputs == node.inputs:
        return node
    if all(new.type == old.type for new, old in zip(inputs, node.inputs, strict=True)):
        return replace(node, inputs=inputs)
    return node.with_inputs(*inputs)


def located(result: Node, old: Container[Node], origin: Origin) -> Node:
    """``result``, with ``origin`` for the nodes that have none between it and the ``old`` ones."""
    return all_located([result], old, origin)[0]


def all_located(results: Sequence[Node], old: Container[Node], origin: Origin) -> list[Node]:
    """The same for several, which go on sharing what they share."""
    done: dict[Node, Node] = {}
    for node in ancestors(results, stop=old):
        new = rewired(node, done)
        done[node] = new if node.origin != NOWHERE or node.op.name == "input" else new.at(origin)
    return [done.get(result, result) for result in results]


def expanded(node: Node, keep: Callable[[Node], bool] = lambda node: False) -> Node:
    """``node`` written in primitive ops, and in those composite ones that ``keep`` accepts."""
    if node.op.expand is None or keep(node):
        return node
    result = node.op.expand(*node.inputs, **node.attrs)
    done: dict[Node, Node] = {}
    for inner in ancestors([result], stop=node.inputs):
        done[inner] = expanded(rewired(inner, done).at(node.origin), keep)
    return done.get(result, result)
