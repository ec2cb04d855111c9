"""Patterns: expressions with holes, which look like what they match."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import networkx as nx
import numpy as np

from graphq.errors import GraphqError
from graphq.ir import OPS, Node
from graphq.ir.drawing import Box, svg

ANY_OP = "any"
_TOLERANCE = 1e-5  # models spell 1/6 and sqrt(2/pi) to five or six digits

Reader: TypeAlias = Callable[[Node], Any]
PatternLike: TypeAlias = "Pattern | float"


@dataclass(frozen=True)
class Condition:
    """Something that one node must satisfy. ``found`` says what a node has instead."""

    wanted: str
    holds: Callable[[Node], Any]
    found: Callable[[Node], str] = lambda node: ""


def _itself(node: Node) -> Node:
    return node


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """A hole, an op on other patterns, or a choice among ``options``.

    A method wraps its pattern as a choice of one, so ``p`` and ``p.named("n")`` stay one value.
    Arithmetic with a number also matches Paddle's form of it, which is a factor and a shift.
    """

    op: str | None = None
    operands: tuple[Pattern, ...] = ()
    more_operands: bool = False
    options: tuple[Pattern, ...] = ()
    name: str | None = None
    read: Reader = _itself
    conditions: tuple[Condition, ...] = ()
    is_shared: bool = False
    label: str = ""
    is_choice: bool = False

    __array_ufunc__ = None  # so that `array * pattern` reaches __rmul__

    def named(self, name: str) -> Pattern:
        """Capture the matched node, and pass it to the rule as ``name``."""
        return Pattern(options=(self,), name=name)

    def optional(self) -> Pattern:
        """This op, or else just its first operand."""
        core = self
        while core.options:
            core = core.options[0]
        if not core.operands:
            raise GraphqError(f"{self} cannot be optional: only an op with an operand can be.")
        return self | core.operands[0]

    def shared(self) -> Pattern:
        """Match even if something outside the match reads this op; it then stays in the graph."""
        return Pattern(options=(self,), is_shared=True)

    def where(
        self,
        test: Callable[[Any], Any] | None = None,
        why: str | None = None,
        *,
        rank: int | None = None,
        shape: Sequence[int | None] | None = None,
        dtype: Any = None,
    ) -> Pattern:
        """Match only if ``test`` accepts what would be captured here, and the type is as given.

        ``why`` completes "it must ...". In ``shape``, None is any size.
        """
        conditions = []
        if rank is not None:
            conditions.append(Condition(f"have rank {rank}", lambda node: node.rank == rank))
        if shape is not None:
            conditions.append(Condition(f"have shape {shape}", lambda n: agrees(shape, n.shape)))
        if dtype is not None:
            kind = np.dtype(dtype)
            conditions.append(Condition(f"be {kind}", lambda node: node.dtype == kind))
        if test is not None:
            wanted = why or f"pass {_test_name(test)}"
            conditions.append(Condition(wanted, lambda node: test(self.read(node))))
        return Pattern(options=(self,), read=self.read, conditions=tuple(conditions))

    def __or__(self, other: PatternLike) -> Pattern:
        other = as_pattern(other)
        read = self.read if self.read is other.read else _itself
        return Pattern(options=(self, other), read=read, is_choice=True)

    def __add__(self, other: PatternLike) -> Pattern:
        return call("add", (self, other))

    def __radd__(self, other: PatternLike) -> Pattern:
        return call("add", (other, self))

    def __sub__(self, other: PatternLike) -> Pattern:
        written = call("sub", (self, other))
        return written if isinstance(other, Pattern) else _also(written, self + -other)

    def __rsub__(self, other: PatternLike) -> Pattern:
        return _also(call("sub", (other, self)), self * -1 + other)

    def __mul__(self, other: PatternLike) -> Pattern:
        return call("mul", (self, other))

    def __rmul__(self, other: PatternLike) -> Pattern:
        return call("mul", (other, self))

    def __truediv__(self, other: PatternLike) -> Pattern:
        written = call("div", (self, other))
        return (
            written
            if isinstance(other, Pattern) or not other
            else _also(written, self * (1 / other))
        )

    def __rtruediv__(self, other: PatternLike) -> Pattern:
        return call("div", (other, self))

    def __pow__(self, exponent: float) -> Pattern:
        power = call("power", (self,), {"exponent": exponent})
        return _also(power, self * self) if exponent == 2 else power

    def __matmul__(self, other: Pattern) -> Pattern:
        return call("matmul", (self, other))

    def __neg__(self) -> Pattern:
        return _also(call("neg", (self,)), self * -1)

    def __repr__(self) -> str:
        if self.is_choice:
            return f"({' | '.join(map(repr, self.options))})"
        if self.options:
            return repr(self.options[0])
        if self.op is None:
            return self.label
        parts = [*map(repr, self.operands), "..." * self.more_operands, self.label]
        return f"{self.op}({', '.join(filter(None, parts))})"

    def _repr_svg_(self) -> str:
        return pattern_svg([self])


def _also(written: Pattern, respelled: Pattern) -> Pattern:
    """Either matches, but only the first is shown."""
    return Pattern(options=(written, respelled))


def agrees(wanted: Any, actual: Any) -> bool:
    """Whether an attribute is as a pattern gives it: None is anything, and a function a test."""
    if wanted is None:
        return True
    if callable(wanted) and not isinstance(wanted, type):
        return bool(wanted(actual))
    if isinstance(wanted, tuple | list) and isinstance(actual, tuple | list):
        return len(wanted) == len(actual) and all(map(agrees, wanted, actual))
    if isinstance(actual, float) and isinstance(wanted, int | float):
        return math.isclose(wanted, actual, rel_tol=_TOLERANCE)
    return bool(wanted == actual)


def attribute(key: str, wanted: Any, of: Reader = lambda node: node.attrs) -> Condition:
    """The condition that a node has an attribute ``key`` that agrees with ``wanted``."""
    is_test = callable(wanted) and not isinstance(wanted, type)
    return Condition(
        f"have a {key} that passes {_test_name(wanted)}" if is_test else f"have {key}={wanted}",
        lambda node: key in of(node) and agrees(wanted, of(node)[key]),
        lambda node: (
            f"it has {key}={of(node)[key]}"
            if key in of(node)
            else f"its attributes are: {', '.join(of(node)) or 'none'}"
        ),
    )


def array_of(node: Node) -> Any:
    return node.value


def number_of(node: Node) -> Any:
    return node.value.item()


IS_CONSTANT = Condition("be a constant", lambda node: node.is_const)
IS_SCALAR = Condition("be a single number", lambda node: node.is_const and node.value.size == 1)
_KEEPS_RANK = Condition(
    "get no extra axes from its single number",
    lambda node: (
        node.rank == 0 or any(x.rank == node.rank and not IS_SCALAR.holds(x) for x in node.inputs)
    ),
)


def as_pattern(operand: Any) -> Pattern:
    """A pattern as it is, and a number as the constant that equals it."""
    if isinstance(operand, Pattern):
        return operand
    if not isinstance(operand, int | float | np.number):
        raise GraphqError(
            f"A pattern cannot hold a {type(operand).__name__}: its operands are other patterns "
            "and numbers. Match a tensor with value.NAME, or a constant one with const.NAME."
        )
    number = operand.item() if isinstance(operand, np.number) else operand
    equal = Condition(f"be {number}", lambda node: agrees(number, number_of(node)))
    return Pattern(read=number_of, conditions=(IS_SCALAR, equal), label=f"{number:g}")


def call(
    op: str, operands: Sequence[PatternLike | EllipsisType], attrs: dict[str, Any] | None = None
) -> Pattern:
    """The pattern for an op. A last operand of ``...`` stands for any further ones."""
    more = bool(operands) and operands[-1] is ...
    patterns = tuple(map(as_pattern, operands[: len(operands) - more]))
    attrs = attrs or {}
    conditions = [attribute(key, wanted) for key, wanted in attrs.items()]
    if op in OPS and OPS[op].elementwise and any(p.read is number_of for p in patterns):
        conditions.append(_KEEPS_RANK)
    label = ", ".join(f"{key}={'?' if callable(x) else x}" for key, x in attrs.items())
    return Pattern(op, patterns, more, conditions=tuple(conditions), label=label)


def _test_name(test: Callable[..., Any]) -> str:
    name = getattr(test, "__name__", repr(test))
    if name != "<lambda>":
        return name
    return f"the test at {test.__code__.co_filename}:{test.__code__.co_firstlineno}"


def _box(pattern: Pattern, names: Sequence[str]) -> Box:
    if pattern.op is None and not pattern.options:
        kind = "number" if pattern.read is number_of else "constant" * (pattern.read is array_of)
        return Box(pattern.label, kind, kind="source")
    detail = ", ".join([*(f'"{name}"' for name in names), *filter(None, [pattern.label])])
    return Box(pattern.op or "either", detail, repr(pattern))


def pattern_svg(patterns: Sequence[Pattern]) -> str:
    """Patterns as one drawing, in which a choice is a box of its own."""
    names: dict[Pattern, list[str]] = {}
    holes: dict[str, Pattern] = {}
    network: nx.DiGraph[Hashable] = nx.DiGraph()

    def visit(pattern: Pattern) -> Pattern:
        if pattern.options and not pattern.is_choice:
            core = visit(pattern.options[0])
            if pattern.name and pattern.name not in names.setdefault(core, []):
                names[core].append(pattern.name)
                network.nodes[core]["box"] = _box(core, names[core])
            return core
        pattern = holes.setdefault(pattern.name, pattern) if pattern.name else pattern
        if pattern not in network:
            sources = [visit(part) for part in pattern.options or pattern.operands]
            network.add_node(pattern, box=_box(pattern, ()))
            network.add_edges_from((source, pattern) for source in sources)
        return pattern

    for pattern in patterns:
        visit(pattern)
    return svg(network)
