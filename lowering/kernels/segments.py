"""Reductions over runs of rows. Rows that are looked up and dequantized are never stored."""

from __future__ import annotations

from graphq.ir.size import ceil_div, larger
from graphq.lowering.jit.values import literal, where
from graphq.lowering.kernels.kernel import Kernel, Span, is_outside
from graphq.lowering.kernels.points import Frame, Point, combiner, finish, identity
from graphq.lowering.kernels.summing import runs
from graphq.lowering.plan.expressions import parts
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.scheduler import Fault
from graphq.lowering.runtime.tasks import Grid


def segments(k: Kernel, fusion: Fusion) -> None:
    (source, bounds), (count, width) = fusion.operands, fusion.shape
    name, rows = f"reduce_{fusion.attrs['reduction']}", fusion.attrs["rows"]
    frame, inputs = Frame.along(k, fusion.shape, 1), Frame(k, (rows, width), 1, ())
    edges = Frame(k, (count + 1,), None, ())
    cost = ceil_div(rows, larger(count, 1)) * 4 * len(parts([source])) + 20
    task = k.task(Grid(1, count, cost, ceil_div(width, k.target.block)))
    with k.loop(*task.rows) as row:
        start, stop = (Point(edges, 0, Span(0, 1), {0: row + at}).value(bounds) for at in (0, 1))
        is_wrong = is_outside(stop, k.size(rows) + 1) | is_outside(start, stop + 1)
        k.fault(Fault.BOUNDS, is_wrong)
        length = where(is_wrong, 0, stop - start)
        for span in k.column_spans(task, width, k.target.block):
            total = k.variable(literal(k, identity(name, source.dtype), source.dtype, span.lanes))
            with runs(k, name, total, length) as (first, some), k.loop(first, first + some) as at:
                value = Point(inputs, 0, span, {0: start + at}).value(source)
                total.set(combiner(name)(total.get(), value))
            finish(frame, fusion, row, span, total.get())
