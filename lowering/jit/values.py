"""Scalars and vectors of generated code, with NumPy's operators.

A vector may be several registers wide; LLVM splits it. A scalar or a Python number stretches to
the width of whatever it meets.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphq.ir import BOOL, INT32, INT64
from graphq.lowering.jit.code import Code

DType: TypeAlias = np.dtype[Any]
Number: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

UINT64 = np.dtype("uint64")


@functools.cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = {4: "float", 8: "double"}[dtype.itemsize]
    else:
        scalar = "i1" if dtype == BOOL else f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _number_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(int(number))


@functools.lru_cache(1024)
def _order_text(lanes: tuple[int, ...]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def literal(code: Code, number: float, dtype: DType = INT64, lanes: int = 1) -> Value:
    text = _number_text(number, dtype)
    return Value(code, dtype, lanes, text if lanes == 1 else f"splat ({type_text(dtype)} {text})")


def iota(code: Code, lanes: int, dtype: DType = INT32) -> Value:
    """0, 1, 2 and so on across the lanes."""
    items = ", ".join(f"{type_text(dtype)} {lane}" for lane in range(lanes))
    return Value(code, dtype, lanes, f"<{items}>" if lanes > 1 else "0")


class Value:
    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Code, dtype: DType, lanes: int, name: str) -> None:
        self.code, self.dtype, self.lanes, self.name = code, dtype, lanes, name
        self.type = type_text(dtype, lanes)
        if lanes & (lanes - 1) and name[0] == "%":
            code.uneven[name] = type_text(dtype), lanes

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value of generated code has no truth in Python; use `when`.")

    def new(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> Value:
        name = self.code.result(instruction)
        return Value(self.code, self.dtype if dtype is None else dtype, lanes or self.lanes, name)

    def like(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return literal(self.code, number, self.dtype, self.lanes)

    def stretched(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, "only a scalar stretches"
        vector = type_text(self.dtype, lanes)
        return self.new(f"insertelement {vector} poison, {self}, i32 0", lanes=lanes).pick(
            [0] * lanes
        )

    def pick(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by ``other``, or else by zeros."""
        picked = tuple(lanes)
        if other is None and picked == tuple(range(self.lanes)):
            return self
        if len(picked) == 1:
            return self.new(f"extractelement {self}, i32 {picked[0]}", lanes=1)
        second = self.like(0) if other is None else other
        return self.new(f"shufflevector {self}, {second}, {_order_text(picked)}", lanes=len(picked))

    def resized(self, lanes: int, fill: float = 0) -> Value:
        """The first lanes, or all of them and then ``fill``."""
        if lanes <= self.lanes:
            return self.pick(range(lanes))
        vector = self.stretched(max(self.lanes, 2))
        picked = (i if i < self.lanes else vector.lanes for i in range(lanes))
        return vector.pick(picked, vector.like(fill))

    def split(self, lanes: int) -> list[Value]:
        return [self.pick(range(at, at + lanes)) for at in range(0, self.lanes, lanes)]

    def view(self, dtype: DType) -> Value:
        """The same bits as another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.new(f"bitcast {self} to {type_text(dtype, lanes)}", dtype, lanes)

    def cast(self, dtype: DType) -> Value:
        old, new = self.dtype, type_text(dtype, self.lanes)
        if dtype == BOOL and old != BOOL:
            return ~self.equals(0)
        if new == self.type:
            return Value(self.code, dtype, self.lanes, self.name)
        wider = dtype.itemsize >= old.itemsize
        if old.kind == "f" and dtype.kind == "f":
            return self.new(f"{'fpext' if wider else 'fptrunc'} {self} to {new}", dtype)
        if old.kind == "f":
            whole = INT32 if dtype.itemsize <= 4 else INT64
            rounded = self.new(f"fptosi {self} to {type_text(whole, self.lanes)}", whole)
            # Out of range the result is poison, which must not reach an address or a branch.
            return rounded.new(f"freeze {rounded}").cast(dtype)
        if dtype.kind == "f":
            whole_number = self.cast(INT32) if old.itemsize < 4 else self
            return self.new(f"sitofp {whole_number} to {new}", dtype)
        how = "trunc" if not wider else "sext" if old.kind == "i" else "zext"
        return self.new(f"{how} {self} to {new}", dtype)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.new(f"call i1 @llvm.vector.reduce.or({self})", lanes=1)

    def count(self) -> Value:
        """How many lanes are true."""
        whole = f"i{self.lanes}"
        bits = self.code.result(f"bitcast {self} to {whole}")
        total = self.code.result(f"call {whole} @llvm.ctpop({whole} {bits})")
        how = "zext" if self.lanes < 64 else "trunc" if self.lanes > 64 else "bitcast"
        return self.new(f"{how} {whole} {total} to i64", INT64, 1)

    def is_not_finite(self) -> Value:
        return _binary("fcmp ueq", abs(self), np.inf, BOOL)

    def equals(self, other: Number) -> Value:
        return _binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), self, other, BOOL)

    def _by_kind(self, floats: str, signed: str, unsigned: str) -> str:
        return {"f": floats, "i": signed}.get(self.dtype.kind, unsigned)

    def _is_neutral(self, other: Number, neutral: int) -> bool:
        return self.dtype.kind != "f" and not isinstance(other, Value) and other == neutral

    def __add__(self, other: Number) -> Value:
        how = self._by_kind("fadd", "add", "add")
        return self if self._is_neutral(other, 0) else _binary(how, self, other)

    def __sub__(self, other: Number) -> Value:
        how = self._by_kind("fsub", "sub", "sub")
        return self if self._is_neutral(other, 0) else _binary(how, self, other)

    def __mul__(self, other: Number) -> Value:
        how = self._by_kind("fmul", "mul", "mul")
        return self if self._is_neutral(other, 1) else _binary(how, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Number) -> Value:
        return _binary("fdiv", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Number) -> Value:
        """For indices, which are never negative."""
        return self if self._is_neutral(other, 1) else _binary("udiv", self, other)

    def __rfloordiv__(self, other: Number) -> Value:
        return self.like(other) // self

    def __mod__(self, other: Number) -> Value:
        return self - self // other * other

    def __neg__(self) -> Value:
        return self.new(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return call("fabs", self) if self.dtype.kind == "f" else maximum(self, -self)

    def __and__(self, other: Number) -> Value:
        return _binary("and", self, other)

    def __or__(self, other: Number) -> Value:
        return _binary("or", self, other)

    def __xor__(self, other: Number) -> Value:
        return _binary("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Number) -> Value:
        return _binary("shl", self, other)

    def __rshift__(self, other: Number) -> Value:
        return _binary("ashr" if self.dtype.kind == "i" else "lshr", self, other)

    def __lt__(self, other: Number) -> Value:
        return _binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), self, other, BOOL)

    def __le__(self, other: Number) -> Value:
        return _binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), self, other, BOOL)

    def __gt__(self, other: Number) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Number) -> Value:
        return self.like(other) <= self


def aligned(*operands: Number) -> list[Value]:
    """The operands as values of one width."""
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    return [widest.like(x).stretched(widest.lanes) for x in operands]


def _binary(how: str, left: Value, right: Number, dtype: DType | None = None) -> Value:
    a, b = left, left.like(right)
    if a.lanes != b.lanes:
        a, b = aligned(a, b)
    return a.new(f"{how} {a}, {b.name}", dtype)


def intrinsic(name: str, dtype: DType, lanes: int, first: Value, *others: Value | str) -> Value:
    """One of LLVM's, whose result is ``lanes`` of ``dtype``."""
    listed = ", ".join(map(str, (first, *others)))
    return first.new(f"call {type_text(dtype, lanes)} @llvm.{name}({listed})", dtype, lanes)


