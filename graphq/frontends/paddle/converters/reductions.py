"""Reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import axes_of
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.spellings import typed
from graphq.ir import BOOL, INT32, INT64, Node, ops


def _reduction(reduce: Callable[..., Node]) -> Callable[..., Node]:
    def convert(
        x: Node,
        axes: Node | list[Node] | None = None,
        *,
        keepdim: bool,
        axis: Sequence[int] = (),
        dtype: np.dtype[Any] | None = None,
    ) -> Node:
        chosen = tuple(sorted(axes_of(axes or axis, x.rank) or range(x.rank)))
        y = reduce(x if dtype is None else typed(x, dtype), axes=chosen)
        return y if keepdim else view(y, [n for i, n in enumerate(y.shape) if i not in chosen])

    return convert


def _sum(x: Node, *, axes: tuple[int, ...]) -> Node:
    return ops.reduce_sum(x if x.dtype.kind == "f" else typed(x, INT64), axes=axes)


def _logical(reduce: Callable[..., Node]) -> Callable[..., Node]:
    return _reduction(
        lambda x, *, axes: typed(reduce(typed(typed(x, BOOL), INT32), axes=axes), BOOL)
    )


converts("mean", ops.mean)(_reduction(ops.mean))
converts("max amax", ops.reduce_max)(_reduction(ops.reduce_max))
converts("min amin", ops.reduce_min)(_reduction(ops.reduce_min))
converts("any")(_logical(ops.reduce_max))
converts("all")(_logical(ops.reduce_min))
converts("mean_all")(lambda x: _reduction(ops.mean)(x, keepdim=False))


@converts("sum", ops.reduce_sum)
def _total(x: Node, axes: Node | list[Node], *, keepdim: bool, dtype: np.dtype[Any] | None) -> Node:
    y = _reduction(_sum)(x, axes, keepdim=keepdim, dtype=dtype)
    return y if dtype is None else typed(y, dtype)


@converts("p_norm")
def _norm(x: Node, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Node:
    def norm(data: Node, *, axes: tuple[int, ...]) -> Node:
        if porder == 1:
            return ops.reduce_sum(ops.absolute(data), axes=axes)
        return ops.sqrt(ops.reduce_sum(data * data, axes=axes))

    require(porder in (1, 2))
    return _reduction(norm)(x, keepdim=keepdim, axis=() if asvector else [axis])


@converts("argmax", ops.argmax)
def _argmax(x: Node, axis: Node, *, keepdims: bool, flatten: bool, dtype: np.dtype[Any]) -> Node:
    require(not (flatten and keepdims))
    x = view(x, [-1]) if flatten else x
    (chosen,) = (0,) if flatten else axes_of(axis, x.rank)
    y = typed(ops.argmax(x, axis=chosen), INT64 if dtype is None else dtype)
    return y if keepdims else view(y, ops.with_size(y.shape, chosen))


@converts("argmin")
def _argmin(x: Node, axis: Node, *, keepdims: bool, flatten: bool, dtype: np.dtype[Any]) -> Node:
    return _argmax(-x, axis, keepdims=keepdims, flatten=flatten, dtype=dtype)


@converts("cumsum", ops.cumsum)
def _cumsum(x: Node, axis: Node, *, flatten: bool, exclusive: bool, reverse: bool) -> Node:
    require(not exclusive and not reverse)
    if flatten:
        return ops.cumsum(view(x, [-1]), axis=0)
    return ops.cumsum(x, axis=axes_of(axis, x.rank)[0])
