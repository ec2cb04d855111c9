"""torch.export's symbolic sizes, and its conditions on them, as the graph's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import sympy
import torch

from graphq.errors import GraphqError
from graphq.frontends.torch.tensors import NUMPY_DTYPES, graph_dtype
from graphq.ir import FLOAT, Dim, Guard, Node, Size, TensorType, const, ops, symbol
from graphq.ir.size import ceil_div, evaluate, in_doubles, larger, never_negative, smaller, symbols

Ratio = tuple[Dim, Dim]

# A float factor with a longer fraction may round differently from exact arithmetic.
_LARGEST_DENOMINATOR = 1024

_AXES = {2: ["length"], 3: ["channels", "length"], 4: ["channels", "height", "width"]}
_AXES[5] = ["channels", "depth", "height", "width"]
_LARGEST_INT32 = 2**31 - 1  # torch 2.9 chooses a convolution's backend by it


class Inexpressible(GraphqError):
    """Something that a model does and the graph has no form for."""

    trace = ""


def _whole(function: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    def apply(a: Ratio, b: Ratio) -> Ratio:
        if a[1] != 1 or b[1] != 1:
            raise Inexpressible("a size is computed from fractions")
        return function(a[0], b[0]), 1

    return apply


def _quotient(a: Ratio, b: Ratio) -> Ratio:
    return a[0] * b[1], a[1] * b[0]


_BINARY: dict[str, Callable[[Ratio, Ratio], Ratio]] = {
    "Add": lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]),
    "Mul": lambda a, b: (a[0] * b[0], a[1] * b[1]),
    "Min": _whole(smaller),
    "Max": _whole(larger),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], _quotient),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], _whole(operator.floordiv)),
    **dict.fromkeys(["Mod", "PythonMod"], _whole(operator.mod)),
}
_UNARY: dict[str, Callable[[Dim, Dim], Ratio]] = {
    **dict.fromkeys(["ToFloat", "Identity"], lambda a, b: (a, b)),
    **dict.fromkeys(["FloorToInt", "floor"], lambda a, b: (a // b, 1)),
    **dict.fromkeys(["CeilToInt", "ceiling"], lambda a, b: (ceil_div(a, b), 1)),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], lambda a, b: (_truncated(a, b), 1)),
    "Abs": lambda a, b: (larger(a, -a), b),
}
_STEPS = {"Add": "+", "Mul": "*", "IntTrueDiv": "/", "FloatTrueDiv": "/"}
_ROUNDINGS = {"FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil"}
_ROUNDINGS |= {"TruncToInt": "trunc", "TruncToFloat": "trunc"}
_ON_NODES: dict[str, Callable[..., Node]] = {
    "Add": lambda *terms: functools.reduce(ops.add, terms),
    "Mul": lambda *factors: functools.reduce(ops.mul, factors),
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], ops.div),
    **dict.fromkeys(["Pow", "FloatPow"], lambda x, y: ops.exp(ops.log(x) * y)),
}


def _truncated(a: Dim, b: Dim) -> Dim:
    return a // b if never_negative(a) else larger(a, 0) // b - larger(-a, 0) // b


def expression(size: Any) -> sympy.Expr:
    """An int or a ``SymInt`` in sympy, with all that tracing has learnt substituted."""
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


class Sizes:
    """The graph's name for each of export's symbols, and its value in the traced example."""

    def __init__(self) -> None:
        self.dims: dict[sympy.Symbol, Dim] = {}
        self.example: dict[str, int] = {}
        self.declared: list[Guard] = []
        self.simpler: dict[sympy.Expr, sympy.Expr] = {}

    def declare_inputs(self, tensors: Sequence[torch.Tensor], shapes: Sequence[Any]) -> None:
        """Name the free sizes of the inputs for their axes. ``shapes`` are the example's."""
        axes = [
            (expression(size), name, actual)
            for tensor, shape in zip(tensors, shapes, strict=True)
            for size, name, actual in zip(tensor.shape, _axis_names(tensor), shape, strict=True)
        ]
        for size, name, actual in sorted(axes, key=lambda axis: not axis[0].is_Symbol):
            if len(unknown := size.free_symbols - self.dims.keys()) != 1:
                continue
            # A program may declare an axis as a * symbol + b.
            offset, term = size.as_coeff_Add()
            factor, free = term.as_coeff_Mul()
            if free in unknown:
                taken = sum(known.rstrip("0123456789") == name for known in self.example)
                name += str(taken + 1) if taken else ""
                self.dims[free] = (symbol(name) - int(offset)) // int(factor)
                self.example[name] = actual
                if free != size:
                    self.simpler[size] = whole = sympy.Dummy()
                    self.dims[whole] = symbol(name)
                    why = f"The program was exported for other input sizes: {name} is {size}"
                    self.declared += self.guards(sympy.Eq(whole, size, evaluate=False), why)

    def declare_results(self, tensors: Sequence[torch.Tensor], known: Sequence[Dim] = ()) -> None:
        """Name the sizes that depend on values, unless the graph's own for them are ``known``."""
        for at, size in enumerate(expression(size) for tensor in tensors for size in tensor.shape):
            if size.is_Symbol and size not in self.dims:
                self.dims[size] = known[at] if known else symbol(f"count{len(self.dims)}")

    def assume(self, conditions: Iterable[sympy.Basic]) -> None:
        """Where guards hold a size equal to a symbol, as ``min(512, n) == n``, use the symbol."""
        for condition in conditions:
            if isinstance(condition, sympy.Eq):
                simple, other = sorted(condition.args, key=lambda side: not side.is_Symbol)
                if simple.is_Symbol and other.args:
                    self.simpler[other] = simple

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        if (dtype := NUMPY_DTYPES.get(graph_dtype(tensor.dtype))) is None:
            raise Inexpressible(f"graphq has no tensors of {tensor.dtype}")
        return TensorType(dtype, tuple(self.dim(expression(size)) for size in tensor.shape))

    def dim(self, size: sympy.Expr) -> Dim:
        top, bottom = self._ratio(size.xreplace(self.simpler))
        return top if bottom == 1 else top // bottom

    def scalar(self, value: Any) -> Dim | float | Node:
        """A ``SymInt`` as a size, or a ``SymFloat`` as a node."""
        formula = expression(value)
        if isinstance(value, torch.SymInt):
            return self.dim(formula)
        if isinstance(value, torch.SymBool):
            if formula.free_symbols:
                raise Inexpressible(f"the condition {formula} is used as a value")
            return bool(formula)
        return float(formula) if formula.is_number else self._float(formula)

    def agree(self, a: Dim, b: Dim) -> bool:
        """False where two sizes are seen to differ in the example."""
        if a == b or not (symbols(a) | symbols(b)) <= self.example.keys():
            return True
        return evaluate(a - b, dict(self.example)) == 0

    def guards(self, condition: sympy.Basic, why: str) -> Iterator[Guard]:
        """Guards that together imply ``condition``."""
        condition = sympy.to_nnf(condition, simplify=False)
        if isinstance(condition, sympy.And):
            for part in condition.args:
                yield from self.guards(part, why)
        elif isinstance(condition, sympy.Or):
            choices = (list(self.guards(part, why)) for part in condition.args)
            yield from next(choice for choice in choices if all(map(self.holds, choice)))
        elif (limit := _as_limit(condition)) is not None:
            yield from self.guards(limit, "The input is longer than the model's limit; shorten it")
        elif condition.is_Relational:
            (a, b), (c, d) = map(self._ratio, condition.args)
            left, right, relation = a * d, c * b, condition.rel_op
            if "<" in relation:
                left, right, relation = right, left, relation.replace("<", ">")
            if relation == ">":
                right, relation = right + 1, ">="
            always = never_negative(left - right) if relation == ">=" else False
            if isinstance(left - right, Size) and not always:
                yield Guard(left, relation, right, why)
        elif condition is not sympy.true:
            raise Inexpressible(f"it relies on the condition {condition}")

    def holds(self, guard: Guard) -> bool:
        try:
            guard.check(dict(self.example))
        except GraphqError:
            return False
        return True

    def _ratio(self, size: sympy.Expr) -> Ratio:
        name = type(size).__name__
        if size in self.dims:
            return self.dims[size], 1
        if size.is_Rational or (size.is_Float and size.is_finite):
            exact = Fraction(size.p, size.q) if size.is_Rational else Fraction(float(size))
            if exact.denominator <= _LARGEST_DENOMINATOR:
                return exact.numerator, exact.denominator
        if name in _BINARY:
            return functools.reduce(_BINARY[name], map(self._ratio, size.args))
        if name in _ROUNDINGS and not self._rounds_once(size.args[0]):
            return self._in_doubles(size), 1
        if name in _UNARY:
            return _UNARY[name](*self._ratio(size.args[0]))
        if name in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return functools.reduce(_BINARY["Mul"], [self._ratio(size.args[0])] * int(size.args[1]))
        if size.is_Symbol:
            raise Inexpressible("it uses a tensor's value as a Python number")
        raise Inexpressible(f"it computes the size {size}")

    def _is_exact(self, formula: sympy.Expr) -> bool:
        """Whether a double holds ``formula`` and each of its parts."""
        if formula.is_integer or formula.is_number:
            return True
        bottom = self._ratio(formula)[1]
        exact = isinstance(bottom, int) and abs(bottom).bit_count() == 1
        return exact and all(map(self._is_exact, formula.args))

    def _rounds_once(self, formula: sympy.Expr) -> bool:
        """One rounding of a quotient cannot carry it to an integer, or away from one."""
        is_quotient = _STEPS.get(type(formula).__name__) == "/"
        return all(map(self._is_exact, formula.args if is_quotient else [formula]))

    def _in_doubles(self, size: sympy.Expr) -> Dim:
        operands: list[Dim] = []

        def postfix(formula: sympy.Expr) -> str:
            if self._is_exact(formula):
                top, bottom = self._ratio(formula)
                operands.extend([top] if bottom == 1 else [top, bottom])
                return "n" if bottom == 1 else "n n /"
            # sympy forgets in which order three numbers were added or multiplied.
            if type(formula).__name__ not in _STEPS or len(formula.args) != 2:
                raise Inexpressible(f"it computes the size {size}")
            return " ".join([*map(postfix, formula.args), _STEPS[type(formula).__name__]])

        steps, rounding = postfix(size.args[0]), _ROUNDINGS[type(size).__name__]
        down, up = (in_doubles(f"{steps} {way}", operands) for way in ("floor", "ceil"))
        if rounding == "trunc" and not never_negative(down):
            return larger(down, 0) + smaller(up, 0)
        return up if rounding == "ceil" else down

    def _float(self, formula: sympy.Expr) -> Node:
        if formula.is_number:
            return const(float(formula))
        if formula.is_integer or type(formula).__name__ not in _ON_NODES:
            top, bottom = (ops.size(value=size) for size in self._ratio(formula))
            return ops.cast(top, dtype=FLOAT) / ops.cast(bottom, dtype=FLOAT)
        return _ON_NODES[type(formula).__name__](*map(self._float, formula.args))


