"""RoI align. A row is one bin of one box, and vectors run along its channels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from graphq.ir import INT64
from graphq.ir.ops.sampling import LARGEST_BIN
from graphq.ir.size import ceil_div
from graphq.lowering.jit.elementwise import VECTOR_FORMS
from graphq.lowering.jit.values import Value, clamp, fma, literal, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Span, is_outside
from graphq.lowering.kernels.points import Frame, Point, finish
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.scheduler import Fault
from graphq.lowering.runtime.tasks import Grid


@dataclass(frozen=True)
class _Side:
    """A bin along one axis of ``size`` pixels: where it starts, its length, and its samples."""

    start: Value
    step: Value
    count: Value
    size: Value

    @contextmanager
    def samples(self, k: Kernel) -> Iterator[list[tuple[Value, Value]]]:
        """Loops over those that touch the image. Each is two pixels, with their weights."""
        dtype = self.start.dtype
        with k.loop(0, self.count) as number:
            within = (k.index(number).cast(dtype) + 0.5) * self.step / self.count.cast(dtype)
            at = self.start + within
            with k.when((at >= -1) & (at <= self.size.cast(dtype))):
                at = clamp(at, 0, (self.size - 1).cast(dtype))
                low = minimum(at.cast(INT64), self.size - 1)
                past = at - low.cast(dtype)
                yield [(low, 1 - past), (minimum(low + 1, self.size - 1), past)]


def roi_align(k: Kernel, fusion: Fusion) -> None:
    x, boxes, images = map(fusion.operand_view, range(3))
    frame, attrs, dtype = Frame.along(k, fusion.shape, 1), fusion.attrs, x.buffer.dtype
    cost = 30 * (attrs["samples"] or 3) ** 2 * ceil_div(x.shape[1], k.target.lanes)
    task = k.task(Grid(1, frame.rows, cost))
    with k.loop(*task.rows) as row:
        box, *bins = frame.coordinates(row).values()

        def corner(at: int) -> Value:
            point = Point(Frame(k, boxes.shape, None, ()), 0, Span(0, 1), {0: box, 1: at})
            return point.load(boxes) * float(attrs["scale"]) - 0.5 * bool(attrs["aligned"])

        image = Point(Frame(k, images.shape, None, ()), 0, Span(0, 1), {0: box}).load(images)
        is_lost = is_outside(image := image.cast(INT64), k.size(x.shape[0]))
        k.fault(Fault.INDEX, is_lost)
        sides = []
        for axis, number in enumerate(bins):
            start, length = corner(1 - axis), corner(3 - axis) - corner(1 - axis)
            step = (length if attrs["aligned"] else maximum(length, 1)) / attrs["size"][axis]
            is_wild = start.is_not_finite() | ~(abs(step) <= LARGEST_BIN)
            k.fault(Fault.REGION, is_wild)
            count = attrs["samples"] or -VECTOR_FORMS["floor"].write(-step).cast(INT64)
            count = where(is_wild | is_lost, 0, maximum(k.index(count), 0))
            first = start + k.index(number).cast(dtype) * step
            sides.append(_Side(first, step, count, k.index(k.size(x.shape[2 + axis]))))
        share = 1 / maximum(sides[0].count * sides[1].count, 1).cast(dtype)
        for span in k.spans(0, k.size(x.shape[1])):
            total = k.variable(literal(k, 0, dtype, span.lanes))
            with sides[0].samples(k) as rows, sides[1].samples(k) as columns:
                for line, down in rows:
                    for column, across in columns:
                        at = {0: image, 2: line, 3: column}
                        pixel = Point(Frame(k, x.shape, 1, ()), 0, span, at).load(x)
                        total.set(fma(pixel, down * across, total.get()))
            finish(frame, fusion, row, span, total.get() * share)
