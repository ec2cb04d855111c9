"""A region's kernels, compiled once and run in one native call."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import INT64, Array, Graph
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE
from graphq.ir.size import product
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import generated
from graphq.lowering.kernels.kernel import Fault
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.views import View
from graphq.lowering.runtime import arena, lending
from graphq.lowering.runtime.plans import Planner, RegionPlan
from graphq.lowering.runtime.scheduler import STEP_WORDS, Call, Plan, scheduler
from graphq.lowering.runtime.threads import POOL

_FIRST_EXTERNAL = len(Call)
_ARENA, _PLAN, _POOL, _PAUSED = Call.ARENA, Call.PLAN, Call.POOL, Call.PAUSED  # quicker to look up
_FAULTS = {
    Fault.INDEX: INDEX_OUT_OF_RANGE,
    Fault.NAN: (
        "A NaN or an infinity reached a quantized layer, and int8 cannot carry either; remove them "
        "from the input, or check that the float model gives finite numbers for it."
    ),
}


@dataclass(frozen=True)
class Label:
    """What is kept of a group to describe its kernel."""

    kind: str
    int8: bool
    main: int | None
    origins: Collection[int]


class _Workspace:
    """The table of one call. A region keeps as many as it has had callers at once."""

    def __init__(self, externals: int) -> None:
        self.words = np.zeros(len(Call) + externals, INT64)
        self.table, self.address = self.words.data, self.words.ctypes.data
        self.table[Call.YIELD] = scheduler().yield_address
        self.table[Call.CLOCK] = scheduler().clock_address
        self._borrowed: lending.Block | None = None

    def reserve(self, size: int) -> None:
        self._borrowed = lending.borrow(size)
        self.table[_ARENA] = self._borrowed.address

    def release(self, used: int) -> None:
        block, self._borrowed = self._borrowed, None
        if block:
            lending.give_back(block, used)


class NativeRegion:
    def __init__(self, graph: Graph, target: Target, any_layout: bool) -> None:
        groups, inputs, outputs = fused(graph, any_layout)
        kernels = [generated(group, target) for group in groups]
        self._library = Library([k.source for k in kernels], target)
        self.labels = [Label(x.kind, x.is_int8, x.main, x.origins) for x in groups]
        orders = [view.order() if any_layout else range(len(view.shape)) for view in outputs]
        self._axes = [np.argsort(order) for order in orders] if any_layout else None
        as_stored = list(map(View.transposed, outputs, orders))
        results = [product(group.result_shape) for group in groups]
        self.plan = Planner(kernels, self._library.addresses, results, inputs, as_stored).plan
        self._externals = len(inputs) + len(outputs)
        self._idle: list[_Workspace] = []
        self._run = scheduler().run

    def run(
        self, plan: RegionPlan, arrays: Sequence[Array], seconds: list[float] | None = None
    ) -> list[Array]:
        """``arrays`` are contiguous and of the plan's sizes. ``seconds`` gets each step's time."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self._externals)
        try:
            space.reserve(plan.arena_bytes)
            outputs = [arena.new_array(shape, dtype) for shape, dtype in plan.outputs]
            table = space.table
            for word, array in enumerate((*arrays, *outputs), _FIRST_EXTERNAL):
                table[word] = arena.address(array)
            if seconds is None:
                faults = self._finish(space, plan.address, plan.threads)
            else:
                faults = self._timed(plan, space, seconds)
        finally:  # an exception's traceback may be kept for long, and must not keep the arena
            space.release(plan.arena_bytes)
        self._idle.append(space)
        if faults:
            raise GraphqError(next(text for fault, text in _FAULTS.items() if faults & fault))
        return outputs if self._axes is None else list(map(np.transpose, outputs, self._axes))

    def _finish(self, space: _Workspace, plan: int, threads: int) -> int:
        """Runs the plan at that address to its end, and gives the faults."""
        table = space.table
        table[_PLAN], table[_POOL] = plan, 0
        while True:
            if threads > 1:
                workers = POOL.workers
                workers.wake(threads - 1)
                table[_POOL] = workers.address
            faults = self._run(space.address)
            if not table[_PAUSED]:
                return faults

    def _timed(self, plan: RegionPlan, space: _Workspace, seconds: list[float]) -> int:
        head, steps = plan.table[1 : Plan.KERNEL], plan.table[Plan.KERNEL :]
        singles = [np.concatenate([[1], head, step]) for step in steps.reshape(-1, STEP_WORDS)]
        POOL.workers.wake(plan.threads - 1)  # starting them is no kernel's time
        faults = 0
        for address in [single.ctypes.data for single in singles]:
            start = time.perf_counter()
            faults |= self._finish(space, address, plan.threads)
            seconds.append(time.perf_counter() - start)
        return faults
