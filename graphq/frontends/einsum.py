"""Einstein summation as matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphq.errors import GraphqError
from graphq.ir import Dim, Node, const, ops
from graphq.ir.size import product


class Einsum(NamedTuple):
    """Made of a framework's own converters, which know its weights when they see them."""

    matmul: Callable[[Node, Node], Node]
    reshaped: Callable[[Node, Sequence[Dim]], Node]
    permuted: Callable[[Node, Sequence[int]], Node]

    def __call__(self, equation: str, operands: Sequence[Node]) -> Node:
        terms, result = _labels(equation, operands)

        def contract(left: tuple[Node, str], position: int) -> tuple[Node, str]:
            (a, first), b, second = left, operands[position], terms[position]
            needed = result + "".join(terms[position + 1 :])
            batch = "".join(c for c in first if c in second and c in needed)
            # An axis that one operand broadcasts along is summed in the other alone.
            shared = _long_axes(a, first) & _long_axes(b, second)
            inner = "".join(c for c in first if c in shared and c not in needed)
            rows = "".join(c for c in first if c not in second and c in needed)
            columns = "".join(c for c in second if c not in first and c in needed)
            y = self.matmul(
                self._arranged(a, first, *batch, rows, inner),
                self._arranged(b, second, *batch, inner, columns),
            )
            sizes = dict(zip(first + second, a.shape + b.shape, strict=True))
            shape = (*y.shape[:-2], *(sizes[c] for c in rows + columns))
            return self.reshaped(y, shape), batch + rows + columns

        y, labels = functools.reduce(contract, range(1, len(terms)), (operands[0], terms[0]))
        return self._arranged(y, labels, *result)

    def _arranged(self, x: Node, labels: str, *groups: str) -> Node:
        """``x`` with one axis for each group of labels, summed over the labels in no group."""
        wanted = "".join(groups)
        summed = [axis for axis, label in enumerate(labels) if label not in wanted]
        shape = [product(x.shape[labels.index(label)] for label in group) for group in groups]
        order = [*map(labels.index, wanted), *summed]
        if x.is_const and not summed:
            return const(x.value.transpose(order).reshape(shape), x.dtype)
        x = ops.reduce_sum(x, axes=summed) if summed else x
        return self.reshaped(self.permuted(x, order), shape)


def _labels(equation: str, operands: Sequence[Node]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits in the place of ``...``."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], ""
    for term, x in zip(left.split(","), operands, strict=True):
        digits = "0123456789"[: x.rank - len(term) + 3][::-1] if "..." in term else ""
        terms.append(term.replace("...", digits))
        widest = max(widest, digits, key=len)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if any(len(set(term)) < len(term) for term in terms):
        raise GraphqError("An einsum that takes a diagonal is left to its framework.")
    return terms, result.replace("...", widest)


def _long_axes(x: Node, labels: str) -> set[str]:
    return {label for label, size in zip(labels, x.shape, strict=True) if size != 1}
