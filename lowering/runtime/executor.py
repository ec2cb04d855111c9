"""Running an ``Executable``: its regions, and between them the ops that have no kernel."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from graphq.ir import Array, reference
from graphq.ir.binding import admit, check_decided
from graphq.ir.flow import run_flow
from graphq.lowering.runtime import lending
from graphq.lowering.runtime.code import LoadedCode
from graphq.lowering.runtime.executable import (
    Body,
    Executable,
    FlowStage,
    HostStage,
    NativeStage,
    Stage,
)
from graphq.lowering.runtime.expiry import EXPIRY, LARGE
from graphq.lowering.runtime.region import NativeRegion
from graphq.lowering.runtime.scheduler import loaded_scheduler
from graphq.lowering.runtime.schedules import RegionSchedule
from graphq.lowering.runtime.threads import POOL

_MOST_SCHEDULES, _MOST_SCHEDULE_BYTES = 128, 64 << 20
_SECONDS, _LAUNCHES = range(2)  # the rows of a tally, which has a column for each step


class _Loaded:
    """The stages of an executable or of a body, with the code of each region in place."""

    def __init__(
        self, body: Executable | Body, load: Callable[[NativeStage], tuple[NativeRegion, slice]]
    ) -> None:
        self.guarded, self.outputs = body.guarded, body.outputs
        self.stages: list[tuple[Stage, Any, set[int]]] = []
        for stage, dead in zip(body.stages, _last_uses(body), strict=True):
            loaded: Any = load(stage) if isinstance(stage, NativeStage) else None
            if isinstance(stage, FlowStage):
                loaded = [_Loaded(inner, load) for inner in stage.bodies]
            self.stages.append((stage, loaded, dead))


class Executor:
    """Takes one array for each input. Any number of threads may call it at once."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        kernels, scheduler = LoadedCode(executable.kernels), loaded_scheduler(executable.scheduler)
        starts = [0]

        def load(stage: NativeStage) -> tuple[NativeRegion, slice]:
            starts.append(starts[-1] + len(stage.steps))
            return NativeRegion(stage, kernels, scheduler), slice(*starts[-2:])

        self._top = _Loaded(executable, load)
        self._places = _MOST_SCHEDULES * max(len(executable.stages), len(starts) - 1, 1)
        self._inputs: dict[Hashable, dict[str, int]] = {}
        self._schedules: dict[Hashable, RegionSchedule] = {}
        weakref.finalize(self, lending.drop_idle).atexit = False

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self._run(arrays, None)[0]

    def run(
        self, arrays: Sequence[Array], seconds: list[float] | None
    ) -> tuple[list[Array], dict[str, int]]:
        """The outputs and the run-time sizes. ``seconds`` gets each step's time, in all passes."""
        tally = None if seconds is None else self._tally()
        results = self._run(arrays, tally)
        if seconds is not None and tally is not None:
            seconds += tally[_SECONDS].tolist()
        return results

    def launches(self, arrays: Sequence[Array]) -> list[int]:
        """How often each step runs for this input: once, unless it lies in a body."""
        self._run(arrays, tally := self._tally())
        return list(map(int, tally[_LAUNCHES]))

    def _tally(self) -> Array:
        return np.zeros((2, len(self.executable.labels)))

    def _run(
        self, arrays: Sequence[Array], tally: Array | None
    ) -> tuple[list[Array], dict[str, int]]:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if (sizes := self._inputs.get(key)) is None:
            sizes = _symbols(admit(self.executable.interface, arrays, self.executable.guarded))
            self._remember(self._inputs, key, sizes, lambda _: 0)
        values, sizes = self._values(self._top, arrays, sizes, tally)
        EXPIRY.count_call()
        return [_own(values[x], x < len(arrays)) for x in self.executable.outputs], sizes

    def _values(
        self, body: _Loaded, arrays: Sequence[Array], sizes: dict[str, int], tally: Array | None
    ) -> tuple[dict[int, Any], dict[str, int]]:
        threads = POOL.size
        values: dict[int, Any] = dict(enumerate(arrays))
        for stage, loaded, dead in body.stages:
            if isinstance(stage, NativeStage):
                region, steps = loaded
                which = region, threads, *sizes.values()
                if (schedule := self._schedules.get(which)) is None:
                    schedule = region.schedule(dict(sizes), threads)
                    self._remember(self._schedules, which, schedule, lambda x: x.bytes_kept)
                if schedule.bytes_kept > LARGE:
                    drop = functools.partial(self._schedules.pop, which, None)
                    EXPIRY.renew(schedule.address, drop)
                operands = [np.asarray(values[read], order="C") for read in stage.reads]
                seconds = None
                if tally is not None:
                    tally[_LAUNCHES, steps] += 1
                    seconds = tally[_SECONDS, steps]
                results = region.run(schedule, operands, seconds)
                values.update(zip(stage.writes, results, strict=True))
                del operands, results  # or they would outlive their last use
            else:
                known = dict(sizes)
                if isinstance(stage, HostStage):
                    values[stage.writes[0]] = _on_host(stage, values, known)
                else:
                    values[stage.writes[0]] = self._flow(stage, loaded, values, known, tally)
                if any(map(str.isidentifier, known.keys() - sizes.keys())):
                    sizes = self._checked(body, known)
            for value in dead:
                del values[value]
        return values, sizes

    def _flow(
        self,
        stage: FlowStage,
        bodies: Sequence[_Loaded],
        values: dict[int, Any],
        known: dict[str, int],
        tally: Array | None,
    ) -> list[Array]:
        operands = [values[read] for read in stage.reads]
        count = 1 + len(stage.node.attrs.get("state", ()))

        def run_block(number: int, state: Sequence[Array], sizes: dict[str, int]) -> list[Array]:
            body = bodies[number]
            found, _ = self._values(
                body, [*state, *operands[count:]], self._checked(body, sizes), tally
            )
            return [found[x] for x in body.outputs]

        results = run_flow(stage.node, stage.symbols, operands[:count], known, run_block)
        # What a body only hands on may be the caller's own array.
        return [_own(y, any(np.may_share_memory(y, x) for x in operands)) for y in results]

    def _checked(self, body: _Loaded, known: dict[str, int]) -> dict[str, int]:
        """The symbols in ``known``, once they meet every guard that they are enough to decide."""
        if (sizes := self._inputs.get(key := (body, *known.items()))) is None:
            check_decided(body.guarded, dict(known))
            self._remember(self._inputs, key, sizes := _symbols(known), lambda _: 0)
        return sizes

    def _remember(
        self, cache: dict[Hashable, Any], key: Hashable, value: Any, size: Callable[[Any], int]
    ) -> None:
        """Adds to a cache that drops its oldest entries."""
        cache[key] = value
        entries = list(cache.items())
        room = _MOST_SCHEDULE_BYTES
        for age, (old, entry) in enumerate(reversed(entries)):
            if room < 0 or age >= self._places:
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


def _last_uses(body: Executable | Body) -> list[set[int]]:
    """For each stage, the values that nothing after it reads."""
    needed, dead = set(body.outputs), []
    for stage in reversed(body.stages):
        dead.append(set(stage.reads) - needed)
        needed.update(stage.reads)
    return dead[::-1]
