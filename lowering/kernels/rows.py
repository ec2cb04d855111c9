"""Reductions and scans along the vector axis: norms, softmax and the like."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphq.ir import DOUBLE, FLOAT, INT32, Dim
from graphq.lowering.jit.math import across
from graphq.lowering.jit.memory import Pointer, lane_mask
from graphq.lowering.jit.values import Index, Value, literal, where
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.maps import row_cost, span_width
from graphq.lowering.kernels.points import Frame, Point, combiner, finish, identity
from graphq.lowering.kernels.summing import runs
from graphq.lowering.plan.expressions import REDUCTIONS, Expr, parts
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid


def reducing(k: Kernel, fusion: Fusion) -> None:
    axis = fusion.axis
    assert axis is not None
    order = [other for other in fusion.stores[0][0].order() if other != axis]
    frame, width = Frame(k, fusion.shape, axis, order), fusion.shape[axis]
    task = k.task(Grid(1, frame.rows, row_cost(k, fusion, width) + 60))
    with k.loop(*task.rows) as row:
        _Row(frame, fusion, row, width).write()


class _Row:
    """One pass along the row for each reduction, and a last one for the stores.

    A value that a later pass needs again is kept in scratch, where it is still in the cache.
    """

    def __init__(self, frame: Frame, fusion: Fusion, row: Index, width: Dim) -> None:
        self.k, self.frame, self.fusion = frame.k, frame, fusion
        self.row, self.width = row, width
        self.scalars = Point(frame, row, Span(0, 1))
        self.kept: dict[Expr, Pointer] = {}
        self.all = parts(fusion.results)
        self.varying: set[Expr] = set()
        for expr in self.all:
            if self._varies(expr):
                self.varying.add(expr)

    def _varies(self, expr: Expr) -> bool:
        axis = self.frame.axis
        assert axis is not None
        if expr.view:
            return expr.view.varies(axis)
        if expr.array is not None:
            return bool(expr.array.ndim) and expr.array.shape[axis] > 1
        return expr.op not in REDUCTIONS and any(arg in self.varying for arg in expr.args)

    def write(self) -> None:
        reductions = [expr for expr in self.all if expr.op in REDUCTIONS]
        for position, reduction in enumerate(reductions):
            later = [*(expr.args[0] for expr in reductions[position + 1 :]), *self.fusion.results]
            self.scalars.values[reduction] = self._reduce(reduction, later)
        axis, full = self.frame.axis, []
        for view, expr in self.fusion.stores:
            if axis is not None and view.strides[axis] != 0:
                full.append((view, expr))
            else:
                self.scalars.store(view, self.scalars.value(expr))
        if full:
            self._compute_scalars([expr for _, expr in full])
            for point in self._points(0, self.k.size(self.width)):
                for view, expr in full:
                    point.store(view, point.value(expr))

    def _needed(self, roots: Sequence[Expr]) -> list[Expr]:
        return parts(roots, lambda expr: expr in self.kept or expr in self.scalars.values)

    def _compute_scalars(self, roots: Sequence[Expr]) -> None:
        for expr in self._needed(roots):
            if expr not in self.varying:
                self.scalars.value(expr)

    def _points(self, start: Index, count: Index) -> Iterator[Point]:
        kept = dict(self.kept)
        for span in self.k.spans(start, count, span_width(self.k, self.fusion, self.frame)):
            values = {
                expr: (pointer + span.start).load(span.lanes) for expr, pointer in kept.items()
            }
            uniform = {e: v for e, v in self.scalars.values.items() if e not in self.varying}
            yield Point(self.frame, self.row, span, values={**uniform, **values})

    def _reduce(self, reduction: Expr, later: Sequence[Expr]) -> Value:
        k, [operand] = self.k, reduction.args
        fresh = {expr for expr in self._needed([operand]) if expr in self.varying and expr.args}
        after = parts(later, lambda expr: expr in fresh or expr is reduction)
        wanted = {*later, *(arg for expr in after for arg in expr.args)}
        keep = {
            expr: k.scratch(expr.dtype, self.width + k.target.block)
            for expr in self.all
            if expr in fresh and expr in wanted
        }
        combine, start = combiner(reduction.op), identity(reduction.op, reduction.dtype)
        dtype = reduction.dtype
        if reduction.op == "reduce_max" and operand.op == "absolute" and dtype == FLOAT:
            # Without their signs floats compare as integers do, and NaN as the largest.
            dtype, start = INT32, 0
        lanes = span_width(k, self.fusion, self.frame)
        total = k.variable(literal(k, start, dtype, lanes))
        self._compute_scalars([operand])
        with runs(k, reduction.op, total, k.size(self.width), lanes) as run:
            for point in self._points(*run):
                span = point.span
                value = point.value(operand).stretched(span.lanes).view(dtype)
                if span.count is not None:
                    value = where(lane_mask(k, span.lanes, span.count), value, start)
                total.set(combine(total.get(), value.resized(lanes, start)))
                for expr, pointer in keep.items():
                    (pointer + span.start).store(point.value(expr))
        self.kept.update(keep)
        return across(total.get(), combine).view(reduction.dtype)


def scan(k: Kernel, fusion: Fusion) -> None:
    """A running sum along one axis. That of floats is held in double, as torch holds it."""
    x, axis = fusion.operand_view(0), fusion.axis
    assert axis is not None
    frame, dtype = Frame.along(k, fusion.shape, axis), x.buffer.dtype
    held = DOUBLE if dtype == FLOAT else dtype
    task = k.task(Grid(1, frame.rows, 8 * fusion.shape[axis]))
    with k.loop(*task.rows) as row:
        total = k.variable(literal(k, 0, held))
        with k.loop(0, k.size(fusion.shape[axis])) as position:
            span = Span(position, 1)
            total.set(total.get() + Point(frame, row, span).load(x).cast(held))
            finish(frame, fusion, row, span, total.get().cast(dtype))
