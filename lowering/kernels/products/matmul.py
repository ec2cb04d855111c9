"""The product of two float tensors, neither of them known ahead."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.ir import FLOAT, INT32, Dim, Shape
from graphq.ir.size import ceil_div, product
from graphq.lowering.jit.memory import AsFloats, Pointer
from graphq.lowering.jit.values import Index, literal
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import lanewise_for
from graphq.lowering.microkernels.interface import Sums
from graphq.lowering.plan.filters import Encodings
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid


def matrix(k: Kernel, view: View, batch_shape: Shape, batch: Index) -> Pointer:
    """The start of one matrix of a batch that ``view`` broadcasts to, read as floats."""
    view = view.broadcast((*batch_shape, *(1, 1, *view.shape)[-2:]))
    start = Frame(k, view.shape, None, range(len(batch_shape))).row_pointer(view, batch)
    return AsFloats(**vars(start)) if start.dtype.kind == "i" else start


def multiply(
    k: Kernel,
    rows: Sequence[Pointer],
    step: Dim,
    panel: Pointer,
    pitch: Dim,
    depth: Index,
    span: Span,
    encodings: Encodings | None = None,
) -> Sums:
    """``rows``, whose values lie ``step`` apart, times a span of the lines of ``panel``."""
    lanes = k.target.lanes
    width = max(span.lanes, lanes)
    zeros = literal(k, 0, INT32 if encodings else FLOAT, width).split(lanes)
    sums = lanewise_for(k.target, encodings).accumulators(k, len(rows), zeros)
    with k.loop(0, depth) as at:
        line = (panel + span.start + at * k.size(pitch)).load(span.lanes, span.count)
        sums.add_all([row + at * k.size(step) for row in rows], line.resized(width).split(lanes))
    return sums


def matmul(k: Kernel, fusion: Fusion) -> None:
    a, b = fusion.operand_view(0), fusion.operand_view(1)
    *batch_shape, rows, columns = fusion.shape
    frame = Frame.along(k, fusion.shape, len(fusion.shape) - 1)
    microkernel = lanewise_for(k.target, None)
    vectors, depth = microkernel.widest, a.shape[-1]
    height, width = microkernel.height(vectors), vectors * k.target.lanes
    batches = product(batch_shape)
    task = k.task(Grid(batches, rows, vectors * (depth + 6), ceil_div(columns, width), height))
    left, right = (matrix(k, view, tuple(batch_shape), task.batch) for view in (a, b))

    def write(span: Span) -> None:
        def tile(lines: Sequence[Index]) -> Sums:
            starts = [left + line * k.size(a.strides[-2]) for line in lines]
            return multiply(k, starts, a.strides[-1], right, b.strides[-2], k.size(depth), span)

        first = task.batch * k.size(rows)
        sweep(
            k,
            task.rows,
            height,
            tile,
            lambda row, sums: finish(frame, fusion, first + row, span, sums),
        )

    for span in k.column_spans(task, columns, width):
        write(span)
