"""The words that rules are written in: ``op``, ``value``, ``const``, ``scalar`` and ``host``."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, overload

from graphq.errors import GraphqError
from graphq.ir import FLOAT, OPS, Node, Op, TensorType, ancestors, ops
from graphq.ir.node import Operand
from graphq.rewrite.pattern import (
    ANY_OP,
    IS_CONSTANT,
    IS_SCALAR,
    Condition,
    Pattern,
    PatternLike,
    array_of,
    attribute,
    call,
    number_of,
)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = sorted(known)
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"There are: {', '.join(known)}." if known else "There are none."


@dataclass(frozen=True)
class OpWord:
    """An op. Called on patterns it is a pattern; called on nodes it builds a node."""

    definition: Op

    @overload
    def __call__(self, *operands: Operand, **attrs: Any) -> Node: ...

    @overload
    def __call__(self, *operands: PatternLike | EllipsisType, **attrs: Any) -> Pattern: ...

    def __call__(self, *operands: Any, **attrs: Any) -> Node | Pattern:
        if not any(x is ... or isinstance(x, Pattern) for x in operands):
            return self.definition(*operands, **attrs)
        self._check_pattern(operands, attrs)
        return call(self.definition.name, operands, attrs)

    def _check_pattern(self, operands: tuple[Any, ...], attrs: dict[str, Any]) -> None:
        """A pattern that could never match is a mistake: say so where it is written."""
        name, signature = self.definition.name, self.definition.signature
        try:
            if operands[-1] is ...:
                signature.bind_partial(*operands[:-1], **attrs)
            else:
                keywords = [p for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
                signature.bind(*operands, **{p.name: None for p in keywords} | attrs)
        except TypeError as error:
            advice = "Give every operand, or end them with `...`."
            if "keyword" in str(error):
                advice = "Its attributes are the names after the `*`."
            raise GraphqError(
                f"This pattern does not fit op.{name}{signature}: {error}. {advice}"
            ) from None


@dataclass(frozen=True)
class UserOp(OpWord):
    """An op that ``elementwise`` made of ``expression``."""

    expression: Callable[..., Any]

    def spelled_out(self, *operands: PatternLike, **attrs: Any) -> Pattern:
        """The pattern for the ops that it is written in."""
        pattern: Pattern = self.expression(*operands, **attrs)
        return pattern


class _Ops:
    """``op.conv``, ``op.relu`` and every other op."""

    def __getattr__(self, name: str) -> OpWord:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPS:
            raise GraphqError(
                f"graphq has no op {name!r}. {suggestion(name, OPS)} To match an op that graphq "
                'lacks, write host("its name", ...).'
            )
        return OpWord(OPS[name])

    def __dir__(self) -> list[str]:
        return [ANY_OP, *OPS]

    def any(self, *operands: PatternLike | EllipsisType) -> Pattern:
        """The pattern for any op on these operands."""
        return call(ANY_OP, operands)


class _Holes:
    """Each attribute is a hole of that name. One named ``_`` is not captured."""

    def __init__(self, hole: Pattern) -> None:
        self._hole = hole

    def __getattr__(self, name: str) -> Pattern:
        if name.startswith("_") and name != "_":
            raise AttributeError(name)
        return replace(self._hole, name=None if name == "_" else name, label=name)


op = _Ops()
value = _Holes(Pattern())
const = _Holes(Pattern(read=array_of, conditions=(IS_CONSTANT,)))
scalar = _Holes(Pattern(read=number_of, conditions=(IS_SCALAR,)))


def host(
    name: str, /, *operands: PatternLike | EllipsisType, result: int = 0, **attrs: Any
) -> Pattern:
    """One result of an op that graphq lacks, by the name that the report gives it.

    ``operands`` are its tensors, and ``attrs`` conditions on its other arguments.
    """
    wanted = name.replace("::", ".")

    def is_named(node: Node) -> bool:
        actual: str = node.attrs["call"].name.replace("::", ".")
        return wanted in (actual, actual.rpartition(".")[0])

    conditions = [Condition(f"be the host op {name}", is_named)]
    conditions += [attribute(key, x, lambda n: n.attrs["call"].attrs) for key, x in attrs.items()]
    pattern = replace(call("host", operands), conditions=tuple(conditions), label=name)
    return call("item", (pattern,), {"index": result})


def host_attrs(result: Node) -> dict[str, Any]:
    """The arguments, other than tensors, of the host op that a ``host`` pattern captured."""
    return dict(result.inputs[0].attrs["call"].attrs)


def elementwise(expression: Callable[..., Node]) -> UserOp:
    """Define an op from one expression in elementwise ops.

    Positional parameters are its operands, which broadcast; keyword-only ones are its attributes.
    """
    name = expression.__name__
    if name in OPS or name == ANY_OP:
        raise GraphqError(f"graphq already has an op {name!r}; give yours another name.")

    @functools.wraps(expression)
    def expand(*operands: Node, **attrs: Any) -> Node:
        return _expansion(expression, operands, attrs)

    plain = ops.expression_op(expression)

    def infer(needs: Any, *types: TensorType, **attrs: Any) -> TensorType:
        result = plain.infer(needs, *types, **attrs)
        plain_attrs = all(isinstance(attr, Hashable) for attr in attrs.values())
        needs.that(plain_attrs, "an attribute cannot be an array; make it an operand")
        holes = [ops.input_(name=f"x{i}", type=x) for i, x in enumerate(types)]
        actual = expand(*holes, **attrs).type
        needs.that(actual == result, f"its expression gives {actual} where {result} is due")
        return result

    defined = replace(plain, infer=infer, expand=expand)
    parameters = inspect.signature(expression).parameters.values()
    if all(p.default is not p.empty for p in parameters if p.kind is p.KEYWORD_ONLY):
        hole = ops.input_(name="x", type=TensorType(FLOAT, (2,)))
        defined(*(hole for p in parameters if p.kind is not p.KEYWORD_ONLY))
    return UserOp(defined, expression)


def _expansion(
    expression: Callable[..., Node], operands: tuple[Node, ...], attrs: dict[str, Any]
) -> Node:
    advice = "Write it with + - * / ** and elementwise ops such as op.sin and op.where."
    try:
        result = expression(*operands, **attrs)
    except (TypeError, AttributeError) as error:
        raise GraphqError(f"The op {expression.__name__!r} failed ({error}). {advice}") from error
    if not isinstance(result, Node):
        raise GraphqError(f"The op {expression.__name__!r} returns {result!r}. {advice}")
    for node in ancestors([result], stop=operands):
        if not (node.op.elementwise or node.is_const):
            raise GraphqError(f"The op {expression.__name__!r} uses {node.op.name}. {advice}")
    return result
