"""Running an ``Executable``: its regions, and between them the ops that have no kernel."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from graphq.ir import Array, reference
from graphq.ir.binding import admit, check_decided
from graphq.lowering.runtime import lending
from graphq.lowering.runtime.code import LoadedCode
from graphq.lowering.runtime.executable import Executable, HostStage, NativeStage
from graphq.lowering.runtime.expiry import EXPIRY, LARGE
from graphq.lowering.runtime.region import NativeRegion
from graphq.lowering.runtime.scheduler import loaded_scheduler
from graphq.lowering.runtime.schedules import RegionSchedule
from graphq.lowering.runtime.threads import POOL

_MOST_SCHEDULES, _MOST_SCHEDULE_BYTES = 128, 64 << 20


class Executor:
    """Takes one array for each input. Any number of threads may call it at once."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        kernels, scheduler = LoadedCode(executable.kernels), loaded_scheduler(executable.scheduler)
        self._stages = [
            NativeRegion(stage, kernels, scheduler) if isinstance(stage, NativeStage) else stage
            for stage in executable.stages
        ]
        self._dead_after = _last_uses(executable)
        self._inputs: dict[Hashable, dict[str, int]] = {}
        self._schedules: dict[Hashable, RegionSchedule] = {}
        weakref.finalize(self, lending.drop_idle).atexit = False

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self.run(arrays, None)[0]

    def run(
        self, arrays: Sequence[Array], seconds: list[float] | None
    ) -> tuple[list[Array], dict[str, int]]:
        """The outputs and the run-time sizes. ``seconds`` gets each step's time."""
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if (sizes := self._inputs.get(key)) is None:
            sizes = _symbols(admit(self.executable.interface, arrays, self.executable.guarded))
            self._remember(self._inputs, key, sizes, lambda _: 0)
        threads = POOL.size
        values: dict[int, Any] = dict(enumerate(arrays))
        for number, (stage, dead) in enumerate(zip(self._stages, self._dead_after, strict=True)):
            if isinstance(stage, HostStage):
                known = dict(sizes)
                values[stage.writes[0]] = _on_host(stage, values, known)
                if any(map(str.isidentifier, known.keys() - sizes.keys())):
                    sizes = self._checked(known)
            else:
                which = number, threads, *sizes.values()
                if (schedule := self._schedules.get(which)) is None:
                    schedule = stage.schedule(dict(sizes), threads)
                    self._remember(self._schedules, which, schedule, lambda x: x.bytes_kept)
                if schedule.bytes_kept > LARGE:
                    drop = functools.partial(self._schedules.pop, which, None)
                    EXPIRY.renew(schedule.address, drop)
                operands = [np.asarray(values[read], order="C") for read in stage.reads]
                results = stage.run(schedule, operands, seconds)
                values.update(zip(stage.writes, results, strict=True))
                del operands, results  # or they would outlive their last use
            for value in dead:
                del values[value]
        EXPIRY.count_call()
        return [_own(values[x], x < len(arrays)) for x in self.executable.outputs], sizes

    def _checked(self, known: dict[str, int]) -> dict[str, int]:
        """The symbols in ``known``, once they meet every guard that they are enough to decide."""
        check_decided(self.executable.guarded, known)
        return _symbols(known)

    def _remember(
        self, cache: dict[Hashable, Any], key: Hashable, value: Any, size: Callable[[Any], int]
    ) -> None:
        """Adds to a cache that drops its oldest entries."""
        cache[key] = value
        entries = list(cache.items())
        room, places = _MOST_SCHEDULE_BYTES, _MOST_SCHEDULES * max(len(self._stages), 1)
        for age, (old, entry) in enumerate(reversed(entries)):
            if room < 0 or age >= places:
                cache.pop(old, None)
            room -= size(entry)


def _symbols(known: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in known.items() if name.isidentifier()}


def _on_host(stage: HostStage, values: dict[int, Any], known: dict[str, int]) -> Any:
    given = {node: values[read] for node, read in zip(stage.graph.inputs, stage.reads, strict=True)}
    return reference.values_of(stage.graph.outputs, given, known)[0]


def _own(array: Array, is_input: bool) -> Array:
    """A result that the caller may change: never a constant, nor the caller's own input."""
    return array if array.flags.writeable and not is_input else array.copy()


def _last_uses(executable: Executable) -> list[set[int]]:
    """For each stage, the values that nothing after it reads."""
    needed, dead = set(executable.outputs), []
    for stage in reversed(executable.stages):
        dead.append(set(stage.reads) - needed)
        needed.update(stage.reads)
    return dead[::-1]
