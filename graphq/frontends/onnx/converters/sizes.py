"""What is known of run-time sizes, and tensors that hold them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from graphq.check.stand_ins import usual_shapes
from graphq.errors import GraphqError
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import ints, scalar, sizes, symbolic
from graphq.frontends.converting.views import view
from graphq.frontends.spellings import typed
from graphq.ir import BOOL, Array, Dim, Graph, Guard, Node, Size, ancestors, const, ops, symbol
from graphq.ir.size import (
    evaluate,
    larger,
    never_negative,
    smaller,
    substituted,
    symbol_name,
    symbols,
)
from graphq.store import limits

_LONGEST = 64
_MOST_STEPS = 200
_TRIED = (*range(1, 66), limits.INTEGER // 2)
FINEST = 256
"""The largest denominator of a factor by which float32 multiplies any likely size exactly."""
_WHY = "The model was read for inputs that are not empty"
_BRANCH = "An If on a size, as for squeeze(dim), decides a rank, so only the example's way was read"


class Facts:
    """``guards`` are the conditions on the inputs' sizes that converters have come to rely on.

    ``example`` has the example's sizes, and ``usual`` has common ones where there is none.
    ``lengths`` are the sizes that some tensor has.
    """

    def __init__(
        self, inputs: Sequence[Node], example: dict[str, int], fresh: Iterator[Size]
    ) -> None:
        shapes = zip(inputs, usual_shapes(Graph(tuple(inputs), ())), strict=True)
        pairs = (pair for x, shape in shapes for pair in zip(x.shape, shape, strict=True))
        self.usual = {name: n for size, n in pairs if (name := symbol_name(size))} | example
        self.example, self.fresh = example, fresh
        self.lengths: set[Dim] = set()
        self.guards: dict[Guard, None] = {}

    def is_count(self, size: Dim) -> bool:
        """Whether it is never negative.

        That is assumed, with a guard, if only an empty input says otherwise, or if it cannot be
        proved but no trial does, as for a remainder.
        """
        if never_negative(size) or size in self.lengths:
            return True
        names = symbols(size)
        if not names or not names <= self.usual.keys() or evaluate(size, dict(self.usual)) < 0:
            return False
        shifted = substituted(size, {name: symbol(name) + 1 for name in names})
        if never_negative(shifted) or _passes_trials(size):
            self.guards[Guard(size, ">=", 0, _WHY)] = None
            return True
        return False

    def at_least_zero(self, size: Dim) -> Dim:
        return size if self.is_count(size) else larger(size, 0)

    def holds(self, left: Dim, relation: str, right: Dim, why: str = _BRANCH) -> bool:
        """For the example, of "==" or ">=". Any input for which it differs is then refused."""
        guard = Guard(left, relation, right, why)
        require(guard.symbols <= self.usual.keys())
        holds = guard.holds(dict(self.usual))
        sides = (left, "!=", right) if relation == "==" else (right, ">=", left + 1)
        if guard.symbols:
            self.guards[guard if holds else Guard(*sides, why)] = None
        return holds

    def decide(self, condition: Node) -> bool:
        """The same for a boolean that compares sizes."""
        operands = condition.inputs
        if condition.is_const:
            return bool(condition.value.item())
        if condition.op in (ops.reshape, ops.cast, ops.logical_not) and operands[0].dtype == BOOL:
            return self.decide(operands[0]) != (condition.op is ops.logical_not)
        if condition.op in (ops.logical_and, ops.logical_or):
            return (all if condition.op is ops.logical_and else any)(map(self.decide, operands))
        if condition.op is ops.cast:
            return not self.holds(sizes(operands)[0], "==", 0)
        require(condition.op in (ops.equal, ops.less, ops.less_equal))
        left, right = sizes(operands)
        if condition.op is ops.equal:
            return self.holds(left, "==", right)
        return self.holds(right, ">=", left + (condition.op is ops.less))


def _passes_trials(size: Dim) -> bool:
    """With several symbols, each is tried as the smallest and as the largest."""
    names = sorted(symbols(size))
    trials = (
        dict.fromkeys(names, others) | {name: n}
        for name in names
        for others in ((1, _TRIED[-1]) if names[1:] else (1,))
        for n in _TRIED
    )
    with contextlib.suppress(GraphqError, ZeroDivisionError):
        return all(evaluate(size, trial) >= 0 for trial in trials)
    return False


def is_short(node: Node) -> bool:
    """Whether it could be a shape."""
    numbers = [size for size in node.shape if isinstance(size, int)]
    return len(numbers) == node.rank and math.prod(numbers) <= _LONGEST


def tensor_of(values: Array, dtype: np.dtype[Any]) -> Node:
    """From an array of sizes."""
    values = np.asarray(values, object)
    if not (free := [size for size in values.flat if isinstance(size, Size)]):
        return const(values.astype(dtype))
    require(dtype.itemsize >= 4)
    # The product of any two must still be within the limits.
    require(max(len(size.terms) for size in free) ** 2 <= limits.SIZE_TERMS)
    require(max(len(size.text) for size in free) * _LONGEST <= limits.SIZE_CHARACTERS)
    parts = [view(scalar(size), [1]) for size in values.flat]
    return typed(view(ops.concat(*parts, axis=0) if parts[1:] else parts[0], values.shape), dtype)


def whole_sizes(node: Node) -> Array | None:
    """``symbolic``, also of floats that are whole numbers."""
    if node.dtype.kind != "f":
        return symbolic(node)
    found = _quotients(node) if is_short(node) else None
    return found[0] if found and (found[1] == 1).all() else None


def rounded_sizes(node: Node, facts: Facts) -> Array | None:
    """What a float tensor comes to when it is cast to integers, if sizes decide that."""
    if (found := _quotients(node)) is None:
        return None
    if not all(bottom == 1 or facts.is_count(top) for top, bottom in np.broadcast(*found)):
        return None
    return np.asarray(found[0] // found[1], object)


def _quotients(node: Node) -> tuple[Array, Array] | None:
    """Sizes over positive numbers. Only the last division may round, which a floor cannot see."""
    found: dict[Node, tuple[Array, Array] | None] = {}
    if len(nodes := ancestors([node])) > _MOST_STEPS:
        return None
    for inner in nodes:
        found[inner] = _quotient(inner, found) if is_short(inner) else None
    return found[node]


def _quotient(
    node: Node, known: Mapping[Node, tuple[Array, Array] | None]
) -> tuple[Array, Array] | None:
    if node.dtype.kind != "f":
        return None if (values := symbolic(node)) is None else _arrays(node, values, 1)
    if node.is_const:
        if not (abs(node.value) <= limits.INTEGER).all():
            return None
        exact = np.frompyfunc(lambda x: Fraction(x).as_integer_ratio(), 1, 2)(node.value)
        return _arrays(node, *exact) if np.all(exact[1] <= FINEST) else None
    name, count = node.op.name, 1 if node.op is ops.take else len(node.inputs)
    parts = [part for x in node.inputs[:count] if (part := known[x])]
    if not parts or len(parts) < count:
        return None
    # NumPy would hand back a scalar's value bare.
    a, b, c, d = (x.reshape(x.shape or 1) for x in (*parts[0], *parts[-1]))
    if name in ("cast", "floor", "ceil"):
        results = {"cast": (a, b), "floor": (a // b, 1), "ceil": (-(-a // b), 1)}
        return _arrays(node, *results[name])
    if name in ("reshape", "concat", "slice", "take") and node.op.compute:
        is_fixed = not any(isinstance(x, Size) for x in node.attrs.values())
        if not is_fixed or not all(x.is_const for x in node.inputs[count:]):
            return None
        index = [x.value for x in node.inputs[count:]]
        moved = (node.op.compute(*side, *index, **node.attrs) for side in zip(*parts, strict=True))
        return _arrays(node, *moved)
    if any(FINEST % bottom for bottom in (*b.flat, *d.flat)):
        return None
    if name == "clip":
        for limit, bound in ((node.attrs["low"], larger), (node.attrs["high"], smaller)):
            if math.isfinite(limit) and (limit % 1 or abs(limit) > limits.INTEGER):
                return None
            a = np.frompyfunc(bound, 2, 1)(a, b * int(limit)) if math.isfinite(limit) else a
        return _arrays(node, a, b)
    if name in ("maximum", "minimum"):
        bound = larger if name == "maximum" else smaller
        return _arrays(node, np.frompyfunc(bound, 2, 1)(a * d, c * b), b * d)
    if name == "div" and all(isinstance(x, int) and x > 0 for x in c.flat):
        return _arrays(node, a * d, b * c)
    if name == "mul":
        return _arrays(node, a * c, b * d)
    if name in ("add", "sub"):
        return _arrays(node, a * d + c * b * (1 if name == "add" else -1), b * d)
    return None


def _arrays(node: Node, *sides: Any) -> tuple[Array, Array]:
    shape = ints(node.shape)
    tops, bottoms = (np.broadcast_to(np.asarray(x, object), shape or 1) for x in sides)
    return tops.reshape(shape), bottoms.reshape(shape)
