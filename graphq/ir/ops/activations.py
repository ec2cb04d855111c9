"""Elementwise ops that are one expression in simpler ones.

The expression is the NumPy reference, the vector code and the exported form alike.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.ir.node import Array, Needs, Node, Op, TensorType, const, keyword_defaults, register
from graphq.ir.ops.elementwise import (
    absolute,
    erf,
    exp,
    floor,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    rint,
    sqrt,
    where,
)

_LARGEST_MULTIPLIED_POWER = 8
_EXACT_BASES = range(2, 257)


def expression_op(expand: Callable[..., Node]) -> Op:
    """An elementwise op on floats: positional parameters are operands, keyword ones attributes."""
    signature = inspect.signature(expand)

    def infer(needs: Needs, *operands: TensorType, **attrs: Any) -> TensorType:
        signature.bind(*operands, **attrs)
        dtype = operands[0].dtype
        floats = dtype.kind == "f" and all(x.dtype == dtype for x in operands)
        needs.that(floats, "its operands must be floats of one dtype")
        return TensorType(dtype, needs.broadcast(*(x.shape for x in operands)))

    defaults = keyword_defaults(expand)
    return Op(expand.__name__, infer, expand=expand, defaults=defaults, elementwise=True)


def _builtin(expand: Callable[..., Node]) -> Op:
    return register(expression_op(expand))


@_builtin
def relu(x: Node) -> Node:
    return maximum(x, 0)


@_builtin
def clip(x: Node, *, low: float = -math.inf, high: float = math.inf) -> Node:
    return minimum(maximum(x, low), high)


@_builtin
def prelu(x: Node, slope: Node) -> Node:
    return maximum(x, 0) + minimum(x, 0) * slope


@_builtin
def leaky_relu(x: Node, *, slope: float = 0.01) -> Node:
    return where(less(x, 0), x * slope, x)


@_builtin
def expm1(x: Node) -> Node:
    """Near zero, where the subtraction would cancel, a series is nearer."""
    edge = (120 * float(np.finfo(x.dtype).eps)) ** 0.2
    series = x * (x * (x * (x * (1 / 24) + 1 / 6) + 0.5) + 1)
    return where(less(absolute(x), edge), series, exp(x) - 1)


@_builtin
def log1p(x: Node) -> Node:
    """The second term puts back what rounding took from ``1 + x``."""
    total = x + 1
    lost = where(less(absolute(x), 1), x - (total - 1), 0)
    return log(total) + lost / maximum(total, 0.5)


@_builtin
def exponential(x: Node, *, base: int) -> Node:
    """``base ** x``. The whole part of the exponent is multiplied out, which keeps it exact."""
    rest, whole = absolute(x), const(1, x.dtype)
    for bit in reversed(range(_largest_exponent(x, base).bit_length())):
        has_bit = less_equal(2**bit, rest)
        whole = where(has_bit, whole * float(base ** (2**bit)), whole)
        rest = where(has_bit, rest - 2**bit, rest)
    size = whole * exp(rest * math.log(base))
    return where(less(x, 0), 1 / size, size)


@_builtin
def logarithm(x: Node, *, base: int) -> Node:
    """Taken from the nearest power of ``base``, so that a power itself gives a whole number."""
    limit, scale = _largest_exponent(x, base), 1 / math.log(base)
    whole = clip(rint(log(x) * scale), low=-limit, high=limit)
    return whole + log(x / exponential(whole, base=base)) * scale


def _largest_exponent(x: Node, base: int) -> int:
    """Of the powers of ``base`` whose inverses too are normal numbers."""
    return int(-np.finfo(x.dtype).minexp / math.log2(base))


@_builtin
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return where(less(x, 0), expm1(x) * alpha, x)


@_builtin
def hardsigmoid(x: Node, *, slope: float = 1 / 6, offset: float = 0.5) -> Node:
    return clip(x * slope + offset, low=0.0, high=1.0)


@_builtin
def hardswish(x: Node) -> Node:
    return x * hardsigmoid(x)


@_builtin
def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


@_builtin
def silu(x: Node) -> Node:
    return x / (1 + exp(-x))


@_builtin
def softplus(x: Node) -> Node:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


@_builtin
def mish(x: Node) -> Node:
    """``x * tanh(softplus(x))`` with one exponential. From 20 on, the factor is 1."""
    grown = exp(minimum(x, 20))
    top = grown * (grown + 2)
    return x * (top / (top + 2))


@_builtin
def gelu(x: Node) -> Node:
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


@_builtin
def gelu_tanh(x: Node) -> Node:
    return x * sigmoid(x * ((x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)))


@_builtin
def rsqrt(x: Node) -> Node:
    return 1 / sqrt(x)


@_builtin
def ceil(x: Node) -> Node:
    return -floor(-x)


@_builtin
def power(x: Node, *, exponent: float) -> Node:
    if exponent < 0:
        return 1 / power(x, exponent=-exponent)
    if exponent == 0:
        return where(less_equal(x, 0), const(1, x.dtype), 1)
    if exponent == 0.5:
        return sqrt(x)
    if exponent % 1:
        return exp(log(x) * exponent)
    if exponent > _LARGEST_MULTIPLIED_POWER:
        return power(x * x, exponent=exponent // 2) * (x if exponent % 2 else 1)
    return math.prod([x] * (int(exponent) - 1), start=x)


def raised(base: Array, exponent: Node) -> Node:
    """Positive constants to the power of a node."""
    if base.size == 1 and base.ndim <= exponent.rank and base.item() in _EXACT_BASES:
        return exponential(exponent, base=int(base.item()))
    return exp(exponent * np.log(base))
