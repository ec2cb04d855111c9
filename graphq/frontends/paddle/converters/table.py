"""The table from Paddle's ops to graphq's.

A converter takes an op's operands by position (a node, a list of nodes, or None) and the
attributes that it names as keywords. It returns the op's first result, or a tuple of the first few.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphq.ir import Node, Op

Operand: TypeAlias = "Node | list[Node] | None"
Results: TypeAlias = "Node | list[Node] | tuple[Node | list[Node], ...]"
_Function = TypeVar("_Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Results]
    keywords: frozenset[str]
    means: tuple[Op, ...]

    def __call__(self, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> Results:
        names = {keyword: keyword.removesuffix("_") for keyword in self.keywords}  # `lambda_`
        return self.function(*operands, **{k: attrs[n] for k, n in names.items() if n in attrs})


CONVERTERS: dict[str, Converter] = {}
"""By Paddle's name for the op, without its dialect or the underscore of an in-place form."""


def converts(names: str, *means: Op) -> Callable[[_Function], _Function]:
    """Register a converter for the ops in ``names``, which are spellings of ``means``."""

    def register(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        CONVERTERS.update(dict.fromkeys(names.split(), Converter(function, keywords, means)))
        return function

    return register
