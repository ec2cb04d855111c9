"""Elementwise operators, with torch's type promotion, and those that fill a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import counts_along, is_all
from graphq.frontends.spellings import broadcast, compact, typed
from graphq.frontends.torch.converters.table import axis_of, converts
from graphq.ir import BOOL, DOUBLE, FLOAT, INT64, Dim, Node, Op, TensorType, const, ops

Formula = Callable[..., Node]
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _pointwise(names: str, op: Op | None, formula: Formula) -> None:
    """``formula(dtype, *arguments)`` runs before any broadcast, which keeps masks small."""

    @converts(names, op)
    def convert(out: TensorType, *args: Any, **kwargs: Any) -> Node:
        small = [compact(x) if isinstance(x, Node) else x for x in args]
        result = typed(formula(out.dtype, *small, **kwargs), out.dtype)
        same = all(a is b for a, b in zip(small, args, strict=True))
        fits = result.rank == out.rank and result.shape.count(1) == out.shape.count(1)
        return result if same and fits else broadcast(result, out.shape)


def _promoting(names: str, op: Op | None, formula: Formula | None = None, arity: int = 1) -> None:
    """The first ``arity`` arguments take the result's dtype."""

    def promoted(dtype: np.dtype[Any], *args: Any, **kwargs: Any) -> Node:
        function = formula or op
        assert function is not None
        return function(*(typed(x, dtype) for x in args[:arity]), *args[arity:], **kwargs)

    _pointwise(names, op, promoted)


def _common(*values: Any) -> list[Node]:
    """Operands in the dtype that torch compares them in. A tensor with axes outranks a scalar."""
    floats = [x for x in values if isinstance(x, Node) and x.dtype.kind == "f"]
    ranked = [x for x in floats if x.rank] or floats
    if any(x.dtype == DOUBLE for x in ranked):
        return [typed(x, DOUBLE) for x in values]
    has_floats = floats or any(isinstance(x, float) for x in values)
    return [typed(x, FLOAT if has_floats else INT64) for x in values]


def _times(x: Node, factor: Any) -> Node:
    factor = typed(factor, x.dtype)
    if x.dtype == BOOL:
        return _and(x, factor)
    return x if is_all(factor, 1) and factor.rank <= x.rank else x * factor


def _add(a: Node, b: Node, alpha: float = 1) -> Node:
    if a.dtype == BOOL:
        return ops.logical_or(a, b)
    return a if is_all(b, 0) and b.rank <= a.rank else a + _times(b, alpha)


def _and(a: Node, b: Node) -> Node:
    require(a.dtype == BOOL)
    return b if is_all(a, True) else a if is_all(b, True) else ops.logical_and(a, b)


def _at_least(a: Node, b: Node) -> Node:
    if is_all(b, 0) and counts_along(a) is not None:
        return const(True)
    return ops.less_equal(b, a)


def _truncate(x: Node) -> Node:
    return ops.where(ops.less(x, 0), ops.ceil(x), ops.floor(x)) if x.dtype.kind == "f" else x


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    if a.dtype.kind == "f":
        # torch floors the exact quotient, which a rounded one can overshoot.
        require(rounding_mode == "trunc" or _is_power_of_two(b))
        return _truncate(a / b) if rounding_mode == "trunc" else ops.floor(a / b)
    if rounding_mode == "floor":
        return ops.floor_div(a, b)
    return ops.floor_div(ops.absolute(a), ops.absolute(b)) * spellings.sign(a) * spellings.sign(b)


def _is_power_of_two(x: Node) -> bool:
    return x.is_const and bool(np.all(np.frexp(x.value)[0] == 0.5))


def _clamp(x: Node, low: Any = None, high: Any = None) -> Node:
    if x.dtype.kind == "f" and all(isinstance(bound, int | float | None) for bound in (low, high)):
        return ops.clip(
            x,
            low=-math.inf if low is None else float(low),
            high=math.inf if high is None else float(high),
        )
    x = x if low is None else ops.maximum(x, typed(low, x.dtype))
    return x if high is None else ops.minimum(x, typed(high, x.dtype))


def _power(x: Node, exponent: Any) -> Node:
    if isinstance(exponent, Node) and exponent.is_const and exponent.rank == 0:
        exponent = exponent.value.item()
    if isinstance(exponent, int | float):
        if x.dtype.kind == "f":
            return ops.rsqrt(x) if exponent == -0.5 else ops.power(x, exponent=exponent)
        require(exponent in (1, 2, 3))
        return math.prod([x] * (int(exponent) - 1), start=x)
    require(x.dtype.kind == "f" and x.is_const and (x.value > 0).all())
    return ops.raised(x.value, typed(exponent, x.dtype))


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    if input_scale == 1:
        return _times(ops.elu(x, alpha=float(alpha)), scale)
    return _times(ops.where(ops.less(x, 0), ops.expm1(x * input_scale) * alpha, x), scale)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    smooth = _times(ops.softplus(_times(x, beta)), 1 / beta)
    return smooth if threshold >= 20 else ops.where(ops.less(threshold, x * beta), x, smooth)


