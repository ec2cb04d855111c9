"""Anchored matching: networkx's subgraph matcher, run on the neighbourhood of one node.

The neighbourhood is gathered by the names of ops alone, and has a vertex for each way that a nearby
node might play a step. So two steps may land on one node, as ``a + b`` does on ``x + x``, and
swapped operands are one more vertex. networkx then finds the vertices that meet their steps'
conditions and are wired as the steps are.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import networkx as nx

from graphq.ir import Node
from graphq.rewrite.variants import Step, Variant

Users: TypeAlias = Callable[[Node], Iterable[Node]]
Embedding: TypeAlias = dict[Step, Node]
_Candidate: TypeAlias = tuple[Step, Node, tuple[Node, ...]]
"""A step, a node with its op, and the node's operands in an order that has its operands' ops."""


def embeddings(variant: Variant, anchor: Node, users: Users) -> Iterator[Embedding]:
    """Every way that ``variant`` lies on the graph with its anchor step at ``anchor``."""
    candidates = _candidates(variant, anchor, users)
    if not candidates:
        return
    network = _neighbourhood(candidates)
    matcher = nx.isomorphism.DiGraphMatcher(network, variant.skeleton, node_match=_plays)
    try:
        for mapping in matcher.subgraph_monomorphisms_iter():
            embedding: Embedding = {}
            for vertex in mapping:
                embedding.update(Step.covered(*candidates[vertex]))
            if len({embedding[step] for step in variant.outputs}) == len(variant.outputs):
                yield embedding
    finally:
        network.clear()  # the matcher is a reference cycle, and would keep replaced weights alive


def _plays(vertex: dict[str, Any], wanted: dict[str, Any]) -> bool:
    step, node, operands = vertex["candidate"]
    if step is not wanted["step"]:
        return False
    if "accepted" not in vertex:  # networkx asks more than once
        vertex["accepted"] = step.accepts(node, operands)
    return bool(vertex["accepted"])


def _candidates(variant: Variant, anchor: Node, users: Users) -> list[_Candidate]:
    """Empty if a step has none."""
    candidates: list[_Candidate] = []
    for branch in variant.branches:
        starts = [node for step, node, _ in candidates if step is branch.link] or [anchor]
        for _ in range(branch.distance):
            starts = [user for node in starts for user in users(node)]
        offered = {branch.steps[0]: dict.fromkeys(starts)}
        for step in branch.steps:
            if step.is_leaf:
                continue
            before = len(candidates)
            for node in offered[step]:
                for operands in step.lined_up(node):
                    candidates.append((step, node, operands))
                    for child, operand in zip(step.operands, operands, strict=True):
                        offered.setdefault(child, {})[operand] = None
            if len(candidates) == before:
                return []
    return candidates


def _neighbourhood(candidates: list[_Candidate]) -> nx.DiGraph[int]:
    """An edge leads to each candidate from those that are its operands."""
    network: nx.DiGraph[int] = nx.DiGraph()
    playing: dict[tuple[Step, Hashable], list[int]] = {}
    for vertex, candidate in enumerate(candidates):
        step, node, _ = candidate
        network.add_node(vertex, candidate=candidate)
        playing.setdefault((step, step.identity(node)), []).append(vertex)
    for vertex, (step, _, operands) in enumerate(candidates):
        pairs = zip(step.operands, operands, strict=True)
        wanted = dict.fromkeys((child, child.identity(operand)) for child, operand in pairs)
        # A step that is read twice has one edge, which stands for both operands.
        if len(wanted) == len(set(step.operands)):
            for key in wanted:
                for source in playing.get(key, ()):
                    network.add_edge(source, vertex)
    return network
