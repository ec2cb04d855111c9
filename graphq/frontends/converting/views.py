"""Reshapes and transposes that undo each other, and that pass into weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.ir import Dim, Node, const, ops


def view(x: Node, shape: Sequence[Dim]) -> Node:
    """``x`` in a shape that may hold one -1."""
    result = ops.reshaped(x, shape)
    if result is x:
        return x
    if x.is_const and all(isinstance(size, int) for size in result.shape):
        return const(x.value.reshape(result.attrs["shape"]), x.dtype)
    if is_quantized_weight(x) and without_ones(x.shape) == without_ones(result.shape):
        shapes = (
            part.shape and ops.refitted(part.shape, x.shape, result.shape) for part in x.inputs
        )
        return x.with_inputs(*map(view, x.inputs, shapes))
    return ops.reshaped(unshaped(x), result.shape)


def unshaped(x: Node) -> Node:
    """What ``x`` is a reshape of, unless that reshape holds only at some sizes."""
    always = x.op is ops.reshape and all(guard.relation != "==" for guard in x.guards)
    return x.inputs[0] if always else x


def permuted(x: Node, axes: Sequence[int]) -> Node:
    if tuple(axes) == tuple(range(x.rank)):
        return x
    result = ops.transpose(x, axes=axes)
    if x.is_const:
        return const(np.ascontiguousarray(x.value.transpose(axes)), x.dtype)
    if is_quantized_weight(x):
        return x.with_inputs(*(permuted(part, axes) if part.rank else part for part in x.inputs))
    if x.op is ops.transpose:
        return permuted(x.inputs[0], [x.attrs["axes"][axis] for axis in axes])
    return result


def is_quantized_weight(x: Node) -> bool:
    return x.op is ops.dequantize and all(
        part.is_const and part.rank in (0, x.rank) for part in x.inputs
    )


def swapped(x: Node) -> Node:
    """Its last two axes, if it has two."""
    return permuted(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


def without_ones(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]
