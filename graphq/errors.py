"""The one exception that graphq raises on purpose."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_NO_MEMORY = re.compile("[Cc]an(no|')t allocate memory|bad_alloc")
"""The words of the system, of torch and of C++. Paddle raises ``MemoryError``."""


class GraphqError(Exception):
    """Something graphq was given cannot be used. The message names the cause and the fix."""


class Untraceable(GraphqError):
    """The model runs, but not as one graph. Its parts may."""


def explains_no_memory(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes running out of memory in ``function`` a ``GraphqError``."""

    @functools.wraps(function)
    def explaining(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        except (MemoryError, RuntimeError, OSError) as error:
            if not isinstance(error, MemoryError) and not _NO_MEMORY.search(str(error)):
                raise
            raise GraphqError(
                "There is not enough memory; use a smaller batch or input, or give the process "
                "more memory."
            ) from error

    return explaining
