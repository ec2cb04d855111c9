"""Programs pass shapes, axes and scalars as tensors. Here they become sizes and numbers again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.ir import INT64, Array, Dim, Node, Shape, Size, ancestors, const, ops
from graphq.ir.reference import values_of
from graphq.ir.size import larger, smaller

Integers: TypeAlias = "Node | Dim | Sequence[Node | Dim]"

_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "neg": operator.neg,
    "minimum": smaller,
    "maximum": larger,
    "cast": lambda size: size,
}
_MOVES = {"reshape", "transpose", "expand", "slice", "concat", "take"}


def constant(node: Node) -> Array | None:
    """The value of a node that depends on no input and on no run-time size."""
    if node.is_const:
        return node.value
    for source in ancestors([node]):
        fixed = all(isinstance(size, int) for size in source.shape)
        if (
            not fixed
            or source.op.has_items
            or source.op in (ops.input_, ops.size, *ops.ARGUMENT_OPS)
        ):
            return None
    return np.asarray(values_of([node], {}, {})[0])


def symbolic(node: Node) -> Array | None:
    """An integer node's values as an object array of sizes, if input shapes alone fix them."""
    done: dict[Node, Array] = {}
    for inner in ancestors([node]):
        fixed = all(isinstance(size, int) for size in inner.shape)
        if not fixed or inner.dtype.kind != "i":
            value = constant(node) if node.dtype.kind == "i" else None
            return None if value is None else value.astype(object)
        value = _symbolic_step(inner, [done[operand] for operand in inner.inputs])
        if value is None:
            return None
        done[inner] = np.asarray(value, object)
    return done[node]


def _symbolic_step(node: Node, operands: list[Array]) -> Any:
    name = node.op.name
    if name in ("const", "size"):
        return node.attrs["value"]
    if name in _ARITHMETIC:
        return np.frompyfunc(_ARITHMETIC[name], len(operands), 1)(*operands)
    if name == "take":
        index = constant(node.inputs[1])
        if index is None:
            return None
        operands = [operands[0], index]
    fixed = all(isinstance(node.attrs.get(bound, 0), int) for bound in ("start", "stop"))
    if name in _MOVES and fixed and node.op.compute:
        return node.op.compute(*operands, **node.attrs)
    return None


def sizes(source: Integers) -> Shape:
    """The integers in a tensor, a list of tensors or an attribute."""
    if isinstance(source, int | Size):
        return (source,)
    if not isinstance(source, Node):
        return tuple(size for part in source for size in sizes(part))
    values = symbolic(source)
    require(values is not None)
    return tuple(np.asarray(values).flat)


def ints(source: Integers) -> tuple[int, ...]:
    values = sizes(source)
    known = tuple(value for value in values if isinstance(value, int))
    require(known == values)
    return known


def axes_of(source: Integers, rank: int) -> tuple[int, ...]:
    return tuple(axis + rank if axis < 0 else axis for axis in ints(source))


def array(node: Node) -> Array:
    value = constant(node)
    require(value is not None)
    return np.asarray(value)


def number(node: Node) -> float:
    value = array(node)
    require(value.size == 1)
    return float(value.item())


def scalar(size: Dim) -> Node:
    return const(size, INT64) if isinstance(size, int) else ops.size(value=size)
