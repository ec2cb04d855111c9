"""Shortening a kernel's expressions.

Whatever constant scales, shifts and clamps lead up to a quantize become one multiply-add for each
value read. Only there is arithmetic reordered, since rounding to levels hides the difference.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from graphq.ir import FLOAT, Array, Encoding
from graphq.lowering.plan.expressions import Expr, parts, rewritten

_MOST_REPACKED = 1 << 20
_INT32_LIMIT = 2.0**31
_LARGEST_UNCHECKED = 2.0**120
_NO_LARGER = ("rough_sigmoid", "rough_silu", "rough_gelu", "rough_gelu_tanh")
"""These give at most 1, or the size of their operand."""

_Terms = tuple[list[tuple[Expr, Array]], Array]
"""A sum of expressions times constant factors, plus a constant."""


def shortened(roots: Sequence[Expr]) -> list[Expr]:
    """``roots`` with constants as arrays, and with no quantize or dequantize left."""
    roots = rewritten(roots, _as_constant)
    shortener = _Shortener(roots)
    with np.errstate(all="ignore"):
        return [shortener.plain(root) for root in roots]


def _as_constant(expr: Expr) -> Expr:
    view = expr.view
    if not view or view.buffer.array is None or view.lookups:
        return expr
    shape = [1 if stride == 0 else n for n, stride in zip(view.shape, view.strides, strict=True)]
    numbers = [n for n in (view.offset, *shape, *view.strides) if isinstance(n, int)]
    offset, rank = view.offset, len(shape)
    if len(numbers) <= 2 * rank or not 0 < math.prod(numbers[1 : rank + 1]) <= _MOST_REPACKED:
        return expr
    if any(n == 0 for n in view.shape):
        return expr
    strides = [n * expr.dtype.itemsize for n in numbers[rank + 1 :]]
    array = as_strided(view.buffer.array.reshape(-1)[offset:], numbers[1 : rank + 1], strides)
    return _constant(array, expr.dtype)


def _constant(array: Array, dtype: np.dtype[np.generic] = FLOAT) -> Expr:
    array = np.asarray(array, dtype)
    uniform = (array == array.flat[0]).all()
    return Expr("constant", (), dtype, array=np.asarray(array.flat[0]) if uniform else array)


def _float(op: str, *args: Expr) -> Expr:
    return Expr(op, args, FLOAT)


def _as_float(expr: Expr) -> Expr:
    return _float("cast", expr) if expr.array is None else _constant(expr.array)


def _compact(a: Array, b: Array) -> bool:
    """Whether combining two constants makes none larger than both."""
    return np.broadcast(a, b).size <= max(a.size, b.size)


class _Shortener:
    def __init__(self, roots: Sequence[Expr]) -> None:
        self._uses = Counter([*roots, *(arg for expr in parts(roots) for arg in expr.args)])
        self.plain = functools.cache(self._plain)
        self._magnitude = functools.cache(self._largest_magnitude)

    def _plain(self, expr: Expr) -> Expr:
        if expr.op == "quantize":
            return self._quantized(*expr.args)
        args = tuple(map(self.plain, expr.args))
        if expr.op == "dequantize":
            q, scale, zero = args
            centred = _as_float(q)
            if zero.array is None or zero.array.any():
                centred = _float("sub", centred, _as_float(zero))
            return _float("mul", centred, scale)
        if expr.op == "add" and expr.dtype == FLOAT:
            for side in (0, 1):
                if args[side].op == "mul" and self._uses[expr.args[side]] == 1:
                    return _float("fma", *args[side].args, args[1 - side])
        return replace(expr, args=args) if args else expr

    def _quantized(self, x: Expr, scale: Expr, zero: Expr) -> Expr:
        signed = Encoding.of_dtype(zero.dtype).signed
        rounded = Encoding(8 * zero.dtype.itemsize)
        shift = _as_float(self.plain(zero))
        if signed:
            shift = _float("add", shift, _constant(np.array(rounded.middle)))
        steps = self._steps(x, scale, shift, splits=True)
        if self._magnitude(steps) < _LARGEST_UNCHECKED:
            result = self._rounded(steps, rounded)
        else:
            steps = self._steps(x, scale, shift, splits=False)
            while _is_idle_clamp(steps, rounded):
                steps = steps.args[0]
            checked = self.plain(self._unscaled(x))
            result = Expr("to_levels_checked", (steps, checked), rounded.dtype)
        if signed:
            middle = _constant(np.array(rounded.middle), rounded.dtype)
            centred = Expr("sub", (result, middle), rounded.dtype)
            return Expr("cast", (centred,), zero.dtype)
        return result

    def _steps(self, x: Expr, scale: Expr, shift: Expr, splits: bool) -> Expr:
        """``x / scale + shift``. If it ``splits`` a product, ``x`` itself is never at hand."""
        if scale.array is not None and shift.array is not None:
            steps = self._scaled(
                x, 1 / scale.array.astype(float), shift.array.astype(float), splits
            )
            if all(_is_finite(part) for part in parts([steps])):
                return steps
        inverse = _float("div", _constant(np.array(1)), self.plain(scale))
        return _float("fma", self.plain(x), inverse, shift)

    def _rounded(self, steps: Expr, rounded: Encoding) -> Expr:
        """For finite ``steps``. A last clamp is done on the levels, where a vector holds more."""
        if _is_idle_clamp(steps, rounded):
            return self._rounded(steps.args[0], rounded)
        if _is_clamp(steps) and self._magnitude(steps.args[0]) < _INT32_LIMIT:
            edge = np.rint(cast(Array, steps.args[1].array)).clip(rounded.low, rounded.high)
            operands = self._rounded(steps.args[0], rounded), _constant(edge, rounded.dtype)
            return Expr(steps.op, operands, rounded.dtype)
        if self._magnitude(steps) >= _INT32_LIMIT:
            steps = _float("minimum", steps, _constant(np.array(rounded.high)))
        return Expr("to_levels", (steps,), rounded.dtype)

    def _unscaled(self, expr: Expr) -> Expr:
        """``expr`` before its constant scales and shifts: finite if it is, and at hand anyway."""
        if expr.op in ("add", "sub", "mul") and self._uses[expr] == 1:
            for operand, other in (expr.args, expr.args[::-1]):
                if other.array is not None and _is_finite(other):
                    return self._unscaled(operand)
        return expr

    def _scaled(self, expr: Expr, factor: Array, shift: Array, splits: bool = False) -> Expr:
        """``expr * factor + shift``."""
        terms, constant = self._terms(expr, factor)
        if not _compact(constant, shift):
            return _float("fma", self.plain(expr), _constant(factor), _constant(shift))
        shift = shift + constant
        if len(terms) == 1 and (clamp := self._scaled_clamp(*terms[0], shift)):
            return clamp
        total = _constant(shift)
        for term, weight in terms:
            # In a product such as hardswish, the clamped factor takes the weight for nothing.
            is_split = splits and term.op == "mul" and self._uses[term] == 1
            if is_split and (gate := self._scaled_clamp(term.args[1], weight, np.zeros(()))):
                total = _float("fma", self.plain(term.args[0]), gate, total)
            else:
                total = _float("fma", self.plain(term), _constant(weight), total)
        return total

    def _scaled_clamp(self, expr: Expr, factor: Array, shift: Array) -> Expr | None:
        if not _is_clamp(expr) or self._uses[expr] > 1 or (factor <= 0).any():
            return None
        x, bound = expr.args
        if bound.array is None or bound.array.ndim or not _compact(factor, shift):
            return None
        edge = np.clip(bound.array * factor + shift, -_INT32_LIMIT, _INT32_LIMIT)
        return _float(expr.op, self._scaled(x, factor, shift), _constant(edge))

    def _terms(self, expr: Expr, factor: Array) -> _Terms:
        """``expr * factor``."""
        whole: _Terms = [(expr, factor)], np.zeros(())
        constants = [
            arg.array if arg.array is not None and _compact(arg.array, factor) else None
            for arg in expr.args
        ]
        if expr.array is not None:
            return ([], expr.array * factor) if _compact(expr.array, factor) else whole
        if expr.op == "dequantize":
            _, scale, zero = constants
            if scale is None or zero is None or not _compact(scale, zero):
                return whole
            return [(_as_float(expr.args[0]), factor * scale)], -factor * scale * zero
        if self._uses[expr] > 1:
            return whole
        if expr.op in ("add", "sub"):
            left, first = self._terms(expr.args[0], factor)
            right, second = self._terms(expr.args[1], factor if expr.op == "add" else -factor)
            return (left + right, first + second) if _compact(first, second) else whole
        if expr.op in ("mul", "div") and constants[1] is not None:
            by = factor * constants[1] if expr.op == "mul" else factor / constants[1]
            return self._terms(expr.args[0], by)
        if expr.op == "mul" and constants[0] is not None:
            return self._terms(expr.args[1], factor * constants[0])
        return whole

    def _largest_magnitude(self, expr: Expr) -> float:
        """Infinite or NaN unless ``expr`` is known to be a number."""
        if expr.array is not None:
            return float(np.abs(expr.array.astype(float)).max())
        if math.isfinite(expr.largest):
            return expr.largest
        if expr.dtype.kind != "f":
            return 2.0 ** (8 * expr.dtype.itemsize)
        sizes = list(map(self._magnitude, expr.args))
        if not sum(sizes) < _LARGEST_UNCHECKED:
            return math.inf
        if expr.op in _NO_LARGER:
            return sizes[0] + 1
        if expr.op == "minimum" and _is_floored(expr.args[0]):
            return max(sizes[1], self._magnitude(expr.args[0].args[1]))
        if expr.op in ("add", "sub", "cast", "maximum", "minimum"):
            return sum(sizes)
        if expr.op in ("mul", "fma"):
            return sizes[0] * sizes[1] + sum(sizes[2:])
        return math.inf


def _is_finite(expr: Expr) -> bool:
    return expr.array is None or bool(np.isfinite(expr.array).all())


def _is_clamp(expr: Expr) -> bool:
    return expr.op in ("maximum", "minimum") and expr.args[1].array is not None


def _is_floored(expr: Expr) -> bool:
    return expr.op == "maximum" and expr.args[1].array is not None


def _is_idle_clamp(expr: Expr, rounded: Encoding) -> bool:
    """Whether rounding to levels clamps at least as hard."""
    if expr.op not in ("maximum", "minimum") or (edge := expr.args[1].array) is None:
        return False
    if expr.op == "maximum":
        return bool((edge < rounded.low + 0.5).all())
    return bool((edge > rounded.high - 0.5).all())
