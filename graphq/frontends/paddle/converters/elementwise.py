"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import constant, number, sizes
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.paddle.converters.views import channels_are_last
from graphq.frontends.spellings import typed
from graphq.ir import BOOL, Node, Op, const, ops
from graphq.ir.size import never_negative

_SAME: dict[str, Op] = {
    "abs": ops.absolute,
    "add": ops.add,
    "ceil": ops.ceil,
    "cos": ops.cos,
    "equal": ops.equal,
    "erf": ops.erf,
    "exp": ops.exp,
    "expm1": ops.expm1,
    "floor": ops.floor,
    "floor_divide": ops.floor_div,
    "hardswish": ops.hardswish,
    "less_equal": ops.less_equal,
    "less_than": ops.less,
    "log": ops.log,
    "log1p": ops.log1p,
    "logical_and bitwise_and": ops.logical_and,
    "logical_not bitwise_not": ops.logical_not,
    "logical_or bitwise_or": ops.logical_or,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "multiply": ops.mul,
    "relu": ops.relu,
    "rsqrt": ops.rsqrt,
    "sigmoid": ops.sigmoid,
    "sin": ops.sin,
    "sqrt": ops.sqrt,
    "subtract": ops.sub,
    "swish silu": ops.silu,
    "tanh": ops.tanh,
    "where": ops.where,
}
for _names, _op in _SAME.items():
    converts(_names, _op)(_op)

_EXPRESSIONS: dict[str, Callable[..., Node]] = {
    "add_n": lambda terms: functools.reduce(ops.add, terms),
    "hardshrink": lambda x, *, threshold: ops.where(ops.less(ops.absolute(x), threshold), 0, x),
    "log2": lambda x: ops.logarithm(x, base=2),
    "log10": lambda x: ops.logarithm(x, base=10),
    "logical_xor": lambda a, b: ops.logical_not(ops.equal(typed(a, BOOL), typed(b, BOOL))),
    "logsigmoid": lambda x: -ops.softplus(-x),
    "not_equal": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "reciprocal": lambda x: 1 / x,
    "selu": lambda x, *, scale, alpha: ops.elu(x, alpha=alpha) * scale,
    "sign": spellings.sign,
    "softshrink": lambda x, *, threshold: x - ops.clip(x, low=-threshold, high=threshold),
    "softsign": lambda x: x / (ops.absolute(x) + 1),
    "square": lambda x: x * x,
    "tanh_shrink": lambda x: x - ops.tanh(x),
}
for _names, _expression in _EXPRESSIONS.items():
    converts(_names)(_expression)

converts("assign share_data memcpy")(lambda x: x)
converts("assign_out")(lambda x, target: x)
converts("greater_than", ops.less)(lambda a, b: ops.less(b, a))
converts("greater_equal", ops.less_equal)(lambda a, b: ops.less_equal(b, a))
converts("masked_fill", ops.where)(lambda x, mask, fill: ops.where(mask, typed(fill, x.dtype), x))
converts("relu6", ops.clip)(lambda x: ops.clip(x, low=0.0, high=6.0))
converts("hardtanh", ops.clip)(lambda x, *, t_min, t_max: ops.clip(x, low=t_min, high=t_max))
converts("elu", ops.elu)(lambda x, *, alpha: ops.elu(x, alpha=alpha))


converts("cast", ops.cast)(lambda x, *, dtype: typed(x, dtype))


@converts("divide", ops.div)
def _divide(a: Node, b: Node) -> Node:
    if a.dtype.kind == "f":
        return a / b
    require(all(map(never_negative, sizes([a, b]))))  # Paddle rounds integers toward zero
    return ops.floor_div(a, b)


@converts("remainder")
def _remainder(a: Node, b: Node) -> Node:
    return a - ops.floor_div(a, b) * b


@converts("round", ops.rint)
def _round(x: Node, *, decimals: int = 0) -> Node:
    require(decimals == 0)
    return ops.rint(x)


@converts("pow elementwise_pow", ops.power)
def _power(x: Node, exponent: Node | None = None, *, y: float = 1) -> Node:
    if exponent and x.is_const and (x.value > 0).all() and x.dtype.kind == "f":
        return ops.raised(x.value, exponent)
    require(not exponent or exponent.rank <= x.rank)
    return ops.power(x, exponent=number(exponent) if exponent else y)


def _like(x: Node, value: float) -> Node:
    require(x.dtype.kind == "f" or value % 1 == 0)
    return const(value, x.dtype)


@converts("scale", ops.mul, ops.add)
def _scale(x: Node, factor: Node, *, bias: float, bias_after_scale: bool) -> Node:
    def shifted(y: Node) -> Node:
        return y + _like(x, bias) if bias else y

    def scaled(y: Node) -> Node:
        if constant(factor) is None:
            require(x.dtype.kind == "f" or factor.dtype.kind == "i")
            return y * view(typed(factor, x.dtype), ())
        return y if number(factor) == 1 else y * _like(x, number(factor))

    return shifted(scaled(x)) if bias_after_scale else scaled(shifted(x))


@converts("dropout")
def _dropout(x: Node, seed: Node | None, p: Node, *, mode: str) -> Node:
    """As at inference, whichever mode the program was built in."""
    return x if mode == "upscale_in_train" else x * (1 - number(p))


@converts("clip", ops.clip)
def _clip(x: Node, low: Node, high: Node) -> Node:
    if x.dtype.kind == "f" and low.is_const and high.is_const:
        return ops.clip(x, low=number(low), high=number(high))
    if x.dtype.kind == "i" and low.is_const and high.is_const:
        limits = np.iinfo(x.dtype)
        low, high = (const(min(max(int(number(v)), limits.min), limits.max)) for v in (low, high))
    low, high = (view(typed(bound, x.dtype), ()) for bound in (low, high))
    return ops.minimum(ops.maximum(x, low), high)


@converts("leaky_relu", ops.leaky_relu)
def _leaky_relu(x: Node, *, negative_slope: float) -> Node:
    return ops.leaky_relu(x, slope=negative_slope)


@converts("hardsigmoid", ops.hardsigmoid)
def _hardsigmoid(x: Node, *, slope: float, offset: float) -> Node:
    sixth = math.isclose(slope, 1 / 6, rel_tol=1e-6)  # Paddle's default is 0.1666667
    return ops.hardsigmoid(x, slope=1 / 6 if sixth else slope, offset=offset)


@converts("gelu", ops.gelu, ops.gelu_tanh)
def _gelu(x: Node, *, approximate: bool) -> Node:
    return ops.gelu_tanh(x) if approximate else ops.gelu(x)


@converts("softplus", ops.softplus)
def _softplus(x: Node, *, beta: float, threshold: float) -> Node:
    y = ops.softplus(x) if beta == 1 else ops.softplus(x * beta) / beta
    # From 17 on, softplus is the identity in float32.
    return y if threshold >= 17 else ops.where(ops.less(threshold, x * beta), x, y)


@converts("celu")
def _celu(x: Node, *, alpha: float) -> Node:
    require(alpha > 0)
    return ops.elu(x / alpha) * alpha


@converts("mish", ops.mish)
def _mish(x: Node, *, lambda_: float) -> Node:
    require(lambda_ >= 17)  # the threshold of its softplus
    return ops.mish(x)


@converts("prelu", ops.prelu)
def _prelu(x: Node, slope: Node, *, mode: str, data_format: str) -> Node:
    trailing = 0 if channels_are_last(data_format) else x.rank - 2
    shapes = {"all": (), "channel": (-1, *[1] * trailing), "element": x.shape[1:]}
    return ops.prelu(x, view(slope, shapes[mode]))
