"""A pattern with its choices made: one plain graph of steps for each way that it can match."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import networkx as nx

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.ir import Node
from graphq.rewrite.pattern import ANY_OP, IS_CONSTANT, IS_SCALAR, Condition, Pattern, Reader

MOST_VARIANTS = 1024
_NOT_COMPUTED = ("input", "const", "return")


@dataclass(eq=False)
class Step:
    """One node of a variant: an op, or a hole if ``op`` is None."""

    op: str | None
    operands: tuple[Step, ...]
    more_operands: bool
    label: str
    captures: dict[str, Reader] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    is_shared: bool = False
    is_constant: bool = False
    uses: int = 0

    @cached_property
    def is_leaf(self) -> bool:
        """A hole that is used once. It ties no steps together, so it is matched with its reader."""
        return self.op is None and self.uses == 1

    def has_op(self, node: Node) -> bool:
        if self.op is None:
            return not self.is_constant or node.op.name == "const"
        return node.op.name == self.op or (self.op == ANY_OP and node.op.name not in _NOT_COMPUTED)

    def orders(self, node: Node) -> list[tuple[Node, ...]]:
        """The ways to line up the node's operands with this step's."""
        inputs, count = node.inputs, len(self.operands)
        if self.op is None or (self.more_operands and not count):
            return [()]
        if len(inputs) < count or (len(inputs) > count and not self.more_operands):
            return []
        if node.op.commutative and inputs[0] is not inputs[1]:
            return [inputs[:count], inputs[::-1][:count]]
        return [inputs[:count]]

    def lined_up(self, node: Node) -> list[tuple[Node, ...]]:
        """Those of the orders in which the node and its operands have the right ops."""
        if not self.has_op(node):
            return []
        return [order for order in self.orders(node) if all(map(Step.has_op, self.operands, order))]

    def covered(self, node: Node, operands: tuple[Node, ...]) -> list[tuple[Step, Node]]:
        """This step on ``node``, and its leaves on theirs among ``operands``."""
        pairs = zip(self.operands, operands, strict=True)
        return [(self, node), *[(child, x) for child, x in pairs if child.is_leaf]]

    def accepts(self, node: Node, operands: tuple[Node, ...]) -> bool:
        """Whether the conditions of this step and of its leaves hold."""
        for step, covered in self.covered(node, operands):
            for condition in step.conditions:
                if not condition.holds(covered):
                    return False
        return True

    def identity(self, node: Node) -> Hashable:
        """What two uses of this step must agree on. Equal constants count as one."""
        if self.is_constant and self.uses > 1:
            return node.type, node.value.tobytes()
        return node


@dataclass(frozen=True)
class Branch:
    """An output with the steps that no earlier branch has, each before its operands.

    A later branch is reached by going ``distance`` users up from the earlier step ``link``.
    """

    steps: tuple[Step, ...]
    link: Step | None = None
    distance: int = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """``network`` has an edge from each step to its users. The first branch holds the anchor."""

    outputs: tuple[Step, ...]
    network: nx.DiGraph[Step]
    branches: tuple[Branch, ...]

    @cached_property
    def anchor(self) -> Step:
        return self.branches[0].steps[0]

    @cached_property
    def skeleton(self) -> nx.DiGraph[Step]:
        """``network`` without its leaves, and with the anchor first, where a search starts."""
        skeleton: nx.DiGraph[Step] = nx.DiGraph()
        steps = [step for branch in self.branches for step in branch.steps if not step.is_leaf]
        skeleton.add_nodes_from(steps)
        skeleton.add_edges_from(self.network.out_edges(steps))
        return skeleton


def variants(outputs: Sequence[Pattern]) -> list[Variant]:
    """Each variant, the first options first, once for each output that it can be anchored at."""
    choices = list(itertools.islice(_choices(list(outputs), {}), MOST_VARIANTS + 1))
    if len(choices) > MOST_VARIANTS:
        raise GraphqError(
            f"its alternatives and optional ops combine in over {MOST_VARIANTS} ways; split it "
            "into smaller rules"
        )
    found = []
    for choice in choices:
        roots, network = _steps(outputs, choice)
        if all(root.op for root in roots):
            found += [Variant(roots, network, _branches(root, roots, network)) for root in roots]
    if not found:
        raise GraphqError("its pattern must be an op, such as op.relu(value.x), not a bare hole")
    return found


def _choices(todo: list[Pattern], made: dict[Pattern, Pattern]) -> Iterator[dict[Pattern, Pattern]]:
    seen: set[Pattern] = set()
    stack = todo[::-1]
    while stack:
        pattern = stack.pop()
        if pattern in seen:
            continue
        seen.add(pattern)
        if len(pattern.options) > 1 and pattern not in made:
            for option in pattern.options:
                yield from _choices(todo, {**made, pattern: option})
            return
        stack += [made[pattern]] if pattern in made else pattern.options or pattern.operands[::-1]
    yield made


def _steps(
    outputs: Sequence[Pattern], choice: Mapping[Pattern, Pattern]
) -> tuple[tuple[Step, ...], nx.DiGraph[Step]]:
    done: dict[Pattern, Step] = {}
    named: dict[str, Step] = {}

    def step_of(pattern: Pattern) -> Step:
        if pattern in done:
            return done[pattern]
        if pattern.options:
            step = step_of(choice.get(pattern, pattern.options[0]))
        elif pattern.name in named and named[pattern.name].op is None:
            step = named[pattern.name]
        else:
            operands = tuple(map(step_of, pattern.operands))
            step = Step(pattern.op, operands, pattern.more_operands, pattern.label)
        if pattern.name is not None:
            if named.setdefault(pattern.name, step) is not step:
                raise GraphqError(
                    f"the name {pattern.name!r} is given to two different parts of its pattern; "
                    "to repeat an op, keep its pattern in a variable and use that twice"
                )
            step.captures[pattern.name] = pattern.read
        step.conditions += [c for c in pattern.conditions if c not in step.conditions]
        step.is_constant = IS_CONSTANT in step.conditions or IS_SCALAR in step.conditions
        step.is_shared |= pattern.is_shared
        done[pattern] = step
        return step

    roots = tuple(map(step_of, outputs))
    network: nx.DiGraph[Step] = nx.DiGraph()
    for step in reversed(dict.fromkeys(done.values())):
        network.add_node(step)
        for operand in step.operands:
            network.add_edge(operand, step)
            operand.uses += 1
            operand.is_shared |= step.is_shared
    return roots, network


def _branches(anchor: Step, roots: Sequence[Step], network: nx.DiGraph[Step]) -> tuple[Branch, ...]:
    # Among steps that are ready, those with conditions come first, as they end a search soonest.
    upward = network.reverse(copy=False)
    order = list(nx.lexicographical_topological_sort(upward, lambda step: -len(step.conditions)))
    branches: list[Branch] = []
    grown: set[Step] = set()

    def grow(root: Step, link: Step | None, distance: int) -> None:
        fresh = (nx.ancestors(network, root) | {root}) - grown
        branches.append(Branch(tuple(step for step in order if step in fresh), link, distance))
        grown.update(fresh)

    grow(anchor, None, 0)
    while waiting := [root for root in roots if root not in grown]:
        links = [
            (distance, root, link)
            for root in waiting
            for link, distance in nx.single_target_shortest_path_length(network, root).items()
            if link in grown
        ]
        if not links:
            raise GraphqError("its outputs share no value; use one name in all of them")
        distance, root, link = min(links, key=lambda found: (found[2].is_constant, found[0]))
        grow(root, link, distance)
    return tuple(branches)
