"""Attention written out by hand, its masks, and the projections that feed it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphq.ir import FLOAT, Array, Node, Shape
from graphq.ir.ops import reshaped, swapped
from graphq.patterns.triangles import halves
from graphq.rewrite import Pattern, RuleSet, const, op, require, rule, scalar, value

x, q, k, v = value.x, value.q, value.k, value.v

# A score of the first or less gets no weight. Added to the second, a score is rounded away.
_EXCLUDING, _ABSORBING = -1e4, -1e30


def _along_rows(scores: Pattern) -> Pattern:
    last = op.softmax(scores).where(lambda n: n.attrs["axis"] == n.rank - 1, "be on the last axis")
    return last.named("weights")


@rule(_along_rows(op.reshape(x).named("view")))
def softmax_before_reshape(x: Node, view: Node) -> Node:
    """A softmax moves ahead of a reshape that keeps its rows, next to its scores and masks."""
    require(x.shape[-1:] == view.shape[-1:], "the reshape must keep the last axis")
    return reshaped(op.softmax(x, axis=x.rank - 1), view.shape)


def _masked(scores: Pattern, added: Pattern, condition: Pattern, fill: Pattern) -> Pattern:
    fill = fill.where(lambda number: number <= _EXCLUDING, "be -1e4 or less")
    return (scores + added) | op.where(condition, scores, fill) | op.where(condition, fill, scores)


def _first(scores: Pattern) -> Pattern:
    return _masked(scores, value.added_1, value.condition_1, scalar.fill_1).named("masked_1")


def _last(scores: Pattern) -> Pattern:
    return _masked(scores, value.added_2, value.condition_2, scalar.fill_2).named("masked_2")


_PRODUCT = op.matmul(q, value.k_transposed).named("product")
_SCALED = (_PRODUCT * scalar.scale) | _PRODUCT
_SCORES = _SCALED | _last(_SCALED | _first(_SCALED)) | (_last(_PRODUCT) * scalar.late_scale)
_BIASED = (_SCALED + value.added_1).named("masked_1")
_REGROUPED = op.reshape(_along_rows(_last(op.reshape(_BIASED | _SCALED))))
_WEIGHTS = _along_rows(_SCORES)
# torch's ONNX exporter gives a query that sees no key its zeros so.
_NEVER_NAN = op.where(op.logical_not(op.equal(_WEIGHTS, _WEIGHTS)), 0, _WEIGHTS)


@rule(op.matmul(_WEIGHTS | _NEVER_NAN | _REGROUPED, v).named("result"))
def find_attention(
    q: Node,
    k_transposed: Node,
    v: Node,
    product: Node,
    weights: Node,
    result: Node,
    scale: float = 1.0,
    late_scale: float = 1.0,
    **parts: Any,
) -> Node:
    """``softmax(q @ k.T * scale + mask) @ v``, with up to two boolean or additive masks."""
    stages = [product, *filter(None, (parts["masked_1"], parts["masked_2"])), result.inputs[0]]
    require(len({node.shape[-2:] for node in stages}) == 1, "the scores must keep their shape")
    require(v.rank <= stages[-1].rank, "the values must not add axes")
    require(stages[-1].shape[:-2] == result.shape[:-2], "the values must not add batch rows")
    batch = weights.shape[:-2]
    mask = _mask(parts, batch, late_scale)
    k = swapped(k_transposed, -1, -2)
    q, k = (_regrouped(x, product.shape[:-2], batch) for x in (q, k))
    v = _regrouped(v, result.shape[:-2], batch)
    operands = [reshaped(x, (1,) * (weights.rank - x.rank) + x.shape) for x in (q, k, v)]
    attended = op.attention(*operands, *filter(None, [mask]), scale=scale * late_scale)
    return reshaped(attended, result.shape)


def _mask(parts: Mapping[str, Any], batch: Shape, late_scale: float) -> Node | None:
    """One tensor to add to the scores, with the effect of the captured masks in turn."""
    mask: Node | None = None
    for i in (1, 2):
        step, added, fill = (parts[f"{name}_{i}"] for name in ("masked", "added", "fill"))
        if step is None:
            continue
        scores = next(
            x for x in step.inputs if x is not added and x.dtype == FLOAT and not x.is_const
        )
        require(_stretches(scores) == _stretches(step), "a mask must not broadcast the scores")
        if added is not None:
            added = _regrouped(added, step.shape[:-2], batch)
            mask = added if mask is None else mask + added
            continue
        alone = parts["masked_1"] is None and fill * late_scale <= _EXCLUDING
        require(alone or fill <= _ABSORBING, "beside another mask, a fill must be -1e30 or less")
        choices = [np.float32(0) if mask is None else mask, np.float32(min(fill, _ABSORBING))]
        condition = _regrouped(step.inputs[0], step.shape[:-2], batch)
        mask = op.where(condition, *(choices if step.inputs[1] is scores else choices[::-1]))
    require(late_scale > 0, "a factor after the mask must be positive")
    return mask if mask is None else mask * late_scale


def _stretches(node: Node) -> list[bool]:
    return [size == 1 for size in node.shape]


def _regrouped(x: Node, batch: Shape, new_batch: Shape) -> Node:
    """``x``, which broadcasts over the axes ``batch``, with those regrouped as ``new_batch``."""
    own = tuple(itertools.dropwhile(lambda size: size == 1, x.shape[:-2]))
    if batch == new_batch or not own:
        return reshaped(x, x.shape[-len(new_batch) - 2 :])
    if own == new_batch[-len(own) :] == batch[-len(own) :]:
        return reshaped(x, own + x.shape[-2:])
    return reshaped(op.expand(x, shape=batch + x.shape[-2:]), new_batch + x.shape[-2:])


@rule(
    (op.attention(x * scalar.factor, k, ...) | op.attention(q, x * scalar.factor, ...)).named(
        "node"
    )
)
def fold_attention_scale(x: Node, factor: float, q: Node | None, node: Node) -> Node:
    """A factor on the queries or the keys joins attention's own."""
    pair = (x, node.inputs[1]) if q is None else (q, x)
    return node.with_inputs(*pair, *node.inputs[2:], scale=node.attrs["scale"] * factor)