def is_shortcut(condition: sympy.Basic) -> bool:
    """An operator's test for a special case, such as a size of 1, that its general form covers."""
    if isinstance(condition, sympy.And):
        return all(map(is_shortcut, condition.args))
    if isinstance(condition, sympy.Or):
        return any(map(is_shortcut, condition.args))
    if isinstance(condition, sympy.Ne):
        return True
    if not condition.is_Relational or isinstance(condition, sympy.Eq):
        return False
    if condition.gts == _LARGEST_INT32:
        return True
    return bool(condition.lts.is_number and condition.lts + (condition.rel_op in "<>") <= 2)


def _as_limit(condition: sympy.Basic) -> sympy.Basic | None:
    """``n <= 512`` for ``min(512, n) == n``, which is how a table of positions limits a length."""
    if isinstance(condition, sympy.Eq):
        for least, size in (condition.args, condition.args[::-1]):
            if (
                type(least).__name__ == "Min"
                and least.args[1:] == (size,)
                and least.args[0].is_number
            ):
                return size <= least.args[0]
    return None


def _axis_names(tensor: torch.Tensor) -> list[str]:
    if tensor.ndim == 3 and not expression(tensor.shape[2]).free_symbols:
        return ["batch", "length", "channels"]
    return ["batch", *_AXES.get(tensor.ndim, ["size"] * tensor.ndim)][: tensor.ndim]
