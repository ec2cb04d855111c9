"""Walking from nodes to all that they need, and back again with a value for each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from graphq.ir.blocks import Flows
from graphq.ir.node import Node


class Walk:
    """An order in which to work out ``wanted`` from the nodes ``given``, in any kind of value.

    A loop or a branch is one step, which gets the values of its ``Flow``'s operands.
    """

    def __init__(self, wanted: Sequence[Node], given: Container[Node]) -> None:
        flows = Flows()
        self._wanted = wanted
        self._order = [(node, flows.operands(node)) for node in flows.order(wanted, given)]
        self._uses = Counter([*wanted, *(x for _, operands in self._order for x in operands)])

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
                node, operands = next(waiting)
                values[node] = compute(node, [used(operand) for operand in operands])
            yield used(wanted)
