"""Deciding which fusion computes a value, and which values are stored at all.

An expression joins the fusion that made its latest operand, if it reads that operand point for
point. Fusions run in the order that they were opened, so this can never make a cycle.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from graphq.ir import Shape
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.expressions import Expr, rewritten, views_of
from graphq.lowering.plan.fusion.arithmetic import shortened
from graphq.lowering.plan.fusion.fusions import Fusion
from graphq.lowering.plan.views import View, same_points

_LARGEST_FUSION = 160


@dataclass(frozen=True)
class _Member:
    """A value that a fusion computes. It is stored at ``view`` only if another fusion reads it."""

    fusion: Fusion
    expr: Expr
    view: View


class FusionBuilder:
    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._ranks: dict[Fusion, int] = {}

    def add(
        self, fusion: Fusion, expr: Expr, view: View, origins: Iterable[int | None] = ()
    ) -> View:
        """Has ``fusion`` compute ``expr``, and gives the view to read it by."""
        view = replace(view, writers=(len(self._members),), whole=True)
        self._ranks.setdefault(fusion, len(self._ranks))
        self._members.append(_Member(fusion, expr, view))
        fusion.size += expr.size
        fusion.origins.update(at for at in origins if at is not None)
        return view

    def stored(self, expr: Expr, view: View, origins: Iterable[int | None] = ()) -> View:
        """The same, in the fusion that suits it or else a new one."""
        fusion = self.open_fusion(expr, view.shape)
        if not fusion or (fusion.axis is not None and not view.is_contiguous_along(fusion.axis)):
            fusion = Fusion("map", view.shape)
        return self.add(fusion, expr, view, origins)

    def open_fusion(self, expr: Expr, shape: Shape) -> Fusion | None:
        """The latest fusion that ``expr`` reads, if it can be computed there."""
        reads = [(self._members[w], view) for view in views_of([expr]) for w in view.writers]
        if not reads:
            return None
        fusion = max((member.fusion for member, _ in reads), key=self._ranks.__getitem__)
        own = [(member, view) for member, view in reads if member.fusion is fusion]
        if not all(view.whole for _, view in own) or fusion.size + expr.size > _LARGEST_FUSION:
            return None
        if same_points(shape, fusion.shape):
            in_full = any(same_points(member.view.shape, shape) for member, _ in own)
            return fusion if in_full or shape == fusion.shape else None
        if fusion.kind == "map" and fusion.axis is not None:
            return fusion if same_points(shape, with_size(fusion.shape, fusion.axis, 1)) else None
        return None

    def reducing_fusion(self, expr: Expr, shape: Shape, axis: int) -> Fusion:
        """A fusion that can reduce ``expr`` along ``axis``."""
        fusion = self.open_fusion(expr, shape)
        if not fusion or fusion.kind != "map" or fusion.axis not in (None, axis):
            fusion = Fusion("map", shape)
        fusion.axis = axis
        return fusion

    def finished(self, outputs: Sequence[View]) -> list[Fusion]:
        """The fusions that ``outputs`` need, in order, each with its stores."""
        needed = {writer for view in outputs for writer in view.writers}
        exprs: dict[Fusion, dict[int, Expr]] = {fusion: {} for fusion in self._ranks}
        for number, member in enumerate(self._members):
            exprs[member.fusion][number] = member.expr
        for fusion in reversed(exprs):
            if stored := [number for number in exprs[fusion] if number in needed]:
                values = _in_registers(exprs[fusion])
                results = shortened([values[number] for number in stored])
                views = [self._members[number].view for number in stored]
                fusion.stores = list(zip(views, results, strict=True))
                if fusion.kind in ("pool", "segments"):
                    fusion.operands = shortened(fusion.operands)
                needed.update(w for view in fusion.views[len(stored) :] for w in view.writers)
        return [fusion for fusion in exprs if fusion.stores]


def _in_registers(exprs: Mapping[int, Expr]) -> dict[int, Expr]:
    """Each member's expression, reading the fusion's other members directly and the rest once."""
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
