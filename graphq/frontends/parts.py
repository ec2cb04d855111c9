"""Choosing the largest traceable submodules of a model that cannot be traced as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from graphq.errors import Untraceable

_Part = TypeVar("_Part")
_NAMED_IN_REASON = 8


def largest(
    paths: Sequence[str],
    weighted: Collection[str],
    trace: Callable[[str], _Part | None],
    can_stand_in: Callable[[Mapping[str, _Part]], bool],
    error: Untraceable,
) -> tuple[dict[str, _Part], tuple[str, ...], str]:
    """The parts, the ``weighted`` layers that are in none, and what to tell the user.

    ``paths`` has each parent before its children. The rest of a model may reach into a part, for
    a weight or a stored activation, which ``can_stand_in`` finds out.
    """
    trace = functools.cache(trace)

    def search(accepts: Callable[[Mapping[str, _Part]], bool]) -> dict[str, _Part]:
        found: dict[str, _Part] = {}
        for path in filter(None, paths):
            open_ = any(_within(name, [path]) for name in weighted) and not _within(path, found)
            if open_ and (part := trace(path)) is not None and accepts({path: part}):
                found[path] = part
        return found

    parts = search(lambda part: True)
    if parts and not can_stand_in(parts):
        parts = search(can_stand_in)
    if not parts:
        raise error
    left = tuple(path for path in weighted if not _within(path, parts))
    reason = f"{error} These submodules were quantized one by one: {_listed(list(parts))}."
    return parts, left, reason + (f" These stay in float: {_listed(left)}." if left else "")


def _within(path: str, roots: Collection[str]) -> bool:
    return any(path == root or path.startswith(f"{root}.") for root in roots)


def _listed(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_IN_REASON
    names = ", ".join(path or "the root" for path in paths[:_NAMED_IN_REASON])
    return f"{names} and {more} more" if more > 0 else names
