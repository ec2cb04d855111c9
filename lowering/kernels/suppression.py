"""Non-maximum suppression. Each box is held against a vector of the kept ones at a time."""

from __future__ import annotations

import operator
from types import SimpleNamespace

from graphq.ir.ops.boxes import too_close
from graphq.lowering.jit.memory import lane_mask
from graphq.lowering.jit.values import clamp, where
from graphq.lowering.kernels.kernel import Kernel, Span
from graphq.lowering.kernels.points import Frame, Point, finish
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid

_ON_VECTORS = SimpleNamespace(
    where=where,
    less=operator.lt,
    less_equal=operator.le,
    logical_or=operator.or_,
    logical_not=operator.invert,
)


def nms(k: Kernel, fusion: Fusion) -> None:
    boxes, last, lanes = fusion.operand_view(0), len(fusion.shape) - 1, k.target.lanes
    frame, length = Frame.along(k, fusion.shape, last), fusion.shape[last]
    source = Frame(k, boxes.shape, last, frame.row_axes)
    kept = [k.scratch(boxes.buffer.dtype, length + lanes) for _ in range(4)]
    rule = fusion.attrs["threshold"], fusion.attrs["measure"]
    task = k.task(Grid(1, frame.rows, 100 * length))
    with k.loop(*task.rows) as row:
        tried = k.index(k.size(length))
        if fusion.operands[1:]:
            lists = Frame.along(k, fusion.shape[:last], None)
            tried = clamp(Point(lists, row, Span(0, 1)).load(fusion.operand_view(1)), 0, tried)
        count = k.variable(0)
        with k.loop(0, k.size(length)) as position:
            span, is_kept = Span(position, 1), k.variable(tried > position)
            box = [Point(source, row, span, {last + 1: at}).load(boxes) for at in range(4)]
            with k.when(is_kept.get() & (count.get() > 0)):
                first = k.variable(0)
                with k.repeat() as again:
                    others = [(corner + first.get()).load(lanes) for corner in kept]
                    is_close = too_close(_ON_VECTORS, box, others, *rule)
                    is_kept.set(~(is_close & lane_mask(k, lanes, count.get() - first.get())).any())
                    first.set(first.get() + lanes)
                    again.set(is_kept.get() & (first.get() < count.get()))
            with k.when(is_kept.get()):
                for corner, value in zip(kept, box, strict=True):
                    (corner + count.get()).store(value)
                count.set(count.get() + 1)
            finish(frame, fusion, row, span, is_kept.get())
