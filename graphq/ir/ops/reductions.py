"""Reductions and scans. Axes are never negative, and a reduced axis stays, with size 1."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.ir.node import DOUBLE, INT64, Array, Needs, Node, TensorType, composite, primitive
from graphq.ir.size import product


def check_axes(needs: Needs, x: TensorType, axes: tuple[int, ...]) -> None:
    valid = all(isinstance(axis, int) and 0 <= axis < x.rank for axis in axes)
    needs.that(valid and len(set(axes)) == len(axes), f"{axes} are not distinct axes of {x}")


def _reduced(needs: Needs, x: TensorType, axes: tuple[int, ...], least: int) -> TensorType:
    check_axes(needs, x, axes)
    needs.that(x.dtype.kind in "fi", f"it is not defined on {x}; cast first")
    for axis in axes:
        needs.at_least(x.shape[axis], least, "the reduced axis cannot be empty")
    return TensorType(x.dtype, tuple(1 if i in axes else size for i, size in enumerate(x.shape)))


def _accumulator(x: Array) -> np.dtype[Any] | None:
    return DOUBLE if x.dtype.kind == "f" else None


@primitive(lambda x, *, axes: x.sum(axes, _accumulator(x), None, True))
def reduce_sum(needs: Needs, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    return _reduced(needs, x, axes, 0)


@primitive(lambda x, *, axes: x.max(axes, keepdims=True))
def reduce_max(needs: Needs, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    return _reduced(needs, x, axes, 1)


@primitive(lambda x, *, axes: x.min(axes, keepdims=True))
def reduce_min(needs: Needs, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    return _reduced(needs, x, axes, 1)


def _mean(x: Node, *, axes: tuple[int, ...]) -> Node:
    return reduce_sum(x, axes=axes) / product(x.shape[axis] for axis in axes)


@composite(_mean)
def mean(needs: Needs, x: TensorType, *, axes: tuple[int, ...]) -> TensorType:
    needs.that(x.dtype.kind == "f", "it needs floats")
    return _reduced(needs, x, axes, 0)


@primitive(lambda x, *, axis: x.argmax(axis, keepdims=True))
def argmax(needs: Needs, x: TensorType, *, axis: int) -> TensorType:
    """The position of the first largest value."""
    return TensorType(INT64, _reduced(needs, x, (axis,), 1).shape)


@primitive(lambda x, *, axis: x.cumsum(axis, _accumulator(x)))
def cumsum(needs: Needs, x: TensorType, *, axis: int) -> TensorType:
    _reduced(needs, x, (axis,), 0)
    return x
