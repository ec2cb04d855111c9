"""The table from ONNX's ops to graphq's.

A converter takes an op's inputs by position, with None for one that is left out, and its
attributes as keywords, with ONNX's defaults. So an attribute that it does not name makes a host op,
as does any error. It returns the first result or a tuple of the first few, with a list for a
sequence and None for one that it lacks. The keyword ``use`` gets what else is known.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from graphq.frontends.converting.claims import KERNEL_DTYPES, require
from graphq.frontends.converting.free_sizes import stretched
from graphq.frontends.onnx.converters.sizes import Facts
from graphq.ir import Node, Op

LATEST_OPSET = 29
"""An op that has changed since is a host op."""

Operand: TypeAlias = "Node | list[Node] | None"
_Function = TypeVar("_Function", bound=Callable[..., "Operand | tuple[Operand, ...]"])


class Use(NamedTuple):
    """``is_cast`` says that the first of the node's ``results`` is only ever cast to float32."""

    opset: int
    results: int
    is_cast: bool
    facts: Facts


@dataclass(frozen=True)
class Converter:
    """One that ``takes_held`` is given sequences, and 4-bit constants as bytes."""

    function: Callable[..., Operand | tuple[Operand, ...]]
    means: tuple[Op, ...]
    takes_use: bool
    broadcasts: bool
    takes_held: bool
    dtypes: frozenset[str]

    def __call__(
        self, operands: Sequence[Operand], attrs: Mapping[str, Any], use: Use
    ) -> tuple[Operand, ...]:
        given: list[Any] = list(operands)
        while given and given[-1] is None:
            given.pop()
        if self.broadcasts:
            given = stretched(given, use.facts.example)
        result = self.function(*given, **attrs, **({"use": use} if self.takes_use else {}))
        results = result if isinstance(result, tuple) else (result,)
        for each in (*given, *results):
            tensors = each if isinstance(each, list) else [each] if each else []
            require(all(x.dtype.name in self.dtypes for x in tensors))
        return results


CONVERTERS: dict[str, Converter] = {}
"""By the op's name, after its domain and a dot if that is not ONNX's own."""


def converts(
    names: str, *means: Op, broadcasts: bool = False, takes_held: bool = False, dtypes: str = ""
) -> Callable[[_Function], _Function]:
    """Register a converter for the ops in ``names``, which are spellings of ``means``.

    It takes the ``dtypes`` that kernels do, and any others named here.
    """

    def register(function: _Function) -> _Function:
        takes_use = "use" in inspect.signature(function).parameters
        allowed = frozenset({*KERNEL_DTYPES, *dtypes.split()})
        converter = Converter(function, means, takes_use, broadcasts, takes_held, allowed)
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return function

    return register


def axis_in(axis: int, rank: int) -> int:
    require(-rank <= axis < rank)
    return axis % rank
