"""One pass over a region that gives each value a layout and a fusion.

Views, index selections and dequantize compute nothing here: they become part of the loads of
whoever reads them. A copy is added wherever a kernel needs a layout that its operand lacks, and is
itself fused like any elementwise op.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphq.ir import Graph, Node, Shape, ops
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.expressions import REDUCTIONS, Expr, load, parts, views_of
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.fusion.builder import FusionBuilder
from graphq.lowering.plan.fusion.destinations import Destinations
from graphq.lowering.plan.fusion.fusions import Fusion
from graphq.lowering.plan.views import (
    Order,
    View,
    innermost_last,
    new_view,
    reshapable_order,
    same_points,
)

_LARGEST_INLINED, _MOST_LOOKUPS = 48, 8
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
_MOVES: dict[str, Callable[[View, Node], View]] = {
    "transpose": lambda view, node: view.transposed(node.attrs["axes"]),
    "expand": lambda view, node: replace(view.broadcast(node.shape), whole=False),
    "slice": lambda view, node: view.sliced(
        node.attrs["axis"], node.attrs["start"], node.shape[node.attrs["axis"]], node.attrs["step"]
    ),
}


def fused(
    graph: Graph, any_layout: bool, first: Node | None = None
) -> tuple[list[Fusion], list[View], list[View], View | None]:
    """The fusions in order, and the views of the graph's inputs, its outputs and ``first``.

    That is stored before any work that it does not need.
    """
    whole = graph.with_outputs([first, *graph.outputs]) if first else graph
    fuser, early = Fuser(whole), []
    for node in whole.nodes:
        fuser.visit(node)
        if node is first:
            early.append(fuser.stored(node))
    outputs = [fuser.output(node, any_layout) for node in graph.outputs]
    return fuser.builder.finished(outputs + early), fuser.inputs, outputs, next(iter(early), None)


def _order_of(expr: Expr) -> Order:
    """The layout of the operand that varies along most axes, and is the latest of those."""

    def weight(view: View) -> tuple[int, int]:
        return sum(map(view.varies, range(len(view.shape)))), max(view.writers, default=-1)

    return max((part.view for part in parts([expr]) if part.view), key=weight).order()


class Fuser:
    def __init__(self, graph: Graph) -> None:
        self.inputs = [new_view(node.dtype, node.shape, external=True) for node in graph.inputs]
        self.builder = FusionBuilder()
        self._graph, self._fixed, self._destinations = graph, FixedValues(), Destinations(graph)
        self._values = dict(zip(graph.inputs, map(load, self.inputs), strict=True))
        self._inlined: dict[Expr, int | None] = {}
        self._visitors: dict[str, Callable[[Node], Expr]] = {
            **dict.fromkeys(_MOVES, self._moved),
            **dict.fromkeys(REDUCTIONS, self._reduced),
            **dict.fromkeys(_POOLS, self._pooled),
            **dict.fromkeys(("argsort", "nms", "roi_align"), self._selected),
            **dict.fromkeys(("attention", "step_attention", "packed_attention"), self._attention),
            "appended": self._appended,
            "concat": self._concat,
            "cumsum": self._cumsum,
            "matmul": self._matmul,
            "reduce_segments": self._segments,
            "reshape": self._reshaped,
            "row_numbers": self._row_numbers,
            "sums": self._sums,
            "take": self._taken,
            "time_loop": self._time_loop,
        }

    def visit(self, node: Node) -> Expr | None:
        """How its readers get the value of ``node``. None for one that depends on no data."""
        if node.op is not ops.input_ and not self._fixed.is_fixed(node):
            visitor = self._elementwise if node.op.elementwise else self._visitors[node.op.name]
            self._values[node] = visitor(node)
        return self._values.get(node)

    def output(self, node: Node, any_layout: bool) -> View:
        order = _order_of(self._value(node)) if any_layout else None
        return self._copy(node, new_view(node.dtype, node.shape, order, external=True))

    def stored(self, node: Node) -> View:
        return self._copy(node, new_view(node.dtype, node.shape))

    def _value(self, node: Node) -> Expr:
        if node not in self._values:
            self._values[node] = self._fixed_value(node)
        return self._values[node]

    def _fixed_value(self, node: Node) -> Expr:
        if node.op is ops.expand:
            return self._moved(node)
        if self._fixed.is_constant(node):
            array = np.ascontiguousarray(self._fixed.value(node))
            return load(new_view(node.dtype, node.shape, array=array))
        return load(new_view(node.dtype, node.shape, recipe=node))

    def _origins(self, node: Node, expr: Expr) -> list[int | None]:
        return [
            node.origin.position,
            *(self._inlined[x] for x in parts([expr]) if x in self._inlined),
        ]

    def _copy(self, node: Node, view: View) -> View:
        return self.builder.stored(self._value(node), view, [node.origin.position])

    def _plain(self, node: Node, axis: int | None = None, in_arena: bool = False) -> Expr:
        """``node`` as one strided load, contiguous along ``axis``."""
        value = self._value(node)
        if (view := value.view) and not view.lookups:
            is_safe = view.buffer.in_arena or not in_arena
            if is_safe and (axis is None or view.is_contiguous_along(axis)):
                return value
        order = _order_of(value) if axis is None else innermost_last(node.rank, axis)
        self._values[node] = load(self._copy(node, new_view(node.dtype, node.shape, order)))
        return self._values[node]

    # Ops that compute nothing

    def _moved(self, node: Node) -> Expr:
        return self._value(node.inputs[0]).moved(lambda view: _MOVES[node.op.name](view, node))

    def _reshaped(self, node: Node) -> Expr:
        x, value = node.inputs[0], self._value(node.inputs[0])
        if not all(view.can_reshape(node.shape) for view in views_of([value])):
            order = reshapable_order(_order_of(value), x.shape, node.shape)
            copy = new_view(x.dtype, x.shape, order)
            # Sizes that are equal only by a guard can hide where the blocks of axes end.
            copy = copy if copy.can_reshape(node.shape) else new_view(x.dtype, x.shape)
            value = load(self._copy(x, copy))
        return value.moved(lambda view: view.reshaped(node.shape))

    def _taken(self, node: Node) -> Expr:
        (x, indices), axis = node.inputs, node.attrs["axis"]
        value, index = self._value(x), self._plain(indices).view
        if len(views_of([value])) > _MOST_LOOKUPS:
            value = self._plain(x)
        assert index
        is_read = any(view.varies(axis) for view in views_of([value]))
        return value.moved(lambda view: view.taken(axis, index, checked=not is_read))

    def _concat(self, node: Node) -> Expr:
        leader = next(x for x in node.inputs if not self._fixed.is_fixed(x))
        view, slots = self._destinations.slots(node, _order_of(self._value(leader)))
        writers: list[int] = []
        for part, slot in zip(node.inputs, slots, strict=True):
            held = self._value(part).view
            if not held or replace(held, writers=(), whole=False) != slot:
                held = self._copy(part, slot)
            writers += held.writers
        return load(replace(view, writers=tuple(writers)))

    # Ops that fuse

    def _elementwise(self, node: Node) -> Expr:
        operands = tuple(self._broadcast(x, node.shape) for x in node.inputs)
        expr = Expr(node.op.name, operands, node.dtype)
        if self._is_inlined(node, expr):
            self._inlined[expr] = node.origin.position
            return expr
        order, fusion = _order_of(expr), self.builder.open_fusion(expr, node.shape)
        if fusion and fusion.axis is not None and node.shape[fusion.axis] != 1:
            order = (*(axis for axis in order if axis != fusion.axis), fusion.axis)
        view = self._destinations.of(node, order)
        return load(self.builder.stored(expr, view, self._origins(node, expr)))

    def _broadcast(self, node: Node, shape: Shape) -> Expr:
        value = self._value(node)
        return value if node.shape == shape else value.moved(lambda view: view.broadcast(shape))

    def _is_inlined(self, node: Node, expr: Expr) -> bool:
        """Whether ``node`` is computed by those who read it, and so never stored."""
        if node.op is ops.dequantize:
            return all(arg.view for arg in expr.args)
        users = self._graph.users(node)
        if len(users) != 1 or node in self._graph.outputs or node.op is ops.quantize:
            return False
        [user] = users
        pointwise = user.op.elementwise and same_points(user.shape, node.shape)
        reduces = user.op.name in REDUCTIONS or user.op is ops.reduce_segments
        takes_it = reduces or (pointwise and user.op is not ops.dequantize)
        return takes_it and expr.size <= _LARGEST_INLINED

    def _reduced(self, node: Node) -> Expr:
        """One axis at a time, the contiguous one last: all the others run on whole vectors."""
        [x], name = node.inputs, node.op.name
        value, shape = self._value(x), x.shape
        long = [axis for axis in _order_of(value) if shape[axis] != 1]
        order = (*(axis for axis in range(x.rank) if axis not in long), *long)
        for axis in (axis for axis in (*long[-2::-1], *long[-1:]) if axis in node.attrs["axes"]):
            reduced = with_size(shape, axis, 1)
            if axis == long[-1]:
                fusion = self.builder.reducing_fusion(value, shape, axis)
                expr = Expr(name, (value,), node.dtype)
            else:
                attrs = {"op": name, "axis": axis, "shape": shape}
                fusion = Fusion("pool", reduced, long[-1], [value], attrs, node.origin.position)
                expr = Expr("anchor", (), node.dtype)
            view = new_view(node.dtype, reduced, order)
            value = load(self.builder.add(fusion, expr, view, self._origins(node, value)))
            shape = reduced
        return value if shape != x.shape else self._plain(x)

    # Main ops

    def _opened(
        self, node: Node, fusion: Fusion, largest: float = math.inf, order: Order = ()
    ) -> Expr:
        assert fusion.axis is not None
        fusion.main = node.origin.position
        view = self._destinations.of(node, order or innermost_last(node.rank, fusion.axis))
        result = Expr("anchor", (), node.dtype, largest=largest)
        return load(self.builder.add(fusion, result, view, [node.origin.position]))

    def _sums(self, node: Node) -> Expr:
        filter = node.attrs["filter"]
        reads_too_far = filter.encodings is not None or filter.is_padded
        x = self._plain(node.inputs[0], filter.axis, in_arena=reads_too_far)
        kind = "depthwise" if filter.is_depthwise else "conv" if filter.window else "linear"
        fusion = Fusion(kind, node.shape, filter.axis, [x], node.attrs)
        return self._opened(node, fusion, filter.largest_sum)

    def _pooled(self, node: Node) -> Expr:
        x, value = node.inputs[0], self._value(node.inputs[0])
        if any(view.is_scattered_along(1) for view in views_of([value])):
            value = self._plain(x, 1)
        attrs = {**node.attrs, "op": node.op.name, "shape": x.shape}
        return self._opened(node, Fusion("pool", node.shape, 1, [value], attrs))

    def _matmul(self, node: Node) -> Expr:
        a, b = node.inputs
        operands = [self._plain(a), self._plain(b, b.rank - 1)]
        return self._opened(node, Fusion("matmul", node.shape, node.rank - 1, operands))

    def _attention(self, node: Node) -> Expr:
        last = node.rank - 1
        operands = [self._plain(x, x.rank - 1) for x in node.inputs]
        # With the layout of the queries, heads that were split off a row join up again for free.
        order = (*(axis for axis in _order_of(operands[0]) if axis != last), last)
        fusion = Fusion("attention", node.shape, last, operands, node.attrs)
        return self._opened(node, fusion, order=order)

    def _appended(self, node: Node) -> Expr:
        cache, rows, start = node.inputs
        view, operands = self._value(cache).view, [self._plain(rows), self._plain(start)]
        assert view
        fusion = Fusion("append", rows.shape, rows.rank - 1, operands)
        written = self.builder.add(fusion, Expr("anchor", (), node.dtype), view)
        return load(replace(written, whole=False))

    def _row_numbers(self, node: Node) -> Expr:
        operands = list(map(self._plain, node.inputs))
        return self._opened(node, Fusion("row_numbers", node.shape, 0, operands, node.attrs))

    def _time_loop(self, node: Node) -> Expr:
        inputs, state, lengths = node.inputs
        operands = [self._plain(inputs, 2), self._plain(state, 2), self._plain(lengths)]
        return self._opened(node, Fusion("recurrent", node.shape, 2, operands, node.attrs))

    def _segments(self, node: Node) -> Expr:
        operands, attrs = list(map(self._value, node.inputs)), {"rows": node.inputs[0].shape[0]}
        return self._opened(
            node, Fusion("segments", node.shape, 1, operands, attrs | {**node.attrs})
        )

    def _selected(self, node: Node) -> Expr:
        """Only regions of interest are read a vector of channels at a time."""
        is_map = node.op is ops.roi_align
        axis = 1 if is_map else node.attrs.get("axis", node.rank - 1)
        first, *others = node.inputs
        operands = [self._plain(first, 1 if is_map else None), *map(self._plain, others)]
        return self._opened(node, Fusion(node.op.name, node.shape, axis, operands, node.attrs))

    def _cumsum(self, node: Node) -> Expr:
        operands = [self._plain(node.inputs[0])]
        return self._opened(node, Fusion("cumsum", node.shape, node.attrs["axis"], operands))
