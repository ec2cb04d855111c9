"""What one task of attention reads: a block of one head's queries, and the keys that they see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphq.ir import FLOAT, Dim
from graphq.ir.size import ceil_div, product
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, literal, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import item
from graphq.lowering.kernels.products.matmul import matrix
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.live_rows import LIVE
from graphq.lowering.plan.padding import HIDDEN
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid


@dataclass(frozen=True)
class Block:
    """``views`` and ``starts`` are those of the head's queries, keys, values and mask.

    Its query 0 gives the result's ``first_row``. In a decoder's step, so many keys are in that
    query's ``past``.
    """

    k: Kernel
    views: Sequence[View]
    starts: Sequence[Pointer]
    queries: tuple[Value, Value]
    keys: Value
    first_row: Index
    is_causal: bool
    past: Index = 0

    @property
    def is_step(self) -> bool:
        return isinstance(self.past, Value)

    @property
    def mask_pitch(self) -> Dim | None:
        """From one query's mask to the next, if there is a mask."""
        return (0, *self.views[3].strides)[-2] if len(self.views) > 3 else None

    def keys_seen(self, stop: Value) -> Value:
        """How many keys matter to the queries before ``stop``. Padding at the end does not."""
        k = self.k
        if self.is_causal:
            return minimum(self.keys, stop + self.past)
        if self.mask_pitch != 0:
            return self.keys
        highest, seen = k.variable(literal(k, -math.inf, FLOAT)), k.variable(0)
        with k.loop(0, self.keys) as key:
            mask = self.starts[3][key]
            highest.set(maximum(highest.get(), mask))
            seen.set(where(mask - highest.get() < -HIDDEN, seen.get(), k.index(key + 1)))
        return seen.get()


def block_of(k: Kernel, fusion: Fusion, width: int) -> Block:
    """Declares the kernel's work, in tasks of at most ``width`` queries."""
    views = [fusion.operand_view(i) for i in range(len(fusion.operands))]
    if "longest" in fusion.attrs:
        return _packed_block(k, fusion, views, width)
    *heads, queries, _ = fusion.shape
    past = item(k, views.pop(), 0) if len(views) > 4 else 0
    keys = views[1].shape[-2]
    task = k.task(_grid(k, views, product(heads), queries, keys, width))
    starts = [matrix(k, view, tuple(heads), task.batch) for view in views]
    first_row, is_causal = task.batch * k.size(queries), fusion.attrs["causal"]
    return Block(k, views, starts, task.rows, k.index(k.size(keys)), first_row, is_causal, past)


def _packed_block(k: Kernel, fusion: Fusion, operands: Sequence[View], width: int) -> Block:
    *views, all_starts, lengths = operands
    _, *heads, queries, _ = fusion.shape
    batch_shape, longest = (lengths.shape[0], *heads), fusion.attrs["longest"]
    task = k.task(_grid(k, views, product(batch_shape), longest[0], longest[1], width))
    example = k.divide(task.batch, product(heads))
    start, length = item(k, all_starts, example), item(k, lengths, example)
    starts = [matrix(k, view, batch_shape, task.batch) for view in views]
    for number, view in enumerate(views[:3]):
        if view.shape[-2] == LIVE:
            starts[number] += start * k.size(view.strides[-2])
    rows, first_row = task.rows, task.batch * k.size(queries)
    if queries == LIVE:
        rows = minimum(rows[0], length), minimum(rows[1], length)
        first_row = (task.batch - example * k.size(product(heads))) * k.size(LIVE) + start
    return Block(k, views, starts, rows, length, first_row, fusion.attrs["causal"])


def _grid(
    k: Kernel, views: Sequence[View], heads: Dim, queries: Dim, keys: Dim, width: int
) -> Grid:
    cost = ceil_div(keys * (views[0].shape[-1] + views[2].shape[-1] + 20), k.target.lanes)
    return Grid(heads, queries, cost, step=width, most_steps=1)
