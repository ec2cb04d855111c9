"""Pooling, and reductions across rows. Each result is a whole vector of channels."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from graphq.ir import FLOAT, Dim
from graphq.ir.size import ceil_div, product
from graphq.lowering.jit.values import Index, Value, literal, maximum, minimum
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import Frame, Point, combiner, finish, identity
from graphq.lowering.kernels.summing import runs
from graphq.lowering.plan.expressions import parts
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid


@dataclass(frozen=True)
class _Window:
    """Along one axis: the positions to read, and how many an average divides by."""

    start: Index
    stop: Index
    step: int = 1
    counted: Index = 1


def pool(k: Kernel, fusion: Fusion) -> None:
    assert fusion.axis is not None
    [source], name, width = fusion.operands, fusion.attrs["op"], fusion.shape[fusion.axis]
    order = [axis for axis in fusion.stores[0][0].order() if axis != fusion.axis]
    frame = Frame(k, fusion.shape, fusion.axis, order)
    inputs = Frame(k, fusion.attrs["shape"], fusion.axis, ())
    cost = _taps(fusion) * 4 * len(parts([source])) + 4 * len(parts(fusion.results)) + 20
    task = k.task(Grid(1, frame.rows, cost, ceil_div(width, k.target.block)))
    with k.loop(*task.rows) as row:
        at = frame.coordinates(row)
        windows = _windows(k, fusion, at)
        for span in k.column_spans(task, width, k.target.block):
            start = identity(name, source.dtype)
            total = k.variable(literal(k, start, source.dtype, span.lanes))
            with ExitStack() as loops:
                taps = {}
                for axis, window in windows.items():
                    first, stop = window.start, window.stop
                    if "axis" in fusion.attrs:
                        first, count = loops.enter_context(runs(k, name, total, stop))
                        stop = first + count
                    taps[axis] = loops.enter_context(k.loop(first, stop, window.step))
                value = Point(inputs, 0, span, {**at, **taps}).value(source)
                total.set(combiner(name)(total.get(), value))
            finish(frame, fusion, row, span, _result(k, name, total.get(), windows))


def _result(k: Kernel, name: str, total: Value, windows: dict[int, _Window]) -> Value:
    if "avg" not in name:
        return total
    count = k.index(1)
    for window in windows.values():
        count *= window.counted
    return total * (literal(k, 1, FLOAT) / count.cast(FLOAT))


def _taps(fusion: Fusion) -> Dim:
    attrs = fusion.attrs
    if "axis" in attrs:
        taps: Dim = attrs["shape"][attrs["axis"]]
        return taps
    sizes = zip(attrs["shape"][2:], fusion.shape[2:], strict=True)
    return product(attrs.get("window") or (ceil_div(old, new) for old, new in sizes))


def _windows(k: Kernel, fusion: Fusion, at: dict[int, Index]) -> dict[int, _Window]:
    attrs, shape = fusion.attrs, fusion.attrs["shape"]
    if "axis" in attrs:
        return {attrs["axis"]: _Window(0, k.size(shape[attrs["axis"]]))}
    window = _sliding if "window" in attrs else _adaptive
    return {axis: window(k, fusion, axis, k.index(at[axis])) for axis in range(2, len(shape))}


def _adaptive(k: Kernel, fusion: Fusion, axis: int, position: Value) -> _Window:
    old, new = k.size(fusion.attrs["shape"][axis]), k.size(fusion.shape[axis])
    start, stop = position * old // new, ((position + 1) * old + new - 1) // new
    return _Window(start, stop, 1, stop - start)


def _sliding(k: Kernel, fusion: Fusion, axis: int, position: Value) -> _Window:
    attrs, i = fusion.attrs, axis - 2
    size, gap = k.size(attrs["shape"][axis]), attrs["dilation"][i] if "dilation" in attrs else 1
    before, after = map(k.size, attrs["padding"][i])
    first = position * attrs["stride"][i] - before
    end = first + (attrs["window"][i] - 1) * gap + 1
    start, stop = first + (maximum(-first, 0) + gap - 1) // gap * gap, minimum(end, size)
    counted = minimum(end, size + after) - first if attrs.get("count_padding") else stop - start
    return _Window(start, stop, gap, counted)
