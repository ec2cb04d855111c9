"""Values that are found when first asked for, safely across ``fork``."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from graphq.forking import NO_FORK

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """As in Python 3.12. That of 3.11 computes under a lock, which a forked child finds taken."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        kept: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return kept


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A package's ``__getattr__``: each name is imported from its module, or is that module."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with NO_FORK:  # or the child would wait for an import that no thread of its own is making
            module = importlib.import_module(modules[name], package)
        value = getattr(module, name, module)
        setattr(sys.modules[package], name, value)
        return value

    return find
