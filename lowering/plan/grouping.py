"""Deciding which group computes a value, and which values are stored at all.

An expression joins the group that made its latest operand, if it reads that operand point for
point. Groups run in the order that they were opened, so this can never make a cycle.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from graphq.ir import Shape
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.arithmetic import shortened
from graphq.lowering.plan.expressions import Expr, rewritten, views_of
from graphq.lowering.plan.groups import Group
from graphq.lowering.plan.views import View, same_points

_LARGEST_GROUP = 160


@dataclass(frozen=True)
class _Member:
    """A value that a group computes. It is stored at ``view`` only if another group reads it."""

    group: Group
    expr: Expr
    view: View


class Grouping:
    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._ranks: dict[Group, int] = {}

    def add(self, group: Group, expr: Expr, view: View, origins: Iterable[int | None] = ()) -> View:
        """Has ``group`` compute ``expr``, and gives the view to read it by."""
        view = replace(view, writers=(len(self._members),), whole=True)
        self._ranks.setdefault(group, len(self._ranks))
        self._members.append(_Member(group, expr, view))
        group.size += expr.size
        group.origins.update(at for at in origins if at is not None)
        return view

    def stored(self, expr: Expr, view: View, origins: Iterable[int | None] = ()) -> View:
        """The same, in the group that suits it or else a new one."""
        group = self.open_group(expr, view.shape)
        if not group or (group.axis is not None and not view.is_contiguous_along(group.axis)):
            group = Group("map", view.shape)
        return self.add(group, expr, view, origins)

    def open_group(self, expr: Expr, shape: Shape) -> Group | None:
        """The latest group that ``expr`` reads, if it can be computed there."""
        reads = [(self._members[w], view) for view in views_of([expr]) for w in view.writers]
        if not reads:
            return None
        group = max((member.group for member, _ in reads), key=self._ranks.__getitem__)
        own = [(member, view) for member, view in reads if member.group is group]
        if not all(view.whole for _, view in own) or group.size + expr.size > _LARGEST_GROUP:
            return None
        if same_points(shape, group.shape):
            in_full = any(same_points(member.view.shape, shape) for member, _ in own)
            return group if in_full or shape == group.shape else None
        if group.kind == "map" and group.axis is not None:
            return group if same_points(shape, with_size(group.shape, group.axis, 1)) else None
        return None

    def reducing_group(self, expr: Expr, shape: Shape, axis: int) -> Group:
        """A group that can reduce ``expr`` along ``axis``."""
        group = self.open_group(expr, shape)
        if not group or group.kind != "map" or group.axis not in (None, axis):
            group = Group("map", shape)
        group.axis = axis
        return group

    def finished(self, outputs: Sequence[View]) -> list[Group]:
        """The groups that ``outputs`` need, in order, each with its stores."""
        needed = {writer for view in outputs for writer in view.writers}
        exprs: dict[Group, dict[int, Expr]] = {group: {} for group in self._ranks}
        for number, member in enumerate(self._members):
            exprs[member.group][number] = member.expr
        for group in reversed(exprs):
            if stored := [number for number in exprs[group] if number in needed]:
                values = _in_registers(exprs[group])
                results = shortened([values[number] for number in stored])
                views = [self._members[number].view for number in stored]
                group.stores = list(zip(views, results, strict=True))
                if group.kind == "pool":
                    group.operands = shortened(group.operands)
                needed.update(w for view in group.views[len(stored) :] for w in view.writers)
        return [group for group in exprs if group.stores]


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
