"""Values that no input's data reaches: constants, and what follows from sizes alone."""

from __future__ import annotations

from graphq.ir import Array, Node, ancestors, ops, reference
from graphq.ir.node import symbols_of


class FixedValues:
    def __init__(self) -> None:
        self._kinds: dict[Node, int] = {}

    def _kind(self, node: Node) -> int:
        """0 for a constant, 1 for a value that sizes fix, and 2 for data."""
        for part in ancestors([node], stop=self._kinds):
            kind = max((self._kinds[operand] for operand in part.inputs), default=0)
            if part.op.has_items or part.op in (ops.input_, *ops.ARGUMENT_OPS):
                kind = 2
            self._kinds[part] = kind or int(bool(symbols_of(part)))
        return self._kinds[node]

    def is_constant(self, node: Node) -> bool:
        return self._kind(node) == 0

    def is_fixed(self, node: Node) -> bool:
        return self._kind(node) < 2

    def value(self, node: Node) -> Array:
        """A constant's array."""
        value: Array = node.value if node.is_const else reference.values_of([node], {}, {})[0]
        return value

    def of_rank(self, node: Node, rank: int) -> Array:
        """The same, with the leading axes that broadcasting would give it."""
        value = self.value(node)
        return value.reshape((1,) * (rank - value.ndim) + value.shape)


def is_by_channel(*arrays: Array) -> bool:
    """Whether each varies along axis 1 at most."""
    return all(array.ndim > 1 and array.size == array.shape[1] for array in arrays)