def _is_nan(x: Node) -> Node:
    return ops.logical_not(ops.equal(x, x))


def _magnitude(x: Node) -> Node:
    return ops.absolute(x if x.dtype.kind == "f" else typed(x, FLOAT))


def _nan_to_num(x: Node, nan: Any = None, high: Any = None, low: Any = None) -> Node:
    if x.dtype.kind != "f":
        return x
    for infinity, number in ((math.inf, high), (-math.inf, low)):
        number = math.copysign(np.finfo(x.dtype).max, infinity) if number is None else number
        x = ops.where(ops.equal(x, infinity), number, x)
    return ops.where(_is_nan(x), nan or 0.0, x)


def _rounding(op: Op) -> Formula:
    def rounded(x: Node, decimals: int = 0) -> Node:
        require(decimals == 0)
        return op(x) if x.dtype.kind == "f" else x

    return rounded


for _names, _op in {
    "neg negative": ops.neg,
    "abs absolute": ops.absolute,
    "special_expit sigmoid": ops.sigmoid,
    **{
        op.name: op
        for op in (
            *(ops.sqrt, ops.rsqrt, ops.exp, ops.log, ops.sin, ops.cos, ops.tanh, ops.erf),
            *(ops.relu, ops.silu, ops.mish, ops.hardswish, ops.hardsigmoid, ops.log1p, ops.expm1),
        )
    },
}.items():
    _promoting(_names, _op)

_UNARY: list[tuple[str, Op | None, Formula]] = [
    ("floor", ops.floor, _rounding(ops.floor)),
    ("ceil", ops.ceil, _rounding(ops.ceil)),
    ("round", ops.rint, _rounding(ops.rint)),
    ("trunc", None, _truncate),
    ("sign sgn", None, spellings.sign),
    ("reciprocal", ops.div, lambda x: 1 / x),
    ("square", ops.power, lambda x: _power(x, 2)),
    ("pow", ops.power, _power),
    ("log2", ops.logarithm, lambda x: ops.logarithm(x, base=2)),
    ("log10", ops.logarithm, lambda x: ops.logarithm(x, base=10)),
    ("exp2", ops.exponential, lambda x: ops.exponential(x, base=2)),
    ("clamp clip clamp_min", ops.clip, _clamp),
    ("clamp_max", ops.clip, lambda x, high: _clamp(x, None, high)),
    ("hardtanh", ops.clip, lambda x, low=-1, high=1: _clamp(x, low, high)),
    ("relu6", ops.clip, lambda x: _clamp(x, 0, 6)),
    ("leaky_relu", ops.leaky_relu, lambda x, slope=0.01: ops.leaky_relu(x, slope=float(slope))),
    ("elu", ops.elu, _elu),
    ("selu", ops.elu, lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE)),
    ("celu", ops.elu, lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha)),
    ("softplus", ops.softplus, _softplus),
    ("log_sigmoid", None, lambda x: -ops.softplus(-x)),
    ("threshold", None, lambda x, limit, fill: ops.where(ops.less_equal(x, limit), fill, x)),
    ("hardshrink", None, lambda x, k=0.5: ops.where(ops.less_equal(ops.absolute(x), k), 0, x)),
    ("softshrink", None, lambda x, k=0.5: x - _clamp(x, -k, k)),
    ("nan_to_num", None, _nan_to_num),
    ("logical_not", ops.logical_not, ops.logical_not),
    ("bitwise_not", ops.logical_not, lambda x: ops.logical_not(x) if x.dtype == BOOL else -1 - x),
    (
        "gelu",
        ops.gelu,
        lambda x, approximate="none": (ops.gelu if approximate == "none" else ops.gelu_tanh)(x),
    ),
]
_BINARY: list[tuple[str, Op | None, Formula]] = [
    ("add", ops.add, _add),
    ("sub subtract", ops.sub, lambda a, b, alpha=1: a - _times(b, alpha)),
    ("rsub", ops.sub, lambda a, b, alpha=1: b - _times(a, alpha)),
    ("mul multiply", ops.mul, _times),
    ("div divide true_divide", ops.div, _divide),
    ("floor_divide", ops.floor_div, lambda a, b: _divide(a, b, "floor")),
    ("remainder", None, lambda a, b: a - _divide(a, b, "floor") * b),
    ("maximum", ops.maximum, ops.maximum),
    ("minimum", ops.minimum, ops.minimum),
    ("logical_and bitwise_and __and__", ops.logical_and, _and),
    ("logical_or bitwise_or __or__", ops.logical_or, ops.logical_or),
]
_TERNARY: list[tuple[str, Op | None, Formula]] = [
    ("lerp", None, lambda a, b, weight: a + (b - a) * weight),
    ("addcmul", None, lambda x, a, b, value=1: x + _times(a * b, value)),
    ("addcdiv", None, lambda x, a, b, value=1: x + _times(a / b, value)),
]
_COMPARISONS: list[tuple[str, Op | None, Formula]] = [
    ("eq", ops.equal, ops.equal),
    ("ne not_equal", ops.equal, lambda a, b: ops.logical_not(ops.equal(a, b))),
    ("lt less", ops.less, ops.less),
    ("gt greater", ops.less, lambda a, b: ops.less(b, a)),
    ("le less_equal", ops.less_equal, ops.less_equal),
    ("ge greater_equal", ops.less_equal, _at_least),
    ("isnan", None, _is_nan),
    ("isinf", None, lambda x: ops.equal(_magnitude(x), math.inf)),
    ("isfinite", None, lambda x: ops.less(_magnitude(x), math.inf)),
]


