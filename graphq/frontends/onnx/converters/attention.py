"""Attention and rotary positions: ONNX's ops, and those that onnxruntime's optimizer writes."""

from __future__ import annotations

import math

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import positions
from graphq.frontends.converting.products import matmul
from graphq.frontends.converting.values import ints
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.onnx.converters.products import biased
from graphq.frontends.onnx.converters.table import converts
from graphq.ir import BOOL, FLOAT, INT64, Node, const, ops


def _apart(x: Node, heads: int) -> Node:
    """From (batch, length, features) to (batch, heads, length, features)."""
    batch, length, features = x.shape
    return permuted(view(x, (batch, length, heads, features // heads)), (0, 2, 1, 3))


def _together(x: Node) -> Node:
    batch, heads, length, features = x.shape
    return view(permuted(x, (0, 2, 1, 3)), (batch, length, heads * features))


def _attended(
    q: Node, k: Node, v: Node, masks: list[Node], scale: float | None, causal: bool
) -> Node:
    """Several queries' heads may share one of the keys'."""
    heads, shared = ints([q.shape[1], k.shape[1]])
    require(heads % shared == 0 and q.dtype == FLOAT)
    if shared not in (1, heads):
        k, v = (spellings.repeated(x, 1, (shared, 1), (shared, heads // shared)) for x in (k, v))
    added = [ops.where(x, const(0.0), -math.inf) if x.dtype == BOOL else x for x in masks]
    scale = ints(q.shape[-1])[0] ** -0.5 if scale is None else scale
    mask = [sum(added[1:], added[0])] if added else []
    return ops.attention(q, k, v, *mask, scale=scale, causal=causal)


@converts("Attention", ops.attention)
def _attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Node, ...]:
    require(not softcap and left_window_size == right_window_size == -1)
    require(q.rank == k.rank == v.rank and bool(past_k) == bool(past_v))
    if is_joined := q.rank == 3:
        q, k, v = _apart(q, q_num_heads), _apart(k, kv_num_heads), _apart(v, kv_num_heads)
    masks = [mask] if mask else []
    if past_k and past_v:
        k, v = ops.concat(past_k, k, axis=2), ops.concat(past_v, v, axis=2)
        if is_causal:
            latest = positions(q.shape[2], 0, 2) + past_k.shape[2]
            masks.append(ops.less_equal(positions(k.shape[2], 1, 2), latest))
    # A mask that is too short hides the other keys, and does not broadcast.
    require(not mask or mask.shape[-1] != 1 or k.shape[2] == 1)
    y = _attended(q, k, v, masks, scale, bool(is_causal) and not past_k)
    return _together(y) if is_joined else y, k, v


def _padding_mask(mask: Node, keys: Node, fill: float) -> Node:
    """From the length of each row, or from ones and zeros."""
    batch, _, length, _ = keys.shape
    if mask.rank == 1:
        lengths = view(spellings.typed(mask, INT64), (batch, 1, 1, 1))
        return ops.where(ops.less(ops.arange(count=length), lengths), const(0.0), fill)
    require(mask.rank == 2)
    return ops.where(ops.less(0, view(mask, (batch, 1, 1, length))), const(0.0), fill)


@converts("com.microsoft.MultiHeadAttention", ops.attention)
def _multi_head(
    q: Node,
    k: Node,
    v: Node,
    bias: Node | None = None,
    padding: Node | None = None,
    added: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -1e4,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Node:
    require(not unidirectional)
    if bias:
        biases = spellings.pieces(bias, 0, [x.shape[2] for x in (q, k, v)])
        q, k, v = (x + part for x, part in zip((q, k, v), biases, strict=True))
    q, k, v = (_apart(x, num_heads) for x in (q, k, v))
    masks = [_padding_mask(padding, k, mask_filter_value)] if padding else []
    return _together(_attended(q, k, v, [*masks, *filter(None, [added])], scale or None, False))


@converts("com.microsoft.Attention", ops.attention)
def _self_attention(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    padding: Node | None = None,
    past: Node | None = None,
    added: Node | None = None,
    *,
    qkv_hidden_sizes: tuple[int, ...] = (),
    **attrs: float,
) -> Node:
    require(not past)
    widths = qkv_hidden_sizes or [weight.shape[1] // 3] * 3
    q, k, v = spellings.pieces(biased(matmul(x, weight), bias), 2, widths)
    return _multi_head(q, k, v, None, padding, added, **attrs)  # type: ignore[arg-type]


@converts("RotaryEmbedding")
def _rotary(
    x: Node,
    cos: Node,
    sin: Node,
    index: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = _apart(x, num_heads) if x.rank == 3 else x
    (width,) = ints(heads.shape[3])
    half = (rotary_embedding_dim or width) // 2
    if index:
        cos, sin = (ops.take(table, index, axis=0) for table in (cos, sin))
    cos, sin = (view(y, (y.shape[0], 1, y.shape[1], half)) for y in (cos, sin))
    turning, rest = spellings.pieces(heads, 3, [2 * half, width - 2 * half])
    if interleaved:
        a, b = (ops.sliced(turning, 3, start, None, 2) for start in (0, 1))
    else:
        a, b = spellings.pieces(turning, 3, [half, half])
    turned = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        pairs = ops.concat(*(view(y, (*y.shape, 1)) for y in turned), axis=4)
        turned = [view(pairs, turning.shape)]
    y = ops.concat(*turned, *([rest] if width > 2 * half else []), axis=3)
    return _together(y) if x.rank == 3 else y
