"""The process's one pool of worker threads."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable

import numpy as np

from graphq.errors import GraphqError
from graphq.lowering.runtime.arena import require_headroom
from graphq.lowering.runtime.cores import allowed_cpus, run_on, usable_cores
from graphq.lowering.runtime.scheduler import POOL_WORDS, YIELD_ADDRESS, Pool, Scheduler

MOST_THREADS = 1024
_RETRY_SECONDS = 1.0
_THREAD_BYTES = 32 << 20
_CORES, _CALLERS = Pool.CORES, Pool.CALLERS  # quicker to look up than an enum's members


def started(work: Callable[[], None], name: str) -> threading.Thread | None:
    """A daemon thread, or None if the system has no more to give."""
    try:
        require_headroom(_THREAD_BYTES)  # start waits forever for one that dies on its way up
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
    except (RuntimeError, MemoryError):
        return None
    return thread


class Workers:
    """Threads that spin for a moment after a call, then sleep until the next.

    Generated code settles which call has them, so that no interrupt can come between taking and
    leaving them.
    """

    def __init__(self) -> None:
        self._shared = np.zeros(POOL_WORDS, np.int64)
        self.address, self._words = self._shared.ctypes.data, self._shared.data
        self._threads: list[threading.Thread] = []
        self._alarms: list[queue.SimpleQueue[None]] = []
        self._starting = threading.RLock()  # a signal handler may call a model too
        self._retry_at = 0.0
        self._stopped = False

    def wake(self, count: int, cores: int, scheduler: Scheduler) -> None:
        """Get ``count`` of them going, or as many as can start and have one of the ``cores``."""
        self._words[_CORES] = cores
        count = max(min(count, cores - 1 - self._words[_CALLERS]), 0)
        if len(self._threads) < count and time.monotonic() >= self._retry_at:
            self._start(count, scheduler)
        # A worker that is still awake gets one too, as it may be on its way to sleep.
        for alarm in self._alarms[:count]:
            if alarm.empty():
                alarm.put(None)

    def stop(self) -> None:
        self._stopped = True
        for alarm in self._alarms:
            alarm.put(None)
        for thread in self._threads:
            thread.join()

    def _start(self, count: int, scheduler: Scheduler) -> None:
        cpus = allowed_cpus()
        with self._starting:
            while len(self._threads) < count:
                if (thread := started(lambda: self._serve(cpus, scheduler), "graphq")) is None:
                    self._retry_at = time.monotonic() + _RETRY_SECONDS
                    return
                self._threads.append(thread)

    def _serve(self, cpus: set[int], scheduler: Scheduler) -> None:
        run_on(cpus)
        # Two workers of one number would share scratch memory. Here no interrupt can confuse it.
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._alarms.append(alarm)
        number = self._alarms.index(alarm) + 1
        while not self._stopped:
            scheduler.serve(self.address, number, YIELD_ADDRESS)
            alarm.get()


class ThreadPool:
    def __init__(self) -> None:
        self.wanted: int | None = None
        self.reset()

    def reset(self) -> None:
        """Start with no workers, as the child of a fork must."""
        usable_cores.cache_clear()
        self.workers = Workers()

    @property
    def size(self) -> int:
        return self.wanted or usable_cores()

    def stop(self) -> None:
        stopping, self.workers = self.workers, Workers()
        stopping.stop()


POOL = ThreadPool()
os.register_at_fork(after_in_child=POOL.reset)


def set_num_threads(count: int) -> None:
    """Run every model on at most ``count`` threads.

    The default is the number of CPUs that the process's affinity and quota allow.
    """
    if not isinstance(count, int | np.integer) or not 1 <= count <= MOST_THREADS:
        raise GraphqError(
            f"set_num_threads got {count!r}; give a whole number from 1 to {MOST_THREADS}."
        )
    before, POOL.wanted = POOL.size, int(count)
    if count < before:
        POOL.stop()