def _attention(mask: Pattern) -> Pattern:
    return op.attention(q, k, v, mask).named("node")


@rule(_attention(op.expand(value.mask).shared()))
def keep_mask_small(q: Node, k: Node, v: Node, mask: Node, node: Node) -> Node:
    """Attention broadcasts its mask itself."""
    return node.with_inputs(q, k, v, mask)


@rule(_attention(value.mask))
def find_causal_mask(q: Node, k: Node, v: Node, mask: Node, node: Node) -> Node:
    """A mask that hides just the later keys becomes ``causal=True``, which skips them."""
    pair = halves(mask)
    require(pair is not None and pair[0] == 0 and pair[1] <= _EXCLUDING, "the mask must be causal")
    return node.with_inputs(q, k, v, causal=True)


@rule(_attention(const.mask))
def simplify_constant_mask(q: Node, k: Node, v: Node, mask: Array, node: Node) -> Node:
    """A constant mask loses the axes along which it repeats, and goes if it is all zero."""
    if not mask.any():
        return node.with_inputs(q, k, v)
    small = mask
    for axis in range(mask.ndim):
        if (small == small.take([0], axis)).all():
            small = small.take([0], axis)
    require(small.shape != mask.shape, "the mask is as small as it can be")
    return node.with_inputs(q, k, v, small)


def _projection(name: str) -> Pattern:
    return op.reshape(op.linear(x, const._, const._).named(name)).named(f"{name}_heads")


def _merged(x: Node, layers: Sequence[Node], heads: Sequence[Node]) -> list[Node]:
    require(len(set(layers)) == len(layers), "the projections must differ")
    weight, bias = (np.concatenate([layer.inputs[i].value for layer in layers]) for i in (1, 2))
    whole = layers[0].with_inputs(x, weight, bias)
    stops = itertools.accumulate(len(layer.inputs[2].value) for layer in layers)
    return [
        view.with_inputs(op.slice(whole, axis=x.rank - 1, start=start, stop=stop))
        for view, (start, stop) in zip(heads, itertools.pairwise([0, *stops]), strict=True)
    ]


@rule(_projection("a"), _projection("b"), _projection("c"))
def merge_three_projections(
    x: Node, a: Node, b: Node, c: Node, a_heads: Node, b_heads: Node, c_heads: Node
) -> list[Node]:
    """Query, key and value projections of one input become one linear op."""
    return _merged(x, (a, b, c), (a_heads, b_heads, c_heads))


@rule(_projection("a"), _projection("b"))
def merge_two_projections(x: Node, a: Node, b: Node, a_heads: Node, b_heads: Node) -> list[Node]:
    """So do two, such as cross-attention's keys and values."""
    return _merged(x, (a, b), (a_heads, b_heads))


RULES = RuleSet(
    softmax_before_reshape,
    find_attention,
    fold_attention_scale,
    keep_mask_small,
    find_causal_mask,
    simplify_constant_mask,
)
PROJECTIONS = RuleSet(merge_three_projections, merge_two_projections)
