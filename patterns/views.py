"""Reshapes, transposes, slices and broadcasts: fewer of them, and broadcasts as late as can be."""

from __future__ import annotations

from graphq.ir import Node
from graphq.ir.ops import permuted, refitted, reshaped, swapped
from graphq.ir.ops.spellings import unit_axes
from graphq.patterns.motion import is_movable_elementwise, reader_of
from graphq.rewrite import RuleSet, op, require, rule, scalar, value

x = value.x


def broadcast_like(x: Node, model: Node) -> Node:
    """``x`` in the shape of ``model``."""
    return x if x.shape == model.shape else op.expand(x, shape=model.shape)


@rule(op.reshape(op.reshape(x).shared()).named("outer"))
def merge_reshapes(x: Node, outer: Node) -> Node:
    """Two reshapes are one."""
    return reshaped(x, outer.shape)


@rule(op.transpose(op.transpose(x).shared().named("inner")).named("outer"))
def merge_transposes(x: Node, inner: Node, outer: Node) -> Node:
    """Two transposes are one, or none."""
    return permuted(x, [inner.attrs["axes"][axis] for axis in outer.attrs["axes"]])


@rule(op.reshape(op.transpose(op.reshape(x).named("stack"), axes=(0, 2, 1))).named("result"))
def transpose_unstacked(x: Node, stack: Node, result: Node) -> Node:
    """Matrices need not be put in one stack to be transposed."""
    require(x.shape[-2:] == stack.shape[1:], "the first reshape must keep the matrices")
    require(result.shape[:-2] == x.shape[:-2], "the second reshape must undo it")
    return reshaped(swapped(x, -1, -2), result.shape)


def _moves_only_ones(node: Node) -> bool:
    moved = [axis for axis in node.attrs["axes"] if node.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


@rule(op.transpose(x).where(_moves_only_ones, "move only axes of size 1").named("result"))
def transpose_as_reshape(x: Node, result: Node) -> Node:
    """A transpose that moves only axes of size 1 is a reshape."""
    return reshaped(x, result.shape)


@rule(op.slice(op.slice(x, step=1).shared().named("inner")).named("outer"))
def merge_slices(x: Node, inner: Node, outer: Node) -> Node:
    """Two slices along one axis are one."""
    require(inner.attrs["axis"] == outer.attrs["axis"], "they must cut the same axis")
    start, stop = (inner.attrs["start"] + outer.attrs[key] for key in ("start", "stop"))
    return outer.with_inputs(x, start=start, stop=stop)


@rule(op.slice(op.concat(...).shared().named("whole"), step=1).named("piece"))
def slice_of_concat(whole: Node, piece: Node) -> Node | None:
    """A slice that is one part of a concatenation is that part."""
    axis, start = whole.attrs["axis"], piece.attrs["start"]
    require(piece.attrs["axis"] == axis, "it must cut the joined axis")
    for part in whole.inputs:
        if start == 0 and part.type == piece.type:
            return part
        start -= part.shape[axis]
    return None


@rule(op.take(x, scalar.index).named("result"))
def take_as_slice(x: Node, index: int, result: Node) -> Node:
    """Taking one fixed index is a slice, which copies nothing."""
    axis = result.attrs["axis"]
    size = x.shape[axis]
    require(index >= 0 and (not isinstance(size, int) or index < size), "it must be in range")
    return reshaped(op.slice(x, axis=axis, start=index, stop=index + 1), result.shape)


@rule(
    reader_of(op.expand(...).shared()).where(is_movable_elementwise, "be elementwise").named("node")
)
def delay_broadcast(node: Node) -> Node:
    """An elementwise op works on the small operand of a broadcast, not on its copies."""
    small = node.with_inputs(*(x.inputs[0] if x.op.name == "expand" else x for x in node.inputs))
    return broadcast_like(small, node)


@rule(op.expand(op.expand(x).shared()).named("outer"))
def merge_broadcasts(x: Node, outer: Node) -> Node:
    """Two broadcasts are one."""
    return broadcast_like(x, outer)


@rule(op.slice(op.expand(x).shared()).named("piece"))
def slice_of_broadcast(x: Node, piece: Node) -> Node:
    """A slice of a broadcast is a broadcast of less."""
    x = reshaped(x, (1,) * (piece.rank - x.rank) + x.shape)
    return broadcast_like(x if x.shape[piece.attrs["axis"]] == 1 else piece.with_inputs(x), piece)


@rule(op.reshape(op.expand(x).shared().named("wide")).named("result"))
def reshape_of_broadcast(x: Node, wide: Node, result: Node) -> Node:
    """Axes of size 1 come and go before a broadcast."""
    require(unit_axes(result) is not None, "only axes of 1 may change")
    return broadcast_like(reshaped(x, refitted(x.shape, wide.shape, result.shape)), result)


BROADCASTS = RuleSet(delay_broadcast, merge_broadcasts, slice_of_broadcast, reshape_of_broadcast)
RULES = RuleSet(
    merge_reshapes,
    merge_transposes,
    transpose_unstacked,
    transpose_as_reshape,
    merge_slices,
    slice_of_concat,
    take_as_slice,
)
