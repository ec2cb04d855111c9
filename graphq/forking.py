"""Locks that the child of a fork never finds taken."""

from __future__ import annotations

# The hooks that are registered last run first. Whoever holds one of these locks may go on to log,
# so logging's own hook must be the older.
import logging  # noqa: F401
import os
from threading import RLock


def awaited_by_fork(lock: RLock) -> RLock:
    """``lock``, which ``fork`` now waits for: what it guards is whole in the child."""
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
