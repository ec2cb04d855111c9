"""Normalisations and softmax."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import ints
from graphq.frontends.converting.views import view
from graphq.frontends.onnx.converters.table import Use, axis_in, converts
from graphq.ir import DOUBLE, INT32, Node, Op, const, ops
from graphq.ir.size import product


def _rows(x: Node, axis: int) -> Node:
    """With all from ``axis`` on as one axis."""
    axis = axis_in(axis, x.rank)
    return view(x, (*x.shape[:axis], product(x.shape[axis:])))


def _softmax(op: Op) -> Callable[..., Node]:
    def convert(x: Node, *, axis: int | None = None, use: Use) -> Node:
        if use.opset >= 13:
            return op(x, axis=axis_in(-1 if axis is None else axis, x.rank))
        rows = _rows(x, 1 if axis is None else axis)
        return view(op(rows, axis=rows.rank - 1), x.shape)

    return convert


converts("Softmax", ops.softmax)(_softmax(ops.softmax))
converts("LogSoftmax", ops.log_softmax)(_softmax(ops.log_softmax))


@converts("BatchNormalization", ops.batch_norm)
def _batch_norm(
    x: Node,
    weight: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    use: Use,
) -> Node:
    """Before opset 14, it is the further results that ask for training."""
    require(not training_mode and use.results == 1)
    if not all(each.is_const for each in (weight, bias, mean, variance)):
        scale = weight * ops.rsqrt(variance + epsilon)
        return ops.batch_norm(x, scale, bias - mean * scale)
    factor = weight.value / np.sqrt(variance.value.astype(DOUBLE) + epsilon)
    return ops.batch_norm(x, factor, bias.value - mean.value * factor)


@converts("InstanceNormalization", ops.group_norm)
def _instance_norm(x: Node, weight: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return ops.group_norm(x, weight, bias, groups=ints(weight.shape[0])[0], eps=epsilon)


@converts("GroupNormalization", ops.group_norm)
def _group_norm(
    x: Node,
    weight: Node,
    bias: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Node:
    """Opset 18's parameters are by group, and so do not fit unless they mean the same."""
    return ops.group_norm(x, weight, bias, groups=num_groups, eps=epsilon)


def _along_rows(op: Op, x: Node, axis: int, epsilon: float, *affine: Node | None) -> Node:
    """``affine`` is the weight and any bias, which may broadcast against the whole of ``x``."""
    rows, tail = _rows(x, axis), x.shape[axis:]
    given = [each for each in affine if each]
    fits = all(each.shape == given[0].shape and each.rank == len(tail) for each in given)
    fits = fits and all(a != 1 or b == 1 for a, b in zip(given[0].shape, tail, strict=True))
    width = product(given[0].shape) if fits else rows.shape[-1]
    parameters = (
        view(each, [width]) if each and fits else const(np.full(ints(width), fill), x.dtype)
        for each, fill in zip(affine, (1, 0), strict=False)
    )
    y = view(op(rows, *parameters, eps=epsilon), x.shape)
    return y if fits else sum(given[1:], y * given[0])


@converts("LayerNormalization", ops.layer_norm)
def _layer_norm(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, ...]:
    y = _along_rows(ops.layer_norm, x, axis, epsilon, weight, bias)
    if x.dtype == DOUBLE:  # its statistics would be of another type
        return (y,)
    axes = tuple(range(x.rank))[axis:]
    centred = x - (mean := ops.mean(x, axes=axes))
    return y, mean, ops.rsqrt(ops.mean(centred * centred, axes=axes) + epsilon)


@converts("RMSNormalization SimplifiedLayerNormalization", ops.rms_norm)
def _rms_norm(
    x: Node, weight: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    return _along_rows(ops.rms_norm, x, axis, epsilon, weight)


@converts("com.microsoft.SkipLayerNormalization", ops.layer_norm)
def _skip_layer_norm(
    x: Node,
    skip: Node,
    weight: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Node | None, ...]:
    total = (x + bias if bias else x) + skip
    return _along_rows(ops.layer_norm, total, -1, epsilon, weight, shift), None, None, total


@converts("com.microsoft.SkipSimplifiedLayerNormalization", ops.rms_norm)
def _skip_rms_norm(
    x: Node, skip: Node, weight: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> tuple[Node | None, ...]:
    total = (x + bias if bias else x) + skip
    return _rms_norm(total, weight, epsilon=epsilon), None, None, total


@converts("com.microsoft.EmbedLayerNormalization", ops.layer_norm)
def _embed_layer_norm(
    ids: Node,
    segments: Node | None,
    of_words: Node,
    of_positions: Node,
    of_segments: Node | None,
    weight: Node,
    bias: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Node | None, ...]:
    """Its second result counts the ones in each row of the mask."""
    total = ops.take(of_words, ids, axis=0)
    total += ops.take(of_positions, positions or ops.arange(count=ids.shape[1]), axis=0)
    if segments and of_segments:
        total += ops.take(of_segments, segments, axis=0)
    counts = None
    if mask:
        counts = view(ops.reduce_sum(ops.cast(ops.equal(mask, 1), dtype=INT32), axes=(1,)), [-1])
    return _along_rows(ops.layer_norm, total, -1, epsilon, weight, bias), counts, total


@converts("LpNormalization")
def _lp_norm(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    require(p in (1, 2))
    total = ops.reduce_sum(x * x if p == 2 else ops.absolute(x), axes=(axis_in(axis, x.rank),))
    return ops.where(ops.equal(total, 0), 0, x / (ops.sqrt(total) if p == 2 else total))
