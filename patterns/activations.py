"""Activations that a model spells out, each made one op."""

from __future__ import annotations

import math

from graphq.ir import FLOAT, Node
from graphq.rewrite import Pattern, RuleSet, op, rule, scalar, value

x = value.x.where(dtype=FLOAT)


def _times(operand: Pattern, factor: float) -> Pattern:
    """A division by a number also matches the product with its inverse."""
    return operand / (1 / factor)


def _product(a: Pattern, b: Pattern, factor: float) -> Pattern:
    """``a * b * factor``, however it is bracketed."""
    return _times(a * b, factor) | (_times(a, factor) * b) | (a * _times(b, factor))


@rule(op.maximum(x, 0) | op.clip(x, low=0, high=math.inf))
def find_relu(x: Node) -> Node:
    """``maximum(x, 0)``, or a clip from below at zero."""
    return op.relu(x)


_FLOORED = op.relu(x) | op.maximum(x, scalar.low)


@rule(op.minimum(_FLOORED, scalar.high) | op.clip(op.relu(x), low=lambda low: low <= 0).named("to"))
def find_clip(x: Node, to: Node | None, low: float = 0.0, high: float = math.inf) -> Node:
    """A lower and an upper limit, such as ReLU6's."""
    return op.clip(x, low=low, high=to.attrs["high"] if to else high)


@rule(1 / (1 + op.exp(-x)))
def find_sigmoid(x: Node) -> Node:
    """``1 / (1 + exp(-x))``."""
    return op.sigmoid(x)


@rule((x * op.sigmoid(x)) | (x / (1 + op.exp(-x))))
def find_silu(x: Node) -> Node:
    """``x * sigmoid(x)``, also called swish."""
    return op.silu(x)


_RAMP = op.clip(x + 3, low=0, high=6)


@rule(_product(x, _RAMP, 1 / 6) | (x * op.hardsigmoid(x, slope=1 / 6, offset=0.5)))
def find_hardswish(x: Node) -> Node:
    """``x * relu6(x + 3) / 6``, or ``x * hardsigmoid(x)``."""
    return op.hardswish(x)


@rule(_times(_RAMP, 1 / 6))
def find_hardsigmoid(x: Node) -> Node:
    """``relu6(x + 3) / 6``."""
    return op.hardsigmoid(x)


_ERF = op.erf(_times(x, math.sqrt(0.5)))


@rule(_product(x, 1 + _ERF, 0.5) | (x * (_ERF * 0.5 + 0.5)))
def find_gelu(x: Node) -> Node:
    """``x / 2 * (1 + erf(x / sqrt(2)))``."""
    return op.gelu(x)


_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE_TERM = ((x**3 | x * x * x) * _CUBIC) | (x * _CUBIC * x * x)
_SQUARE_TERM = (x**2 * _CUBIC) | (x * _CUBIC * x)
_INNER = ((x + _CUBE_TERM) * _ROOT) | (x * _ROOT * (1 + _SQUARE_TERM))
_GATE = 1 + op.tanh(_INNER)


@rule((x * _GATE * 0.5) | (x * 0.5 * _GATE) | (x * (_GATE * 0.5)))
def find_gelu_tanh(x: Node) -> Node:
    """GELU's approximation by ``tanh``."""
    return op.gelu_tanh(x)


@rule(x * op.tanh(op.softplus(x)))
def find_mish(x: Node) -> Node:
    """``x * tanh(softplus(x))``."""
    return op.mish(x)


RULES = RuleSet(
    find_relu,
    find_clip,
    find_sigmoid,
    find_silu,
    find_hardswish,
    find_hardsigmoid,
    find_gelu,
    find_gelu_tanh,
    find_mish,
)
