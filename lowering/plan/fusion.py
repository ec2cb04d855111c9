"""One pass over a region that gives each value a layout and a group.

An elementwise op joins the group that made its latest operand, if it reads that operand point for
point. Views, index selections and dequantize compute nothing here: they become part of the loads
of whoever reads them. A copy is added wherever a kernel needs a layout that its operand lacks, and
is itself fused like any elementwise op.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.ir import Dim, Graph, Node, Shape, ops
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.expressions import REDUCTIONS, Expr, load, parts, views_of
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.groups import Group, Member, finished
from graphq.lowering.plan.views import Order, View, innermost_last, new_view, reshapable_order

_LARGEST_INLINED, _LARGEST_GROUP, _MOST_LOOKUPS = 48, 160, 8
_MOVES = ("reshape", "transpose", "expand", "slice", "take")
POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")


def fused(graph: Graph, any_layout: bool) -> tuple[list[Group], list[View], list[View]]:
    """The groups in order, and the views of the graph's inputs and outputs."""
    fuser = _Fuser(graph)
    inputs = [new_view(node.dtype, node.shape, external=True) for node in graph.inputs]
    fuser.values.update(zip(graph.inputs, map(load, inputs), strict=True))
    for node in graph.nodes[len(inputs) :]:
        if not fuser.fixed.is_fixed(node):
            fuser.visit(node)
    outputs = []
    for node in graph.outputs:
        value = fuser.value(node)
        order = _order_of(value) if any_layout else None
        outputs.append(fuser.stored(value, new_view(node.dtype, node.shape, order, external=True)))
    return finished(fuser.members, outputs), inputs, outputs


def _order_of(expr: Expr) -> Order:
    """The layout of the operand that varies along most axes, and is the latest of those."""

    def weight(view: View) -> tuple[int, int]:
        return sum(map(view.varies, range(len(view.shape)))), max(view.writers, default=-1)

    return max((part.view for part in parts([expr]) if part.view), key=weight).order()


