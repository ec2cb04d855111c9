"""Ops that make a tensor from attributes and shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import triangle
from graphq.frontends.converting.values import array, constant, number, scalar, sizes
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.spellings import typed
from graphq.ir import INT32, INT64, Array, Dim, Node, Shape, const, ops
from graphq.ir.size import ceil_div, larger, product

_DType = np.dtype[Any]


def _filled(value: Node, shape: Shape) -> Node:
    value = view(value, ())
    return view(value, shape) if product(shape) == 1 else ops.expand(value, shape=shape)


@converts("full")
def _full(*, shape: Sequence[int], value: float, dtype: _DType) -> Node:
    if dtype.kind == "i":  # the value arrives as a double, which rounds the largest int64 up
        value = min(max(int(value), np.iinfo(dtype).min), np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return const(np.full(shape, value, dtype), dtype)


@converts("full_int_array")
def _full_int_array(*, value: Sequence[int], dtype: _DType) -> Node:
    return const(np.array(value, dtype), dtype)


@converts("assign_value")
def _values(*_: Node, shape: Sequence[int], values: Sequence[float], dtype: _DType) -> Node:
    return const(np.array(values, dtype).reshape(shape), dtype)


@converts("full_with_tensor")
def _full_with_tensor(value: Node, shape: Node | list[Node], *, dtype: _DType) -> Node:
    return _filled(typed(value, dtype), sizes(shape))


@converts("full_like fill")
def _full_like(x: Node, value: Node, *, dtype: _DType | None = None) -> Node:
    return _filled(typed(value, x.dtype if dtype is None else dtype), x.shape)


@converts("full_batch_size_like")
def _full_batch_size_like(
    x: Node,
    *,
    shape: Sequence[int],
    value: float,
    dtype: _DType,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Node:
    wanted = ops.with_size(tuple(shape), output_dim_idx, x.shape[input_dim_idx])
    # `1 / x` is written with this op and the whole of x's shape, unknown sizes included.
    return _filled(const(value, dtype), x.shape if -1 in wanted else wanted)


def _shape(x: Node, dtype: _DType) -> Node:
    if all(isinstance(size, int) for size in x.shape):
        return const(np.array(x.shape, dtype), dtype)
    return typed(ops.concat(*(view(scalar(size), [1]) for size in x.shape), axis=0), dtype)


converts("shape", ops.size)(lambda x: _shape(x, INT32))
converts("shape64", ops.size)(lambda x: _shape(x, INT64))
converts("numel", ops.size)(lambda x: scalar(product(x.shape)))


@converts("arange", ops.arange)
def _arange(start: Node, end: Node, step: Node, *, dtype: _DType) -> Node:
    if all(constant(bound) is not None for bound in (start, end, step)):
        return const(_steps(*(array(x).astype(dtype).flat[0] for x in (start, end, step))), dtype)
    first, last, stride = map(_whole, (start, end, step))
    require(isinstance(stride, int) and stride)
    span = last - first if number(step) > 0 else first - last
    index = ops.arange(count=larger(ceil_div(span, abs(int(number(step)))), 0))
    index = index if stride == 1 else index * stride
    return typed(index if first == 0 else index + first, dtype)


@converts("range_v2", ops.arange)
def _range(start: Node, end: Node, step: Node, *, dtype: _DType) -> Node:
    """It includes its end."""
    first, last, stride = map(_whole, (start, end, step))
    require(isinstance(stride, int) and stride)
    beyond = last + (1 if number(step) > 0 else -1)
    return _arange(scalar(first), scalar(beyond), scalar(stride), dtype=dtype)


def _steps(start: Any, end: Any, step: Any) -> Array:
    """Paddle counts the steps, and adds them up one by one, in the result's own precision."""
    require(step)
    is_float = isinstance(step, np.floating)
    count = math.ceil((end - start) / step) if is_float else -((start - end) // step)
    steps = np.full(max(count, 0), step)
    steps[:1] = start
    return np.cumsum(steps, dtype=steps.dtype)


def _whole(bound: Node) -> Dim:
    """An integer that may have been cast to float."""
    if constant(bound) is not None:
        require(number(bound) % 1 == 0)
        return int(number(bound))
    return sizes(bound.inputs[0] if bound.op is ops.cast else bound)[0]


converts("tril")(lambda x, *, diagonal: triangle(x, diagonal, upper=False))
converts("triu")(lambda x, *, diagonal: triangle(x, diagonal, upper=True))
