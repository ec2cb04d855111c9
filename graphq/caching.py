"""A cached property that is safe across ``fork``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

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
