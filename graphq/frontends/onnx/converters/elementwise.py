"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import number, symbolic
from graphq.frontends.converting.views import view
from graphq.frontends.onnx.converters.sizes import is_short
from graphq.frontends.onnx.converters.table import Use, converts
from graphq.frontends.onnx.protos import DTYPES
from graphq.frontends.spellings import typed
from graphq.ir import INT32, Node, Op, const, ops

_SAME: dict[str, Op] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Equal": ops.equal,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": ops.hardswish,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": ops.mish,
    "Mul": ops.mul,
    "Neg": ops.neg,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "PRelu": ops.prelu,
    "Round": ops.rint,
    "Sigmoid": ops.sigmoid,
    "Sin": ops.sin,
    "Softplus": ops.softplus,
    "Sqrt": ops.sqrt,
    "Sub": ops.sub,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "com.microsoft.Gelu": ops.gelu,
}
for _names, _op in _SAME.items():
    converts(_names, _op, broadcasts=True)(_op)


def _is_nan(x: Node) -> Node:
    return ops.logical_not(ops.equal(x, x))


_EXPRESSIONS: dict[str, Callable[..., Node]] = {
    "IsNaN": _is_nan,
    "Mean": lambda *terms: functools.reduce(ops.add, terms) / len(terms),
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: ops.where(_is_nan(x), x, spellings.sign(x)),
    "Softsign": lambda x: x / (ops.absolute(x) + 1),
    "ThresholdedRelu": lambda x, *, alpha=1.0: ops.where(ops.less(alpha, x), x, 0),
    "Xor": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "com.microsoft.BiasGelu": lambda x, bias: ops.gelu(x + bias),
    "com.microsoft.FastGelu": lambda x, bias=None: ops.gelu_tanh(x + bias if bias else x),
}
for _names, _expression in _EXPRESSIONS.items():
    converts(_names, broadcasts=True)(_expression)

for _names, _op in {"Sum": ops.add, "Max": ops.maximum, "Min": ops.minimum}.items():
    converts(_names, _op, broadcasts=True)(
        functools.partial(lambda op, *x: functools.reduce(op, x), _op)
    )

converts("Greater", ops.less, broadcasts=True)(lambda a, b: ops.less(b, a))
converts("GreaterOrEqual", ops.less_equal, broadcasts=True)(lambda a, b: ops.less_equal(b, a))
converts("Abs", ops.absolute)(lambda x: x if x.dtype.kind == "u" else ops.absolute(x))
converts("Relu", ops.relu)(lambda x: ops.relu(x) if x.dtype.kind == "f" else ops.maximum(x, 0))
converts("Elu", ops.elu)(lambda x, *, alpha=1.0: ops.elu(x, alpha=alpha))
converts("LeakyRelu", ops.leaky_relu)(lambda x, *, alpha=0.01: ops.leaky_relu(x, slope=alpha))


@converts("Cast", ops.cast)
def _cast(x: Node, *, to: int, **of_float8: Any) -> Node:
    require(of_float8.keys() <= {"saturate", "round_mode"})
    return typed(x, DTYPES[to])


@converts("CastLike", ops.cast)
def _cast_like(x: Node, like: Node, **of_float8: Any) -> Node:
    require(of_float8.keys() <= {"saturate", "round_mode"})
    return typed(x, like.dtype)


def _are_counts(x: Node, use: Use) -> bool:
    if x.dtype.kind == "u" or x.is_const:
        return x.dtype.kind == "u" or bool((x.value >= 0).all())
    values = symbolic(x) if is_short(x) else None
    return values is not None and all(map(use.facts.is_count, values.flat))


def _floor_div(a: Node, b: Node) -> Node:
    """Bytes are divided in 32 bits."""
    wide = a.dtype if a.dtype.itemsize >= INT32.itemsize else INT32
    require(a.dtype == b.dtype and a.dtype.kind in "iu")
    return typed(ops.floor_div(typed(a, wide), typed(b, wide)), a.dtype)


