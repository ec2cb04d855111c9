"""What a kernel computes at each point of its tensor: elementwise ops over loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphq.caching import cached_property
from graphq.ir import Array
from graphq.lowering.plan.views import View

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


@dataclass(frozen=True, eq=False)
class Expr:
    """``op`` is an elementwise or reducing op's name, or one of these:

    - ``load`` reads ``view``, and ``constant`` is ``array``, which broadcasts;
    - ``anchor`` is what the main op of the kernel gives, which is at most ``largest`` in size;
    - ``fma`` is ``a * b + c``;
    - ``to_levels`` rounds a float below 2**31 to its unsigned dtype, and ``to_levels_checked`` any
      float. The latter faults unless its second operand is finite: the first may overflow, and is
      then clipped.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: np.dtype[Any]
    view: View | None = None
    array: Array | None = None
    largest: float = math.inf

    @cached_property
    def size(self) -> int:
        """The number of ops, were nothing shared."""
        return 1 + sum(arg.size for arg in self.args)

    def moved(self, move: Callable[[View], View]) -> Expr:
        """The same expression on moved views."""
        if self.view:
            return load(move(self.view))
        return replace(self, args=tuple(arg.moved(move) for arg in self.args))


def load(view: View) -> Expr:
    return Expr("load", (), view.buffer.dtype, view)


def parts(roots: Iterable[Expr], known: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """``roots`` and what they are made of, operands first, stopping short of ``known`` ones."""
    found: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in found and not known(expr):
            for arg in expr.args:
                visit(arg)
            found[expr] = None

    for root in roots:
        visit(root)
    return list(found)


def views_of(roots: Iterable[Expr]) -> list[View]:
    """Every view that is read, those of looked-up indices included."""
    return [view for expr in parts(roots) if expr.view for view in expr.view.with_indices()]


def rewritten(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """``roots`` with ``change`` applied to every part, after it was to the part's operands."""
    roots = list(roots)
    done: dict[Expr, Expr] = {}
    for expr in parts(roots):
        done[expr] = change(replace(expr, args=tuple(done[arg] for arg in expr.args)))
    return [done[root] for root in roots]
