"""Bytes are computed in int32: onnxruntime lacks some ops for them, and OpenVINO saturates."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.ir import INT32, Node, Origin, located, ops

_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.neg, ops.absolute, ops.reduce_sum, ops.cumsum)


def widened(node: Node) -> Node:
    if node.dtype.itemsize >= INT32.itemsize:
        return node
    if node.op is ops.where:
        condition, *choices = node.inputs
        result = ops.cast(ops.where(condition, *map(_wide, choices)), dtype=node.dtype)
    elif node.dtype.kind == "b":
        return node
    elif node.op in _ARITHMETIC:
        result = _wrapped(node.with_inputs(*map(_wide, node.inputs)), node.dtype)
    elif node.op is ops.cast and node.inputs[0].dtype.kind in "iu":
        result = _wrapped(_wide(node.inputs[0]), node.dtype)
    else:
        return node
    return located(result, node.inputs, Origin(node.layer))


def _wide(x: Node) -> Node:
    return ops.cast(x, dtype=INT32)


def _wrapped(x: Node, dtype: np.dtype[Any]) -> Node:
    limits = np.iinfo(dtype)
    period = 2**limits.bits
    return ops.cast(x - ops.floor_div(x - limits.min, period) * period, dtype=dtype)
