"""New rows, written into the caller's own cache."""

from __future__ import annotations

from graphq.ir.size import ceil_div, product
from graphq.lowering.kernels.kernel import Kernel, is_outside
from graphq.lowering.kernels.points import Frame, Point, item
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.scheduler import Fault
from graphq.lowering.runtime.tasks import Grid


def append(k: Kernel, fusion: Fusion) -> None:
    [(cache, _)], (*batch_shape, new, features) = fusion.stores, fusion.shape
    axis = len(batch_shape)
    frame = Frame(k, fusion.shape, axis + 1, range(axis))
    task = k.task(Grid(1, product(batch_shape), new * ceil_div(features, k.target.lanes) * 4))
    start = item(k, fusion.operand_view(1), 0)
    with k.loop(*task.rows) as batch, k.loop(0, k.size(new)) as row:
        is_wrong = is_outside(start + row, k.size(cache.shape[axis]))
        k.fault(Fault.INDEX, is_wrong)
        with k.when(~is_wrong):
            for span in k.spans(0, k.size(features)):
                values = Point(frame, batch, span, {axis: row}).value(fusion.operands[0])
                Point(frame, batch, span, {axis: start + row}).store(cache, values)
