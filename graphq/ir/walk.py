"""Walking from nodes to all that they need, and back again with a value for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from graphq.ir.node import Node


def ancestors(roots: Sequence[Node], stop: Container[Node] = ()) -> list[Node]:
    """``roots`` and all that they need, operands first, leaving out ``stop`` and what is behind."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.inputs))
    return order


class Walk:
    """An order in which to work out ``wanted`` from the nodes ``given``, in any kind of value."""

    def __init__(self, wanted: Sequence[Node], given: Container[Node]) -> None:
        order = ancestors(wanted, stop=given)
        # Host ops go first, as a node may need a size that one of them finds and none of its data.
        if hosts := [node for node in order if node.op.name == "host"]:
            order = ancestors([*hosts, *wanted], stop=given)
        self._wanted, self._order = wanted, order
        self._uses = Counter([*wanted, *(operand for node in order for operand in node.inputs)])

    def values(
        self, given: Mapping[Node, Any], compute: Callable[[Node, list[Any]], Any]
    ) -> Iterator[Any]:
        """Each is worked out when it is asked for, and dropped after its last use."""
        values, uses, waiting = dict(given), dict(self._uses), iter(self._order)

        def used(node: Node) -> Any:
            uses[node] -= 1
            return values[node] if uses[node] else values.pop(node)

        for wanted in self._wanted:
            while wanted not in values:
                node = next(waiting)
                values[node] = compute(node, [used(operand) for operand in node.inputs])
            yield used(wanted)
