"""A group is the work of one kernel: a main op, if any, and the elementwise ops fused with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphq.ir import INT8, UINT8, Shape
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.arithmetic import shortened
from graphq.lowering.plan.expressions import Expr, parts, rewritten, views_of
from graphq.lowering.plan.views import View


@dataclass(eq=False)
class Group:
    """``kind`` is the main op's name, or ``"map"`` where there is none.

    Vectors run along ``axis``; a map that reduces nothing leaves the choice to its kernel.
    ``origins`` are the positions, in the user's graph, of the nodes that it computes.
    """

    kind: str
    shape: Shape
    axis: int | None = None
    operands: Sequence[Expr] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origins: set[str] = field(default_factory=set)
    size: int = 0
    stores: list[tuple[View, Expr]] = field(default_factory=list)

    def operand_view(self, position: int) -> View:
        view = self.operands[position].view
        assert view, "the operand was not stored"
        return view

    @property
    def is_int8(self) -> bool:
        """Whether it multiplies bytes or, having no weights, reads and writes only bytes."""
        if "filter" in self.attrs:
            return bool(self.attrs["filter"].int8)
        return all(view.buffer.dtype in (UINT8, INT8) for view in self.views if view.writers)

    @property
    def views(self) -> list[View]:
        """What it writes, and then what it reads."""
        return [*(view for view, _ in self.stores), *views_of([*self.results, *self.operands])]

    @property
    def result_shape(self) -> Shape:
        """Empty only if there is nothing to do: the sum of an empty row is still a value."""
        reduces = self.kind == "map" and self.axis is not None
        return with_size(self.shape, self.axis or 0, 1) if reduces else self.shape

    @property
    def results(self) -> list[Expr]:
        return [expr for _, expr in self.stores]


@dataclass(frozen=True)
class Member:
    """A value that a group computes. It is stored at ``view`` only if another group reads it."""

    group: Group
    expr: Expr
    view: View


def finished(members: Sequence[Member], outputs: Sequence[View]) -> list[Group]:
    """The groups that ``outputs`` need, in order, each with its stores."""
    needed = {writer for view in outputs for writer in view.writers}
    numbers: dict[Group, list[int]] = {}
    for number, member in enumerate(members):
        numbers.setdefault(member.group, []).append(number)
    for group in reversed(numbers):
        values = _in_registers({number: members[number].expr for number in numbers[group]})
        stored = [number for number in numbers[group] if number in needed]
        if stored:
            results = shortened([values[number] for number in stored])
            views = [members[number].view for number in stored]
            group.stores = list(zip(views, results, strict=True))
            if group.kind == "pool":
                group.operands = shortened(group.operands)
            needed.update(w for view in views_of([*results, *group.operands]) for w in view.writers)
    return [group for group in numbers if group.stores]


def _in_registers(exprs: Mapping[int, Expr]) -> dict[int, Expr]:
    """Each member's expression, reading the group's other members directly and the rest once."""
    values: dict[int, Expr] = {}
    distinct: dict[object, Expr] = {}

    def shared(expr: Expr) -> Expr:
        if expr.view and expr.view.whole and expr.view.writers[0] in values:
            return values[expr.view.writers[0]]
        view = expr.view and replace(expr.view, whole=False)
        return distinct.setdefault((expr.op, expr.args, expr.dtype, view), expr)

    for number, expr in exprs.items():
        [values[number]] = rewritten([expr], shared)
    return values


def is_cheap(group: Group, most: int) -> bool:
    return sum(bool(expr.args) for expr in parts(group.results)) <= most
