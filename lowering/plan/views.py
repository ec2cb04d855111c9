"""Where a tensor's values lie. Reshapes, slices and index selections only change the view."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphq.ir import Array, Dim, Node, Shape
from graphq.ir.ops.movement import with_size
from graphq.ir.size import evaluate, product, symbols

Order = tuple[int, ...]
"""A tensor's axes, from the outermost in memory to the innermost."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for ``count`` values.

    A constant has an ``array``. One with a ``recipe`` depends on sizes alone, and is worked out
    for each schedule. An ``external`` one is a caller's array. The rest lie in the arena, where
    reading a little past the end is safe.
    """

    dtype: np.dtype[Any]
    count: Dim
    array: Array | None = None
    recipe: Node | None = None
    external: bool = False

    @property
    def in_arena(self) -> bool:
        return self.array is None and self.recipe is None and not self.external


@dataclass(frozen=True)
class Lookup:
    """Adds ``index * stride`` to a view's offset. The index must be below ``limit``."""

    index: View
    stride: Dim
    limit: Dim


@dataclass(frozen=True)
class View:
    """Strides count values, and are 0 along an axis of size 1.

    ``writers`` number the computations that fill the buffer. A ``whole`` view shows its one
    writer's result as it was computed, at most broadcast.
    """

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0
    lookups: tuple[Lookup, ...] = ()
    writers: tuple[int, ...] = ()
    whole: bool = False

    def _moved(self, move: Callable[[View], View], **changes: Any) -> View:
        """A changed view, with the same ``move`` made on the indices that it looks up."""
        lookups = tuple(replace(lookup, index=move(lookup.index)) for lookup in self.lookups)
        view = replace(self, **{"whole": False, "lookups": lookups, **changes})
        strides = (0 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True))
        return replace(view, strides=tuple(strides))

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        return self._moved(
            lambda index: index.broadcast(shape),
            shape=shape,
            strides=(0,) * extra + self.strides,
            whole=self.whole and not extra,
        )

    def transposed(self, axes: Sequence[int]) -> View:
        return self._moved(
            lambda index: index.transposed(axes),
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def sliced(self, axis: int, start: Dim, count: Dim, step: int = 1) -> View:
        return self._moved(
            lambda index: index.sliced(axis, start, count, step),
            shape=with_size(self.shape, axis, count),
            strides=with_size(self.strides, axis, self.strides[axis] * step),
            offset=self.offset + start * self.strides[axis],
        )

    def taken(self, axis: int, index: View, checked: bool = False) -> View:
        """``checked`` looks the index up even where every choice gives the same value."""
        view = self._moved(
            lambda inner: inner.taken(axis, index),
            shape=with_size(self.shape, axis, *index.shape),
            strides=with_size(self.strides, axis, *[0] * len(index.shape)),
        )
        if self.strides[axis] == 0 and not checked:
            return view
        trailing = (1,) * (len(self.shape) - axis - 1)
        spread = index.reshaped((*index.shape, *trailing)).broadcast(view.shape)
        lookup = Lookup(replace(spread, whole=False), self.strides[axis], self.shape[axis])
        return replace(view, lookups=(*view.lookups, lookup))

    def can_reshape(self, shape: Shape) -> bool:
        return all(view._strides_for(shape) is not None for view in self.with_indices())

    def reshaped(self, shape: Shape) -> View:
        strides = self._strides_for(shape)
        return self._moved(lambda index: index.reshaped(shape), shape=shape, strides=strides)

    def _strides_for(self, shape: Shape) -> Shape | None:
        runs = self.runs(range(len(self.shape)))
        strides: list[Dim] = []
        filled: Dim = 1
        for size in reversed(shape):
            if not runs:
                strides.append(0)
                continue
            length, stride = runs[-1]
            strides.append(stride * filled)
            filled = filled * size
            if filled == length:
                runs.pop()
                filled = 1
        # The op's guard holds the totals equal, so the outermost run need not be proved to fit.
        return tuple(reversed(strides)) if len(runs) <= 1 else None

    def runs(self, axes: Sequence[int]) -> list[tuple[Dim, Dim]]:
        """The (size, stride) of ``axes``, with neighbours that follow on in memory made one."""
        runs: list[tuple[Dim, Dim]] = []
        for axis in axes:
            size, stride = self.shape[axis], self.strides[axis]
            if runs and size != 1 and runs[-1][1] == stride * size:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        return runs

    def with_indices(self) -> list[View]:
        """This view, and those of all the indices that it looks up."""
        return [self, *(view for lookup in self.lookups for view in lookup.index.with_indices())]

    def varies(self, axis: int) -> bool:
        return any(view.strides[axis] != 0 for view in self.with_indices())

    def is_scattered_along(self, axis: int) -> bool:
        """Whether a vector along ``axis`` has to be gathered."""
        return self.strides[axis] not in (0, 1) or any(x.index.varies(axis) for x in self.lookups)

    def is_contiguous_along(self, axis: int) -> bool:
        return not self.lookups and (self.shape[axis] == 1 or self.strides[axis] == 1)

    def order(self) -> Order:
        """The order that the values lie in, or the plain one if an axis is broadcast."""

        def reach(axis: int) -> float:
            looked_up = (x.stride for x in self.lookups if x.index.varies(axis))
            return max(map(typical, (self.strides[axis], *looked_up)))

        axes = range(len(self.shape))
        long = [axis for axis in axes if self.shape[axis] != 1]
        if not all(map(self.varies, long)):
            return tuple(axes)
        return (*(a for a in axes if a not in long), *sorted(long, key=reach, reverse=True))


def same_points(a: Shape, b: Shape) -> bool:
    """For shapes that broadcast together: whether neither stretches."""
    return [size == 1 for size in a] == [size == 1 for size in b]


def typical(size: Dim) -> int:
    """A value for comparing strides, with every run-time size large."""
    return evaluate(size, dict.fromkeys(symbols(size), 1 << 16))


def reshapable_order(order: Order, old: Shape, new: Shape) -> Order:
    """The nearest to ``order`` in which the axes that a reshape merges lie together."""
    edges = set(itertools.accumulate(new, operator.mul))
    blocks: list[list[int]] = [[]]
    for axis, so_far in enumerate(itertools.accumulate(old, operator.mul)):
        blocks[-1].append(axis)
        if so_far in edges:
            blocks.append([])
    blocks.sort(key=lambda block: max(map(order.index, block), default=0))
    return tuple(axis for block in blocks for axis in block)


def innermost_last(rank: int, axis: int) -> Order:
    return (*(other for other in range(rank) if other != axis), axis)


def dense(buffer: Buffer, shape: Shape, order: Order | None = None) -> View:
    """All of ``buffer``, with its axes in ``order`` or else the plain one."""
    strides: list[Dim] = [0] * len(shape)
    below: Dim = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = 0 if shape[axis] == 1 else below
        below = below * shape[axis]
    return View(buffer, shape, tuple(strides))


def new_view(dtype: np.dtype[Any], shape: Shape, order: Order | None = None, **kind: Any) -> View:
    return dense(Buffer(dtype, product(shape), **kind), shape, order)
