"""Listing and drawing matches, with nothing rewritten."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Graph, Node
from graphq.ir.drawing import graph_svg
from graphq.rewrite.matches import Attempt, Match, attempts
from graphq.rewrite.pattern import Pattern, pattern_svg
from graphq.rewrite.rules import Rule, Rules, RuleSet, rule
from graphq.rewrite.workspace import Workspace


@dataclass(frozen=True)
class Drawing:
    """An SVG picture, which a notebook shows by itself."""

    svg: str

    def _repr_svg_(self) -> str:
        return self.svg


def draw(subject: Graph | Pattern | Rule, marked: Iterable[Match | Node] = ()) -> Drawing:
    """A pattern, a rule's pattern, or a graph with some of its matches or nodes marked."""
    if isinstance(subject, Pattern | Rule):
        return Drawing(pattern_svg([subject] if isinstance(subject, Pattern) else subject.patterns))
    nodes = [node for x in marked for node in (x.nodes if isinstance(x, Match) else [x])]
    return Drawing(graph_svg(as_graph(subject).nodes, nodes))


class Matches(tuple[Match, ...]):
    """A tuple of matches, which a notebook shows marked on their graph."""

    graph: Graph

    def __new__(cls, matches: Iterable[Match], graph: Graph) -> Matches:
        self = super().__new__(cls, matches)
        self.graph = graph
        return self

    def _repr_svg_(self) -> str:
        return draw(self.graph, self).svg


def find(rules: Rules | Pattern, graph: Graph) -> Matches:
    """Every place in ``graph``, as it stands, where a rule would apply or a pattern fits."""
    space = Workspace(as_graph(graph))
    tried = (x for one in RuleSet(as_rule(rules)) for x in every_attempt(one, space))
    return Matches((x.match for x in tried if not x.refusal), graph)


def every_attempt(rule: Rule, space: Workspace) -> Iterator[Attempt]:
    """The best attempt at each set of outputs, on the nodes of the caller's own graph."""
    found: dict[frozenset[Node], Attempt] = {}
    for node in space.readers:
        for attempt in attempts(rule, rule.variants, node, space):
            key = frozenset(attempt.match.outputs)
            if key not in found or (found[key].refusal and not attempt.refusal):
                found[key] = attempt
    return (replace(x, match=_original(x.match, space)) for x in found.values())


def _original(match: Match, space: Workspace) -> Match:
    def back(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(space.originals[node] for node in nodes)

    captures = {k: back([x])[0] if isinstance(x, Node) else x for k, x in match.captures.items()}
    return Match(match.rule, back(match.outputs), back(match.nodes), captures)


def as_rule(subject: Any) -> Any:
    """A bare pattern as a rule that accepts every match."""
    if not isinstance(subject, Pattern):
        return subject
    return rule(subject.named("_"), name="the pattern")(lambda _: replace(_))


def as_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise GraphqError(
            f"This needs a graph, not a {type(graph).__name__}; get one with "
            "graphq.trace(model, example_inputs)."
        )
    return graph