def _ones(shape: Shape) -> list[bool]:
    return [size == 1 for size in shape]


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.fixed = FixedValues()
        self.values: dict[Node, Expr] = {}
        self.members: list[Member] = []
        self._ranks: dict[Group, int] = {}
        self._origins: dict[Expr, set[str]] = defaultdict(set)
        self._node = graph.outputs[0]
        self._users: dict[Node, set[Node | None]] = defaultdict(set)
        self._places: dict[Node, tuple[Node, Dim]] = {}
        self._concats: dict[Node, View] = {}
        for node in graph.outputs:
            self._users[node].add(None)
        for node in graph.nodes:
            start: Dim = 0
            for operand in node.inputs:
                self._users[operand].add(node)
                if node.op is ops.concat:
                    self._places.setdefault(operand, (node, start))
                    start = start + operand.shape[node.attrs["axis"]]

    def value(self, node: Node) -> Expr:
        if node not in self.values:
            self.values[node] = self._fixed_value(node)
        return self.values[node]

    def _fixed_value(self, node: Node) -> Expr:
        if node.op is ops.expand:
            return self.value(node.inputs[0]).moved(lambda view: view.broadcast(node.shape))
        if self.fixed.is_constant(node):
            array = np.ascontiguousarray(self.fixed.value(node))
            return load(new_view(node.dtype, node.shape, array=array))
        return load(new_view(node.dtype, node.shape, recipe=node))

    def visit(self, node: Node) -> None:
        self._node, name = node, node.op.name
        visit: Callable[[Node], Expr] = (
            self._moved
            if name in _MOVES
            else self._elementwise
            if node.op.elementwise
            else self._reduced
            if name in REDUCTIONS
            else self._pooled
            if name in POOLS
            else getattr(self, f"_{name}")
        )
        self.values[node] = visit(node)

    # Where values are stored

    def _home(self, node: Node, order: Order) -> View:
        """A place for ``node``: inside the concat that reads it, where the layouts agree."""
        chain = [node]
        while chain[-1] in self._places and chain[-1] not in self._concats:
            chain.append(self._places[chain[-1]][0])
        top = chain.pop()
        view = self._concats.get(top) or new_view(top.dtype, top.shape, order)
        if chain and not view.is_contiguous_along(order[-1]):
            return new_view(node.dtype, node.shape, order)
        for part in reversed(chain):
            concat, start = self._places[part]
            self._concats[concat] = view
            axis = concat.attrs["axis"]
            view = view.sliced(axis, start, part.shape[axis]).broadcast(part.shape)
        return view

    def _new_group(self, kind: str, shape: Shape, axis: int | None = None, **more: Any) -> Group:
        group = Group(kind, shape, axis, **more)
        self._ranks[group] = len(self._ranks)
        return group

    def _add(self, group: Group, expr: Expr, view: View) -> View:
        view = replace(view, writers=(len(self.members),), whole=True)
        self.members.append(Member(group, expr, view))
        group.size += expr.size
        group.origins.add(self._node.layer)
        for part in parts([expr, *group.operands]):
            group.origins.update(self._origins.get(part, ()))
        return view

    def _open_group(self, expr: Expr, shape: Shape) -> Group | None:
        """The latest group that ``expr`` reads, if it can be computed there."""
        reads = [(self.members[w], view) for view in views_of([expr]) for w in view.writers]
        if not reads:
            return None
        group = max((member.group for member, _ in reads), key=self._ranks.__getitem__)
        own = [(member, view) for member, view in reads if member.group is group]
        if not all(view.whole for _, view in own) or group.size + expr.size > _LARGEST_GROUP:
            return None
        if _ones(shape) == _ones(group.shape):
            in_full = any(_ones(member.view.shape) == _ones(shape) for member, _ in own)
            return group if in_full or shape == group.shape else None
        if group.kind == "map" and group.axis is not None:
            return group if _ones(shape) == _ones(with_size(group.shape, group.axis, 1)) else None
        return None

    def stored(self, expr: Expr, view: View) -> View:
        """Computes ``expr`` into ``view``."""
        group = self._open_group(expr, view.shape)
        if not group or (group.axis is not None and not view.is_contiguous_along(group.axis)):
            group = self._new_group("map", view.shape)
        return self._add(group, expr, view)

    def _plain(self, node: Node, axis: int | None = None, in_arena: bool = False) -> Expr:
        """``node`` as one strided load, contiguous along ``axis``."""
        value = self.value(node)
        view = value.view
        if view and not view.lookups:
            placed = view.buffer.in_arena or not in_arena
            if placed and (axis is None or view.is_contiguous_along(axis)):
                return value
        order = _order_of(value) if axis is None else innermost_last(node.rank, axis)
        self.values[node] = load(self.stored(value, new_view(node.dtype, node.shape, order)))
        return self.values[node]

    # Ops that compute nothing

    def _moved(self, node: Node) -> Expr:
        x, attrs = node.inputs[0], node.attrs
        value = self.value(x)
        if node.op is ops.take:
            return self._taken(node, x, node.inputs[1])
        if node.op is ops.reshape and not all(v.can_reshape(node.shape) for v in views_of([value])):
            view = new_view(
                x.dtype, x.shape, reshapable_order(_order_of(value), x.shape, node.shape)
            )
            # Sizes that are equal only by a guard can hide where the blocks of axes end.
            view = view if view.can_reshape(node.shape) else new_view(x.dtype, x.shape)
            value = load(self.stored(value, view))
        moves: dict[str, Callable[[View], View]] = {
            "reshape": lambda view: view.reshaped(node.shape),
            "transpose": lambda view: view.transposed(attrs["axes"]),
            "expand": lambda view: replace(view.broadcast(node.shape), whole=False),
            "slice": lambda view: view.sliced(
                attrs["axis"], attrs["start"], node.shape[attrs["axis"]], attrs["step"]
            ),
        }
        return value.moved(moves[node.op.name])

    def _taken(self, node: Node, x: Node, indices: Node) -> Expr:
        value, index, axis = self.value(x), self._plain(indices).view, node.attrs["axis"]
        if len(views_of([value])) > _MOST_LOOKUPS:
            value = self._plain(x)
        assert index
        is_read = any(view.varies(axis) for view in views_of([value]))
        return value.moved(lambda view: view.taken(axis, index, checked=not is_read))

    def _concat(self, node: Node) -> Expr:
        axis = node.attrs["axis"]
        if node not in self._concats:
            leader = next(x for x in node.inputs if not self.fixed.is_fixed(x))
            self._concats[node] = self._home(node, _order_of(self.value(leader)))
        view = self._concats[node]
        writers: list[int] = []
        start: Dim = 0
        for part in node.inputs:
            place = view.sliced(axis, start, part.shape[axis]).broadcast(part.shape)
            have = self.value(part).view
            if not have or replace(have, writers=(), whole=False) != replace(place, writers=()):
                have = self.stored(self.value(part), place)
            writers += have.writers
            start = start + part.shape[axis]
        return load(replace(view, writers=tuple(writers)))

    # Ops that fuse

    def _elementwise(self, node: Node) -> Expr:
        operands = tuple(self._broadcast(x, node.shape) for x in node.inputs)
        expr = Expr(node.op.name, operands, node.dtype)
        if self._is_inlined(node, expr):
            self._origins[expr] = {node.layer}
            return expr
        group = self._open_group(expr, node.shape)
        fixes_order = group and group.axis is not None and node.shape[group.axis] != 1
        order = _order_of(expr)
        if group and group.axis is not None and fixes_order:
            order = (*(axis for axis in order if axis != group.axis), group.axis)
        return load(self.stored(expr, self._home(node, order)))

    def _broadcast(self, node: Node, shape: Shape) -> Expr:
        value = self.value(node)
        return value if node.shape == shape else value.moved(lambda view: view.broadcast(shape))

    def _is_inlined(self, node: Node, expr: Expr) -> bool:
        """Whether ``node`` is computed by those who read it, and so never stored."""
        if node.op is ops.dequantize:
            return all(arg.view for arg in expr.args)
        [user, *others] = self._users[node]
        if others or not user or node.op is ops.quantize or expr.size > _LARGEST_INLINED:
            return False
        if user.op.name in REDUCTIONS:
            return True
        same_points = user.op.elementwise and _ones(user.shape) == _ones(node.shape)
        return same_points and user.op is not ops.dequantize

    def _reduced(self, node: Node) -> Expr:
        """One axis at a time, the contiguous one last: all the others run on whole vectors."""
        x, name = node.inputs[0], node.op.name
        value, shape = self.value(x), x.shape
        order = tuple(axis for axis in _order_of(value) if shape[axis] != 1)
        for axis in (*order[-2::-1], *order[-1:]):
            if axis not in node.attrs["axes"]:
                continue
            reduced = with_size(shape, axis, 1)
            view = new_view(
                node.dtype, reduced, (*(a for a in range(x.rank) if a not in order), *order)
            )
            if axis != order[-1]:
                attrs = {"op": name, "axis": axis, "shape": shape}
                group = self._new_group("pool", reduced, order[-1], operands=[value], attrs=attrs)
                expr = Expr("anchor", (), node.dtype)
            else:
                expr = Expr(name, (value,), node.dtype)
                group = self._reducing_group(value, shape, axis)
            value, shape = load(self._add(group, expr, view)), reduced
        return value if value.view else load(self.stored(value, new_view(node.dtype, shape)))

    def _reducing_group(self, value: Expr, shape: Shape, axis: int) -> Group:
        group = self._open_group(value, shape)
        if not group or group.kind != "map" or group.axis not in (None, axis):
            group = self._new_group("map", shape)
        group.axis = axis
        return group

    # Main ops

    def _anchor(
        self, node: Node, axis: int, operands: Sequence[Expr], order: Order = (), **named: Any
    ) -> Expr:
        kind, attrs = named.get("kind", node.op.name), named.get("attrs", node.attrs)
        group = self._new_group(kind, node.shape, axis, operands=operands, attrs=attrs)
        expr = Expr(named.get("result", "anchor"), (), node.dtype)
        home = self._home(node, order or innermost_last(node.rank, axis))
        return load(self._add(group, expr, home))

    def _sums(self, node: Node) -> Expr:
        filter = node.attrs["filter"]
        reads_past_the_end = filter.int8 or filter.is_padded
        x = self._plain(node.inputs[0], filter.axis, reads_past_the_end)
        kind = "depthwise" if filter.is_depthwise else "conv" if filter.window else "linear"
        result = "int8_sums" if filter.int8 else "anchor"
        return self._anchor(node, filter.axis, [x], kind=kind, result=result)

    def _pooled(self, node: Node) -> Expr:
        x = node.inputs[0]
        value = self.value(x)
        if not all(view.strides[1] in (0, 1) for view in views_of([value])):
            value = self._plain(x, 1)
        attrs = {**node.attrs, "op": node.op.name, "shape": x.shape}
        return self._anchor(node, 1, [value], kind="pool", attrs=attrs)

    def _matmul(self, node: Node) -> Expr:
        a, b = node.inputs
        return self._anchor(node, node.rank - 1, [self._plain(a), self._plain(b, b.rank - 1)])

    def _attention(self, node: Node) -> Expr:
        last = node.rank - 1
        operands = [self._plain(x, x.rank - 1) for x in node.inputs]
        # With the layout of the queries, heads that were split off a row join up again for free.
        order = (*(axis for axis in _order_of(operands[0]) if axis != last), last)
        return self._anchor(node, last, operands, order)

    def _cumsum(self, node: Node) -> Expr:
        return self._anchor(node, node.attrs["axis"], [self._plain(node.inputs[0])])
