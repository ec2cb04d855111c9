"""Primitive elementwise ops. Operands broadcast, and must already be of one dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.ir.node import BOOL, OPS, Array, Needs, Op, TensorType, register

_FLOATS, _NUMBERS, _ANY = "f", "fiu", "fiub"


def _define(
    name: str,
    compute: Callable[..., Any],
    arity: int = 1,
    kinds: str = _FLOATS,
    result: np.dtype[Any] | None = None,
    commutative: bool = False,
) -> Op:
    def result_type(needs: Needs, *operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        if dtype.kind not in kinds or any(x.dtype != dtype for x in operands):
            needs.that(False, f"it is not defined on {', '.join(map(str, operands))}; cast first")
        return TensorType(result or dtype, needs.broadcast(*(x.shape for x in operands)))

    def unary(needs: Needs, x: TensorType) -> TensorType:
        return result_type(needs, x)

    def binary(needs: Needs, a: TensorType, b: TensorType) -> TensorType:
        return result_type(needs, a, b)

    infer = unary if arity == 1 else binary
    return register(Op(name, infer, compute, elementwise=True, commutative=commutative))


def elementwise_primitives() -> list[str]:
    """Their names, under which a writer looks for the function that its own table lacks."""
    return [name for name, op in OPS.items() if op.elementwise and op.expand is None]


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7; near zero, the series keeps small values."""
    x = x.astype(np.float64)
    t = 1 / (1 + 0.3275911 * np.abs(x))
    tail = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    series = 2 / math.sqrt(math.pi) * x * np.polyval([-1 / 42, 1 / 10, -1 / 3, 1], x * x)
    return np.where(np.abs(x) < 0.2, series, np.sign(x) * (1 - tail * np.exp(-x * x)))


add = _define("add", np.add, 2, _NUMBERS, commutative=True)
sub = _define("sub", np.subtract, 2, _NUMBERS)
mul = _define("mul", np.multiply, 2, _NUMBERS, commutative=True)
div = _define("div", np.divide, 2)
floor_div = _define("floor_div", np.floor_divide, 2, "i")
maximum = _define("maximum", np.maximum, 2, _NUMBERS, commutative=True)
minimum = _define("minimum", np.minimum, 2, _NUMBERS, commutative=True)
neg = _define("neg", np.negative, 1, "fi")
absolute = _define("absolute", np.abs, 1, "fi")
floor = _define("floor", np.floor)
rint = _define("rint", np.rint)
sqrt = _define("sqrt", np.sqrt)
exp = _define("exp", np.exp)
log = _define("log", np.log)
sin = _define("sin", np.sin)
cos = _define("cos", np.cos)
tanh = _define("tanh", np.tanh)
erf = _define("erf", _erf)
equal = _define("equal", np.equal, 2, _ANY, BOOL, commutative=True)
less = _define("less", np.less, 2, _NUMBERS, BOOL)
less_equal = _define("less_equal", np.less_equal, 2, _NUMBERS, BOOL)
logical_and = _define("logical_and", np.logical_and, 2, "b", commutative=True)
logical_or = _define("logical_or", np.logical_or, 2, "b", commutative=True)
logical_not = _define("logical_not", np.logical_not, 1, "b")


def _where(needs: Needs, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    needs.that(condition.dtype == BOOL, "the condition must be boolean")
    needs.that(a.dtype == b.dtype, f"the choices must be of one dtype, not {a} and {b}")
    return TensorType(a.dtype, needs.broadcast(condition.shape, a.shape, b.shape))


def _cast(needs: Needs, x: TensorType, *, dtype: np.dtype[Any]) -> TensorType:
    needs.that(isinstance(dtype, np.dtype) and dtype.kind in _ANY, f"cannot cast to {dtype}")
    return TensorType(dtype, x.shape)


where = register(Op("where", _where, np.where, elementwise=True))
cast = register(Op("cast", _cast, lambda x, *, dtype: x.astype(dtype), elementwise=True))
