"""``scaled_dot_product_attention``, with its mask in the smallest form that means the same."""

from __future__ import annotations

import functools
import math

import numpy as np

from graphq.frontends.converting.indexing import counts_along, is_all
from graphq.frontends.spellings import compact, typed
from graphq.frontends.torch.converters.movement import repeat_interleave
from graphq.frontends.torch.converters.table import converts
from graphq.ir import BOOL, Node, TensorType, ops


def _conditions(mask: Node) -> list[Node]:
    """What a boolean mask is the conjunction of."""
    mask = compact(mask)
    if mask.op is ops.logical_and:
        return [part for operand in mask.inputs for part in _conditions(operand)]
    return [] if is_all(mask, True) else [mask]


def _is_causal(condition: Node) -> bool:
    """Whether it is ``key position <= query position``."""
    if condition.is_const and condition.rank >= 2 and min(condition.value.shape[-2:]) > 1:
        return bool((condition.value == np.tri(*condition.value.shape[-2:])).all())
    return condition.op is ops.less_equal and list(map(counts_along, condition.inputs)) == [-1, -2]


@converts("scaled_dot_product_attention", ops.attention)
def attention(
    out: TensorType,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | Node | None = None,
    enable_gqa: bool = False,
) -> Node | None:
    if dropout:
        return None
    if enable_gqa:
        k, v = (repeat_interleave(out, x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if scale is None:
        features = q.shape[-1]
        scale = features**-0.5 if isinstance(features, int) else ops.rsqrt(typed(features, q.dtype))
    if isinstance(scale, Node):
        q, scale = q * typed(scale, q.dtype), 1.0
    if mask is not None and mask.dtype == BOOL:
        conditions = _conditions(mask)
        others = [condition for condition in conditions if not _is_causal(condition)]
        causal = causal or len(others) < len(conditions)
        mask = functools.reduce(ops.logical_and, others) if others else None
        mask = mask and ops.where(mask, 0.0, -math.inf)
    masks = [] if mask is None or is_all(compact(mask), 0) else [typed(compact(mask), q.dtype)]
    return ops.attention(q, k, v, *masks, scale=float(scale), causal=causal)
