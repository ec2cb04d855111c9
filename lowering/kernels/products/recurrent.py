"""A recurrent layer's loop over time. A task is one direction of a few rows of the batch.

The state stays in floats. Only the copy that meets a weight is rounded, on a scale that is taken
from its row at that step, so that no range is assumed and no rounding is carried on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphq.ir import FLOAT, INT32, INT64
from graphq.ir.ops.quantization import SMALLEST_SCALE
from graphq.ir.ops.recurrence import GATES, REVERSED, Activations
from graphq.ir.size import evaluate
from graphq.lowering.jit.math import across, exp, tanh
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, fma, literal, maximum, where
from graphq.lowering.kernels.kernel import Kernel, Span, is_outside
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import microkernel_for
from graphq.lowering.microkernels.interface import Memory, Panel, Sums
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.simplify.recurrences import Product
from graphq.lowering.runtime.scheduler import Fault
from graphq.lowering.runtime.tasks import Grid

_VECTORS = Activations(lambda x: 1 / (1 + exp(-x)), tanh, lambda x: maximum(x, 0))
_MOST_ROWS = 16
"""Of one task. Their sums stay near, and are enough to pay for reading the weights."""
_FLOATS_IN_LINE = 16


@dataclass(frozen=True)
class _Rows:
    """Scratch for each row of a task, with room for a whole block of vectors after its end."""

    memory: Pointer
    pitch: int

    @classmethod
    def of(cls, k: Kernel, width: int) -> _Rows:
        # An odd number of lines keeps the rows in different sets of the cache.
        pitch = (-(-(width + k.target.block) // _FLOATS_IN_LINE) | 1) * _FLOATS_IN_LINE
        return cls(k.scratch(FLOAT, _MOST_ROWS * pitch), pitch)

    def __getitem__(self, row: Index) -> Pointer:
        return self.memory + row * self.pitch


def _load(start: Pointer, span: Span) -> Value:
    return (start + span.start).load(span.lanes, span.count)


def _store(start: Pointer, span: Span, value: Value) -> None:
    (start + span.start).store(value, span.count)


class _Multiplier:
    """One of a step's products. ``sums`` gets its results, with their scales and bias."""

    def __init__(self, k: Kernel, product: Product) -> None:
        self.k, self.filter = k, product.filter
        self.packed = packed = microkernel_for(k.target, self.filter.encodings).pack(self.filter, 1)
        self.depth, self.outputs = self.filter.weight.shape[1], packed.outputs
        # Batches are mostly powers of two, which such tiles cover with nothing left over.
        tallest = packed.microkernel.height(packed.panel // k.target.lanes)
        self.height = 1 << tallest.bit_length() - 1
        tables = {name: k.constant(table) for name, table in packed.tables.items()}
        weights, first = k.constant(packed.weights), k.constant(packed.first)
        self.memory = Memory(weights, first, k.sizes([0]), tables, k.scratch)
        self.scale, self.bias = k.constant(product.scale), k.constant(product.bias)
        self.sums, self.levels = _Rows.of(k, packed.padded), _Rows.of(k, self.depth)
        self.row_scales = k.scratch(FLOAT, _MOST_ROWS)

    def multiply(
        self, data: _Rows, count: Value, direction: Index, step: Value, wanted: _Wanted | None
    ) -> None:
        """For the first ``count`` rows. What is ``wanted`` next is fetched meanwhile."""
        k, packed = self.k, self.packed
        if self.filter.encodings:
            with k.loop(0, count) as row:
                self._round(data[row], row)
        with k.loop(0, packed.panels) as turn:
            # To and fro, so that a step starts on the weights that are still in the cache.
            column = where((step & 1).equals(0), k.index(turn), packed.panels - 1 - k.index(turn))
            for span in k.block_spans(column, packed.outputs, packed.panel):
                vectors = -(-span.lanes // k.target.lanes)
                panel = Panel(k, packed, self.memory, direction, span.start, vectors)
                self._write_panel(panel, span, data, count, wanted)

    def _write_panel(
        self, panel: Panel, span: Span, data: _Rows, count: Value, wanted: _Wanted | None
    ) -> None:
        encodings, own = self.filter.encodings, panel.group * self.outputs

        def start(row: Index) -> Pointer:
            return self.levels[row].view(encodings[0].dtype) if encodings else data[row]

        def store(row: Index, sums: Value) -> None:
            sums, bias = sums.resized(span.lanes).cast(FLOAT), _load(self.bias + own, span)
            if encodings:
                sums = fma(sums * self.row_scales[row], _load(self.scale + own, span), bias)
            else:
                sums += bias
            (self.sums[row] + span.start).store(sums)
            for at in range(0, span.lanes, _FLOATS_IN_LINE) if wanted else ():
                assert wanted
                (wanted[row] + span.start + at).prefetch()

        def tile(rows: Sequence[Index]) -> Sums:
            return self.packed.microkernel.accumulate(panel, list(map(start, rows)), None)

        sweep(self.k, (0, count), self.height, tile, store, unrolled=True)

    def _round(self, values: Pointer, row: Index) -> None:
        assert self.filter.encodings
        k, encoding = self.k, self.filter.encodings[0]
        # Without their signs floats compare as integers do, and NaN as the largest.
        largest = k.variable(literal(k, 0, INT32, k.target.block))
        for span in k.spans(0, self.depth):
            sizes = abs(_load(values, span)).view(INT32)
            largest.set(maximum(largest.get(), sizes.resized(k.target.block)))
        scale = maximum(across(largest.get(), maximum).view(FLOAT) / encoding.reach, SMALLEST_SCALE)
        self.row_scales[row], inverse = scale, 1 / scale
        for span in k.spans(0, self.depth):
            steps = fma(_load(values, span), inverse, encoding.middle)
            levels = k.target.to_levels(steps, encoding)
            (self.levels[row].view(encoding.dtype) + span.start).store(levels)


@dataclass(frozen=True)
class _Wanted:
    """The inputs of each row at this step, which lie at its entry of ``offsets``."""

    start: Pointer
    offsets: Pointer

    def __getitem__(self, row: Index) -> Pointer:
        return self.start + self.offsets[row]


class _Task:
    def __init__(self, k: Kernel, fusion: Fusion) -> None:
        self.k, self.fusion, self.cell = k, fusion, fusion.attrs["cell"]
        self.inputs, self.state, self.lengths = map(fusion.operand_view, range(3))
        self.products = [_Multiplier(k, product) for product in fusion.attrs["products"]]
        self.ways, first = REVERSED[fusion.attrs["direction"]], self.products[0]
        self.width, self.held = first.depth, evaluate(self.state.shape[2], {})
        self.units = self.held - self.width if self.cell == "lstm" else self.width
        cost = sum(x.packed.weights.size + 40 * x.outputs for x in self.products) // k.target.lanes
        grid = Grid(len(self.ways), fusion.shape[1], cost * self.inputs.shape[0] + 1, rounds=1)
        task = k.task(replace(grid, step=first.height, most_steps=_MOST_ROWS // first.height))
        self.direction, self.first, self.count = (
            task.batch,
            task.rows[0],
            task.rows[1] - task.rows[0],
        )
        self.frame, self.time = Frame.along(k, fusion.shape, 2), k.size(self.inputs.shape[0])
        self.states, self.between = _Rows.of(k, self.held + self.width), _Rows.of(k, self.units)
        self.ends, self.times = k.scratch(INT64, _MOST_ROWS), k.scratch(INT64, _MOST_ROWS)
        gates = self.direction * (GATES[self.cell] * self.units)
        self.given = _Wanted(self._start(0) + gates, k.scratch(INT64, _MOST_ROWS))

    def _start(self, operand: int, *position: Index) -> Pointer:
        view, k = self.fusion.operand_view(operand), self.k
        steps = (at * k.size(stride) for at, stride in zip(position, view.strides, strict=False))
        return k.pointer(view.buffer) + sum(steps, k.size(view.offset))

    def _spans(self, count: int) -> Iterator[Span]:
        return self.k.spans(0, count, 2 * self.k.target.lanes)

    def begin(self, row: Index) -> None:
        k, length = self.k, self._start(2, self.first + row).load()
        k.fault(Fault.BOUNDS, outside := is_outside(length, self.time + 1))
        self.ends[row] = where(outside, 0, length)
        for span in self._spans(self.held):
            initial = _load(self._start(1, self.direction, self.first + row), span)
            _store(self.states[row], span, initial)

    def step(self, step: Value) -> None:
        k, count = self.k, self.k.variable(0)
        is_reversed = self.direction.equals(self.ways.index(True) if True in self.ways else -1)
        with k.loop(0, self.count) as row:
            goes_on = step < self.ends[row]
            count.set(where(goes_on, k.index(row + 1), count.get()))
            self.times[row] = time = where(goes_on & is_reversed, self.ends[row] - 1 - step, step)
            along, across_rows = map(k.size, self.inputs.strides[:2])
            self.given.offsets[row] = time * along + (self.first + row) * across_rows
            with k.when(~goes_on):
                for span in self._spans(self.width):
                    self.write(step, row, span, literal(k, 0, FLOAT, span.lanes))
        first, *second = self.products
        first.multiply(self.states, count.get(), self.direction, step, self.given)
        if self.cell == "gru_reset_first":
            with k.loop(0, count.get()) as row:
                for span in self._spans(self.units):
                    gate = _load(self.given[row], span) + _load(first.sums[row], span)
                    reset = _VECTORS.sigmoid(gate) * _load(self.states[row], span)
                    _store(self.between[row], span, reset)
            second.pop().multiply(self.between, count.get(), self.direction, step, None)
        with self._rows_going_on(step, count.get()) as row:
            self._gates(row, is_projected=bool(second))
        for projection in second:
            projection.multiply(self.between, count.get(), self.direction, step, None)
            with self._rows_going_on(step, count.get()) as row:
                for span in self._spans(self.width):
                    self._put_out(row, span, _load(projection.sums[row], span))

    @contextlib.contextmanager
    def _rows_going_on(self, step: Value, count: Value) -> Iterator[Index]:
        with self.k.loop(0, count) as row, self.k.when(step < self.ends[row]):
            yield row

    def _gates(self, row: Index, is_projected: bool) -> None:
        starts = range(0, GATES[self.cell] * self.units, self.units)
        inputs, fed = self.given[row], [self.products[0].sums[row] + at for at in starts]
        if self.cell == "gru_reset_first":
            fed[2] = self.products[1].sums[row]
        memory = self.states[row] + (self.held - self.units)
        for span in self._spans(self.units):
            given, sums = [_load(inputs + at, span) for at in starts], [_load(x, span) for x in fed]
            output, kept = _VECTORS.stepped(self.cell, given, sums, _load(memory, span))
            if self.cell == "lstm":
                _store(memory, span, kept)
            if is_projected:
                _store(self.between[row], span, output)
            else:
                self._put_out(row, span, output)

    def _put_out(self, row: Index, span: Span, output: Value) -> None:
        _store(self.states[row], span, output)
        self.write(self.times[row], row, span, output)

    def end(self, row: Index) -> None:
        """The final state follows the outputs, with zeros up to a whole width."""
        k = self.k
        for span in self._spans(self.width):
            _store(self.states[row] + self.held, span, literal(k, 0, FLOAT, span.lanes))
        with k.loop(0, -(-self.held // self.width)) as piece:
            for span in self._spans(self.width):
                values = _load(self.states[row] + piece * self.width, span)
                self.write(self.time + piece, row, span, values)

    def write(self, time: Index, row: Index, span: Span, values: Value) -> None:
        number = time * self.k.size(self.fusion.shape[1]) + self.first + row
        own = replace(span, start=self.direction * self.width + span.start)
        finish(self.frame, self.fusion, number, own, values)


def recurrent(k: Kernel, fusion: Fusion) -> None:
    task = _Task(k, fusion)
    with k.loop(0, task.count) as row:
        task.begin(row)
    with k.loop(0, task.time) as step:
        task.step(k.index(step))
    with k.loop(0, task.count) as row:
        task.end(row)
