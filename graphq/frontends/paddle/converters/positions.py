"""Slices whose bounds are tensors' values, as in a loop, and writing into slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import between, bounds, from_start
from graphq.frontends.converting.values import (
    axes_of,
    constant,
    sizes,
)
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.spellings import one_hot, typed
from graphq.ir import FLOAT, Dim, Node, Size, const, ops
from graphq.ir.ops.ordering import numbered


def _offset(bound: Dim | Node) -> tuple[Any, int]:
    """``bound`` as something plus a number."""
    while isinstance(bound, Node) and bound.op in (ops.cast, ops.reshape, ops.add):
        if bound.op is not ops.add:
            bound = bound.inputs[0]
        elif (number := constant(bound.inputs[1])) is not None and bound.dtype.kind == "i":
            base, more = _offset(bound.inputs[0])
            return base, more + int(number.item())
        else:
            break
    return bound, 0


def _is_one_long(start: Dim | Node, end: Dim | Node) -> bool:
    (a, first), (b, last) = _offset(start), _offset(end)
    return isinstance(a, Node) and a is b and last == first + 1


def sliced_at(
    x: Node, axis: int, start: Dim | Node, end: Dim | Node, is_dropped: bool, fresh: Iterator[Size]
) -> Node:
    """``start:end`` along an axis, where at least one of them is a node."""
    if is_dropped or _is_one_long(start, end):
        return ops.take(x, view(from_start(start, x.shape[axis]), (1,)), axis=axis)
    return between(x, axis, start, end, next(fresh))


@converts("one_hot")
def _one_hot(x: Node, classes: Node) -> Node:
    return typed(one_hot(x, sizes(classes)[0]), FLOAT)


@converts("set_value_with_tensor", ops.where)
def _set_value_with_tensor(
    x: Node,
    value: Node,
    *limits: Node | list[Node],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
) -> Node:
    """A choice between ``x`` and the value, which is spread to where it is written."""
    starts, ends, steps = map(bounds, limits)
    dropped = axes_of(decrease_axes, x.rank)
    require(not none_axes and value.dtype == x.dtype and all(step == 1 for step in steps))
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    extra = max(value.rank - len(kept), 0)
    require(all(size == 1 for size in value.shape[:extra]))
    own = dict(zip(reversed(kept), reversed(value.shape), strict=False))
    value = view(value, [own.get(axis, 1) for axis in range(x.rank)])
    mask = None
    for axis, start, end in zip(axes_of(axes, x.rank), starts, ends, strict=True):
        at, first = numbered(x.shape, axis), from_start(start, x.shape[axis])
        if axis in dropped or _is_one_long(start, end):
            require(value.shape[axis] == 1)
            inside = ops.equal(at, first)
        else:
            last = from_start(end, x.shape[axis])
            inside = ops.logical_and(ops.less_equal(first, at), ops.less(at, last))
        if value.shape[axis] != 1:
            require(not isinstance(start, Node) and not isinstance(end, Node))
            length = ops.sliced(x, axis, start, end).shape[axis]  # type: ignore[arg-type]
            value = ops.expand(value, shape=ops.with_size(value.shape, axis, length))
            index = ops.where(inside, at - ops.maximum(first, 0), 0)
            value = ops.take(value, view(index, (x.shape[axis],)), axis=axis)
        mask = inside if mask is None else ops.logical_and(mask, inside)
    return ops.expand(value, shape=x.shape) if mask is None else ops.where(mask, value, x)


@converts("set_value", ops.where)
def _set_value(
    x: Node,
    *limits: Node | list[Node],
    axes: Sequence[int],
    decrease_axes: Sequence[int],
    none_axes: Sequence[int],
    shape: Sequence[int],
    values: Sequence[float],
) -> Node:
    value = const(np.array(values, x.dtype).reshape(shape), x.dtype)
    places = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
    return _set_value_with_tensor(x, value, *limits, **places)
