"""The one tile routine: a few rows times a few vectors of weights, summed in registers.

Convolution, linear, matmul and both halves of attention are made of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphq.ir import FLOAT
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import Dot, Target
from graphq.lowering.jit.values import Index, Value, fma, joined, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel

_WORDS_IN_LINE = 16
_MOST_ROWS = 8
_MOST_SINGLE_ROWS = 2
"""More rows than this left over are quicker as a whole tile that repeats its last row."""


def widest_panel(target: Target) -> int:
    """How many vectors across make the best use of the registers."""
    return target.registers // 8


def tile_height(target: Target, vectors: int, int8: bool = False, steps: int = 1) -> int:
    """With ``steps`` at once, each has its own weights, data and product."""
    spare = (target.spare if int8 else 1) + 2 * (steps - 1)
    return min(_MOST_ROWS, (target.registers - steps * vectors - spare) // vectors)


class Sums:
    """``dot`` adds integer products; it is the target's one for bytes unless given."""

    def __init__(
        self, k: Kernel, rows: int, first: Sequence[Value], dot: Dot | None = None
    ) -> None:
        self._sums = [[k.variable(value) for value in first] for _ in range(rows)]
        self._dot, self._target = dot or k.target.dot, k.target

    def add(self, row: int, vector: int, data: Value, weights: Value) -> None:
        total = self._sums[row][vector]
        if weights.dtype == FLOAT:
            total.set(fma(data, weights, total.get()))
        else:
            total.set(self._dot(total.get(), data, weights))

    def add_all(self, data: Sequence[Pointer], weights: Sequence[Value]) -> None:
        """The scalar at each row's pointer, times each vector of weights."""
        for row, scalar in enumerate(data):
            stretched = scalar.load().stretched(weights[0].lanes)
            for vector, weight in enumerate(weights):
                self.add(row, vector, stretched, weight)

    def add_two_steps(self, data: Sequence[Pointer], weights: Sequence[Value]) -> None:
        """The same for two scalars in a row and two lines of weights, which meet in 16 bits."""
        pairs, widen, count = self._target.pairs, self._target.word_dot, len(weights) // 2
        assert pairs
        assert widen
        for totals, scalars in zip(self._sums, data, strict=True):
            a, b = (scalars[step].stretched(weights[0].lanes) for step in (0, 1))
            for total, first, second in zip(totals, weights, weights[count:], strict=False):
                both = pairs.multiply(a, first) + pairs.multiply(b, second)
                total.set(widen(total.get(), both, both.like(1)))

    def rows(self) -> list[Value]:
        return [joined([total.get() for total in row]) for row in self._sums]


class Prefetch:
    """Fetches the next weights a little at each step, to be there when ``tiles`` tiles are done.

    Each step reads ``width`` words of the present ones.
    """

    def __init__(self, k: Kernel, start: Pointer, width: int, tiles: Value) -> None:
        tiles = maximum(tiles, 1)
        self._start, self._at = start, k.variable(0)
        self._pace = minimum((tiles + width - 1) // tiles, _WORDS_IN_LINE)

    def restart(self, offset: Index) -> None:
        self._at.set(offset)

    def step(self) -> None:
        (self._start + self._at.get()).prefetch()
        self._at.set(self._at.get() + self._pace)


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
