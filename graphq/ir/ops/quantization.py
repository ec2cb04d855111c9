"""Quantize and dequantize.

Scale and zero point are operands that broadcast against the data, so one pair of ops serves
per-tensor and per-channel constants as well as per-row values computed at run time.
"""

from __future__ import annotations

from graphq.ir.encoding import Encoding
from graphq.ir.node import (
    FLOAT,
    LEVEL_DTYPES,
    Array,
    Needs,
    Node,
    Op,
    TensorType,
    composite,
    register,
)
from graphq.ir.ops.elementwise import absolute, cast, maximum
from graphq.ir.ops.reductions import reduce_max

SMALLEST_SCALE = 1e-20


def _check_parameters(needs: Needs, x: TensorType, scale: TensorType, zero: TensorType) -> None:
    needs.that(scale.dtype == FLOAT, "the scale must be float32")
    needs.that(zero.dtype in LEVEL_DTYPES, "the zero point must be uint8, int8, uint16 or int16")
    shape = needs.broadcast(x.shape, scale.shape, zero.shape)
    same = [size == 1 for size in shape] == [size == 1 for size in x.shape]
    needs.that(same, "the scale and zero point must broadcast to the data")


def _quantize_type(needs: Needs, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
    needs.that(x.dtype == FLOAT, "the data must be float32")
    _check_parameters(needs, x, scale, zero)
    return TensorType(zero.dtype, x.shape)


def _quantize(x: Array, scale: Array, zero: Array) -> Array:
    return Encoding.of_dtype(zero.dtype).levels(x, scale, zero)


def _dequantize_type(
    needs: Needs, q: TensorType, scale: TensorType, zero: TensorType
) -> TensorType:
    needs.that(q.dtype == zero.dtype, "the data and its zero point must be of one dtype")
    _check_parameters(needs, q, scale, zero)
    return TensorType(FLOAT, q.shape)


def _dequantize(q: Node, scale: Node, zero: Node) -> Node:
    return (cast(q, dtype=FLOAT) - cast(zero, dtype=FLOAT)) * scale


quantize = register(Op("quantize", _quantize_type, _quantize, elementwise=True))
dequantize = register(Op("dequantize", _dequantize_type, expand=_dequantize, elementwise=True))


def _row_scale(x: Node, *, bits: int) -> Node:
    largest = reduce_max(absolute(x), axes=(x.rank - 1,))
    return maximum(largest / Encoding(bits).reach, SMALLEST_SCALE)


@composite(_row_scale)
def row_scale(needs: Needs, x: TensorType, *, bits: int = 8) -> TensorType:
    """The symmetric scale of each row along the last axis, for a zero point in the middle."""
    needs.that(x.dtype == FLOAT and x.rank > 0, "the data must be float32 rows")
    needs.that(bits in (8, 16), "bits must be 8 or 16")
    return TensorType(FLOAT, (*x.shape[:-1], 1))
