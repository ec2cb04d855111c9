"""Anchored matching: networkx's subgraph matcher, run on the neighbourhood of one node.

The neighbourhood has a vertex for each way that a nearby node can play a step. So two steps may
land on one node, as ``a + b`` does on ``x + x``, and swapped operands are one more vertex.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeAlias

import networkx as nx

from graphq.ir import Node
from graphq.rewrite.variants import Step, Variant

Users: TypeAlias = Callable[[Node], Iterable[Node]]
Embedding: TypeAlias = dict[Step, Node]
_Placement: TypeAlias = tuple[Node, tuple[Node, ...]]
_Neighbourhood: TypeAlias = dict[Step, list[_Placement]]


def embeddings(variant: Variant, anchor: Node, users: Users) -> Iterator[Embedding]:
    """Every way that ``variant`` lies on the graph with its anchor step at ``anchor``."""
    nearby = _neighbourhood(variant, anchor, users)
    if nearby is None:
        return
    forced = all(len(placements) == 1 for placements in nearby.values())
    for embedding in _only(nearby) if forced else _search(variant, nearby):
        if len({embedding[step] for step in variant.outputs}) == len(variant.outputs):
            yield embedding


def _placements(step: Step, nodes: Iterable[Node]) -> list[_Placement]:
    placements: list[_Placement] = []
    for node in nodes:
        # A hole is only offered what its reader's step has already lined up.
        orders = step.lined_up(node) if step.op else [()]
        if orders and (not step.conditions or all(c.holds(node) for c in step.conditions)):
            placements += [(node, operands) for operands in orders]
    return placements


def _neighbourhood(variant: Variant, anchor: Node, users: Users) -> _Neighbourhood | None:
    nearby: _Neighbourhood = {}
    for part in variant.parts:
        starts = [anchor] if part.link is None else [node for node, _ in nearby[part.link]]
        for _ in range(part.distance):
            starts = [user for node in starts for user in users(node)]
        offered = {part.steps[0]: dict.fromkeys(starts)}
        for step in part.steps:
            nearby[step] = _placements(step, offered[step])
            if not nearby[step]:
                return None
            for _, operands in nearby[step]:
                for child, operand in zip(step.operands, operands, strict=True):
                    offered.setdefault(child, {})[operand] = None
    return nearby


def _only(nearby: _Neighbourhood) -> Iterator[Embedding]:
    """With one placement for each step there is nothing to search, only edges to confirm."""
    embedding = {step: node for step, ((node, _),) in nearby.items()}
    if all(
        embedding[child] is operand or child.identity(embedding[child]) == child.identity(operand)
        for step, ((_, operands),) in nearby.items()
        for child, operand in zip(step.operands, operands, strict=True)
    ):
        yield embedding


def _search(variant: Variant, nearby: _Neighbourhood) -> Iterator[Embedding]:
    vertices = [(step, *placement) for step in nearby for placement in nearby[step]]
    network: nx.DiGraph[int] = nx.DiGraph()
    playing: dict[tuple[Step, Hashable], list[int]] = {}
    for vertex, (step, node, _) in enumerate(vertices):
        network.add_node(vertex, step=step)
        playing.setdefault((step, step.identity(node)), []).append(vertex)
    for vertex, (step, _, operands) in enumerate(vertices):
        pairs = zip(step.operands, operands, strict=True)
        wanted = dict.fromkeys((child, child.identity(operand)) for child, operand in pairs)
        if len(wanted) == len(set(step.operands)):
            network.add_edges_from((i, vertex) for key in wanted for i in playing.get(key, ()))
    matcher = nx.isomorphism.DiGraphMatcher(
        network, variant.network, node_match=lambda a, b: a["step"] is b["step"]
    )
    for mapping in matcher.subgraph_monomorphisms_iter():
        yield {step: vertices[vertex][1] for vertex, step in mapping.items()}
