"""Fetching a panel's weights while the thread still multiplies by the panel before.

That may belong to an earlier layer. Otherwise a thread would wait for the first of each layer's
panels, and a deep layer gives it only a few.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphq.ir import Dim
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Share, Weights
from graphq.lowering.microkernels.interface import WORDS_IN_LINE, Packed, Prefetch
from graphq.lowering.plan.views import Buffer


def weights_of(buffer: Buffer, packed: Packed, columns: int, column_bias: Dim) -> Weights:
    planes, gap = (len(packed.weights), packed.weights[0].size) if packed.has_planes else (1, 0)
    return Weights(buffer, columns, column_bias, planes, gap, packed.panel * packed.depth // planes)


@dataclass(frozen=True)
class Stretch:
    """So many ``planes`` of ``length`` words, which start ``gap`` apart."""

    start: Pointer
    planes: Value
    gap: Value
    length: Value


def panel_after(
    k: Kernel, own: Weights, later: Weights, share: Share, column: Index, stop: Value
) -> Stretch:
    """The panel that a thread reads next, where its task's columns end at ``stop``."""
    leaves = share.ends & stop.equals(column + 1)
    # As arguments, these leave layers of one shape the same code.
    given = k.sizes([later.columns, later.column_bias, later.planes, later.gap, later.length])
    first = where(given[1] > 0, share.number * given[0] // share.count, 0)
    sizes = enumerate((own.planes, own.gap, own.length), 2)
    planes, gap, length = (where(leaves, given[at], size) for at, size in sizes)
    start = k.pointer(own.buffer).unless(leaves, k.pointer(later.buffer))
    return Stretch(start + where(leaves, first, column + 1) * length, planes, gap, length)


class Fetcher:
    """Spreads a stretch over so many ``tiles`` of ``steps``. The tiles take its planes in turn."""

    def __init__(self, k: Kernel, stretch: Stretch, tiles: Value, steps: int) -> None:
        self._k, self._stretch, self._steps = k, stretch, steps
        all_steps = maximum(tiles // stretch.planes, 1) * steps
        self._pace = minimum((stretch.length + all_steps - 1) // all_steps, WORDS_IN_LINE)
        self._plane, self._done = k.variable(0), k.variable(0)

    def next_tile(self) -> Prefetch:
        stretch, plane, done = self._stretch, self._plane.get(), self._done.get()
        wraps = (plane + 1).equals(stretch.planes)
        self._plane.set(where(wraps, 0, plane + 1))
        self._done.set(done + where(wraps, self._pace * self._steps, 0))
        return Prefetch(self._k, stretch.start + plane * stretch.gap + done, self._pace)
