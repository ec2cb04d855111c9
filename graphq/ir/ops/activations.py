"""Elementwise ops that are one expression in simpler ones.

The expression is the NumPy reference, the vector code and the exported form alike.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from graphq.ir.node import Needs, Node, Op, TensorType, keyword_defaults, register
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
    sqrt,
    tanh,
    where,
)

_LARGEST_MULTIPLIED_POWER = 8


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
def elu(x: Node, *, alpha: float = 1.0) -> Node:
    return where(less(x, 0), (exp(x) - 1) * alpha, x)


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
    return maximum(x, 0) + log(1 + exp(-absolute(x)))


@_builtin
def mish(x: Node) -> Node:
    return x * tanh(softplus(x))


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
        return where(less_equal(x, 0), x.dtype.type(1), x.dtype.type(1))
    if exponent == 0.5:
        return sqrt(x)
    if exponent % 1:
        return exp(log(x) * exponent)
    if exponent > _LARGEST_MULTIPLIED_POWER:
        return power(x * x, exponent=exponent // 2) * (x if exponent % 2 else 1)
    return math.prod([x] * (int(exponent) - 1), start=x)
