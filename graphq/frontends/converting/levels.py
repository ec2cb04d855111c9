"""Scales that come with a model."""

from __future__ import annotations

import numpy as np

from graphq.ir import ACTIVATION, FLOAT, INT8, UINT8, Array, Node, const, ops


def along(x: Node, axis: int, parameter: Array) -> Array:
    """A scale or zero point that broadcasts against ``x``: a scalar wherever one will do."""
    values = parameter.ravel()
    if values.min() == values.max():
        return values[:1].reshape(())
    return values.reshape([-1 if i == axis % x.rank else 1 for i in range(x.rank)])


def restored(q: Node, scale: Array, zero: Array) -> Node:
    """In the form that the kernels take: activations unsigned, and weights signed."""
    scale, zero, middle = scale.astype(FLOAT), zero.astype(np.int64), ACTIVATION.middle
    if q.is_const and q.dtype not in (INT8, UINT8):
        return const((q.value - zero) * scale)
    if q.is_const and q.dtype == UINT8:
        q, zero = const((q.value ^ middle).view(INT8)), zero - middle
    elif q.op is ops.quantize and q.dtype == INT8:
        x, step, own = q.inputs
        q = q.with_inputs(x, step, (own.value.astype(int) + middle).astype(UINT8))
        zero = zero + middle
    return ops.dequantize(q, scale, zero.astype(q.dtype))
