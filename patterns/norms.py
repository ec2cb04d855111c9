"""Norms and softmax that a model spells out, and the factors and shifts that follow a norm."""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array, Node
from graphq.patterns.channels import channel_axis, per_channel
from graphq.rewrite import Pattern, RuleSet, const, op, require, rule, scalar, value

x = value.x.where(dtype=FLOAT)


def _row_mean(operand: Pattern) -> Pattern:
    return op.mean(operand).where(
        lambda node: node.attrs["axes"] == (node.rank - 1,), "be over the last axis alone"
    )


_POWER = _row_mean(x**2) + scalar.eps
_ROOT = op.sqrt(_POWER) | _POWER**0.5


@rule((x / _ROOT) | (x * (op.rsqrt(_POWER) | _POWER**-0.5 | 1 / _ROOT)))
def find_rms_norm(x: Node, eps: float) -> Node | None:
    """``x / sqrt(mean(x ** 2) + eps)`` along the last axis."""
    width = x.shape[-1]
    return op.rms_norm(x, np.ones(width, FLOAT), eps=eps) if isinstance(width, int) else None


@rule(op.rms_norm(x - _row_mean(x), const.weight).named("norm"))
def find_layer_norm(x: Node, weight: Array, norm: Node) -> Node:
    """The RMS norm of ``x - mean(x)`` is a layer norm."""
    return op.layer_norm(x, weight, np.zeros_like(weight), eps=norm.attrs["eps"])


_BY_GROUP = op.group_norm(op.reshape(x), const.weight, const.bias).named("norm")


@rule(op.reshape(_BY_GROUP).named("result"))
def find_group_norm(x: Node, weight: Array, bias: Array, norm: Node, result: Node) -> Node:
    """An instance norm of channels that are reshaped into groups, as ONNX exporters write it."""
    require(result.shape == x.shape and x.rank > 1, "the second reshape must undo the first")
    channels, groups = x.shape[1], norm.attrs["groups"]
    require(norm.shape[:2] == (x.shape[0], groups), "it must have one channel for each group")
    require(
        isinstance(channels, int) and not channels % groups, "the groups must be whole channels"
    )
    return norm.with_inputs(x, *(each.repeat(channels // groups) for each in (weight, bias)))


_WEIGHTS = op.exp(x - op.reduce_max(x).named("top"))


@rule(_WEIGHTS / op.reduce_sum(_WEIGHTS).named("total"))
def find_softmax(x: Node, top: Node, total: Node) -> Node:
    """``exp(x - max(x))`` over its sum."""
    axes = total.attrs["axes"]
    require(len(axes) == 1 and top.attrs["axes"] == axes, "both must reduce the same one axis")
    return op.softmax(x, axis=axes[0])


_AFFINE = (x, const.weight, const.bias)
_SHIFTING_NORM = op.layer_norm(*_AFFINE) | op.group_norm(*_AFFINE) | op.batch_norm(*_AFFINE)


@rule((_SHIFTING_NORM | op.rms_norm(x, const.weight)).named("norm") * const.scale)
def fold_norm_scale(x: Node, norm: Node, scale: Array) -> Node:
    """A constant factor after a norm joins the norm's own."""
    scale = per_channel(scale, norm, channel_axis(norm))
    return norm.with_inputs(x, *(parameter.value * scale for parameter in norm.inputs[1:]))


@rule(_SHIFTING_NORM.named("norm") + const.shift)
def fold_norm_shift(x: Node, norm: Node, weight: Array, bias: Array, shift: Array) -> Node:
    """A constant added after a norm joins the norm's own."""
    return norm.with_inputs(x, weight, bias + per_channel(shift, norm, channel_axis(norm)))


RULES = RuleSet(
    find_rms_norm, find_layer_norm, find_group_norm, find_softmax, fold_norm_scale, fold_norm_shift
)
