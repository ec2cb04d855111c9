"""Checking mode: each rewrite is run before and after, on the values of a real input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Array, Graph, Node, ancestors, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.blocks import Flows
from graphq.rewrite.matches import Match
from graphq.rewrite.workspace import location

TOLERANCE = 1e-3
"""Of the largest value. Reordered float32 sums differ by far less, and a wrong rule by more."""


class Checker:
    """Works out the value of a node when a rewrite first needs it, and remembers it."""

    def __init__(self, graph: Graph, arrays: Sequence[Array]) -> None:
        self._sizes = bind_inputs(graph, arrays)
        self._values: dict[Node, Any] = dict(zip(graph.inputs, arrays, strict=True))

    def compare(self, match: Match, replacements: Sequence[Node]) -> None:
        for old, new in zip(match.outputs, replacements, strict=True):
            try:
                before = self._value(old)
            except GraphqError:
                if any(node.op in ops.ARGUMENT_OPS for node in ancestors([old])):
                    continue  # it is in a body that this input does not reach
                raise
            if difference := _difference(before, self._value(new)):
                raise GraphqError(
                    f"Rule {match.rule.name!r} changed the numbers in {location(old)}: "
                    f"{difference}. Mend its replacement, or rule this case out with require(...)."
                )

    def forget(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._values.pop(node, None)

    def _value(self, root: Node) -> Array:
        flows = Flows()
        for node in flows.order([root], self._values):
            operands = [self._values[operand] for operand in flows.operands(node)]
            self._values[node] = reference.compute(node, operands, self._sizes)
        return np.asarray(self._values[root])


def _difference(before: Array, after: Array) -> str:
    """In words, or nothing if the two agree."""
    if before.shape != after.shape:
        return f"the shape was {before.shape} and became {after.shape}"
    if before.dtype.kind == "f":
        # A mask's huge values must not hide errors among the ordinary ones.
        largest = np.abs(before).max(where=np.abs(before) < 1e4, initial=0)
        wrong = ~np.isclose(after, before, TOLERANCE, TOLERANCE * largest, equal_nan=True)
    else:
        wrong = after != before
    if not wrong.any():
        return ""
    errors = np.abs(after[wrong].astype(float) - before[wrong])
    at = tuple(np.argwhere(wrong)[errors.argmax()])
    return (
        f"{wrong.sum()} of {wrong.size} values differ, the worst at {list(map(int, at))}, "
        f"which was {before[at]:.6g} and became {after[at]:.6g}"
    )
