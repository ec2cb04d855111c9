"""Weights of 4 bits, two to a byte.

Each group of inputs has a scale of its own, as a whole multiple of its output's. A level times that
multiplier fits a byte, so whatever takes 8-bit weights takes these too, with the very same sums.
"""

from __future__ import annotations

import numpy as np

from graphq.ir.encoding import GROUP, NIBBLE
from graphq.ir.node import INT8, INT32, UINT8, Array, Needs, Node, Op, TensorType, const, register
from graphq.ir.ops.elementwise import cast, floor_div
from graphq.ir.ops.movement import concat, reshaped, slice_

_RADIX = 1 << NIBBLE.bits


def _type(needs: Needs, pairs: TensorType, multipliers: TensorType, *, columns: int) -> TensorType:
    needs.that((pairs.dtype, multipliers.dtype) == (UINT8, INT8), "it takes uint8 and int8")
    needs.that(columns > 0 and multipliers.rank == 2, "the weight must be a matrix")
    rows, groups = multipliers.shape[0], -(-columns // GROUP)
    fits = (pairs.shape, multipliers.shape) == ((rows, groups, GROUP // 2), (rows, groups))
    needs.that(fits and isinstance(rows, int), f"{pairs} and {multipliers} must hold {columns}")
    return TensorType(INT8, (rows, columns))


def _compute(pairs: Array, multipliers: Array, *, columns: int) -> Array:
    halves = np.concatenate([pairs & _RADIX - 1, pairs >> NIBBLE.bits], 2).view(INT8)
    levels = (halves + NIBBLE.low) * multipliers[..., None]
    return np.asarray(levels.reshape(len(pairs), pairs.shape[1] * GROUP)[:, :columns])


def _expand(pairs: Node, multipliers: Node, *, columns: int) -> Node:
    whole = cast(pairs, dtype=INT32)
    upper = floor_div(whole, _RADIX)
    halves = concat(whole - upper * _RADIX, upper, axis=2)
    levels = (halves + NIBBLE.low) * reshaped(cast(multipliers, dtype=INT32), (*pairs.shape[:2], 1))
    rows = reshaped(levels, (pairs.shape[0], pairs.shape[1] * GROUP))
    return cast(slice_(rows, axis=1, start=0, stop=columns), dtype=INT8)


unpack_nibbles = register(Op("unpack_nibbles", _type, _compute, _expand))


def in_groups(matrix: Array) -> Array:
    """As (rows, groups, ``GROUP``), with zeros at the end."""
    return np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % GROUP))).reshape(len(matrix), -1, GROUP)


def from_nibbles(weight: Array, multipliers: Array) -> Node:
    """The int8 matrix ``weight``, whose values are 4-bit levels times their ``multipliers``."""
    halves = (in_groups(weight) // multipliers[..., None] - NIBBLE.low).astype(UINT8)
    lower, upper = np.split(halves, 2, 2)
    pairs = const(lower | upper << NIBBLE.bits)
    return unpack_nibbles(pairs, const(multipliers), columns=weight.shape[1])
