"""What a set of sizes decides: where each value lies, and each kernel's tasks and arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.ir import INT64, Array, Dim, reference
from graphq.ir.size import evaluate, product, resolve
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.executable import LIVE_ROWS, NativeStage, Offset, Step
from graphq.lowering.runtime.scheduler import LINE, STEP_WORDS

_MOST_VALUES = 2**31
"""In one tensor. Kernels divide row numbers by a multiplication that is exact below 2**32."""
_LARGEST_WORD = 2**57


@dataclass(frozen=True)
class RegionSchedule:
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


def region_schedule(
    stage: NativeStage, kernels: Sequence[int], known: dict[str, int], threads: int
) -> RegionSchedule:
    """``kernels`` are the addresses of the executable's functions."""
    known[LIVE_ROWS] = evaluate(stage.most_live_rows, known)
    sizes = [_count(x.count, known) * x.itemsize for x in stage.temporaries]
    offsets, used = arena.place(sizes, [x.life for x in stage.temporaries])
    for recipe in stage.recipes.outputs:
        _count(product(recipe.shape), known)
    fixed, fixed_starts = arena.packed(reference.values_of(stage.recipes.outputs, {}, known))
    for block, starts in ((fixed, fixed_starts), (stage.constants, stage.constant_starts)):
        offsets += [arena.address(block) + start for start in starts]
    arguments, steps, scratch = _filled_steps(stage.steps, kernels, offsets, known, threads)

    threads = min(threads, int(steps[:, -1].max(initial=1)))
    first_scratch = used + 8 * LINE * len(steps) * (threads + 1)
    head = np.array([len(steps), threads, used, first_scratch, scratch], INT64)
    table = np.concatenate([head, steps.reshape(-1)])
    outputs = [(resolve(output.shape, known), output.dtype) for output in stage.outputs]
    total = first_scratch + threads * scratch
    return RegionSchedule(table, table.ctypes.data, threads, total, outputs, (arguments, fixed))


def _filled_steps(
    steps: Sequence[Step],
    kernels: Sequence[int],
    offsets: Sequence[int],
    known: dict[str, int],
    threads: int,
) -> tuple[Array, Array, int]:
    """All the arguments, a row of the table for each step, and the most scratch of any."""
    rows: list[tuple[int, int, int]] = []
    words: list[int] = []
    scratch = 0
    for step in steps:
        tasks, cut = step.grid.cut(known, threads) if _count(step.results, known) else (0, ())
        rows.append((kernels[step.kernel], 8 * len(words), tasks))
        if tasks:
            words += cut
            words += [
                offsets[x.number] if isinstance(x, Offset) else evaluate(x, known)
                for x in step.arguments
            ]
            scratch = max(scratch, evaluate(step.scratch_bytes, known))
    if max([scratch, *map(abs, words)]) > _LARGEST_WORD:
        raise GraphqError("A stride or padding is too large to address; use a smaller one.")
    arguments, table = np.array(words, INT64), np.array(rows, INT64).reshape(-1, STEP_WORDS)
    table[:, 1] += arguments.ctypes.data
    return arguments, table, scratch


def _count(size: Dim, known: dict[str, int]) -> int:
    if (count := evaluate(size, known)) > _MOST_VALUES:
        raise GraphqError(
            f"This input makes a tensor of {count} values, and the limit is {_MOST_VALUES}; use a "
            "smaller batch."
        )
    return count
