"""Where each live row of a packed batch came from."""

from __future__ import annotations

from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import Frame, finish, item
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid


def row_numbers(k: Kernel, fusion: Fusion) -> None:
    starts, lengths = fusion.operand_view(0), fusion.operand_view(1)
    task = k.task(Grid(1, starts.shape[0], 4 * fusion.attrs["longest"]))
    for_example, for_position = map(k.size, fusion.attrs["steps"])
    frame = Frame.along(k, fusion.shape, 0)
    with k.loop(*task.rows) as example:
        start = item(k, starts, example)
        with k.loop(0, item(k, lengths, example)) as position:
            number = k.index(example * for_example + position * for_position)
            finish(frame, fusion, 0, k.span(start + position, 1), number)
