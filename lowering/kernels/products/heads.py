"""What one task of attention reads: a block of one head's queries, and the keys that they see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from graphq.ir import FLOAT, INT32, Dim
from graphq.ir.size import ceil_div, product
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import (
    Index,
    Value,
    fma,
    iota,
    literal,
    maximum,
    minimum,
    transposed,
    where,
)
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import item
from graphq.lowering.kernels.products.matmul import matrix
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.live_rows import LIVE
from graphq.lowering.plan.padding import HIDDEN
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid

Range: TypeAlias = tuple[Value, Value]


@dataclass(frozen=True)
class Block:
    """``views`` and ``starts`` are those of the head's queries, keys, values and mask.

    Its query 0 gives the result's ``first_row``. In a decoder's step, so many keys are in that
    query's ``past``.
    """

    k: Kernel
    views: Sequence[View]
    starts: Sequence[Pointer]
    queries: Range
    keys: Value
    most_keys: Dim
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

    def depth(self, operand: int) -> int:
        features = self.views[operand].shape[-1]
        assert isinstance(features, int)
        return features

    def row(self, operand: int, number: Index) -> Pointer:
        return self.starts[operand] + number * self.k.size((0, *self.views[operand].strides)[-2])

    def lay_out_mask(self, queries: Range, keys: Range, scores: Pointer, width: int) -> None:
        """A mask that differs between queries goes where their scores will."""
        if self.mask_pitch:
            rows = self.starts[3] + keys[0], self.mask_pitch, *queries
            transpose_rows(self.k, rows, keys[1] - keys[0], scores, width)

    def masked(
        self, scores: Value, factor: Value | None, query: Value, key: Index, place: Pointer
    ) -> Value:
        """``scores * factor`` and the mask, for one key and the queries from ``query`` on."""
        if self.mask_pitch is not None:
            mask = place.load(scores.lanes) if self.mask_pitch else self.starts[3][key]
            scores = scores + mask if factor is None else fma(scores, factor, mask)
        elif factor is not None:
            scores *= factor
        if not self.is_causal:
            return scores
        unseen = iota(self.k, scores.lanes) < (key - query - self.past).cast(INT32)
        return where(unseen, -math.inf, scores)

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


def block_of(k: Kernel, fusion: Fusion, width: int, shares_keys: bool = False) -> Block:
    """Declares the kernel's work, in tasks of ``width`` queries or, if it ``shares_keys``, more."""
    views = [fusion.operand_view(i) for i in range(len(fusion.operands))]
    cut = Grid(0, 0, 0, step=width, rounds=2) if shares_keys else Grid(0, 0, 0, 1, width, 1)
    if "longest" in fusion.attrs:
        return _packed_block(k, fusion, views, cut)
    *heads, queries, _ = fusion.shape
    past = item(k, views.pop(), 0) if len(views) > 4 else 0
    keys = views[1].shape[-2]
    task = k.task(_grid(k, views, product(heads), queries, keys, cut))
    starts = [matrix(k, view, tuple(heads), task.batch) for view in views]
    first_row, is_causal = task.batch * k.size(queries), fusion.attrs["causal"]
    count = k.index(k.size(keys))
    return Block(k, views, starts, task.rows, count, keys, first_row, is_causal, past)


def _packed_block(k: Kernel, fusion: Fusion, operands: Sequence[View], cut: Grid) -> Block:
    *views, all_starts, lengths = operands
    _, *heads, queries, _ = fusion.shape
    batch_shape, longest = (lengths.shape[0], *heads), fusion.attrs["longest"]
    task = k.task(_grid(k, views, product(batch_shape), longest[0], longest[1], cut))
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
    return Block(k, views, starts, rows, length, longest[1], first_row, fusion.attrs["causal"])


def _grid(k: Kernel, views: Sequence[View], heads: Dim, queries: Dim, keys: Dim, cut: Grid) -> Grid:
    cost = ceil_div(keys * (views[0].shape[-1] + views[2].shape[-1] + 20), k.target.lanes)
    return replace(cut, batches=heads, rows=queries, cost=cost)


def transpose_rows(
    k: Kernel,
    rows: tuple[Pointer, Dim, Value, Value],
    length: Index,
    target: Pointer,
    width: int,
    scale: float = 1,
) -> None:
    """``target[i][j]`` is value ``i`` of row ``first + j``; the last row fills the lanes left."""
    (start, pitch, first, stop), lanes = rows, k.target.lanes
    with k.loop(0, width, lanes) as column:
        for span in k.spans(0, length, lanes):
            lines = [minimum(first + column + i, stop - 1) * k.size(pitch) for i in range(lanes)]
            square = [
                (start + line + span.start).load(span.lanes, span.count).resized(lanes)
                for line in lines
            ]
            for i, vector in enumerate(transposed(square)):
                pointer = target + (span.start + i) * width + column
                pointer.store(vector if scale == 1 else vector * scale)
