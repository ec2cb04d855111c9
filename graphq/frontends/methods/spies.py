"""What takes the place of an argument, to see whether the model looks at it."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from graphq.frontends.framework import Framework
from graphq.frontends.methods.absent import USES
from graphq.signature import children_of

_MORE_USES = ("getattribute", "eq", "ne", "hash", "len", "str", "repr", "format", "fspath")


class Spy:
    """While it is armed, any use of it but a test of identity fails, and is counted."""

    uses = 0


class _Armed(Spy):
    pass


def _looked(spy: Spy, *args: Any, **kwargs: Any) -> NoReturn:
    spy.uses = object.__getattribute__(spy, "uses") + 1
    raise TypeError("this argument is not to be used")


for _name in (*USES, *_MORE_USES):
    setattr(_Armed, f"__{_name}__", _looked)


@contextlib.contextmanager
def armed(spies: Sequence[Spy]) -> Iterator[None]:
    for spy in spies:
        spy.__class__ = _Armed
    try:
        yield
    finally:
        for spy in spies:
            spy.__class__ = Spy


def can_be_spied(framework: Framework, value: Any) -> bool:
    """Code may tell a flag, a dtype or a function by ``is``, which no spy can notice."""
    if children_of(value) is not None or type(value) in (int, float):
        return True
    if isinstance(value, str | bytes):
        return not isinstance(value, enum.Enum)
    return not callable(value) and not framework.is_plain(value)
