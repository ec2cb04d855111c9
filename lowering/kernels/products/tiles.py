"""Covering rows with a microkernel's tiles, for convolution, linear, matmul and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphq.lowering.jit.values import Index, Value, minimum, where
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.microkernels.interface import Sums

_MOST_SINGLE_ROWS = 2
"""More rows than this left over are quicker as a whole tile that repeats its last row."""


def has_tiles(count: Value, height: int) -> Value:
    """Whether ``sweep`` takes any of so many rows in a whole tile."""
    return count > min(_MOST_SINGLE_ROWS, height - 1)


def sweep(
    k: Kernel,
    rows: tuple[Index, Index],
    height: int,
    multiply: Callable[[Sequence[Index]], Sums],
    finish: Callable[[Index, Value], None],
    unrolled: bool = False,
) -> None:
    """``finish(row, sums)`` for each row, tile by tile.

    Sums pass through scratch, so that the code of ``finish`` is written once. If ``unrolled`` they
    stay in registers, and the last row may be finished more than once.
    """
    start, stop = rows[0], k.index(rows[1])
    rest = (stop - start) % height
    edge = stop - where(rest <= _MOST_SINGLE_ROWS, rest, 0)
    with k.loop(start, edge, height) as row:
        tile = [row, *(minimum(k.index(row + i), stop - 1) for i in range(1, height))]
        sums = multiply(tile)
        if unrolled:
            for each, result in zip(tile, sums.rows(), strict=True):
                finish(each, result)
        else:
            sums_of = sums.in_memory(k.scratch)
            with k.loop(0, minimum(stop - row, height)) as at:
                finish(row + at, sums_of(at))
    with k.loop(edge, stop) as row:
        finish(row, multiply([row]).rows()[0])
