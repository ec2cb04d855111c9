"""Locks that the child of a fork never finds taken."""

from __future__ import annotations

# The hooks that are registered last run first. Whoever holds one of these locks may go on to use
# these two modules, so their own hooks must be the older.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import weakref
from contextlib import ExitStack
from threading import RLock

_INNERMOST: weakref.WeakSet[RLock] = weakref.WeakSet()
_HELD = ExitStack()


def awaited_by_fork(lock: RLock) -> RLock:
    """``lock``, which ``fork`` now waits for: what it guards is whole in the child.

    Its holder may take only the locks that were given here before it.
    """

    def release() -> None:
        if lock._is_owned():  # type: ignore[attr-defined]  # not if the fork began before this call
            lock.release()

    os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


def innermost_lock() -> RLock:
    """One that ``fork`` waits for as long as it lives, and whose holder takes no other."""
    with NO_FORK:
        _INNERMOST.add(lock := RLock())
    return lock


def _hold_innermost() -> None:
    for lock in list(_INNERMOST):
        _HELD.enter_context(lock)


os.register_at_fork(before=_hold_innermost, after_in_parent=_HELD.close, after_in_child=_HELD.close)

NO_FORK = awaited_by_fork(RLock())
"""For work that takes locks out of graphq's reach, such as importing a framework."""
