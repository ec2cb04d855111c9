"""A kernel as it is written: a function of one task, and what a schedule must give it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from graphq.ir import FLOAT, INT32, INT64, UINT8, Array, Dim, Size
from graphq.ir.size import Atom, ceil_div, symbols
from graphq.lowering.jit.function import Function, Variable
from graphq.lowering.jit.memory import Pointer, at_address, lane_mask
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import (
    UINT64,
    DType,
    Index,
    Value,
    fma,
    literal,
    maximum,
    minimum,
    where,
)
from graphq.lowering.plan.views import Buffer, View
from graphq.lowering.runtime.arena import ALIGNMENT, SLACK
from graphq.lowering.runtime.executable import LIVE_ROWS
from graphq.lowering.runtime.scheduler import Call, Fault, Schedule
from graphq.lowering.runtime.tasks import Grid

_GRID_WORDS = 3


@dataclass(frozen=True)
class Span:
    """``lanes`` values along the vector axis, of which only ``count`` exist if it is given."""

    start: Index
    lanes: int
    count: Index | None = None


@dataclass(frozen=True)
class Task:
    batch: Value
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]


@dataclass(frozen=True)
class Share:
    """Which of ``count`` threads' shares a task lies in, and whether it ``ends`` that share."""

    number: Value
    count: Value
    ends: Value


@dataclass(frozen=True)
class Weights:
    """A layer's panels, for an earlier kernel to fetch. The first two sizes are its grid's.

    A panel has ``length`` words in each of the ``planes``, which start ``gap`` apart.
    """

    buffer: Buffer
    columns: int
    column_bias: Dim
    planes: int
    gap: int
    length: int


@dataclass(frozen=True)
class Generated:
    """``source`` defines ``kernel(arguments, call, task, scratch)``, which returns its faults.

    The arguments are the grid's cut, and then ``arguments``: a word for a size, and two for a
    buffer, which are a position in the call's table of addresses and an offset from there.
    ``weights`` are the first that it or a later kernel reads.
    """

    source: str
    grid: Grid
    arguments: Sequence[Dim | Buffer]
    scratch_bytes: Dim
    weights: Weights | None


