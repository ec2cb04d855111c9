"""Anchored matching: networkx's subgraph matcher, run on the neighbourhood of one node.

The neighbourhood is gathered by the names of ops alone, and has a vertex for each way that a nearby
node might play a step. So two steps may land on one node, as ``a + b`` does on ``x + x``, and
swapped operands are one more vertex. networkx then finds the vertices that meet their steps'
conditions and are wired as the steps are.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from typing import TypeAlias

import networkx as nx

from graphq.ir import Node
from graphq.rewrite.variants import Step, Variant

Users: TypeAlias = Callable[[Node], Iterable[Node]]
Embedding: TypeAlias = dict[Step, Node]
_Candidate: TypeAlias = tuple[Step, Node, tuple[Node, ...]]
"""A step, a node with its op, and the node's operands in an order that has its operands' ops."""


class _Matcher(nx.isomorphism.DiGraphMatcher):
    """A vertex of the neighbourhood is a position in ``candidates``."""

    def __init__(self, candidates: list[_Candidate], variant: Variant) -> None:
        super().__init__(_neighbourhood(candidates), variant.skeleton)
        self.candidates = candidates

    def candidate_pairs_iter(self) -> Generator[tuple[int, Step], None, None]:
        """A vertex is for one step, and checking its wiring for another would be time lost."""
        for vertex, step in super().candidate_pairs_iter():
            if self.candidates[vertex][0] is step:
                yield vertex, step

    def semantic_feasibility(self, vertex: int, step: Step) -> bool:
        return Step.accepts(*self.candidates[vertex])


def embeddings(variant: Variant, anchor: Node, users: Users) -> Iterator[Embedding]:
    """Every way that ``variant`` lies on the graph with its anchor step at ``anchor``."""
    candidates = _candidates(variant, anchor, users)
    if not candidates:
        return
    try:
        for mapping in _Matcher(candidates, variant).subgraph_monomorphisms_iter():
            embedding: Embedding = {}
            for vertex in mapping:
                embedding.update(Step.covered(*candidates[vertex]))
            if len({embedding[step] for step in variant.outputs}) == len(variant.outputs):
                yield embedding
    finally:
        candidates.clear()  # the matcher is a reference cycle, and would keep old weights alive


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
                    # A search costs several times what it does to see that the anchor rules it out.
                    if step is variant.anchor and not step.accepts(node, operands):
                        continue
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
    for vertex, (step, node, _) in enumerate(candidates):
        network.add_node(vertex)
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
