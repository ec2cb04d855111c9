"""A region's kernels, compiled once, with a plan for each set of sizes."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import INT64, Array, Dim, Graph, reference
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE
from graphq.ir.size import evaluate, product, resolve
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import generated
from graphq.lowering.kernels.kernel import Fault
from graphq.lowering.kernels.tasks import Grid
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.views import Buffer
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.scheduler import LINE, STEP_WORDS, Call, Plan, scheduler
from graphq.lowering.runtime.threads import POOL

_FIRST_EXTERNAL = len(Call)
_FAULTS = {
    Fault.INDEX: INDEX_OUT_OF_RANGE,
    Fault.NAN: (
        "A NaN reached a quantized layer, and int8 cannot carry one; remove NaN and infinity from "
        "the input, or check that the float model gives numbers for it."
    ),
}


@dataclass(frozen=True)
class Label:
    """What is kept of a group to describe its kernel."""

    kind: str
    int8: bool
    main: str
    origins: Collection[str]


@dataclass(frozen=True)
class _Step:
    """Each of ``arguments`` is a word: a size, or the offset that a plan finds for a buffer."""

    kernel: int
    grid: Grid
    arguments: Sequence[Dim | Buffer]
    scratch_bytes: Dim
    values: Dim


@dataclass(frozen=True)
class RegionPlan:
    """All that depends on the sizes. ``kept`` is the memory that the table points into."""

    table: Array
    address: int
    threads: int
    arena_bytes: int
    outputs: Sequence[tuple[tuple[int, ...], np.dtype[np.generic]]]
    kept: Sequence[Array]

    @property
    def bytes_kept(self) -> int:
        return sum(array.nbytes for array in self.kept)


class _Workspace:
    """The memory of one call. A region keeps as many as it has had callers at once."""

    def __init__(self, externals: int) -> None:
        self.words = np.zeros(len(Call) + externals, INT64)
        self.table, self.address = self.words.data, self.words.ctypes.data
        self.table[Call.YIELD] = scheduler().yield_address
        self.arena = arena.allocate(0)

    def reserve(self, size: int) -> None:
        self.arena = arena.allocate(0)  # the old one goes first
        self.arena = arena.allocate(size)
        self.table[Call.ARENA] = self.arena.ctypes.data


class NativeRegion:
    def __init__(self, graph: Graph, target: Target, any_layout: bool) -> None:
        groups, inputs, outputs = fused(graph, any_layout)
        kernels = [generated(group, target) for group in groups]
        self._library = Library([k.source for k in kernels], target)
        self.labels = [Label(x.kind, x.is_int8, x.main, x.origins) for x in groups]
        orders = [view.order() if any_layout else range(len(view.shape)) for view in outputs]
        self._outputs = [
            (view.transposed(order).shape, view.buffer.dtype)
            for view, order in zip(outputs, orders, strict=True)
        ]
        self._axes = [np.argsort(order) for order in orders] if any_layout else None
        self._externals = len(inputs) + len(outputs)
        self._idle: list[_Workspace] = []
        self._run = scheduler().run

        lives: dict[Buffer, tuple[int, int]] = {}
        for number, k in enumerate(kernels):
            for buffer in (x for x in k.arguments if isinstance(x, Buffer)):
                lives[buffer] = lives.get(buffer, (number,))[0], number
        self._lives = {buffer: life for buffer, life in lives.items() if buffer.in_arena}
        self._recipes = {buffer: buffer.recipe for buffer in lives if buffer.recipe}
        constants = {buffer: buffer.array for buffer in lives if buffer.array is not None}
        self._constants, addresses = arena.packed(list(constants.values()))
        words: dict[Buffer, tuple[int, int | Buffer]] = {
            **{buffer: (Call.ARENA, buffer) for buffer in self._lives},
            **{buffer: (Call.NOWHERE, buffer) for buffer in self._recipes},
            **{b: (Call.NOWHERE, at) for b, at in zip(constants, addresses, strict=True)},
            **{view.buffer: (i, 0) for i, view in enumerate([*inputs, *outputs], len(Call))},
        }
        self._steps = [
            _Step(
                address,
                k.grid,
                [w for x in k.arguments for w in (words[x] if isinstance(x, Buffer) else [x])],
                k.scratch_bytes,
                product(group.result_shape),
            )
            for address, k, group in zip(self._library.addresses, kernels, groups, strict=True)
        ]

    def plan(self, known: dict[str, int], threads: int) -> RegionPlan:
        counts = [evaluate(buffer.count, known) for buffer in (*self._lives, *self._recipes)]
        values = [evaluate(step.values, known) for step in self._steps]
        if (largest := max(counts + values, default=0)) > arena.MOST_VALUES:
            raise GraphqError(
                f"This input makes a tensor of {largest} values, and the limit is "
                f"{arena.MOST_VALUES}; use a smaller batch."
            )
        sizes = [n * buffer.dtype.itemsize for n, buffer in zip(counts, self._lives, strict=False)]
        offsets, used = arena.place(sizes, list(self._lives.values()))
        fixed, addresses = arena.packed(
            reference.values_of(list(self._recipes.values()), {}, known)
        )
        places = dict(zip((*self._lives, *self._recipes), offsets + addresses, strict=True))

        steps: list[tuple[int, int, int]] = []
        words: list[int] = []
        scratch = 0
        for step, count in zip(self._steps, values, strict=True):
            tasks, cut = step.grid.cut(known, threads) if count else (0, ())
            steps.append((step.kernel, 8 * len(words), tasks))
            if tasks:
                words += cut
                words += [
                    places[x] if isinstance(x, Buffer) else evaluate(x, known)
                    for x in step.arguments
                ]
                scratch = max(scratch, evaluate(step.scratch_bytes, known))
        arguments, rows = np.array(words, INT64), np.array(steps, INT64).reshape(-1, STEP_WORDS)
        rows[:, 1] += arguments.ctypes.data
        threads = min(threads, int(rows[:, 2].max(initial=1)))
        first_scratch = used + 8 * LINE * len(rows) * (threads + 1)
        head = [len(rows), threads, used, first_scratch, scratch]
        table = np.concatenate([np.array(head, INT64), rows.reshape(-1)])
        outputs = [(resolve(shape, known), dtype) for shape, dtype in self._outputs]
        total = first_scratch + threads * scratch
        return RegionPlan(table, table.ctypes.data, threads, total, outputs, (arguments, fixed))

    def run(
        self, plan: RegionPlan, arrays: Sequence[Array], seconds: list[float] | None = None
    ) -> list[Array]:
        """``arrays`` are contiguous and of the plan's sizes. ``seconds`` gets each step's time."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self._externals)
        if len(space.arena) < plan.arena_bytes:
            space.reserve(plan.arena_bytes)
        outputs = [arena.new_array(shape, dtype) for shape, dtype in plan.outputs]
        table = space.table
        for word, array in enumerate((*arrays, *outputs), _FIRST_EXTERNAL):
            table[word] = array.ctypes.data
        lock = POOL.lock
        shared = plan.threads > 1 and lock.acquire(blocking=False)
        try:
            table[Call.POOL] = POOL.wake(plan.threads) if shared else 0
            if seconds is None:
                table[Call.PLAN] = plan.address
                faults = self._run(space.address)
            else:
                faults = self._timed(plan, space, seconds)
        finally:
            if shared:
                lock.release()
        self._idle.append(space)
        if faults:
            raise GraphqError(next(text for fault, text in _FAULTS.items() if faults & fault))
        return outputs if self._axes is None else list(map(np.transpose, outputs, self._axes))

    def _timed(self, plan: RegionPlan, space: _Workspace, seconds: list[float]) -> int:
        head, steps = plan.table[1 : Plan.KERNEL], plan.table[Plan.KERNEL :]
        singles = [np.concatenate([[1], head, step]) for step in steps.reshape(-1, STEP_WORDS)]
        faults = 0
        for address in [single.ctypes.data for single in singles]:
            space.table[Call.PLAN] = address
            start = time.perf_counter()
            faults |= self._run(space.address)
            seconds.append(time.perf_counter() - start)
        return faults
