"""Runs of constant factors and shifts, made shorter where rounding cannot matter."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from graphq.ir import FLOAT, Array, Node
from graphq.rewrite import RuleSet, const, require, rule, value

_SUMS = ("conv", "conv_transpose", "linear", "matmul", "attention")
_LOOK_BACK = 32


def _behind(node: Node) -> Iterator[Node]:
    nodes = [node]
    for node in nodes:
        yield node
        nodes += node.inputs


def _is_rounded(node: Node) -> bool:
    """Arithmetic on positions is left as written: ``floor(i / 7)`` is not ``floor(i * (1/7))``."""
    nearby = itertools.islice(_behind(node), _LOOK_BACK)
    return any(x.op.name in _SUMS for x in nearby)


x = value.x.where(dtype=FLOAT).where(
    _is_rounded, "come from a sum of products, whose last bit is already rounded"
)


def _moderate(values: Array) -> Array:
    sizes = np.abs(values)
    require(((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e4))).all(), "constants must be moderate")
    return values


def _check_growth(a: Array, b: Array) -> None:
    merged = np.broadcast(a, b).size
    require(merged == max(a.size, b.size), "the merged constant must be no larger")


@rule(x / const.divisor.where(np.all, "hold no zero"))
def divide_as_multiply(x: Node, divisor: Array) -> Node:
    """Dividing by a constant is multiplying by its inverse, which is several times faster."""
    return x * (1 / _moderate(divisor))


@rule(x * const.a * const.b)
def merge_factors(x: Node, a: Array, b: Array) -> Node:
    """Two constant factors are one."""
    _check_growth(a, b)
    return x * (_moderate(a) * _moderate(b))


@rule(x + const.a + const.b)
def merge_shifts(x: Node, a: Array, b: Array) -> Node:
    """Two constant shifts are one."""
    _check_growth(a, b)
    return x + (_moderate(a) + _moderate(b))


@rule(x + x * value.gate)
def factor_out_gated_input(x: Node, gate: Node) -> Node:
    """``x + x * gate`` is ``x * (gate + 1)``, which adds to the small gate alone."""
    wide_axes = [sum(size != 1 for size in node.shape) for node in (gate, x)]
    require(wide_axes[0] < wide_axes[1], "the gate must have fewer values than x")
    return x * (gate + 1)


RULES = RuleSet(divide_as_multiply, merge_factors, merge_shifts, factor_out_gated_input)
