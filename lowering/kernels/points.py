"""A fusion's expressions as vector code: the body of a map, or any other kernel's epilogue."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphq.ir import FLOAT, INT64, Array, Dim, Encoding, Shape
from graphq.ir.size import product
from graphq.lowering.jit.elementwise import VECTOR_FORMS, larger, smaller
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import (
    Index,
    Value,
    iota,
    literal,
    maximum,
    minimum,
    where,
)
from graphq.lowering.kernels.kernel import Kernel, Span, is_outside
from graphq.lowering.plan.expressions import Expr, parts
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import Buffer, View, dense, innermost_last
from graphq.lowering.runtime.scheduler import Fault

_LITERALS = (0, 1, -1, 0.5, 0.25, 2, 3, 6, np.inf, -np.inf)
"""Other constants are read from memory, so that layers of one shape share their code."""
_BOUNDS = {"maximum": maximum, "minimum": minimum}


def identity(reduction: str, dtype: np.dtype[Any]) -> float:
    """The value that a sum, maximum or minimum starts from."""
    if "max" in reduction:
        return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
    if "min" in reduction:
        return np.inf if dtype.kind == "f" else np.iinfo(dtype).max
    return 0


def combiner(reduction: str) -> Callable[[Value, Any], Value]:
    return larger if "max" in reduction else smaller if "min" in reduction else operator.add


@dataclass(frozen=True)
class Frame:
    """A tensor as numbered rows. Vectors run along ``axis``, and ``row_axes`` count the rows."""

    k: Kernel
    shape: Shape
    axis: int | None
    row_axes: Sequence[int]
    _constants: dict[Expr, View] = field(default_factory=dict)

    @classmethod
    def along(cls, k: Kernel, shape: Shape, axis: int | None) -> Frame:
        return cls(k, shape, axis, [other for other in range(len(shape)) if other != axis])

    @property
    def rows(self) -> Dim:
        return product(self.shape[axis] for axis in self.row_axes)

    def _digits(self, row: Index, sizes: Sequence[Dim]) -> list[Index]:
        """``row`` in the mixed base ``sizes``."""
        digits = []
        for size in reversed(sizes[1:]):
            above = self.k.divide(row, size)
            digits.append(row - above * self.k.size(size))
            row = above
        return [row, *reversed(digits)][: len(sizes)]

    def coordinates(self, row: Index) -> dict[int, Index]:
        digits = self._digits(row, [self.shape[axis] for axis in self.row_axes])
        return dict(zip(self.row_axes, digits, strict=True))

    def offset(self, view: View, row: Index) -> Index:
        runs = View(view.buffer, self.shape, view.strides).runs(self.row_axes)
        if all(stride == 0 for _, stride in runs):
            return 0
        digits = self._digits(row, [size for size, _ in runs])
        steps = zip(digits, runs, strict=True)
        return sum(digit * self.k.size(stride) for digit, (_, stride) in steps if stride != 0)

    def row_pointer(self, view: View, row: Index) -> Pointer:
        return self.k.pointer(view.buffer) + self.k.size(view.offset) + self.offset(view, row)

    def constant_view(self, expr: Expr, array: Array) -> View:
        """``array`` in memory, contiguous along the vectors."""
        if expr not in self._constants:
            rank = len(self.shape)
            array = array.reshape((1,) * (rank - array.ndim) + array.shape)
            order = innermost_last(rank, self.axis) if self.axis is not None else tuple(range(rank))
            packed = np.ascontiguousarray(array.transpose(order))
            self._constants[expr] = dense(
                Buffer(array.dtype, array.size, packed), array.shape, order
            )
        return self._constants[expr]


@dataclass(frozen=True)
class Point:
    """A span of one row, moved by ``shifts`` along some axes.

    What does not vary along the span is computed as a scalar.
    """

    frame: Frame
    row: Index
    span: Span
    shifts: Mapping[int, Index] = field(default_factory=dict)
    values: dict[Expr, Value] = field(default_factory=dict)
    anchor: Value | None = None

    def value(self, expr: Expr) -> Value:
        if expr not in self.values:
            self.values[expr] = self._computed(expr)
        return self.values[expr]

    def _computed(self, expr: Expr) -> Value:
        k = self.frame.k
        if expr.view:
            return self.load(expr.view)
        if expr.array is not None:
            if not expr.array.ndim and (expr.dtype != FLOAT or expr.array in _LITERALS):
                return literal(k, expr.array.item(), expr.dtype)
            return self.load(self.frame.constant_view(expr, expr.array))
        if not expr.args:
            assert self.anchor is not None
            return self.anchor
        args = list(map(self.value, expr.args))
        if expr.op == "cast":
            return args[0].cast(expr.dtype)
        if expr.op in ("to_levels", "to_levels_checked"):
            return self._rounded(Encoding.of_dtype(expr.dtype), *args)
        edge = expr.args[1].array if expr.op in _BOUNDS else None
        if edge is not None and not np.isnan(edge).any():
            if expr.dtype == FLOAT and not edge.any():  # LLVM makes two instructions of a literal
                args[1] = self.load(self.frame.constant_view(expr.args[1], edge))
            return _BOUNDS[expr.op](*args)
        return VECTOR_FORMS[expr.op].write(*args)

    def _rounded(self, encoding: Encoding, steps: Value, checked: Value | None = None) -> Value:
        k = self.frame.k
        if checked is not None:
            k.require_finite(self.span, checked)
            steps = minimum(steps, encoding.high)
        return k.target.to_levels(steps, encoding)

    def start_in(self, view: View, frozen: bool) -> tuple[Pointer, Dim]:
        """Where the span starts in ``view``, and the stride along it."""
        k, axis = self.frame.k, self.frame.axis
        stride = 0 if axis is None else view.strides[axis]
        pointer = k.pointer(view.buffer, frozen) + k.size(view.offset)
        for moved, by in ((axis, self.span.start), *self.shifts.items()):
            if moved is not None and view.strides[moved] != 0:
                pointer += by * k.size(view.strides[moved])
        return pointer + self.frame.offset(view, self.row), stride

    def _offsets(self, stride: Dim) -> Value:
        return iota(self.frame.k, self.span.lanes, INT64) * self.frame.k.size(stride)

    def load(self, view: View) -> Value:
        k, span = self.frame.k, self.span
        pointer, stride = self.start_in(view, frozen=True)
        scattered = []
        for lookup in view.lookups:
            index = self.load(lookup.index).cast(INT64)
            outside = is_outside(index, k.size(lookup.limit))
            k.fault(Fault.INDEX, k.existing(span, outside))
            offset = where(outside, 0, index) * k.size(lookup.stride)
            if offset.lanes == 1:
                pointer += offset
            else:
                scattered.append(offset)
        if scattered or (stride not in (0, 1) and span.lanes > 1):
            return pointer.gather(sum(scattered, self._offsets(stride)), span.count)
        return pointer.load() if stride == 0 else pointer.load(span.lanes, span.count)

    def store(self, view: View, value: Value) -> None:
        pointer, stride = self.start_in(view, frozen=False)
        if stride == 0 or self.span.lanes == 1:
            pointer.store(value.resized(1))
        elif stride == 1:
            pointer.store(value.stretched(self.span.lanes), self.span.count)
        else:
            value = value.stretched(self.span.lanes)
            pointer.scatter(self._offsets(stride), value, self.span.count)


def finish(frame: Frame, fusion: Fusion, row: Index, span: Span, anchor: Value) -> None:
    """Runs a fusion's epilogue on a span of what its main op gave."""
    point = Point(frame, row, span, anchor=anchor.resized(span.lanes))
    for view, expr in fusion.stores:
        point.store(view, point.value(expr))


def load_constants(frame: Frame, fusion: Fusion, span: Span) -> None:
    """Loads the epilogue's constants for a span, ahead of a loop over rows."""
    for expr in parts(fusion.results):
        if expr.array is not None:
            Point(frame, 0, span).value(expr)


def item(k: Kernel, vector: View, index: Index) -> Value:
    return Frame(k, vector.shape, None, [0]).row_pointer(vector, index).load()
