"""Which rule to try at which node next. An edit wakes only the matches that it could enable."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import networkx as nx

from graphq.ir import Node
from graphq.rewrite.pattern import ANY_OP
from graphq.rewrite.rules import Rule, RuleSet
from graphq.rewrite.variants import Variant
from graphq.rewrite.workspace import Workspace


@dataclass
class _Paths:
    """A trie of the op names met on the way from a step up to its anchor."""

    onward: dict[str, _Paths] = field(default_factory=dict)
    rules: set[int] = field(default_factory=set)

    def after(self, node: Node) -> list[_Paths]:
        return [self.onward[name] for name in (node.op.name, ANY_OP) if name in self.onward]


class Agenda:
    """Earlier rules first. Within a rule, the latest edit first, then the graph's own order."""

    def __init__(self, rules: RuleSet, space: Workspace) -> None:
        self._rules, self._space = list(rules), space
        self._paths = _Paths()
        self._variants: dict[tuple[str, ...], dict[int, list[Variant]]] = {}
        for index, rule in enumerate(self._rules):
            for variant in rule.variants:
                self._learn(index, variant)
        self._heap: list[tuple[int, int, Node]] = []
        self._waiting: set[tuple[int, Node]] = set()
        self._clock = itertools.count(0, -1)
        for node in reversed(list(space.network)):
            for paths in self._paths.after(node):
                self._push(paths, node)

    def wake(self, node: Node) -> None:
        """Try again every rule that ``node`` could be a part of."""
        if node.op.name in ("const", "input"):
            return
        todo = [(paths, node) for paths in self._paths.after(node)]
        while todo:
            paths, node = todo.pop()
            self._push(paths, node)
            if paths.onward:
                todo += [(p, user) for user in self._space.users(node) for p in paths.after(user)]

    def __iter__(self) -> Iterator[tuple[Rule, list[Variant], Node]]:
        while self._heap:
            index, _, node = heapq.heappop(self._heap)
            self._waiting.remove((index, node))
            if node in self._space:
                yield self._rules[index], self._plausible(node).get(index, []), node

    def _plausible(self, node: Node) -> dict[int, list[Variant]]:
        """By rule, the variants that suit the op of ``node`` and the ops of its operands."""
        key = node.op.name, *(operand.op.name for operand in node.inputs)
        if key not in self._variants:
            found = [[v for v in rule.variants if v.anchor.lined_up(node)] for rule in self._rules]
            self._variants[key] = {index: some for index, some in enumerate(found) if some}
        return self._variants[key]

    def _learn(self, index: int, variant: Variant) -> None:
        for steps in nx.single_target_shortest_path(variant.network, variant.anchor).values():
            if steps[0].op:
                paths = self._paths
                for step in steps:
                    paths = paths.onward.setdefault(step.op or ANY_OP, _Paths())
                paths.rules.add(index)

    def _push(self, paths: _Paths, node: Node) -> None:
        for index in paths.rules.intersection(self._plausible(node)):
            if (index, node) not in self._waiting:
                self._waiting.add((index, node))
                heapq.heappush(self._heap, (index, next(self._clock), node))
