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

from graphq.frontends.converting.claims import require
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


def axis_of(x: Node, dim: int) -> int:
    require(x.rank)
    return dim % x.rank


def prefix(x: Node, axis: int, count: Dim) -> Node:
    """The first ``count`` along an axis, which must have as many."""
    return x if count == x.shape[axis] else ops.slice_(x, axis=axis, start=0, stop=count)


def vector(given: Node | None, size: Dim, fill: float, x: Node) -> Node:
    """An optional parameter of a layer on ``x``, as a vector of ``size``."""
    if not isinstance(size, int):
        return given or ops.expand(const(fill, x.dtype), shape=(size,))
    if given is None:
        return const(np.full(size, fill, x.dtype), x.dtype)
    if given.is_const:
        return const(given.value.ravel(), given.dtype)
    return ops.reshaped(given, (size,))
