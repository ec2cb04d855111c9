"""Run-time sizes: integer polynomials over symbols, floor divisions, minima and rounded floats.

A size that is known is a plain ``int``; any other is a ``Size``. Sizes are kept in a canonical
form, so ``==`` means "provably equal for every input". Symbols are never negative.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphq.caching import cached_property
from graphq.errors import GraphqError

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "n": float,
    "+": operator.add,
    "*": operator.mul,
    "/": operator.truediv,
    "floor": math.floor,
    "ceil": math.ceil,
}
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


@dataclass(frozen=True, order=True)
class Atom:
    """A factor of a term: the symbol ``text``, or ``function`` of sizes."""

    text: str
    function: str = field(default="", compare=False)
    operands: tuple[Dim, ...] = field(default=(), compare=False)


Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A size that depends on the shapes of a model's inputs."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], term[0])))
        parts = [_term_text(atoms, factor) for atoms, factor in self.terms.items()]
        self.text = "+".join(parts).replace("+-", "-")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.text == other.text

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if isinstance(other, int | Size) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if isinstance(other, int | Size) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)


Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"


def symbol(name: str) -> Size:
    """A size that an input, or a host op's result, fixes at run time."""
    if not name.isidentifier():
        raise GraphqError(f"{name!r} cannot name a size: use letters, digits and underscores.")
    return Size({(Atom(name),): 1})


def symbol_name(size: Dim) -> str | None:
    """The name of ``size`` if it is a bare symbol."""
    return size.text if isinstance(size, Size) and size.text.isidentifier() else None