def _comparing(names: str, op: Op | None, formula: Formula) -> None:
    _pointwise(names, op, lambda dtype, *operands: formula(*_common(*operands)))


def _where(dtype: np.dtype[Any], condition: Node, a: Any, b: Any) -> Node:
    if is_all(condition, True) or is_all(condition, False):
        return typed(a if is_all(condition, True) else b, dtype)
    return ops.where(typed(condition, BOOL), typed(a, dtype), typed(b, dtype))


for _arity, _rows in enumerate((_UNARY, _BINARY, _TERNARY), 1):
    for _row in _rows:
        _promoting(*_row, _arity)
for _row in _COMPARISONS:
    _comparing(*_row)
_pointwise("where", ops.where, _where)
_pointwise("masked_fill", ops.where, lambda dtype, x, mask, fill: _where(dtype, mask, fill, x))
_pointwise("to _to_copy type_as", ops.cast, lambda dtype, x, /, *args, **kwargs: x)


@converts("prelu _prelu_kernel", ops.prelu)
def prelu(out: TensorType, x: Node, slope: Node) -> Node:
    if slope.rank == 1 and x.rank > 2:
        shape = (slope.shape[0], *[1] * (x.rank - 2))
        slope = ops.reshaped(slope, shape)
    return ops.prelu(x, slope)


@converts("glu")
def glu(out: TensorType, x: Node, dim: int = -1) -> Node:
    axis = axis_of(x, dim)
    half = x.shape[axis] // 2
    return ops.sliced(x, axis, 0, half) * ops.sigmoid(ops.sliced(x, axis, half, None))


@converts("dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(out: TensorType, x: Node, rate: float, train: bool) -> Node:
    require(not train or rate == 0)
    return x


@converts("rrelu", ops.leaky_relu)
def rrelu(
    out: TensorType, x: Node, low: float = 1 / 8, high: float = 1 / 3, train: bool = False
) -> Node:
    require(not train)
    return ops.leaky_relu(x, slope=(low + high) / 2)


@converts("rrelu_with_noise_functional", ops.leaky_relu)
def rrelu_with_noise(out: Any, x: Node, noise: Node, *options: Any) -> Node:
    return rrelu(out[0], x, *options)


@converts("clone contiguous alias detach lift_fresh_copy resolve_conj resolve_neg positive")
def same(out: TensorType, x: Node, **options: Any) -> Node:
    return x


def _filled(out: TensorType, value: Any) -> Node:
    return broadcast(
        typed(compact(value) if isinstance(value, Node) else value, out.dtype), out.shape
    )


_FILLS: dict[str, Callable[..., Any]] = {
    "zeros zeros_like new_zeros zero empty empty_like new_empty": lambda *args: 0,
    "ones ones_like new_ones": lambda *args: 1,
    "full full_like new_full fill scalar_tensor": lambda *args: args[-1],
    "copy": lambda *args: args[1],
}


def _filling(names: str, value: Callable[..., Any]) -> None:
    converts(names, ops.expand)(lambda out, *args, **options: _filled(out, value(*args)))


for _fill in _FILLS.items():
    _filling(*_fill)


@converts("arange", ops.arange)
def arange(out: TensorType, *bounds: Dim, **options: Any) -> Node:
    start, _, step = (*((0,) if len(bounds) == 1 else ()), *bounds, 1)[:3]
    counted = typed(ops.arange(count=out.shape[0]), out.dtype)
    return _add(_times(counted, step), typed(start, out.dtype))
