"""Attention, as one op and in simpler ones."""

from __future__ import annotations

import numpy as np

from graphq.ir.node import FLOAT, Array, Needs, Node, TensorType, const, primitive
from graphq.ir.ops.elementwise import cast, less, maximum, where
from graphq.ir.ops.movement import reshaped, swapped
from graphq.ir.ops.norms import softmax
from graphq.ir.ops.products import matmul
from graphq.ir.ops.reductions import reduce_max
from graphq.ir.ops.sources import arange

_HIDDEN = np.float32(-2e38)


def _attention(q: Array, k: Array, v: Array, *mask: Array, scale: float, causal: bool) -> Array:
    scores = sum(mask, q @ k.swapaxes(-1, -2) * np.float32(scale))
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(FLOAT).min))
    return np.asarray(weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1))


@primitive(_attention)
def attention(
    needs: Needs,
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: TensorType | None = None,
    *,
    scale: float,
    causal: bool = False,
) -> TensorType:
    """``softmax(q @ k.T * scale + mask) @ v`` on (..., length, features).

    With ``causal``, query i sees keys 0 to i. A query whose every key is at -inf gives zeros.
    """
    needs.floats(q, k, v, *([mask] if mask else []))
    needs.that(q.rank == k.rank == v.rank >= 2, "query, key and value must be of one rank")
    needs.equal(q.shape[-1], k.shape[-1], "queries and keys must have the same features")
    keys = needs.equal(k.shape[-2], v.shape[-2], "each key needs a value")
    scores = (*needs.broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], keys)
    if mask:
        needs.that(mask.rank <= q.rank, "the mask has too many axes")
        for size, wanted in zip(reversed(mask.shape), reversed(scores), strict=False):
            if size != 1:
                needs.equal(size, wanted, "the mask must broadcast to the scores")
    return TensorType(q.dtype, (*scores[:-1], v.shape[-1]))


def spelled_attention(node: Node) -> Node:
    """An attention node in simpler ops."""
    q, k, v, *masks = node.inputs
    last = q.rank - 1
    scores = matmul(q, swapped(k, -1, -2))
    scores = scores * node.attrs["scale"]
    if node.attrs["causal"]:
        queries = reshaped(arange(count=q.shape[-2]), (q.shape[-2], 1))
        later = less(queries, arange(count=k.shape[-2]))
        masks.append(where(later, const(-np.inf, q.dtype), 0))
    if not masks:
        return matmul(softmax(scores, axis=last), v)
    mask = sum(masks[1:], masks[0])
    # Other runtimes take the lowest float for -inf, so both move up, and keep their order.
    mask = maximum(maximum(mask, mask * 0.25 - 1e30), _HIDDEN)
    weights = softmax(scores + mask, axis=last)
    best = reduce_max(mask, axes=(mask.rank - 1,)) if mask.rank else mask
    seen = less(_HIDDEN / 2, best)  # a query that sees no key gives zeros
    return matmul(weights, v) * cast(seen, dtype=q.dtype)
