"""Ops that change nothing."""

from __future__ import annotations

import math

import numpy as np

from graphq.ir import Array, Node
from graphq.patterns.views import broadcast_like
from graphq.rewrite import Pattern, RuleSet, const, op, require, rule, value

x = value.x


def _filled(number: float) -> Pattern:
    def is_filled(values: Array) -> bool:
        return values.size > 0 and values.item(0) == number and bool((values == number).all())

    return const._.where(is_filled, f"be all {number}")


def _keeps_type(node: Node) -> bool:
    return node.type == node.inputs[0].type


_ZEROS, _ONES = _filled(0), _filled(1)
_NEUTRAL = (
    (x + _ZEROS)
    | (x - _ZEROS)
    | (x * _ONES)
    | (x / _ONES)
    | op.logical_and(x, _ONES)
    | op.logical_or(x, _ZEROS)
    | op.where(_ONES, x, value._)
    | op.where(_ZEROS, value._, x)
)


@rule(_NEUTRAL.named("result"))
def drop_neutral_operand(x: Node, result: Node) -> Node:
    """Adding zero, multiplying by one, or choosing by a constant condition."""
    return broadcast_like(x, result)


_RETYPING = (
    op.reshape(x)
    | op.expand(x)
    | op.cast(x)
    | op.slice(x, start=0, step=1)
    | op.pad(x)
    | op.concat(x)
    | op.resize(x, factors=lambda factors: set(factors or ()) <= {1})
    | op.adaptive_avg_pool(x)
    | op.adaptive_max_pool(x)
)


@rule(
    _RETYPING.where(_keeps_type, "keep its operand's shape and dtype")
    | op.transpose(x, axes=lambda axes: list(axes) == sorted(axes))
    | op.power(x, exponent=lambda exponent: exponent == 1)
    | op.clip(x, low=-math.inf, high=math.inf)
    | -(-x).shared()
    | op.logical_not(op.logical_not(x).shared())
)
def drop_identity(x: Node) -> Node:
    """A view, cast, pad or resize that gives back its operand, or a double negation."""
    return x


@rule(op.cast(op.cast(x).shared().named("inner")).named("outer"))
def merge_casts(x: Node, inner: Node, outer: Node) -> Node:
    """A cast that loses nothing need not come before another."""
    rounds = x.dtype.kind in "iu" and inner.dtype.kind == "f" and x.dtype.itemsize > 2
    require(np.can_cast(x.dtype, inner.dtype) and not rounds, "the first cast must be exact")
    return outer.with_inputs(x)


RULES = RuleSet(drop_identity, drop_neutral_operand, merge_casts)
