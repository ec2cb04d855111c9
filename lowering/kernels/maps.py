"""Elementwise work that no other kernel takes in, and copies between layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphq.ir import FLOAT, INT32, Dim
from graphq.ir.size import ceil_div, product, smaller
from graphq.lowering.jit.values import joined, minimum, transposed
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.points import Frame, Point
from graphq.lowering.plan.expressions import parts
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid

_CHUNK = 4096
_MOST_WOVEN = 4


def elementwise(k: Kernel, fusion: Fusion) -> None:
    if axes := _turn(k, fusion):
        _turned(k, fusion, *axes)
        return
    views = fusion.views
    order = [axis for axis in views[0].order() if fusion.shape[axis] != 1]
    constants = [expr.array for expr in parts(fusion.results) if expr.array is not None]
    patterns = [array.shape for array in constants if array.ndim]
    inner = _merged(fusion, order, views, patterns)
    woven = None
    if len(inner) == 1 and len(order) > 1 and fusion.shape[inner[0]] in range(2, _MOST_WOVEN + 1):
        # So short an axis, such as an image's colours, would leave most lanes idle.
        woven = order.pop()
        inner = _merged(fusion, order, views, patterns)
    outer = order[: len(order) - len(inner)]
    frame = Frame(k, fusion.shape, inner[-1] if inner else None, outer)
    width = product(fusion.shape[axis] for axis in inner)
    if not (isinstance(width, int) and width <= _CHUNK):
        points = _long_rows(frame, fusion, width)
    elif len(outer) > 1 and any(
        view.lookups or len(_runs(view, fusion, outer)) > 1 for view in views
    ):
        points = _lines_of_rows(frame, fusion, width)
    else:
        points = _short_rows(frame, fusion, width)
    for point in points:
        _store_all(fusion, point, woven)


def _short_rows(frame: Frame, fusion: Fusion, width: int) -> Iterator[Point]:
    k = frame.k
    task = k.task(Grid(1, frame.rows, row_cost(k, fusion, width)))
    with k.loop(*task.rows) as row:
        for span in k.spans(0, width, span_width(k, fusion, frame)):
            yield Point(frame, row, span)


def _long_rows(frame: Frame, fusion: Fusion, width: Dim) -> Iterator[Point]:
    k = frame.k
    cost = row_cost(k, fusion, smaller(width, _CHUNK))
    task = k.task(Grid(1, frame.rows, cost, ceil_div(width, _CHUNK)))
    start, stop = (minimum(column * _CHUNK, k.size(width)) for column in task.columns)
    with k.loop(*task.rows) as row:
        for span in k.spans(start, stop - start, span_width(k, fusion, frame)):
            yield Point(frame, row, span)


def _lines_of_rows(frame: Frame, fusion: Fusion, width: int) -> Iterator[Point]:
    """Where finding a row takes divisions or look-ups, it is done once for a line of them."""
    k, (*outer, last) = frame.k, frame.row_axes
    frame = replace(frame, row_axes=outer)
    task = k.task(Grid(1, frame.rows, row_cost(k, fusion, width), fusion.shape[last]))
    with k.loop(*task.rows) as row:
        for view in fusion.views:
            frame.offset(view, row)
        with k.loop(*task.columns) as position:
            for span in k.spans(0, width, span_width(k, fusion, frame)):
                yield Point(frame, row, span, {last: position})


def _runs(view: View, fusion: Fusion, axes: Sequence[int]) -> list[tuple[Dim, Dim]]:
    return replace(view, shape=fusion.shape).runs(axes)


def _merged(
    fusion: Fusion, order: Sequence[int], views: Sequence[View], patterns: Sequence[Sequence[int]]
) -> list[int]:
    """The innermost axes that every operand can treat as one."""

    def is_one_run(axes: Sequence[int]) -> bool:
        strided = all(len(_runs(view, fusion, axes)) == 1 for view in views)
        return strided and all(all(shape[axis] == 1 for axis in axes) for shape in patterns)

    count = 1
    while count < len(order) and is_one_run(order[-count - 1 :]):
        count += 1
    return list(order[-count:])


def row_cost(k: Kernel, fusion: Fusion, width: Dim) -> Dim:
    return len(parts(fusion.results)) * ceil_div(width, k.target.lanes) + 8


def span_width(k: Kernel, fusion: Fusion, frame: Frame) -> int:
    """Four vectors at a time, unless gathers or 64-bit values would make that only longer."""
    views = fusion.views
    gathers = frame.axis is not None and any(
        view.is_scattered_along(frame.axis) for view in views[len(fusion.stores) :]
    )
    wide = any(expr.dtype.itemsize == 8 for expr in parts(fusion.results))
    return k.target.lanes if gathers or wide else k.target.block


def _store_all(fusion: Fusion, point: Point, woven: int | None) -> None:
    if woven is None:
        for view, expr in fusion.stores:
            point.store(view, point.value(expr))
        return
    count, span, axis = fusion.shape[woven], point.span, point.frame.axis
    assert isinstance(count, int)
    assert axis is not None
    points = [Point(point.frame, point.row, span, {**point.shifts, woven: i}) for i in range(count)]
    for view, expr in fusion.stores:
        values = [each.value(expr).stretched(span.lanes) for each in points]
        if (view.strides[axis], view.strides[woven]) == (count, 1) and span.lanes > 1:
            lanes = (i * span.lanes + lane for lane in range(span.lanes) for i in range(count))
            existing = None if span.count is None else span.count * count
            pointer, _ = points[0].start_in(view, frozen=False)
            pointer.store(joined(values).pick(lanes), existing)
        else:
            for each, value in zip(points, values, strict=True):
                each.store(view, value)


def _turn(k: Kernel, fusion: Fusion) -> tuple[int, int] | None:
    """The axes that the loads and the one store are contiguous along, if they differ."""
    [(target, _), *others], loads = fusion.stores, fusion.views[len(fusion.stores) :]
    if others or target.buffer.dtype.itemsize > 4 or 1 not in target.strides:
        return None
    to = target.strides.index(1)
    gathered = [view for view in loads if view.is_scattered_along(to)]
    along = {view.strides.index(1) if 1 in view.strides else to for view in gathered}
    if len(along) != 1 or to in along:
        return None
    [source] = along
    short = any(fusion.shape[axis] in range(_MOST_WOVEN + 1) for axis in (source, to))
    return None if short or any(view.is_scattered_along(source) for view in loads) else (source, to)


def _turned(k: Kernel, fusion: Fusion, source: int, to: int) -> None:
    """Computes squares along the loads' axis, and transposes them in registers for the store."""
    [(target, expr)], lanes = fusion.stores, k.target.lanes
    outer = [axis for axis in target.order() if axis not in (source, to)]
    reading, writing = (Frame(k, fusion.shape, axis, outer) for axis in (source, to))
    cost = lanes * row_cost(k, fusion, fusion.shape[source])
    task = k.task(Grid(1, reading.rows, cost, ceil_div(fusion.shape[to], lanes)))
    word = FLOAT if expr.dtype == FLOAT else INT32
    square = k.scratch(word, lanes * lanes)
    lines = [square + i * lanes for i in range(lanes)]
    with k.loop(*task.rows) as row, k.loop(*task.columns) as column:
        first = k.index(column * lanes)
        existing = minimum(k.size(fusion.shape[to]) - first, lanes)
        written = Span(first, lanes, existing)
        for span in k.spans(0, k.size(fusion.shape[source]), lanes):
            with k.loop(0, existing) as i:
                value = Point(reading, row, span, {to: first + i}).value(expr)
                (square + i * lanes).store(value.cast(word).stretched(span.lanes))
            for line, value in zip(lines, transposed([x.load(lanes) for x in lines]), strict=True):
                line.store(value)
            count = span.lanes if span.count is None else minimum(k.index(span.count), lanes)
            with k.loop(0, count) as i:
                value = (square + i * lanes).load(lanes).cast(expr.dtype)
                Point(writing, row, written, {source: span.start + i}).store(target, value)
