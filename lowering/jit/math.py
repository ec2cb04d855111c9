"""Functions of float32 vectors, in plain arithmetic so that every target gives the same values.

The polynomials are least-squares or Chebyshev fits, lowest power first. Each function is within
a few units in the last place, but for the rough ones, and passes NaN on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from graphq.ir import DOUBLE, FLOAT, INT32, INT64
from graphq.lowering.jit.values import Number, Value, call, clamp, fma, maximum, minimum, where

_EXP = (1.0, 1.0, 0.5, 0.166665053, 0.041666465, 0.00836914849, 0.0013933641)
_ROUGH_EXP2 = (1.0, 0.693124187, 0.240240986, 0.0559064813, 0.00958287326)
_NORMAL_TAIL = (-0.0914632121, -0.0318282398, -0.000986267861, 0.00188630852, -0.000183156045)
_TANH_TAIL = (-0.0913674002, -0.032377757, -2.2979191e-05, 0.0014446751, -0.000146861843)
_TAIL_END = 6.0
_SIN = (1.0, -0.166666579, 0.00833305017, -0.000198090174, 2.60510763e-06)
_ERF = (
    (1.12837915, 0.189666658, 0.0526680624, 0.00373833901, 0.00028506205, 2.06647493e-06),
    (1.0, 0.501420481, 0.11381889, 0.0149142635, 0.00115737444, 3.82700298e-05),
)
_TANH = (
    (1.0, 0.133810313, 0.00349559463, 2.06091812e-05, 1.33547833e-08),
    (1.0, 0.467143469, 0.0258770075, 0.00032856451, 7.77661136e-07),
)
_LN2_HIGH = 355 / 512  # few bits, so that whole multiples of it are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPONENT_BIAS = 127
_SMALLEST_NORMAL = 2.0 ** (1 - _EXPONENT_BIAS)
ROUNDER = 1.5 * 2**23
"""Adding it rounds to a whole number, and leaves that in the lowest bits."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    highest, *lower = reversed(coefficients)
    return functools.reduce(lambda total, c: fma(total, x, c), lower, x.like(highest))


def exp(x: Value) -> Value:
    """Zero below -87.7, and infinite above 88.4."""
    x = clamp(x, -88.0, 89.0)
    shift = ROUNDER + _EXPONENT_BIAS
    shifted = fma(x, math.log2(math.e), shift)
    whole = shifted - shift
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP) * (shifted.view(INT32) << 23).view(FLOAT)


def _rough_exp_factors(x: Value, sign: int) -> tuple[Value, Value]:
    """Two whose product is ``exp(sign * x)`` within 1e-5 of itself, for an exponent in -88..89."""
    shift, factor = ROUNDER + _EXPONENT_BIAS, sign * math.log2(math.e)
    shifted = fma(x, factor, shift)
    rest = fma(x, factor, shift - shifted)
    return _polynomial(rest, _ROUGH_EXP2), (shifted.view(INT32) << 23).view(FLOAT)


def rough_decay(x: Value) -> Value:
    """``exp(x)`` where ``x`` is not positive."""
    near_one, power = _rough_exp_factors(maximum(x, -88.0), 1)
    return near_one * power


def rough_gate(gated: Number, x: Value) -> Value:
    """``gated * sigmoid(x)``."""
    return gated / fma(*_rough_exp_factors(clamp(x, -89.0, 88.0), -1), 1)


def _rough_gelu(x: Value, tail: Sequence[float]) -> Value:
    """Within 2.5e-5. ``tail`` gives the eighth root of the share of ``-abs(x)`` that passes."""
    size = minimum(abs(x), _TAIL_END)
    share = _polynomial(size, (0.5**0.125, *tail))
    for _ in range(3):
        share *= share
    return fma(-size, share, maximum(x, 0))


rough_gelu = functools.partial(_rough_gelu, tail=_NORMAL_TAIL)
rough_gelu_tanh = functools.partial(_rough_gelu, tail=_TANH_TAIL)


def log(x: Value) -> Value:
    tiny = x < _SMALLEST_NORMAL
    bits = where(tiny, x * 2.0**24, x).view(INT32)
    exponent = (bits - x.like(math.sqrt(0.5)).view(INT32)) >> 23
    mantissa = (bits - (exponent << 23)).view(FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    twos = exponent.cast(FLOAT) - where(tiny, x.like(24), 0)
    result = where(x < math.inf, fma(twos, math.log(2), series), x)
    return where(x > 0, result, where(x.equals(0), x.like(-math.inf), math.nan))


def _sine(x: Value, phase: float) -> Value:
    """``sin(x + phase * pi)``, reduced in double precision so that large angles stay right."""
    turns = x.cast(DOUBLE) * (1 / math.pi) + phase
    whole = call("rint", turns)
    rest = ((turns - whole) * math.pi).cast(FLOAT)
    sign = whole.cast(INT64).cast(INT32) << 31
    return ((rest * _polynomial(rest * rest, _SIN)).view(INT32) ^ sign).view(FLOAT)


sin = functools.partial(_sine, phase=0.0)
cos = functools.partial(_sine, phase=0.5)


def _sigmoid_shaped(x: Value, edge: float, fit: Sequence[Sequence[float]]) -> Value:
    """An odd rational function that reaches exactly 1 at ``edge``."""
    x = clamp(x, -edge, edge)
    # The lift covers the rounding of the sums, which could leave the edge just short of 1.
    lifted = [c * (1 + 2e-7) for c in fit[0]]
    return clamp(x * _polynomial(x * x, lifted) / _polynomial(x * x, fit[1]), -1.0, 1.0)


erf = functools.partial(_sigmoid_shaped, edge=3.9, fit=_ERF)
tanh = functools.partial(_sigmoid_shaped, edge=9.0, fit=_TANH)


def floor_div(a: Value, b: Value) -> Value:
    """As NumPy's, where a divisor of zero gives zero."""
    would_trap = b.equals(0) | b.equals(-1)
    lanes = max(a.lanes, b.lanes)
    a, safe = a.stretched(lanes), where(would_trap, 1, b).stretched(lanes)
    quotient = a.new(f"sdiv {a}, {safe.name}")
    rounded_up = ~(quotient * safe).equals(a) & ((a ^ safe) < 0)
    return where(would_trap, a * b, quotient - rounded_up.cast(a.dtype))


def across(vector: Value, combine: Callable[[Value, Number], Value]) -> Value:
    """One value from a power of two of lanes."""
    while vector.lanes > 1:
        low, high = vector.split(vector.lanes // 2)
        vector = combine(low, high)
    return vector
