"""The one tile routine: a few rows times a few vectors of weights, summed in registers.

Convolution, linear, matmul and both halves of attention are made of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import Index, Value, joined, minimum, where
from graphq.lowering.kernels.kernel import Kernel

_MOST_ROWS = 8
_MOST_SINGLE_ROWS = 2
"""More rows than this left over are quicker as a whole tile that repeats its last row."""


def widest_panel(target: Target) -> int:
    """How many vectors across make the best use of the registers."""
    return target.registers // 8


def tile_height(target: Target, vectors: int, int8: bool = False) -> int:
    spare = target.spare if int8 else 1
    return min(_MOST_ROWS, (target.registers - vectors - spare) // vectors)


class Sums:
    def __init__(self, k: Kernel, rows: int, first: Sequence[Value]) -> None:
        self._k = k
        self._sums = [[k.variable(value) for value in first] for _ in range(rows)]

    def add(self, row: int, vector: int, data: Value, weights: Value) -> None:
        total = self._sums[row][vector]
        total.set(self._k.target.multiply_add(total.get(), data, weights))

    def add_all(self, data: Sequence[Pointer], weights: Sequence[Value]) -> None:
        """The scalar at each row's pointer, times each vector of weights."""
        for row, scalar in enumerate(data):
            stretched = scalar.load().stretched(weights[0].lanes)
            for vector, weight in enumerate(weights):
                self.add(row, vector, stretched, weight)

    def rows(self) -> list[Value]:
        return [joined([total.get() for total in row]) for row in self._sums]


def sweep(
    k: Kernel,
    rows: tuple[Index, Index],
    height: int,
    multiply: Callable[[Sequence[Index]], Sums],
    finish: Callable[[Index, Value], None],
    unrolled: bool = False,
) -> None:
    """``finish(row, sums)`` for each row, tile by tile. The last row may be finished twice.

    Unless ``unrolled``, sums pass through scratch, so that the code of ``finish`` is written once.
    """
    start, stop = rows[0], k.index(rows[1])
    rest = (stop - start) % height
    edge = stop - where(rest <= _MOST_SINGLE_ROWS, rest, 0)
    with k.loop(start, edge, height) as row:
        tile = [row, *(minimum(k.index(row + i), stop - 1) for i in range(1, height))]
        results = multiply(tile).rows()
        if unrolled:
            for each, result in zip(tile, results, strict=True):
                finish(each, result)
        else:
            lanes = results[0].lanes
            spilled = k.scratch(results[0].dtype, height * lanes)
            for i, result in enumerate(results):
                (spilled + i * lanes).store(result)
            with k.loop(0, minimum(stop - row, height)) as at:
                finish(row + at, (spilled + at * lanes).load(lanes))
    with k.loop(edge, stop) as row:
        finish(row, multiply([row]).rows()[0])