@converts("Div", ops.div, broadcasts=True)
def _divide(a: Node, b: Node, *, use: Use) -> Node:
    """Integers round toward zero."""
    if a.dtype.kind == "f":
        return a / b
    down = _floor_div(a, b)
    if not _are_counts(b, use):
        is_up = ops.logical_and(ops.less(down, 0), ops.logical_not(ops.equal(down * b, a)))
        return down + typed(is_up, a.dtype)
    # In this form a size stays a size.
    return (
        down
        if _are_counts(a, use)
        else _floor_div(a - ops.maximum(ops.minimum(a, 0), -1) * (b - 1), b)
    )


@converts("Mod", broadcasts=True)
def _remainder(a: Node, b: Node, *, fmod: int = 0, use: Use) -> Node:
    require(a.dtype.kind != "f")
    return a - (_divide(a, b, use=use) if fmod else _floor_div(a, b)) * b


@converts("Pow", ops.power, broadcasts=True)
def _power(x: Node, exponent: Node) -> Node:
    if x.is_const and x.dtype.kind == "f" and not exponent.is_const:
        require(((x.value > 0) & (x.value != 1) & np.isfinite(x.value)).all())
        return ops.raised(x.value, typed(exponent, x.dtype))
    value = number(exponent)
    require(math.isfinite(value))
    x = view(x, (1,) * (exponent.rank - x.rank) + x.shape)
    if x.dtype.kind == "f":
        return ops.power(x, exponent=value)
    require(value in range(1, 9))
    return functools.reduce(ops.mul, [x] * int(value))


@converts("Clip", ops.clip)
def _clip(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    if x.dtype.kind == "f" and all(bound.is_const for bound in (low, high) if bound):
        return ops.clip(
            x, low=number(low) if low else -math.inf, high=number(high) if high else math.inf
        )
    x = ops.maximum(x, view(low, ())) if low else x
    return ops.minimum(x, view(high, ())) if high else x


@converts("HardSigmoid", ops.hardsigmoid)
def _hardsigmoid(x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    sixth = math.isclose(alpha, 1 / 6, rel_tol=1e-6)  # an attribute is float32 at best
    return ops.hardsigmoid(x, slope=1 / 6 if sixth else alpha, offset=beta)


@converts("Gelu", ops.gelu, ops.gelu_tanh)
def _gelu(x: Node, *, approximate: str = "none") -> Node:
    return {"none": ops.gelu, "tanh": ops.gelu_tanh}[approximate](x)


@converts("Swish", ops.silu)
def _swish(x: Node, *, alpha: float = 1.0) -> Node:
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


converts("com.microsoft.QuickGelu")(functools.partial(_swish, alpha=1.702))


@converts("Selu")
def _selu(x: Node, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Node:
    return ops.elu(x, alpha=alpha) * gamma


@converts("Celu")
def _celu(x: Node, *, alpha: float = 1.0) -> Node:
    require(alpha > 0)
    return ops.elu(x / alpha) * alpha


@converts("Shrink")
def _shrink(x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    require(x.dtype.kind == "f")
    return ops.where(ops.less(x, -lambd), x + bias, ops.where(ops.less(lambd, x), x - bias, 0))


@converts("IsInf")
def _is_infinite(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    ends = (-math.inf if detect_negative else math.nan), (math.inf if detect_positive else math.nan)
    return ops.logical_or(*(ops.equal(x, end) for end in ends))


@converts("Dropout")
def _dropout(
    x: Node, share: Node | None = None, trains: Node | None = None, *, use: Use, **idle: Any
) -> Node | tuple[Node, Node]:
    """Before opset 12, the mask is not defined at inference."""
    require(idle.keys() <= {"ratio", "seed"} and not (trains and number(trains)))
    return x if use.opset < 12 else (x, spellings.broadcast(const(True), x.shape))
