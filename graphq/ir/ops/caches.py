"""Ops on keys and values that outlive a call. Only a derived step has them, and no file does."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.node import FLOAT, INT16, INT64, Array, Needs, Op, TensorType
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE, with_size
from graphq.ir.ops.scores import attention

_START = TensorType(INT64, (1,))


def _appended_type(
    needs: Needs, cache: TensorType, rows: TensorType, start: TensorType
) -> TensorType:
    needs.that(cache.dtype == rows.dtype == FLOAT and start == _START, "it takes float32 rows")
    fitting = with_size(cache.shape, cache.rank - 2, rows.shape[-2])
    needs.that(rows.shape == fitting, f"{rows} are not rows of {cache}")
    return cache


def _append(cache: Array, rows: Array, start: Array) -> Array:
    if not 0 <= start[0] <= cache.shape[-2] - rows.shape[-2]:
        raise GraphqError(INDEX_OUT_OF_RANGE)
    cache[..., start[0] : start[0] + rows.shape[-2], :] = rows
    return cache


appended = Op("appended", _appended_type, _append)
"""``cache`` with ``rows`` from ``start`` on. It writes in place, to an input that only it reads."""


def _attention_type(needs: Needs, *operands: TensorType, **attrs: Any) -> TensorType:
    q, k, v, mask, start = operands
    needs.that(q.dtype == FLOAT and start == _START, "it takes float32 and one start")
    needs.that(mask.shape[-1:] == k.shape[-2:-1], "the mask needs a value for each key")
    needs.that(all(isinstance(x.shape[-1], int) for x in (q, k, v)), "features must be fixed")
    k, v = (TensorType(FLOAT, x.shape) if x.dtype == INT16 else x for x in (k, v))
    return attention.infer(needs, q, k, v, mask, **attrs)


def _attend(*operands: Array, scale: float, causal: bool) -> Any:
    q, k, v, mask, start = operands
    if causal:
        mask = np.where(np.tri(q.shape[-2], k.shape[-2], start[0], np.bool_), mask, -np.inf)
    assert attention.compute
    return attention.compute(q, k, v, mask, scale=scale, causal=False)


step_attention = Op("step_attention", _attention_type, _attend)
"""Attention with a mask and then a ``start``: if ``causal``, query i sees keys 0 to start + i.

Keys and values may be int16, which stand for those whole numbers.
"""
