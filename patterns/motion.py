"""Ops that change places: views go down to cancel, and a one-row slice goes up."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphq.ir import FLOAT, Node
from graphq.ir.ops import reshaped, with_size
from graphq.rewrite import Pattern, RuleSet, op, require, rule, value

_REDUCTIONS = ("mean", "reduce_sum", "reduce_max", "reduce_min")
_ROW_OPS = ("linear", "layer_norm", "rms_norm")


def reader_of(operand: Pattern) -> Pattern:
    """Any op that has ``operand`` among its first three."""
    return (
        op.any(operand, ...)
        | op.any(value._, operand, ...)
        | op.any(value._, value._, operand, ...)
    )


def is_movable_elementwise(node: Node) -> bool:
    """Quantize and dequantize stay where the model, or its training, put them."""
    return node.op.elementwise and node.op.name not in ("quantize", "dequantize")


def _lets_transposes_pass(node: Node) -> bool:
    if node.op.name == "concat":
        return all(x.op.name == "transpose" or x.is_const for x in node.inputs)
    return is_movable_elementwise(node) or node.op.name in ("pad", *_REDUCTIONS)


def _untransposed(x: Node, axes: tuple[int, ...]) -> Node:
    """What gives ``x`` when transposed by ``axes``, where that costs nothing at run time."""
    if x.op.name == "transpose" and x.attrs["axes"] == axes:
        return x.inputs[0]
    wide_axes = sum(size != 1 for size in x.shape)
    if not wide_axes and x.rank < len(axes):
        return x
    x_in_full = reshaped(x, (1,) * (len(axes) - x.rank) + x.shape)
    moved = [axis for axis, size in zip(axes, x_in_full.shape, strict=True) if size != 1]
    require(x.is_const or moved == sorted(moved), "the other operands must be transposed alike")
    return op.transpose(x_in_full, axes=list(np.argsort(axes)))


_READER = reader_of(op.transpose(...).shared().named("transpose"))


@rule(_READER.where(_lets_transposes_pass, "not mind the order of axes").named("node"))
def delay_transpose(node: Node, transpose: Node, users: Callable[[Node], list[Node]]) -> Node:
    """A transpose moves past elementwise ops, joins and reductions, toward one that undoes it."""
    require(transpose.rank == node.rank, "the op must not add axes")
    readers = [user for user in users(transpose) if user.op.name != "return"]
    require(all(map(_lets_transposes_pass, readers)), "it must be able to pass all its readers")
    axes = transpose.attrs["axes"]
    attrs: dict[str, object] = {}
    if node.op.name == "concat":
        attrs["axis"] = axes[node.attrs["axis"]]
    elif node.op.name == "pad":
        attrs["padding"] = [node.attrs["padding"][axis] for axis in np.argsort(axes)]
    elif node.op.name in _REDUCTIONS:
        attrs["axes"] = sorted(axes[axis] for axis in node.attrs["axes"])
    moved = node.with_inputs(*(_untransposed(x, axes) for x in node.inputs), **attrs)
    return transpose.with_inputs(moved)


def _reads_one_tensor(node: Node) -> bool:
    tensors = {x for x in node.inputs if not (x.is_const and x.value.size == 1)}
    return is_movable_elementwise(node) and len(tensors) == 1


_VIEW = op.reshape(value.x.where(dtype=FLOAT)).named("view")


@rule(reader_of(_VIEW).where(_reads_one_tensor, "be elementwise on one tensor").named("node"))
def delay_reshape(x: Node, view: Node, node: Node) -> Node:
    """An activation moves ahead of a reshape, into the kernel that computes its operand."""
    require(view.shape == node.shape, "the op must not add axes")
    operands = (x if operand is view else operand.value.reshape(()) for operand in node.inputs)
    return view.with_inputs(node.with_inputs(*operands))


def _is_one_row(piece: Node) -> bool:
    return bool(piece.shape[piece.attrs["axis"]] == 1)


@rule(op.slice(op.any(...).named("node")).where(_is_one_row, "keep one row").named("piece"))
def slice_early(node: Node, piece: Node) -> Node:
    """Where one row of a result is read, as a classifier reads one token, only it is computed."""
    axis, name = piece.attrs["axis"], node.op.name
    require(node.shape[axis] != 1, "the slice must drop something")

    def row(x: Node) -> Node:
        own = axis - (node.rank - x.rank)
        return x if own < 0 or x.shape[own] == 1 else piece.with_inputs(x, axis=own)

    if is_movable_elementwise(node):
        result = node.with_inputs(*map(row, node.inputs))
    elif name in _ROW_OPS and axis < node.rank - 1:
        require(node.inputs[0].op.name != "dequantize", "a quantized input stays whole")
        result = node.with_inputs(row(node.inputs[0]), *node.inputs[1:])
    elif name == "attention" and axis == node.rank - 2 and not node.attrs["causal"]:
        q, k, v, *mask = node.inputs
        result = node.with_inputs(row(q), k, v, *map(row, mask))
    elif name == "transpose":
        result = node.with_inputs(piece.with_inputs(node.inputs[0], axis=node.attrs["axes"][axis]))
    else:
        same = name == "reshape" and node.inputs[0].shape[: axis + 1] == node.shape[: axis + 1]
        require(same, "the op must treat the rows apart")
        result = node.with_inputs(
            piece.with_inputs(node.inputs[0]), shape=with_size(node.shape, axis, 1)
        )
    return reshaped(result, piece.shape)


RULES = RuleSet(delay_transpose, delay_reshape, slice_early)
