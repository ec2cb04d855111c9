"""Reductions and scans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import ints
from graphq.frontends.converting.views import view
from graphq.frontends.onnx.converters.movement import axes_in
from graphq.frontends.onnx.converters.table import axis_in, converts
from graphq.frontends.spellings import typed
from graphq.ir import INT32, Node, Op, const, ops
from graphq.ir.size import product

_Reduce = Callable[[Node, tuple[int, ...]], Node]
_MOST_FACTORS = 16


def _reduction(reduce: _Reduce) -> Callable[..., Node]:
    """With no axes to reduce, the rest of the op still happens, such as its square."""

    def convert(
        x: Node,
        named: Node | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Node:
        every = () if noop_with_empty_axes else range(x.rank)
        chosen = tuple(sorted(axes_in(named or axes, x.rank) or every))
        y = reduce(x, chosen)
        return y if keepdims else view(y, [n for i, n in enumerate(y.shape) if i not in chosen])

    return convert


def _wide(x: Node) -> Node:
    return x if x.dtype.itemsize >= INT32.itemsize else typed(x, INT32)


def _by(op: Op) -> _Reduce:
    return lambda x, axes: typed(op(_wide(x), axes=axes), x.dtype) if axes else x


_sum, _max = _by(ops.reduce_sum), _by(ops.reduce_max)


def _log_sum_exp(x: Node, axes: tuple[int, ...]) -> Node:
    top = _max(x, axes)
    top = ops.where(ops.less(ops.absolute(top), float("inf")), top, 0)
    return ops.log(_sum(ops.exp(x - top), axes)) + top


def _product(x: Node, axes: tuple[int, ...]) -> Node:
    """Of a few values, as in a shape."""
    require(0 < ints(product(x.shape[axis] for axis in axes))[0] <= _MOST_FACTORS)
    for axis in axes:
        x = functools.reduce(ops.mul, spellings.pieces(x, axis, [1] * ints(x.shape[axis])[0]))
    return x


converts("ReduceSum", ops.reduce_sum)(_reduction(_sum))
converts("ReduceMax", ops.reduce_max)(_reduction(_max))
converts("ReduceMin", ops.reduce_min)(_reduction(_by(ops.reduce_min)))
converts("ReduceMean", ops.mean)(_reduction(_by(ops.mean)))
converts("ReduceProd")(_reduction(_product))
converts("ReduceSumSquare")(_reduction(lambda x, axes: _sum(x * x, axes)))
converts("ReduceL1")(_reduction(lambda x, axes: _sum(ops.absolute(x), axes)))
converts("ReduceL2")(_reduction(lambda x, axes: ops.sqrt(_sum(x * x, axes))))
converts("ReduceLogSum")(_reduction(lambda x, axes: ops.log(_sum(x, axes))))
converts("ReduceLogSumExp")(_reduction(_log_sum_exp))
converts("GlobalAveragePool", ops.mean)(lambda x: ops.mean(x, axes=tuple(range(2, x.rank))))
converts("GlobalMaxPool", ops.reduce_max)(lambda x: _max(x, tuple(range(2, x.rank))))


@converts("ArgMax", ops.argmax)
def _argmax(x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    axis, x = axis_in(axis, x.rank), _wide(x)
    y = ops.argmax(spellings.flipped(x, [axis] if select_last_index else []), axis=axis)
    y = ops.sub(x.shape[axis] - 1, y) if select_last_index else y
    return y if keepdims else view(y, ops.with_size(y.shape, axis))


@converts("ArgMin")
def _argmin(x: Node, **attrs: int) -> Node:
    """The lowest integer has no negative."""
    return _argmax(-x if x.dtype.kind == "f" else -1 - _wide(x), **attrs)


@converts("CumSum", ops.cumsum)
def _cumsum(x: Node, along: Node, *, exclusive: int = 0, reverse: int = 0) -> Node:
    (axis,) = axes_in(along, x.rank)
    size, flips = x.shape[axis], [axis] if reverse else []
    x = spellings.flipped(x, flips)
    if exclusive:
        x = ops.slice_(
            ops.bordered(x, axis, 1, 0, const(0, x.dtype)), axis=axis, start=0, stop=size
        )
    return spellings.flipped(ops.cumsum(x, axis=axis), flips)
