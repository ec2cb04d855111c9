"""The table of converters, and what they share.

A converter takes the type of the result (a tuple of them for several results), then the operator's
own arguments, with nodes for tensors and ``Size`` for run-time sizes. An op runs as a host op if
its converter raises ``GraphqError``, or gives ``None`` for a result that the model uses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Dim, Node, Op, const, ops

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}
"""By the operator's name: ``relu`` for ATen's, ``namespace.name`` for any other."""

SPELLINGS: dict[str, list[str]] = defaultdict(list)
"""The operators that become each graph op. Under ``""`` are those that become several or none."""


def converts(names: str, op: Op | None = None) -> Callable[[Converter], Converter]:
    """Enter a converter for the operators in ``names``, which mainly become ``op``."""

    def enter(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        SPELLINGS[op.name if op else ""] += names.split()
        return converter

    return enter


def require(condition: object) -> None:
    if not condition:
        raise GraphqError("This use of the operator is left to torch.")


def axis_of(x: Node, dim: int) -> int:
    require(x.rank)
    return dim % x.rank


def is_all(x: Node, value: float) -> bool:
    return x.is_const and x.value.size == 1 and bool(x.value.item() == value)


def positions(count: Dim, axis: int, rank: int) -> Node:
    """0 to ``count`` along one axis of ``rank``."""
    shape = ops.with_size((1,) * rank, axis, count)
    if isinstance(count, int):
        return const(np.arange(count).reshape(shape))
    return ops.reshaped(ops.arange(count=count), shape)


def prefix(x: Node, axis: int, count: Dim) -> Node:
    """The first ``count`` along an axis, which must have as many."""
    return x if count == x.shape[axis] else ops.slice_(x, axis=axis, start=0, stop=count)


def counts_along(x: Node) -> int | None:
    """The axis, counted from the end as -1, if ``x`` is ``positions`` along it."""
    source = x
    while source.op is ops.reshape:
        source = source.inputs[0]
    if source.op is ops.arange:
        counting = True
    else:
        integers = source.is_const and source.dtype.kind == "i"
        counting = integers and np.array_equal(source.value.ravel(), np.arange(source.value.size))
    long = [axis - x.rank for axis, size in enumerate(x.shape) if size != 1]
    return long[0] if counting and len(long) == 1 else None


def vector(given: Node | None, size: Dim, fill: float, x: Node) -> Node:
    """An optional parameter of a layer on ``x``, as a vector of ``size``."""
    if not isinstance(size, int):
        return given or ops.expand(const(fill, x.dtype), shape=(size,))
    if given is None:
        return const(np.full(size, fill, x.dtype), x.dtype)
    if given.is_const:
        return const(given.value.ravel(), given.dtype)
    return ops.reshaped(given, (size,))
