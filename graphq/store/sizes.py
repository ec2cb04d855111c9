"""Run-time sizes as a table in which an entry refers only to those before it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Dim, Size, symbol
from graphq.ir.size import Arithmetic, _division, in_doubles, product, smaller
from graphq.store import limits
from graphq.store.limits import at_most, require


class SizeWriter:
    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._references: dict[str, Any] = {}

    def write(self, size: Dim) -> Any:
        if not isinstance(size, Size):
            return int(size)
        return Arithmetic(
            symbol=lambda name: self._add("symbol", name),
            function=lambda atom, operands: self._add(atom.function, *operands),
            polynomial=lambda terms: self._add("sum", *terms),
        ).value(size, self._references)

    def _add(self, *entry: Any) -> dict[str, int]:
        self.entries.append(list(entry))
        return {"size": len(self.entries) - 1}


class SizeReader:
    """Sizes are polynomials, so a few lines can ask for more arithmetic than would ever end.

    Every product is therefore estimated, and charged to one budget, before it is taken.
    """

    def __init__(self, entries: Iterable[Any]) -> None:
        self._sizes: list[Dim] = []
        self._depths: dict[str, int] = {}
        self._work = 0
        for entry in entries:
            size = self._entry(entry)
            self.admit([size])
            self._sizes.append(size)

    def read(self, data: Any) -> Dim:
        match data:
            case int() if not isinstance(data, bool) and abs(data) < 2**63:
                return data
            case {"size": int(index)} if 0 <= index < len(self._sizes):
                return self._sizes[index]
        raise GraphqError(f"{str(data)[:40]} is not a size.")

    def admit(self, factors: Iterable[Dim]) -> None:
        """Refuse sizes whose product would be too large an expression."""
        sizes = [size for size in factors if isinstance(size, Size)]
        terms = math.prod(len(size.terms) for size in sizes)
        at_most(terms, limits.SIZE_TERMS, "The number of terms in a run-time size")
        for size in sizes:
            at_most(len(size.text), limits.SIZE_CHARACTERS, "The length of a run-time size")
            at_most(self._depth(size), limits.NESTING, "The nesting of a run-time size")
        self._work += terms * sum(len(size.text) + 10 for size in sizes)
        at_most(self._work, limits.SIZE_WORK, "The work of the graph's size arithmetic")

    def _depth(self, size: Dim) -> int:
        if not isinstance(size, Size):
            return 0
        if size.text not in self._depths:
            inner = (x for atoms in size.terms for atom in atoms for x in atom.operands)
            self._depths[size.text] = 1 + max(map(self._depth, inner), default=0)
        return self._depths[size.text]

    def _product(self, data: Any) -> Dim:
        require(isinstance(data, list), "A term of a run-time size must be a list")
        at_most(len(data), limits.NESTING, "The number of factors in a run-time size")
        factors = [self.read(factor) for factor in data]
        self.admit(factors)
        return product(factors)

    def _entry(self, entry: Any) -> Dim:
        match entry:
            case ["symbol", str(name)]:
                return symbol(name)
            case ["min", a, b]:
                return smaller(self.read(a), self.read(b))
            case ["floordiv", a, b]:
                top, bottom = self.read(a), self.read(b)
                require(bottom != 0, "A run-time size divides by zero")
                # A saved quotient is known not to simplify, and long division has no bound.
                return _division(top, bottom) if isinstance(bottom, Size) else top // bottom
            case ["sum", *terms]:
                total: Dim = 0
                for term in terms:
                    total += self._product(term)
                    self.admit([total])
                return total
            case [str(formula), *operands] if formula.startswith("n "):
                at_most(len(operands), limits.NESTING, "The number of operands in a run-time size")
                return in_doubles(formula, [self.read(operand) for operand in operands])
        raise GraphqError(f"{str(entry)[:40]} is not a run-time size.")
