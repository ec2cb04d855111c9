"""A region's kernels, run in one native call."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import INT64, Array
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE
from graphq.ir.ops.sampling import BAD_REGION
from graphq.ir.ops.segments import BOUNDS_OUT_OF_RANGE
from graphq.lowering.runtime import arena, lending
from graphq.lowering.runtime.code import LoadedCode
from graphq.lowering.runtime.executable import NativeStage
from graphq.lowering.runtime.scheduler import (
    CLOCK_ADDRESS,
    STEP_WORDS,
    YIELD_ADDRESS,
    Call,
    Fault,
    Schedule,
    Scheduler,
)
from graphq.lowering.runtime.schedules import RegionSchedule, region_schedule
from graphq.lowering.runtime.threads import POOL

_FIRST_EXTERNAL = len(Call)
# These are quicker to look up than an enum's members.
_ARENA, _SCHEDULE, _POOL, _PAUSED = Call.ARENA, Call.SCHEDULE, Call.POOL, Call.PAUSED
_FAULTS = {
    Fault.INDEX: INDEX_OUT_OF_RANGE,
    Fault.BOUNDS: BOUNDS_OUT_OF_RANGE,
    Fault.REGION: BAD_REGION,
    Fault.NAN: (
        "A NaN or an infinity reached a quantized layer, and int8 cannot carry either; remove them "
        "from the input, or check that the float model gives finite numbers for it."
    ),
}


class _Workspace:
    """The table of one call. A region keeps as many as it has had callers at once."""

    def __init__(self, externals: int) -> None:
        self.words = np.zeros(len(Call) + externals, INT64)
        self.table, self.address = self.words.data, self.words.ctypes.data
        self.table[Call.YIELD] = YIELD_ADDRESS
        self.table[Call.CLOCK] = CLOCK_ADDRESS
        self._borrowed: lending.Block | None = None

    def reserve(self, size: int) -> None:
        self._borrowed = lending.borrow(size)
        self.table[_ARENA] = self._borrowed.address

    def release(self, used: int) -> None:
        block, self._borrowed = self._borrowed, None
        if block:
            lending.give_back(block, used)


class NativeRegion:
    def __init__(self, stage: NativeStage, kernels: LoadedCode, scheduler: Scheduler) -> None:
        self.reads, self.writes, self._axes = stage.reads, stage.writes, stage.axes
        self._stage, self._kernels, self._scheduler = stage, kernels, scheduler
        self._idle: list[_Workspace] = []
        self._run = scheduler.run

    def schedule(self, known: dict[str, int], threads: int) -> RegionSchedule:
        return region_schedule(self._stage, self._kernels.addresses, known, threads)

    def run(
        self, schedule: RegionSchedule, arrays: Sequence[Array], seconds: Array | None = None
    ) -> list[Array]:
        """``arrays`` are contiguous and suit ``schedule``. Each step adds to its ``seconds``."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(len(self.reads) + len(self.writes))
        try:
            space.reserve(schedule.arena_bytes)
            outputs = [arena.new_array(shape, dtype) for shape, dtype in schedule.outputs]
            table = space.table
            for word, array in enumerate((*arrays, *outputs), _FIRST_EXTERNAL):
                table[word] = arena.address(array)
            if seconds is None:
                faults = self._finish(space, schedule.address, schedule.threads)
            else:
                faults = self._timed(schedule, space, seconds)
        finally:  # an exception's traceback may be kept for long, and must not keep the arena
            space.release(schedule.arena_bytes)
        self._idle.append(space)
        if faults:
            raise GraphqError(next(text for fault, text in _FAULTS.items() if faults & fault))
        return outputs if self._axes is None else list(map(np.transpose, outputs, self._axes))

    def _finish(self, space: _Workspace, schedule: int, threads: int) -> int:
        """Runs the schedule at that address to its end, and gives the faults."""
        table = space.table
        table[_SCHEDULE], table[_POOL] = schedule, 0
        while True:
            if threads > 1:
                workers = POOL.workers
                workers.wake(threads - 1, POOL.size, self._scheduler)
                table[_POOL] = workers.address
            faults = self._run(space.address)
            if not table[_PAUSED]:
                return faults

    def _timed(self, schedule: RegionSchedule, space: _Workspace, seconds: Array) -> int:
        head, steps = schedule.table[1 : Schedule.KERNEL], schedule.table[Schedule.KERNEL :]
        singles = [np.concatenate([[1], head, step]) for step in steps.reshape(-1, STEP_WORDS)]
        # Waking is no kernel's time.
        POOL.workers.wake(schedule.threads - 1, POOL.size, self._scheduler)
        faults = 0
        for step, address in enumerate([single.ctypes.data for single in singles]):
            start = time.perf_counter()
            faults |= self._finish(space, address, schedule.threads)
            seconds[step] += time.perf_counter() - start
        return faults
