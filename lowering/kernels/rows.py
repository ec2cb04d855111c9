"""Elementwise work, and reductions along the vector axis: norms, softmax, copies and the like."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphq.ir import FLOAT, INT32, INT64, Dim
from graphq.ir.size import ceil_div, product, smaller
from graphq.lowering.jit.math import across
from graphq.lowering.jit.memory import Pointer, lane_mask
from graphq.lowering.jit.values import Index, Value, joined, literal, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.points import Frame, Point, combiner, finish, identity
from graphq.lowering.kernels.tasks import Grid
from graphq.lowering.plan.expressions import REDUCTIONS, Expr, parts
from graphq.lowering.plan.groups import Group
from graphq.lowering.plan.views import View

_CHUNK = 4096
_MOST_WOVEN = 4


def elementwise(k: Kernel, group: Group) -> None:
    if group.axis is not None:
        return _reducing(k, group, group.axis)
    views = group.views
    order = [axis for axis in views[0].order() if group.shape[axis] != 1]
    constants = [expr.array for expr in parts(group.results) if expr.array is not None]
    patterns = [array.shape for array in constants if array.ndim]
    inner = _merged(group, order, views, patterns)
    woven = None
    if len(inner) == 1 and len(order) > 1 and group.shape[inner[0]] in range(2, _MOST_WOVEN + 1):
        # So short an axis, such as an image's colours, would leave most lanes idle.
        woven = order.pop()
        inner = _merged(group, order, views, patterns)
    outer = order[: len(order) - len(inner)]
    frame = Frame(k, group.shape, inner[-1] if inner else None, outer)
    width = product(group.shape[axis] for axis in inner)
    if not (isinstance(width, int) and width <= _CHUNK):
        points = _long_rows(frame, group, width)
    elif len(outer) > 1 and any(
        view.lookups or len(_runs(view, group, outer)) > 1 for view in views
    ):
        points = _lines_of_rows(frame, group, width)
    else:
        points = _short_rows(frame, group, width)
    for point in points:
        _store_all(group, point, woven)
    return None


def _short_rows(frame: Frame, group: Group, width: int) -> Iterator[Point]:
    k = frame.k
    task = k.task(Grid(1, frame.rows, _cost(k, group, width)))
    with k.loop(*task.rows) as row:
        for span in k.spans(0, width, _width(k, group, frame)):
            yield Point(frame, row, span)


def _long_rows(frame: Frame, group: Group, width: Dim) -> Iterator[Point]:
    k = frame.k
    cost = _cost(k, group, smaller(width, _CHUNK))
    task = k.task(Grid(1, frame.rows, cost, ceil_div(width, _CHUNK)))
    start, stop = (minimum(column * _CHUNK, k.size(width)) for column in task.columns)
    with k.loop(*task.rows) as row:
        for span in k.spans(start, stop - start, _width(k, group, frame)):
            yield Point(frame, row, span)


def _lines_of_rows(frame: Frame, group: Group, width: int) -> Iterator[Point]:
    """Where finding a row takes divisions or look-ups, it is done once for a line of them."""
    k, (*outer, last) = frame.k, frame.row_axes
    frame = replace(frame, row_axes=outer)
    task = k.task(Grid(1, frame.rows, _cost(k, group, width), group.shape[last]))
    with k.loop(*task.rows) as row:
        for view in group.views:
            frame.offset(view, row)
        with k.loop(*task.columns) as position:
            for span in k.spans(0, width, _width(k, group, frame)):
                yield Point(frame, row, span, {last: position})


def _runs(view: View, group: Group, axes: Sequence[int]) -> list[tuple[Dim, Dim]]:
    return replace(view, shape=group.shape).runs(axes)


def _merged(
    group: Group, order: Sequence[int], views: Sequence[View], patterns: Sequence[Sequence[int]]
) -> list[int]:
    """The innermost axes that every operand can treat as one."""

    def is_one_run(axes: Sequence[int]) -> bool:
        strided = all(len(_runs(view, group, axes)) == 1 for view in views)
        return strided and all(all(shape[axis] == 1 for axis in axes) for shape in patterns)

    count = 1
    while count < len(order) and is_one_run(order[-count - 1 :]):
        count += 1
    return list(order[-count:])


def _cost(k: Kernel, group: Group, width: Dim) -> Dim:
    return len(parts(group.results)) * ceil_div(width, k.target.lanes) + 8


def _width(k: Kernel, group: Group, frame: Frame) -> int:
    """Four vectors at a time, unless gathers or wide integers would make that only longer."""
    views = group.views
    gathers = frame.axis is not None and any(
        view.strides[frame.axis] not in (0, 1)
        or any(lookup.index.varies(frame.axis) for lookup in view.lookups)
        for view in views[len(group.stores) :]
    )
    wide = any(expr.dtype == INT64 for expr in parts(group.results))
    return k.target.lanes if gathers or wide else k.target.block


def _store_all(group: Group, point: Point, woven: int | None) -> None:
    if woven is None:
        for view, expr in group.stores:
            point.store(view, point.value(expr))
        return
    count, span, axis = group.shape[woven], point.span, point.frame.axis
    assert isinstance(count, int)
    assert axis is not None
    points = [Point(point.frame, point.row, span, {**point.shifts, woven: i}) for i in range(count)]
    for view, expr in group.stores:
        values = [each.value(expr).stretched(span.lanes) for each in points]
        if (view.strides[axis], view.strides[woven]) == (count, 1) and span.lanes > 1:
            lanes = (i * span.lanes + lane for lane in range(span.lanes) for i in range(count))
            existing = None if span.count is None else span.count * count
            pointer, _ = points[0].place(view, frozen=False)
            pointer.store(joined(values).pick(lanes), existing)
        else:
            for each, value in zip(points, values, strict=True):
                each.store(view, value)


def _reducing(k: Kernel, group: Group, axis: int) -> None:
    order = [other for other in group.stores[0][0].order() if other != axis]
    frame, width = Frame(k, group.shape, axis, order), group.shape[axis]
    task = k.task(Grid(1, frame.rows, _cost(k, group, width) + 60))
    with k.loop(*task.rows) as row:
        _Row(frame, group, row, width).write()


class _Row:
    """One pass along the row for each reduction, and a last one for the stores.

    A value that a later pass needs again is kept in scratch, where it is still in the cache.
    """

    def __init__(self, frame: Frame, group: Group, row: Index, width: Dim) -> None:
        self.k, self.frame, self.group, self.row, self.width = frame.k, frame, group, row, width
        self.scalars = Point(frame, row, Span(0, 1))
        self.kept: dict[Expr, Pointer] = {}
        self.all = parts(group.results)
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
            later = [*(expr.args[0] for expr in reductions[position + 1 :]), *self.group.results]
            self.scalars.values[reduction] = self._reduce(reduction, later)
        axis, full = self.frame.axis, []
        for view, expr in self.group.stores:
            if axis is not None and view.strides[axis] != 0:
                full.append((view, expr))
            else:
                self.scalars.store(view, self.scalars.value(expr))
        for point in self._pass([expr for _, expr in full]) if full else ():
            for view, expr in full:
                point.store(view, point.value(expr))

    def _needed(self, roots: Sequence[Expr]) -> list[Expr]:
        return parts(roots, lambda expr: expr in self.kept or expr in self.scalars.values)

    def _pass(self, roots: Sequence[Expr]) -> Iterator[Point]:
        for expr in self._needed(roots):
            if expr not in self.varying:
                self.scalars.value(expr)
        kept = dict(self.kept)
        for span in self.k.spans(
            0, self.k.size(self.width), _width(self.k, self.group, self.frame)
        ):
            values = {expr: (place + span.start).load(span.lanes) for expr, place in kept.items()}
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
        lanes = _width(k, self.group, self.frame)
        total = k.variable(literal(k, start, dtype, lanes))
        for point in self._pass([operand]):
            span = point.span
            value = point.value(operand).stretched(span.lanes).view(dtype)
            if span.count is not None:
                value = where(lane_mask(k, span.lanes, span.count), value, start)
            total.set(combine(total.get(), value.resized(lanes, start)))
            for expr, place in keep.items():
                (place + span.start).store(point.value(expr))
        self.kept.update(keep)
        return across(total.get(), combine).view(reduction.dtype)


def scan(k: Kernel, group: Group) -> None:
    """A running sum along one axis."""
    x, axis = group.operand_view(0), group.attrs["axis"]
    frame = Frame.along(k, group.shape, axis)
    task = k.task(Grid(1, frame.rows, 8 * group.shape[axis]))
    with k.loop(*task.rows) as row:
        total = k.variable(literal(k, 0, x.buffer.dtype))
        with k.loop(0, k.size(group.shape[axis])) as position:
            span = Span(position, 1)
            total.set(total.get() + Point(frame, row, span).load(x))
            finish(frame, group, row, span, total.get())