def call(name: str, *operands: Number) -> Value:
    """An intrinsic whose operands and result are all of one type."""
    first, *others = aligned(*operands)
    return intrinsic(name, first.dtype, first.lanes, first, *others)


def fma(a: Number, b: Number, c: Number) -> Value:
    return call("fmuladd", a, b, c)


def where(condition: Value, yes: Number, no: Number) -> Value:
    """Two plain numbers are taken as indices."""
    if not isinstance(yes, Value) and not isinstance(no, Value):
        yes = literal(condition.code, yes)
    a, b = aligned(yes, no)
    lanes = max(a.lanes, condition.lanes)
    choice = f"select {condition}, {a.stretched(lanes)}, {b.stretched(lanes)}"
    return a.new(choice, lanes=lanes)


def maximum(value: Value, bound: Number) -> Value:
    """A NaN in ``value`` passes; one in ``bound`` does not."""
    if value.dtype.kind == "f":
        return where(value < bound, bound, value)
    return call("smax" if value.dtype.kind == "i" else "umax", value, bound)


def minimum(value: Value, bound: Number) -> Value:
    """A NaN in ``value`` passes; one in ``bound`` does not."""
    if value.dtype.kind == "f":
        return where(value > bound, bound, value)
    return call("smin" if value.dtype.kind == "i" else "umin", value, bound)


def clamp(value: Value, low: Number, high: Number) -> Value:
    return minimum(maximum(value, low), high)


def joined(parts: Sequence[Value]) -> Value:
    """One vector from several of equal width."""
    total = sum(part.lanes for part in parts)
    level = list(parts)
    while len(level) > 1:
        pairs = zip(level[::2], [*level[1::2], level[0].like(0)], strict=False)
        level = [a.pick(range(2 * a.lanes), b) for a, b in pairs]
    return level[0].resized(total)


def transposed(square: Sequence[Value]) -> list[Value]:
    """Riffling the top half with the bottom half, once for each bit of the size, transposes."""
    size, half = len(square), len(square) // 2
    riffles = [[at + i + side for i in range(half) for side in (0, size)] for at in (0, half)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.pick(riffle, b) for a, b in pairs for riffle in riffles]
    return list(square)
