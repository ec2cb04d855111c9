"""The axis along which tokens follow one another, and the ops that keep its positions apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Dim, Guard, Node, Size, TensorType, ops, symbol
from graphq.ir.node import symbols_of
from graphq.ir.size import product, substituted, symbols

BATCH, TIME, NEW, CAPACITY, KEPT = map(symbol, ("batch", "time", "new", "capacity", "kept"))
"""A text has ``TIME`` tokens. A step adds ``NEW`` ones, and answers for ``KEPT`` of those."""

Sizes = Mapping[str, Dim]

_ALONG_LAST = (ops.linear, ops.layer_norm, ops.rms_norm, ops.row_scale, ops.matmul)
_ALONG_AXIS = (ops.slice_, ops.concat, ops.take, ops.softmax, ops.log_softmax, ops.cumsum)
_ALONG_AXES = (ops.mean, ops.reduce_sum, ops.reduce_max, ops.reduce_min)


class NoStep(GraphqError):
    """A graph in which a token's result may depend on later ones, or on how many there are."""

    @classmethod
    def at(cls, node: Node) -> NoStep:
        where = f" in {node.layer!r}" if node.layer else ""
        return cls(f"its {node.op_name}{where} does not take one token at a time")


def time_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if "time" in symbols(size)]


def is_by_position(node: Node) -> bool:
    """Whether each position of the result needs only the same one of its operands."""
    if len(time_axes(node)) != 1 or any(time_axes(x)[1:] for x in node.inputs):
        return False
    if node.op is ops.reshape:
        return len({product(x.shape[time_axes(x)[0] + 1 :]) for x in (node, *node.inputs)}) == 1
    first, *others = node.inputs
    if node.op in _ALONG_LAST:
        return first.rank - 1 not in time_axes(first) and not any(map(time_axes, others))
    if node.op in _ALONG_AXIS:
        mixed = node.inputs if node.op is ops.concat else [first]
        return all(node.attrs["axis"] not in time_axes(x) for x in mixed)
    return node.op.elementwise or node.op in (ops.transpose, ops.expand, *_ALONG_AXES)


def grows_at_its_end(node: Node) -> bool:
    """Whether a longer text only adds to the result, given that it only adds to the operands."""
    if not any("time" in symbols_of(x) for x in (node, *node.inputs)) or node.op is ops.input_:
        return True
    if node.op is ops.reshape:
        pitches = (
            [(x.shape[at], product(x.shape[at + 1 :])) for at in time_axes(x)]
            for x in (node, *node.inputs)
        )
        return next(pitches) == next(pitches)
    if node.op is ops.slice_:
        return "time" not in symbols(node.attrs["start"])
    if node.op is ops.concat:
        return all(node.attrs["axis"] not in time_axes(x) for x in node.inputs[:-1])
    if node.op in (ops.matmul, ops.linear):
        return node.inputs[0].rank - 1 not in time_axes(node.inputs[0])
    if node.op in _ALONG_AXES:
        return set(node.attrs["axes"]).isdisjoint(time_axes(node.inputs[0]))
    moves = (ops.arange, ops.cumsum, ops.expand, ops.take, ops.transpose)
    return node.op.elementwise or node.op in moves


def resized(node: Node, operands: Sequence[Node], sizes: Sizes, **attrs: Any) -> Node:
    """``node`` on ``operands``, with other ``sizes`` for its symbols. A move in vain is dropped."""
    changed = {key: new for key, old in node.attrs.items() if (new := _with(old, sizes)) is not old}
    if not changed and not attrs and tuple(operands) == node.inputs:
        return node
    new = node.op(*operands, **{**node.attrs, **changed, **attrs}).at(node.origin)
    is_idle = new.op in (ops.reshape, ops.expand, ops.slice_) and new.shape == operands[0].shape
    return operands[0] if is_idle else new


def resized_guard(guard: Guard, sizes: Sizes) -> Guard:
    return Guard(_with(guard.left, sizes), guard.relation, _with(guard.right, sizes), guard.why)


def _with(value: Any, sizes: Sizes) -> Any:
    """``value`` itself if it has none of the symbols."""
    if isinstance(value, Size) and (names := symbols(value)) & sizes.keys():
        return substituted(value, {name: sizes.get(name, symbol(name)) for name in names})
    if isinstance(value, TensorType) and (shape := _with(value.shape, sizes)) is not value.shape:
        return TensorType(value.dtype, shape)
    if isinstance(value, tuple) and (items := tuple(_with(x, sizes) for x in value)) != value:
        return items
    return value
