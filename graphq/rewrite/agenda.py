"""Which rule to try at which node next. An edit wakes only the matches that it could enable."""

from __future__ import annotations

import functools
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


class _Index:
    """Where each rule of a set could lie, by the names of ops alone."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.paths = _Paths()
        self._variants: dict[tuple[str, ...], dict[int, list[Variant]]] = {}
        for index, rule in enumerate(rules):
            for variant in rule.variants:
                self._learn(index, variant)

    def plausible(self, node: Node) -> dict[int, list[Variant]]:
        """By rule, the variants that suit the op of ``node`` and the ops of its operands."""
        key = node.op.name, *[operand.op.name for operand in node.inputs]
        if key not in self._variants:
            found = [[v for v in rule.variants if v.anchor.lined_up(node)] for rule in self.rules]
            self._variants[key] = {index: some for index, some in enumerate(found) if some}
        return self._variants[key]

    def _learn(self, index: int, variant: Variant) -> None:
        for steps in nx.single_target_shortest_path(variant.network, variant.anchor).values():
            if steps[0].op:
                paths = self.paths
                for step in steps:
                    paths = paths.onward.setdefault(step.op or ANY_OP, _Paths())
                paths.rules.add(index)


_index_of = functools.lru_cache(maxsize=8)(_Index)


class Agenda:
    """Earlier rules first. Within a rule, the latest edit first, then the graph's own order."""

    def __init__(self, rules: RuleSet, space: Workspace) -> None:
        self._index, self._readers = _index_of(tuple(rules)), space.readers
        self._waiting: list[dict[Node, None]] = [{} for _ in rules]
        self._first = 0
        for node in reversed(space.readers):
            for index in self._index.plausible(node):
                self._waiting[index][node] = None

    def wake(self, node: Node) -> None:
        """Try again every rule that ``node`` could be a part of."""
        if node.op.name in ("const", "input"):
            return
        todo = [(paths, node) for paths in self._index.paths.after(node)]
        while todo:
            paths, node = todo.pop()
            if paths.rules:
                for index in paths.rules.intersection(self._index.plausible(node)):
                    self._waiting[index][node] = None
                    self._first = min(self._first, index)
            if paths.onward:
                todo += [(p, user) for user in self._readers[node] for p in paths.after(user)]

    def __iter__(self) -> Iterator[tuple[Rule, list[Variant], Node]]:
        while self._first < len(self._waiting):
            index = self._first
            if not self._waiting[index]:
                self._first += 1
                continue
            node, _ = self._waiting[index].popitem()
            if node in self._readers:
                yield self._index.rules[index], self._index.plausible(node).get(index, []), node
