"""The process's one pool of worker threads."""

from __future__ import annotations

import atexit
import functools
import math
import os
import queue
import threading
from pathlib import Path

import numpy as np

from graphq.errors import GraphqError
from graphq.lowering.runtime.scheduler import LINE, Scheduler, scheduler

MOST_THREADS = 1024

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


@functools.cache
def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that the process's affinity, and its container's quota, allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for names in _QUOTA_FILES:
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


class ThreadPool:
    """Workers spin for a moment after a call, then sleep until the next.

    One call has the pool at a time. Another that comes meanwhile runs on its own thread alone.
    """

    def __init__(self) -> None:
        self.wanted: int | None = None
        self.reset()

    def reset(self) -> None:
        """Start with no workers, as the child of a fork must."""
        usable_cores.cache_clear()
        self.lock = threading.Lock()
        self._shared = np.zeros(3 * LINE, np.int64)
        self._address = self._shared.ctypes.data
        self._workers: list[threading.Thread] = []
        self._alarms: list[queue.SimpleQueue[bool]] = []

    @property
    def size(self) -> int:
        return self.wanted or usable_cores()

    def wake(self, threads: int) -> int:
        """Get ``threads - 1`` workers going, and give the pool's address. Hold ``lock`` first."""
        while len(self._workers) < threads - 1:
            self._alarms.append(queue.SimpleQueue())
            job = (scheduler(), len(self._alarms), self._alarms[-1])
            worker = threading.Thread(target=self._serve, args=job, name="graphq", daemon=True)
            worker.start()
            self._workers.append(worker)
        # A worker that is still awake gets one too, as it may be on its way to sleep.
        for alarm in self._alarms[: threads - 1]:
            if alarm.empty():
                alarm.put(True)
        return self._address

    def _serve(self, native: Scheduler, number: int, alarm: queue.SimpleQueue[bool]) -> None:
        awake = True
        while awake:
            native.serve(self._address, number, native.yield_address)
            awake = alarm.get()

    def stop(self) -> None:
        """No worker may still be in generated code when the interpreter frees it."""
        with self.lock:
            for alarm in self._alarms:
                alarm.put(False)
            for worker in self._workers:
                worker.join()
            self._workers, self._alarms = [], []


POOL = ThreadPool()
os.register_at_fork(after_in_child=POOL.reset)
atexit.register(POOL.stop)


def set_num_threads(count: int) -> None:
    """Run every model on at most ``count`` threads.

    The default is the number of CPUs that the process's affinity and quota allow.
    """
    if not isinstance(count, int | np.integer) or not 1 <= count <= MOST_THREADS:
        raise GraphqError(
            f"set_num_threads got {count!r}; give a whole number from 1 to {MOST_THREADS}."
        )
    if count < POOL.size:
        POOL.stop()
    POOL.wanted = int(count)
