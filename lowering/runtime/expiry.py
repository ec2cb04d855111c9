"""Letting go of large memory that is kept only to save the next call some time."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Hashable

from graphq.lowering.runtime.threads import started

LARGE = 32 << 20
"""In bytes. Less than this is not worth faulting in again."""

_IDLE_SECONDS = 2.0
_FEWEST_CALLS, _MOST_CALLS = 16, 1024


class Expiry:
    """Drops what a run of calls has not renewed, and everything once nothing is being renewed.

    The run doubles each time that something is dropped, so that a large call which keeps coming
    back between many small ones soon keeps its memory.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[int, Callable[[], object]]] = {}
        self._calls, self._patience = 0, _FEWEST_CALLS
        self.reset()

    def reset(self) -> None:
        """Start with no thread and nothing kept, as the child of a fork must."""
        self._renewals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._watcher: threading.Thread | None = None
        self.drop_all()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def renew(self, key: Hashable, drop: Callable[[], object]) -> None:
        self._kept[key] = self._calls, drop
        self._watcher = self._watcher or started(self._watch, "graphq-memory")
        if self._renewals.empty():
            self._renewals.put(None)

    def count_call(self) -> None:
        if self._kept:
            self._calls += 1
            if self._drop_older(self._calls - self._patience):
                self._patience = min(2 * self._patience, _MOST_CALLS)

    def _drop_older(self, call: int) -> bool:
        old = [(key, drop) for key, (last, drop) in self._kept.copy().items() if last < call]
        for key, drop in old:
            self._kept.pop(key, None)
            drop()
        return bool(old)

    def drop_all(self) -> None:
        self._patience = _FEWEST_CALLS
        self._drop_older(self._calls + 1)

    def _watch(self) -> None:
        while True:
            busy = self._kept or self._patience > _FEWEST_CALLS
            try:
                self._renewals.get(timeout=_IDLE_SECONDS if busy else None)
            except queue.Empty:
                self.drop_all()


EXPIRY = Expiry()
os.register_at_fork(after_in_child=EXPIRY.reset)
