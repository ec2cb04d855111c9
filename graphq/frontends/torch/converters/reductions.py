"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphq.frontends.converting.claims import require
from graphq.frontends.spellings import typed
from graphq.frontends.torch.converters.table import axis_of, converts
from graphq.ir import INT32, Node, Op, TensorType, ops
from graphq.ir.size import product

Axes = tuple[int, ...]


def _axes(x: Node, dims: Any) -> Axes:
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(axis_of(x, dim) for dim in dims or range(x.rank)))


def _shaped(out: TensorType, y: Node, axes: Axes) -> Node:
    """Without the reduced axes, unless the result keeps them."""
    kept = [size for axis, size in enumerate(y.shape) if out.rank == y.rank or axis not in axes]
    return ops.reshaped(typed(y, out.dtype), kept)


def _reduction(names: str, op: Op | None, formula: Callable[[Node, Axes], Node]) -> None:
    @converts(names, op)
    def convert(out: TensorType, x: Node, dims: Any = None, keep: bool = False, **_: Any) -> Node:
        axes = _axes(x, dims)
        return _shaped(out, formula(typed(x, out.dtype), axes), axes)


def _count(x: Node, axes: Axes) -> Node:
    return ops.reduce_sum(typed(x, INT32), axes=axes)


def _logsumexp(x: Node, axes: Axes) -> Node:
    top = ops.reduce_max(x, axes=axes)
    top = ops.where(ops.equal(ops.absolute(top), math.inf), 0.0, top)
    return ops.log(ops.reduce_sum(ops.exp(x - top), axes=axes)) + top


_reduction("sum", ops.reduce_sum, lambda x, axes: ops.reduce_sum(x, axes=axes))
_reduction("mean", ops.mean, lambda x, axes: ops.mean(x, axes=axes))
_reduction("amax", ops.reduce_max, lambda x, axes: ops.reduce_max(x, axes=axes))
_reduction("amin", ops.reduce_min, lambda x, axes: ops.reduce_min(x, axes=axes))
_reduction("any", None, lambda x, axes: ops.less(0, _count(x, axes)))
_reduction("all", None, lambda x, axes: ops.equal(_count(ops.logical_not(x), axes), 0))
_reduction("logsumexp", None, _logsumexp)


@converts("argmax", ops.argmax)
def argmax(out: TensorType, x: Node, dim: int | None = None, keep: bool = False) -> Node:
    if dim is None:
        return ops.reshaped(ops.argmax(ops.reshaped(x, (-1,)), axis=0), out.shape)
    numbers = x if x.dtype.kind in "fi" else typed(x, INT32)
    return _shaped(out, ops.argmax(numbers, axis=axis_of(x, dim)), _axes(x, dim))


@converts("argmin", ops.argmax)
def argmin(out: TensorType, x: Node, dim: int | None = None, keep: bool = False) -> Node:
    require(x.dtype.kind in "fi")
    return argmax(out, -x if x.dtype.kind == "f" else -1 - x, dim)


def _extreme(name: str, pairwise: Op, reduce: Op, position: Callable[..., Node]) -> None:
    @converts(name, reduce)
    def convert(out: Any, x: Node, other: Any = None, keep: bool = False) -> Any:
        if isinstance(other, Node):
            return pairwise(typed(x, out.dtype), typed(other, out.dtype))
        axes = _axes(x, other)
        if other is None:
            return _shaped(out, reduce(x, axes=axes), axes)
        return _shaped(out[0], reduce(x, axes=axes), axes), position(out[1], x, other)


_extreme("max", ops.maximum, ops.reduce_max, argmax)
_extreme("min", ops.minimum, ops.reduce_min, argmin)


@converts("var")
def variance(out: TensorType, x: Node, *args: Any, correction: Any = None, **_: Any) -> Node:
    """The overloads are (unbiased), (dims, unbiased, keep) and (dims, *, correction)."""
    dims, unbiased = (
        (None, *args) if args and isinstance(args[0], bool) else (*args, None, None)[:2]
    )
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    axes = _axes(x, dims)
    centred = x - ops.mean(x, axes=axes)
    if correction == 0:
        return _shaped(out, ops.mean(centred * centred, axes=axes), axes)
    count = typed(product(x.shape[axis] for axis in axes), x.dtype) - correction
    return _shaped(out, ops.reduce_sum(centred * centred, axes=axes) / ops.maximum(count, 0), axes)


@converts("std")
def deviation(out: TensorType, x: Node, *args: Any, **kwargs: Any) -> Node:
    return ops.sqrt(variance(out, x, *args, **kwargs))


@converts("linalg_vector_norm norm")
def norm(out: TensorType, x: Node, order: Any = 2, dims: Any = None, *args: Any, **_: Any) -> Node:
    axes, order = _axes(x, dims), 2 if order is None else order
    require(order > 0)
    x = typed(x, out.dtype)
    if order == math.inf:
        return _shaped(out, ops.reduce_max(ops.absolute(x), axes=axes), axes)
    powers = x * x if order == 2 else ops.absolute(x) ** order
    return _shaped(out, ops.reduce_sum(powers, axes=axes) ** (1 / order), axes)


@converts("cosine_similarity")
def cosine_similarity(out: TensorType, a: Node, b: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    require(a.rank == b.rank and a.shape[dim] == b.shape[dim])
    axes = _axes(a, dim)
    a, b = (x / ops.maximum(ops.sqrt(ops.reduce_sum(x * x, axes=axes)), eps) for x in (a, b))
    return _shaped(out, ops.reduce_sum(a * b, axes=axes), axes)


@converts("cumsum", ops.cumsum)
def cumsum(out: TensorType, x: Node, dim: int, **_: Any) -> Node:
    return ops.cumsum(typed(x, out.dtype), axis=axis_of(x, dim))


@converts("diff")
def diff(
    out: TensorType,
    x: Node,
    order: int = 1,
    dim: int = -1,
    before: Node | None = None,
    after: Node | None = None,
) -> Node:
    axis = axis_of(x, dim)
    x = ops.concat(*(typed(part, out.dtype) for part in (before, x, after) if part), axis=axis)
    for _ in range(order):
        size = x.shape[axis]
        late, early = (ops.slice_(x, axis=axis, start=i, stop=size - 1 + i) for i in (1, 0))
        x = late - early
    return x