def symbols(size: Dim) -> set[str]:
    """The names of the symbols that ``size`` depends on."""
    names: set[str] = set()
    for atoms in _terms(size):
        for atom in atoms:
            names.update(*map(symbols, atom.operands), () if atom.function else [atom.text])
    return names


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = math.prod(sizes)
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def smaller(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    if never_negative(a - b):
        return b
    a, b = sorted((a, b), key=str)
    return Size({(Atom(f"min({a},{b})", "min", (a, b)),): 1})


def larger(a: Dim, b: Dim) -> Dim:
    return a + b - smaller(a, b)


def in_doubles(formula: str, operands: Sequence[Dim]) -> Dim:
    """A size that Python works out in floats, where rounding may tip it to the next integer.

    ``formula`` is postfix, with ``n`` for each operand in turn: ``ceil(w * (48 / h))`` is
    ``"n n n / * ceil"`` of ``w, 48, h``.
    """
    *steps, last = formula.split(" ")
    depths = list(itertools.accumulate(1 if step == "n" else -1 for step in steps))
    known = set(steps) <= set("n+*/") and last in ("floor", "ceil") and steps.count("n")
    if known != len(operands) or min(depths, default=0) < 1 or depths[-1] != 1:
        raise GraphqError(f"{formula[:40]!r} is not a formula of {len(operands)} sizes.")
    words: dict[str, Any] = {step: f"({{}}{step}{{}})".format for step in "+*/"}
    words[last] = f"{last}{{}}".format
    words["n"] = lambda x: f"{x}" if isinstance(x, int) or symbol_name(x) else f"({x})"
    atom = Atom(worked_out(formula, operands, words), formula, tuple(operands))
    if any(map(symbols, operands)):
        return Size({(atom,): 1})
    return _function_of_numbers(atom, operands)


def worked_out(formula: str, operands: Iterable[Any], steps: Mapping[str, Any]) -> Any:
    """The result of an atom's function, given one for each of its ``steps``.

    Those are ``min`` and ``floordiv``, and the words of a formula of ``in_doubles``.
    """
    if formula in steps:
        return steps[formula](*operands)
    stack: list[Any] = []
    remaining = iter(operands)
    *first, last = formula.split(" ")
    for step in first:
        arguments = [next(remaining)] if step == "n" else [stack.pop(-2), stack.pop()]
        stack.append(steps[step](*arguments))
    return steps[last](*stack)


def never_negative(size: Dim) -> bool:
    """True only where ``size >= 0`` can be proved."""
    return all(
        factor >= 0 and all(never_negative(x) for atom in atoms for x in atom.operands)
        for atoms, factor in _terms(size).items()
    )


def is_positive(size: Dim) -> bool:
    """True only where ``size > 0`` can be proved for inputs that are not empty."""
    plain = (all(not atom.function for atom in atoms) for atoms in _terms(size))
    return size != 0 and never_negative(size) and any(plain)


class Arithmetic(NamedTuple):
    """How sizes are worked out in some kind of value. A whole number among them stays an ``int``.

    ``symbol`` gets a name, ``function`` an atom and its operands, and ``polynomial`` a list of
    terms, each a list of a number and the other factors.
    """

    symbol: Callable[[str], Any]
    function: Callable[[Atom, list[Any]], Any]
    polynomial: Callable[[list[list[Any]]], Any]

    def value(self, size: Dim, known: dict[str, Any]) -> Any:
        """``known`` remembers what is worked out, by its text."""
        if not isinstance(size, Size):
            return size
        if size.text not in known:
            terms = []
            for atoms, factor in size.terms.items():
                term = [factor]
                for atom in atoms:
                    if atom.text not in known:
                        known[atom.text] = self._atom(atom, known)
                    term.append(known[atom.text])
                terms.append(term)
            if size.text not in known:  # it is, if it is a lone atom
                known[size.text] = self.polynomial(terms)
        return known[size.text]

    def _atom(self, atom: Atom, known: dict[str, Any]) -> Any:
        if not atom.function:
            return self.symbol(atom.text)
        return self.function(atom, [self.value(operand, known) for operand in atom.operands])


def _unknown_symbol(name: str) -> int:
    raise GraphqError(f"No input fixes the size {name}; trace the model again.")


def _function_of_numbers(atom: Atom, operands: Sequence[Dim]) -> int:
    try:
        value: int = worked_out(atom.function, operands, _ON_NUMBERS)
    except ZeroDivisionError:
        raise GraphqError(f"The size {atom.text} divides by zero; give a larger input.") from None
    except (OverflowError, ValueError):
        raise GraphqError(f"The size {atom.text} is too large; give a smaller input.") from None
    return value


def _function_of_sizes(atom: Atom, operands: list[Dim]) -> Dim:
    if atom.function == "min":
        return smaller(*operands)
    if atom.function == "floordiv":
        return operands[0] // operands[1]
    return in_doubles(atom.function, operands)


def _sum_of_products(terms: list[list[Any]]) -> Any:
    return sum(map(math.prod, terms))


_NUMBERS = Arithmetic(_unknown_symbol, _function_of_numbers, _sum_of_products)
_SIZES = Arithmetic(symbol, _function_of_sizes, _sum_of_products)


def evaluate(size: Dim, known: dict[str, int]) -> int:
    """The value of ``size``. ``known`` holds the symbols, and remembers what is worked out."""
    if isinstance(size, int):
        return size
    if (value := known.get(size.text)) is None:
        value = _NUMBERS.value(size, known)
    return value


def substituted(size: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """``size`` with other sizes in the place of some of its symbols."""
    result: Dim = _SIZES.value(size, dict(sizes))
    return result


def resolve(value: Any, known: dict[str, int]) -> Any:
    """``value`` with each ``Size`` in it, at any depth of tuples, evaluated."""
    if isinstance(value, tuple):
        return tuple(resolve(item, known) for item in value)
    return evaluate(value, known) if isinstance(value, Size) else value


@dataclass(frozen=True)
class Guard:
    """A condition on run-time sizes, ``left relation right``, with the reason for it."""

    left: Dim
    relation: str
    right: Dim
    why: str

    @cached_property
    def symbols(self) -> set[str]:
        return symbols(self.left) | symbols(self.right)

    def holds(self, known: dict[str, int]) -> bool:
        left, right = evaluate(self.left, known), evaluate(self.right, known)
        return bool(_RELATIONS[self.relation](left, right))

    def check(self, known: dict[str, int]) -> None:
        if not self.holds(known):
            left, right = evaluate(self.left, known), evaluate(self.right, known)
            raise GraphqError(f"{self.why} (needs {self}, but these are {left} and {right}).")

    def could_hold(self) -> bool:
        """False only where it fails for every input."""
        difference = self.left - self.right
        return isinstance(difference, Size) or _RELATIONS[self.relation](difference, 0)

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def _terms(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


# A model works out the same few sizes at layer after layer.
@functools.lru_cache(4096)
def _sum(a: Size, b: Dim) -> Dim:
    return _polynomial([*a.terms.items(), *_terms(b).items()])


@functools.lru_cache(4096)
def _product(a: Size, b: Dim) -> Dim:
    return _polynomial(
        (tuple(sorted(left + right)), x * y)
        for left, x in a.terms.items()
        for right, y in _terms(b).items()
    )


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for atoms, factor in terms:
        sums[atoms] = sums.get(atoms, 0) + factor
    sums = {atoms: factor for atoms, factor in sums.items() if factor}
    return Size(sums) if any(sums) else sums.get((), 0)


def _term_text(atoms: Monomial, factor: int) -> str:
    if not atoms:
        return str(factor)
    return {1: "", -1: "-"}.get(factor, f"{factor}*") + "*".join(atom.text for atom in atoms)


@functools.lru_cache(4096)
def _floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Size):
        quotient = _exact_quotient(a, b)
        return _division(a, b) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return _floordiv(-a, -b)
    whole = _polynomial((atoms, factor // b) for atoms, factor in a.terms.items())
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(factor for atoms, factor in rest.terms.items() if atoms))
    rest = _polynomial((atoms, factor // common) for atoms, factor in rest.terms.items())
    b //= common
    # (x // c + y) // b is (x + c * y) // (b * c): a stack of strided layers stays one division.
    for atoms, factor in _terms(rest).items():
        if factor == 1 and len(atoms) == 1 and atoms[0].function == "floordiv":
            x, c = atoms[0].operands
            if isinstance(c, int):
                return whole + _floordiv(x + c * (rest - Size({atoms: 1})), b * c)
    return whole + _division(rest, b)


def _division(a: Dim, b: Dim) -> Size:
    top, bottom = (x if isinstance(x, int) or symbol_name(x) else f"({x})" for x in (a, b))
    return Size({(Atom(f"({top}//{bottom})", "floordiv", (a, b)),): 1})


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    """Polynomial long division, or None if it leaves a remainder."""

    def leading(size: Dim) -> tuple[Monomial, int]:
        return max(_terms(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    divisor_atoms, divisor = leading(b)
    quotient: Dim = 0
    while a != 0:
        atoms, factor = leading(a)
        if factor % divisor or Counter(divisor_atoms) - Counter(atoms):
            return None
        left = tuple(sorted((Counter(atoms) - Counter(divisor_atoms)).elements()))
        term = _polynomial([(left, factor // divisor)])
        quotient, a = quotient + term, a - term * b
    return quotient
