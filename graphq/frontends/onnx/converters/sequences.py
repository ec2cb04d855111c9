"""Sequences whose length the file fixes, as lists of tensors."""

from __future__ import annotations

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import ints, sizes
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.onnx.converters.movement import concat
from graphq.frontends.onnx.converters.table import axis_in, converts
from graphq.frontends.spellings import pieces
from graphq.ir import INT64, Node, const, ops

_LONGEST = 1024

converts("SequenceConstruct")(lambda *tensors: list(tensors))
converts("SequenceEmpty")(lambda *, dtype=None: [])
converts("SequenceLength", takes_held=True)(lambda sequence: const(len(sequence), INT64))


@converts("SequenceAt", takes_held=True)
def _at(sequence: list[Node], position: Node) -> Node:
    (at,) = ints(position)
    return sequence[at]


@converts("SequenceInsert", takes_held=True)
def _inserted(sequence: list[Node], x: Node, position: Node | None = None) -> list[Node]:
    (at,) = ints(position or len(sequence))
    require(abs(at) <= len(sequence) and isinstance(x, Node))
    return [*sequence[:at], x, *sequence[at:]]


@converts("SplitToSequence", ops.slice_)
def _split(x: Node, split: Node | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Node]:
    axis = axis_in(axis, x.rank)
    if split and split.rank:
        lengths = sizes(split)
        return pieces(view(x, ops.with_size(x.shape, axis, sum(lengths))), axis, lengths)
    size, each = ints([x.shape[axis], split or 1])
    require(each > 0 and size // each <= _LONGEST)
    parts = pieces(x, axis, [min(each, size - start) for start in range(0, size, each)])
    return parts if split or keepdims else [view(y, ops.with_size(y.shape, axis)) for y in parts]


@converts("ConcatFromSequence", ops.concat, takes_held=True)
def _joined(sequence: list[Node] | Node, *, axis: int, new_axis: int = 0) -> Node:
    if isinstance(sequence, Node):
        axis = axis_in(axis, sequence.rank)
        return permuted(sequence, (*range(1, axis + 1), 0, *range(axis + 1, sequence.rank)))
    axis = axis_in(axis, sequence[0].rank + bool(new_axis))
    if new_axis:
        sequence = [view(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in sequence]
    return concat(*sequence, axis=axis)