class Kernel(Function):
    """``live_rows`` holds the true value of that size, of which a schedule knows only a bound.

    ``weights`` are those of a later kernel, until this one puts its own there.
    """

    def __init__(self, target: Target, live_rows: View | None, weights: Weights | None) -> None:
        super().__init__(4)
        self.target, self._live_rows, self.weights = target, live_rows, weights
        self._grid = Grid(0, 0, 0)
        self._arguments: list[Dim | Buffer] = []
        self._fixed_scratch, self._after_fixed = 0, list[int]()
        self._sized_scratch: Dim = 0
        self._words = _GRID_WORDS
        self._given: dict[Dim | Buffer, Pointer] = {}
        self._pointers: dict[tuple[Buffer, bool], Pointer] = {}
        self._faults = self.variable(0)
        self._nans: Variable | None = None

    def finished(self) -> Generated:
        if self._nans:
            self.fault(Fault.NAN, self._nans.get().view(FLOAT).is_not_finite())
        source, arguments, weights = self.source(self._faults.get()), self._arguments, self.weights
        # A kernel and its values refer to each other, and must not keep packed weights alive.
        self._arguments, self._given, self._pointers, self.weights = [], {}, {}, None
        for at in self._after_fixed:
            arguments[at] = cast(Dim, arguments[at]) + self._fixed_scratch
        scratch = self._fixed_scratch + self._sized_scratch
        return Generated(source, self._grid, arguments, scratch, weights)

    def _argument(self, argument: Dim | Buffer, reuse: bool = True) -> Pointer:
        if reuse and argument in self._given:
            return self._given[argument]
        with self.at_entry():
            words = self.table(0) + self._words
        self._arguments.append(argument)
        self._words += 2 if isinstance(argument, Buffer) else 1
        return self._given.setdefault(argument, words) if reuse else words

    def size(self, size: Dim) -> Index:
        """A size that the weights fix is part of the code. Any other is an argument."""
        if isinstance(size, int):
            return size
        if LIVE_ROWS in symbols(size):
            return self._live_size(size)
        words = self._argument(size)
        with self.at_entry():
            return words.load()

    def _live_size(self, size: Size) -> Value:
        terms = [[factor, *map(self._atom, atoms)] for atoms, factor in size.terms.items()]
        with self.at_entry():
            return self.index(sum(map(math.prod, terms)))

    def _atom(self, atom: Atom) -> Index:
        if LIVE_ROWS not in symbols(alone := Size({(atom,): 1})):
            return self.size(alone)
        assert self._live_rows
        operands, count = list(map(self.size, atom.operands)), self.pointer(self._live_rows.buffer)
        with self.at_entry():
            if not atom.function:
                return count.load()
            a, b = map(self.index, operands)
            return minimum(a, b) if atom.function == "min" else a // b

    def sizes(self, sizes: list[Dim]) -> Pointer:
        """A table of sizes, for a loop to index."""
        first, *_ = [self._argument(size, reuse=False) for size in sizes]
        return first

    def pointer(self, buffer: Buffer, frozen: bool = True) -> Pointer:
        if (buffer, frozen) not in self._pointers:
            words = self._argument(buffer)
            with self.at_entry():
                address = self.table(1)[words[0]] + words[1]
                self._pointers[buffer, frozen] = at_address(address, buffer.dtype, frozen)
        return self._pointers[buffer, frozen]

    def constant(self, array: Array) -> Pointer:
        return self.pointer(constant_buffer(array))

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Memory of this thread's own. What has a fixed size comes first, at fixed offsets."""
        size = ceil_div(count * dtype.itemsize + SLACK, ALIGNMENT) * ALIGNMENT
        start: Index = self._fixed_scratch
        if isinstance(size, int):
            self._fixed_scratch += size
        else:
            self._after_fixed.append(len(self._arguments))
            words = self._argument(self._sized_scratch, reuse=False)
            self._sized_scratch += size
            with self.at_entry():
                start = words.load()
        with self.at_entry():
            return (at_address(self.parameters[3], UINT8) + start).view(dtype)

    def divide(self, index: Index, size: Dim) -> Index:
        """``index // size`` for an index below 2**32, by one multiplication."""
        divisor = self.size(size)
        if isinstance(divisor, int):
            return index // max(divisor, 1)
        with self.at_entry():
            inverse = self.index(-1) // maximum(divisor, 1)
            # Otherwise LLVM may divide again in 128 bits, by a library call.
            inverse = inverse.new(f"freeze {inverse}")
        a, b = (self.result(f"zext {x} to i128") for x in (self.index(index + 1), inverse))
        high = self.result(f"lshr i128 {self.result(f'mul i128 {a}, {b}')}, 64")
        return inverse.new(f"trunc i128 {high} to i64")

    def task(self, grid: Grid) -> Task:
        """Declares the kernel's work, and gives this task's part of it."""
        self._grid = grid
        number, cut = self.parameters[2], self.table(0)
        row_blocks, column_blocks, columns_lead = cut[0], cut[1], cut[2] > 0
        in_batches = row_blocks * self.size(grid.batches)
        inner = where(columns_lead, in_batches, column_blocks)
        column = where(columns_lead, number // inner, number % inner)
        block = where(columns_lead, number % inner, number // inner)
        rows, columns = self.size(grid.rows), self.size(grid.columns)
        steps = (rows + grid.step - 1) // grid.step

        def row(block: Value) -> Value:
            return minimum(block * steps // row_blocks * grid.step, rows)

        return Task(
            block // row_blocks,
            (row(block % row_blocks), row(block % row_blocks + 1)),
            (column * columns // column_blocks, (column + 1) * columns // column_blocks),
        )

    def share(self) -> Share:
        cut, schedule = self.table(0), at_address(self.table(1)[Call.SCHEDULE], frozen=True)
        tasks, after = cut[0] * cut[1] * self.size(self._grid.batches), self.parameters[2] + 1
        shares = minimum(tasks, schedule[Schedule.THREADS])
        share = (after * shares - 1) // tasks
        return Share(share, shares, (share + 1) * tasks < (after + 1) * shares)

    def span(self, start: Index, count: int) -> Span:
        """``count`` values in as few whole vectors as hold them."""
        lanes = count + -count % self.target.lanes if count > 1 else 1
        return Span(start, lanes, None if lanes == count else count)

    def spans(self, start: Index, count: Index, width: int = 0) -> Iterator[Span]:
        """Loops over ``count`` values, ``width`` at a time and then the rest."""
        width = width or self.target.block
        whole = count // width * width
        if not isinstance(whole, int) or whole:
            with self.loop(0, whole, width) as at:
                yield Span(start + at, width)
        if isinstance(count, Value):
            with self.loop(whole, count, self.target.lanes) as at:
                yield Span(start + at, self.target.lanes, count - at)
        elif count % width:
            yield self.span(start + whole, count % width)

    def block_spans(self, block: Index, total: int, width: int) -> Iterator[Span]:
        """Block number ``block`` of ``total`` values: code for a whole one, and for the last."""
        whole, rest = divmod(total, width)
        if whole:
            with self.when(block < whole if rest else True):
                yield Span(block * width, width)
        if rest:
            with self.when(block >= whole if whole else True):
                yield self.span(whole * width, rest)

    def column_spans(self, task: Task, total: Dim, width: int) -> Iterator[Span]:
        """Loops over a task's columns, each of which is ``width`` of ``total`` values."""
        with self.loop(*task.columns) as block:
            if isinstance(total, int):
                yield from self.block_spans(block, total, width)
            else:
                yield Span(block * width, width, self.size(total) - block * width)

    def existing(self, span: Span, condition: Value) -> Value:
        """``condition``, false in the lanes that do not exist."""
        if span.count is None or condition.lanes == 1:
            return condition
        return condition & lane_mask(self, span.lanes, span.count)

    def fault(self, fault: Fault, condition: Value) -> None:
        self._faults.set(self._faults.get() | condition.any().cast(INT64) * int(fault))

    def require_finite(self, span: Span, value: Value) -> None:
        """Zero times anything else is NaN, and those gather in one vector until the task ends."""
        lanes = self.target.lanes
        if not self._nans:
            with self.at_entry():
                self._nans = self.variable(literal(self, 0, INT32, lanes))
        if span.count is not None and value.lanes > 1:
            value = where(lane_mask(self, span.lanes, span.count), value, 0)
        zeros = literal(self, 0, FLOAT, lanes)
        for part in value.resized(value.lanes + -value.lanes % lanes).split(lanes):
            zeros = fma(part, 0, zeros)
        self._nans.set(self._nans.get() | zeros.view(INT32))


def constant_buffer(array: Array) -> Buffer:
    return Buffer(array.dtype, array.size, np.ascontiguousarray(array))


def is_outside(index: Value, limit: Index) -> Value:
    """True unless ``0 <= index < limit``."""
    return index.cast(UINT64) >= index.like(limit).cast(UINT64)
