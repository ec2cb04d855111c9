"""Proving that a mask is one value on and below its diagonal, and another above, at every size."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from graphq.ir import Array, Node, const, reference

_DEEPEST = 12


class _Line(NamedTuple):
    """The integers ``row * i + column * j + offset``, at row i and column j."""

    row: int
    column: int
    offset: int


def halves(mask: Node) -> Array | None:
    """The value where ``column <= row`` and the value elsewhere, if that is all there is to it."""
    result = _meaning(mask, _DEEPEST)
    return result if isinstance(result, np.ndarray) else None


def _meaning(node: Node, depth: int) -> Array | _Line | None:
    if node.is_const:
        return _of_constant(node.value)
    if node.op.name == "arange":
        return _Line(0, 1, 0) if node.shape != (1,) else None
    is_view = node.op.name in ("expand", "reshape", "slice")
    if not depth or not (is_view or node.op.elementwise):
        return None
    operands: list[Any] = []
    for x in node.inputs:
        operands.append(_meaning(x, depth - 1))
        if operands[-1] is None:
            return None
    if is_view:
        return operands[0] if _keeps_positions(node) else _as_column(node, operands[0])
    if any(isinstance(x, _Line) for x in operands):
        return _of_lines(node.op.name, operands)
    pairs = node.op(*(const(x, x.dtype) for x in operands), **node.attrs)
    return np.asarray(reference.values_of([pairs], {}, {})[0])


def _of_constant(values: Array) -> Array | None:
    if values.size and (values == values.flat[0]).all():
        return np.repeat(values.flat[0], 2)
    if values.ndim < 2 or min(values.shape[-2:]) < 2 or not values.size:
        return None
    pair = values.flat[:2]
    lower = np.tri(*values.shape[-2:], dtype=np.bool_)
    return np.asarray(pair) if (values == np.where(lower, *pair)).all() else None


def _keeps_positions(view: Node) -> bool:
    (x,) = view.inputs
    if view.op.name == "slice":
        keeps_axis = view.shape[view.attrs["axis"]] != 1
        return keeps_axis and (view.attrs["start"], view.attrs["step"]) == (0, 1)
    return view.op.name == "expand" or (1, 1, *x.shape)[-2:] == (1, 1, *view.shape)[-2:]


def _as_column(view: Node, meaning: Any) -> _Line | None:
    """A row of positions, stood on end."""
    before, after = ((1, 1, *node.shape)[-2:] for node in (view.inputs[0], view))
    stood_up = view.op.name == "reshape" and before[0] == 1 and after == before[::-1]
    is_row = isinstance(meaning, _Line) and not meaning.row
    return _Line(meaning.column, 0, meaning.offset) if stood_up and is_row else None


def _of_lines(name: str, operands: list[Any]) -> Array | _Line | None:
    if name not in ("add", "sub", "less", "less_equal"):
        return None
    if any(isinstance(x, np.ndarray) and x[0] != x[1] for x in operands):
        return None
    a, b = (np.array(x if isinstance(x, _Line) else (0, 0, x[0])) for x in operands)
    line = _Line(*(a + b if name == "add" else a - b).tolist())
    if name in ("add", "sub"):
        return line
    at_most_zero = line._replace(offset=line.offset + (name == "less"))
    pairs = {_Line(-1, 1, 0): [True, False], _Line(1, -1, 1): [False, True]}
    return np.array(pairs[at_most_zero]) if at_most_zero in pairs else None
