"""Covering rows with a microkernel's tiles, for convolution, linear, matmul and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, minimum, where
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.microkernels.interface import Sums

_MOST_SINGLE_ROWS = 2
"""More rows than this left over are quicker as a whole tile that repeats its last row."""


def has_tiles(count: Value, height: int) -> Value:
    """Whether ``sweep``, with singles, takes any of so many rows in a whole tile."""
    return count > min(_MOST_SINGLE_ROWS, height - 1)


def sweep(
    k: Kernel,
    rows: tuple[Index, Index],
    height: int,
    multiply: Callable[[Sequence[Index]], Sums],
    finish: Callable[[Index, Value], None],
    unrolled: bool = False,
    evenly: bool = False,
    singles: bool = True,
) -> None:
    """``finish(row, sums)`` for each row, tile by tile.

    Sums pass through scratch, so that the code of ``finish`` is written once. If ``unrolled`` they
    stay in registers, and the last row may be finished more than once.

    Each size of tile is more code. ``singles`` are for a row or two, and take nearly half a tile's
    time each. To go ``evenly``, the first few tiles are a row shorter, so that none is left over.
    """
    start, stop = rows[0], k.index(rows[1])
    count, least = stop - start, height - (evenly and height > _MOST_SINGLE_ROWS + 1)
    ends = _ends(start, stop, height, least, singles)

    def tile(row: Index, size: int) -> list[Index]:
        later = [k.index(row + i) for i in range(1, size)]
        return [row, *(minimum(x, stop - 1) if size == least else x for x in later)]

    if unrolled:
        for size, end in ends.items():
            with k.loop(start, end, size) as row:
                own = tile(row, size)
                for each, result in zip(own, multiply(own).rows(), strict=True):
                    finish(each, result)
            start = end
        return
    at, spill = k.variable(start), Spill(k, height)
    with k.when(count > 0), k.repeat() as again:
        row, taken = at.get(), k.index(1)
        for size, end in reversed(ends.items()):
            taken = where(row < end, size, taken)
        for size in ends:
            with k.when(taken.equals(size)):
                spill.store(multiply(tile(row, size)).rows())
        with k.loop(0, minimum(stop - row, taken)) as number:
            finish(row + number, spill.row(number))
        at.set(row + taken)
        again.set(row + taken < stop)


def _ends(start: Index, stop: Value, height: int, least: int, singles: bool) -> dict[int, Value]:
    """Where the tiles of each size end, in their order. Only that of ``least`` rows may overrun."""
    count, ends = stop - start, {}
    left = where(count % height <= _MOST_SINGLE_ROWS * singles, count % height, 0)
    if least < height:
        tiles = (count + least) // height
        spare = tiles * height - count
        left = where(spare <= tiles, 0, left)
        ends[least] = start + where(left > 0, 0, minimum(spare, tiles)) * least
    return ends | {height: stop - left} | ({1: stop} if singles else {})


class Spill:
    """Scratch for the sums of up to ``height`` rows, which a loop reads back by their numbers."""

    _memory: Pointer
    _lanes = 0

    def __init__(self, k: Kernel, height: int) -> None:
        self._k, self._height = k, height

    def store(self, rows: Sequence[Value]) -> None:
        if not self._lanes:
            self._lanes = rows[0].lanes
            self._memory = self._k.scratch(rows[0].dtype, self._height * self._lanes)
        for i, row in enumerate(rows):
            (self._memory + i * self._lanes).store(row)

    def row(self, number: Index) -> Value:
        return (self._memory + number * self._lanes).load(self._lanes)
