"""The native loop that runs a schedule, and the tables that it reads. See ``jit/scheduler.py``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, IntFlag, auto

from graphq.lowering.runtime.code import LoadedCode, MachineCode, libc_address

LINE = 16
"""64-bit words between two counters, so that cores do not fight over a pair of cache lines."""

YIELD_ADDRESS, CLOCK_ADDRESS = libc_address("sched_yield"), libc_address("clock_gettime")


class Schedule(IntEnum):
    """The words of a schedule's table. The last three are a step, repeated for each."""

    STEPS = 0
    THREADS = auto()
    COUNTERS = auto()
    SCRATCH = auto()
    SCRATCH_BYTES = auto()
    KERNEL = auto()
    ARGUMENTS = auto()
    TASKS = auto()


STEP_WORDS = len(Schedule) - Schedule.KERNEL


class Call(IntEnum):
    """The words of one call's table. The address of each input and output follows the last."""

    NOWHERE = 0
    ARENA = auto()
    SCHEDULE = auto()
    POOL = auto()
    FAULTS = auto()
    YIELD = auto()
    CLOCK = auto()
    PAUSED = auto()


class Pool(IntEnum):
    """The words that a pool's threads share. ``ENDED`` counts the ``CALLERS`` that have left."""

    CALL = 0
    ROUND = auto()
    CORES = auto()
    CALLERS = auto()
    ENDED = auto()
    BUSY = LINE
    TAKEN = 2 * LINE


POOL_WORDS = 3 * LINE


class Fault(IntFlag):
    """What a kernel can find wrong with its data."""

    NAN = 1
    INDEX = 2
    BOUNDS = 4
    REGION = 8


@dataclass(frozen=True)
class Scheduler:
    """ctypes releases the GIL around ``run`` and ``serve``."""

    run: Callable[[int], int]
    serve: Callable[[int, int, int], int]


@functools.cache
def loaded_scheduler(code: MachineCode) -> Scheduler:
    loaded = LoadedCode(code)
    return Scheduler(loaded.function(0, 1), loaded.function(1, 3))
