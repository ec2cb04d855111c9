"""What a set of sizes decides: where each value lies, and each kernel's tasks and arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.ir import INT64, Array, Dim, reference
from graphq.ir.size import evaluate, resolve
from graphq.lowering.kernels.kernel import Generated
from graphq.lowering.kernels.tasks import Grid
from graphq.lowering.plan.views import Buffer, View
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.scheduler import LINE, STEP_WORDS, Call

_MOST_VALUES = 2**31
"""In one tensor. Kernels divide row numbers by a multiplication that is exact below 2**32."""
_LARGEST_WORD = 2**57


@dataclass(frozen=True)
class RegionPlan:
    """``table`` is what the scheduler reads, and ``kept`` the memory that it points into."""

    table: Array
    address: int
    threads: int
    arena_bytes: int
    outputs: Sequence[tuple[tuple[int, ...], np.dtype[np.generic]]]
    kept: Sequence[Array]

    @cached_property
    def bytes_kept(self) -> int:
        return sum(array.nbytes for array in self.kept)


@dataclass(frozen=True)
class _Step:
    """Each of ``words`` is a size, or a buffer whose offset the plan finds."""

    kernel: int
    grid: Grid
    words: Sequence[Dim | Buffer]
    scratch_bytes: Dim


class Planner:
    """Takes over the kernels' constants. ``results`` are how many values each kernel computes."""

    def __init__(
        self,
        kernels: Sequence[Generated],
        addresses: Sequence[int],
        results: Sequence[Dim],
        inputs: Sequence[View],
        outputs: Sequence[View],
    ) -> None:
        lives = _lives(kernels)
        self._results, self._outputs = results, outputs
        self._lives = {buffer: life for buffer, life in lives.items() if buffer.in_arena}
        self._recipes = {buffer: buffer.recipe for buffer in lives if buffer.recipe}
        constants = {buffer: buffer.array for buffer in lives if buffer.array is not None}
        self._constants, starts = arena.packed(list(constants.values()))
        places: dict[Dim | Buffer, tuple[Dim | Buffer, ...]] = {
            **{buffer: (Call.ARENA, buffer) for buffer in self._lives},
            **{buffer: (Call.NOWHERE, buffer) for buffer in self._recipes},
            **{buffer: (Call.NOWHERE, at) for buffer, at in zip(constants, starts, strict=True)},
            **{view.buffer: (i, 0) for i, view in enumerate([*inputs, *outputs], len(Call))},
        }
        self._steps = [
            _Step(at, k.grid, [w for x in k.arguments for w in places.get(x, [x])], k.scratch_bytes)
            for at, k in zip(addresses, kernels, strict=True)
        ]

    def plan(self, known: dict[str, int], threads: int) -> RegionPlan:
        sizes = [_count(buffer.count, known) * buffer.dtype.itemsize for buffer in self._lives]
        offsets, used = arena.place(sizes, list(self._lives.values()))
        for buffer in self._recipes:
            _count(buffer.count, known)
        fixed, starts = arena.packed(reference.values_of(list(self._recipes.values()), {}, known))
        places = dict(zip((*self._lives, *self._recipes), offsets + starts, strict=True))
        arguments, steps, scratch = self._filled_steps(places, known, threads)

        threads = min(threads, int(steps[:, -1].max(initial=1)))
        first_scratch = used + 8 * LINE * len(steps) * (threads + 1)
        head = np.array([len(steps), threads, used, first_scratch, scratch], INT64)
        table = np.concatenate([head, steps.reshape(-1)])
        outputs = [(resolve(view.shape, known), view.buffer.dtype) for view in self._outputs]
        total = first_scratch + threads * scratch
        return RegionPlan(table, table.ctypes.data, threads, total, outputs, (arguments, fixed))

    def _filled_steps(
        self, places: Mapping[Buffer, int], known: dict[str, int], threads: int
    ) -> tuple[Array, Array, int]:
        """All the arguments, a row of the table for each step, and the most scratch of any."""
        rows: list[tuple[int, int, int]] = []
        words: list[int] = []
        scratch = 0
        for step, results in zip(self._steps, self._results, strict=True):
            tasks, cut = step.grid.cut(known, threads) if _count(results, known) else (0, ())
            rows.append((step.kernel, 8 * len(words), tasks))
            if tasks:
                words += cut
                words += [
                    places[x] if isinstance(x, Buffer) else evaluate(x, known) for x in step.words
                ]
                scratch = max(scratch, evaluate(step.scratch_bytes, known))
        if max([scratch, *map(abs, words)]) > _LARGEST_WORD:
            raise GraphqError("A stride or padding is too large to address; use a smaller one.")
        arguments, steps = np.array(words, INT64), np.array(rows, INT64).reshape(-1, STEP_WORDS)
        steps[:, 1] += arguments.ctypes.data
        return arguments, steps, scratch


def _lives(kernels: Sequence[Generated]) -> dict[Buffer, tuple[int, int]]:
    """The first and last kernel that uses each buffer."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for number, kernel in enumerate(kernels):
        for buffer in (x for x in kernel.arguments if isinstance(x, Buffer)):
            lives[buffer] = lives.get(buffer, (number,))[0], number
    return lives


def _count(size: Dim, known: dict[str, int]) -> int:
    if (count := evaluate(size, known)) > _MOST_VALUES:
        raise GraphqError(
            f"This input makes a tensor of {count} values, and the limit is {_MOST_VALUES}; use a "
            "smaller batch."
        )
    return count
