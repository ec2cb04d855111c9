"""Ops that move values and compute nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import bounds, taken
from graphq.frontends.converting.values import axes_of, ints, number, sizes
from graphq.frontends.converting.views import permuted, unshaped, view
from graphq.frontends.paddle.converters.positions import sliced_at
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.paddle.converters.views import channels_are_last, channels_first
from graphq.ir import Dim, Node, Shape, Size, ops
from graphq.ir.size import never_negative, product

_Integers: TypeAlias = "Node | list[Node]"


@converts("reshape", ops.reshape)
def _reshape(x: Node, shape: _Integers) -> Node:
    wanted = sizes(shape)
    return view(x, [x.shape[i] if n == 0 and i < x.rank else n for i, n in enumerate(wanted)])


@converts("flatten", ops.reshape)
def _flatten(x: Node, *, start_axis: int, stop_axis: int) -> Node:
    first, last = axes_of([start_axis, stop_axis], x.rank)
    return view(x, (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))


@converts("squeeze", ops.reshape)
def _squeeze(x: Node, axes: _Integers) -> Node:
    """A named axis of run-time size is taken to be 1, and any other size is refused."""
    named = axes_of(axes, x.rank)
    require(named or all(isinstance(size, int) for size in x.shape))
    gone = {i for i in named or range(x.rank) if x.shape[i] == 1 or not isinstance(x.shape[i], int)}
    return view(x, [size for i, size in enumerate(x.shape) if i not in gone])


@converts("unsqueeze", ops.reshape)
def _unsqueeze(x: Node, axes: _Integers) -> Node:
    shape = list(x.shape)
    for axis in ints(axes):
        shape.insert(axis % (len(shape) + 1), 1)
    return view(x, shape)


@converts("transpose", ops.transpose)
def _transpose(x: Node, *, perm: Sequence[int]) -> Node:
    return permuted(x, axes_of(perm, x.rank))


def _stretched(x: Node, shape: Shape) -> Node:
    old = (*[1] * (len(shape) - x.rank), *x.shape)
    shape = tuple(a if b == -1 else b for a, b in zip(old, shape, strict=True))
    return view(x, shape) if shape == old else ops.expand(x, shape=shape)


@converts("expand", ops.expand)
def _expand(x: Node, shape: _Integers) -> Node:
    return _stretched(x, sizes(shape))


@converts("expand_as", ops.expand)
def _expand_as(x: Node, y: Node | None, *, target_shape: Sequence[int]) -> Node:
    return _stretched(x, y.shape if y else tuple(target_shape))


@converts("tile")
def _tile(x: Node, repeats: _Integers) -> Node:
    return spellings.tiled(x, sizes(repeats))


@converts("repeat_interleave")
def _repeat_interleave(x: Node, *, repeats: int, axis: int) -> Node:
    (axis,) = axes_of(axis, x.rank)
    return spellings.repeated(x, axis, (x.shape[axis], 1), (x.shape[axis], repeats))


@converts("concat", ops.concat)
def _concat(parts: list[Node], axis: Node) -> Node:
    return ops.concat(*parts, axis=axes_of(axis, parts[0].rank)[0]) if parts[1:] else parts[0]


@converts("stack", ops.concat)
def _stack(parts: list[Node], *, axis: int) -> Node:
    (axis,) = axes_of(axis, parts[0].rank + 1)
    rows = [view(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return ops.concat(*rows, axis=axis) if rows[1:] else rows[0]


@converts("split", ops.slice_)
def _split(x: Node, sections: _Integers, along: Node) -> list[Node]:
    (axis,), lengths = axes_of(along, x.rank), sizes(sections)
    rest = x.shape[axis] - sum(length for length in lengths if length != -1)
    return spellings.pieces(x, axis, [rest if length == -1 else length for length in lengths])


@converts("split_with_num", ops.slice_)
def _split_evenly(x: Node, along: Node, *, num: int) -> list[Node]:
    (axis,) = axes_of(along, x.rank)
    length = x.shape[axis] // num
    return spellings.pieces(
        view(x, ops.with_size(x.shape, axis, length * num)), axis, [length] * num
    )


@converts("unbind unstack", ops.slice_)
def _unbind(x: Node, *, axis: int, num: int = 0) -> list[Node]:
    (axis,) = axes_of(axis, x.rank)
    count = x.shape[axis] if isinstance(x.shape[axis], int) else num
    require(count)
    x = view(x, ops.with_size(x.shape, axis, count))
    parts = spellings.pieces(x, axis, [1] * ints([count])[0])
    return [view(part, ops.with_size(x.shape, axis)) for part in parts]


@converts("slice", ops.slice_)
def _slice(
    x: Node,
    starts: _Integers,
    ends: _Integers,
    *,
    axes: Sequence[int],
    decrease_axis: list[int],
    fresh: Iterator[Size],
) -> Node:
    dropped = axes_of(decrease_axis, x.rank)
    for axis, start, end in zip(axes_of(axes, x.rank), bounds(starts), bounds(ends), strict=True):
        if isinstance(start, Node) or isinstance(end, Node):
            x = sliced_at(x, axis, start, end, axis in dropped, fresh)
        elif axis in dropped:
            at = start + x.shape[axis] if never_negative(-start - 1) else start
            x = x if x.shape[axis] == 1 else ops.slice_(x, axis=axis, start=at, stop=at + 1)
        else:
            x = ops.sliced(x, axis, start, end)
    return view(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("strided_slice", ops.slice_)
def _strided_slice(
    x: Node, starts: _Integers, ends: _Integers, strides: _Integers, *, axes: Sequence[int]
) -> Node:
    limits = zip(axes_of(axes, x.rank), sizes(starts), sizes(ends), ints(strides), strict=True)
    for axis, start, end, step in limits:
        if step < 0:
            require(isinstance(start, int) and isinstance(end, int))
            x, start, end = _flip(x, axis=[axis]), -1 - start, -1 - end
        x = ops.sliced(x, axis, start, end, abs(step))
    return x


@converts("crop", ops.slice_)
def _crop(x: Node, shape: _Integers, offsets: _Integers) -> Node:
    starts = sizes(offsets) or (0,) * x.rank
    for axis, (start, length) in enumerate(zip(starts, sizes(shape), strict=True)):
        stop = x.shape[axis] if length == -1 else start + length
        x = ops.slice_(x, axis=axis, start=start, stop=stop)
    return x


@converts("flip")
def _flip(x: Node, *, axis: Sequence[int]) -> Node:
    return spellings.flipped(x, axes_of(axis, x.rank))


@converts("roll")
def _roll(x: Node, shifts: _Integers, *, axis: Sequence[int]) -> Node:
    require(axis)
    return spellings.rolled(x, axes_of(axis, x.rank), sizes(shifts))


@converts("gather index_select", ops.take)
def _gather(x: Node, index: Node, along: Node | None = None, *, axis: int = 0) -> Node:
    return taken(x, view(index, index.shape[:1]), axes_of(along or axis, x.rank)[0])


@converts("gather_nd", ops.take)
def _gather_nd(x: Node, index: Node) -> Node:
    require(index.shape[-1] == 1)
    return taken(x, view(index, index.shape[:-1]), 0)


def _padded(x: Node, padding: Sequence[tuple[Dim, Dim]], mode: str, value: float) -> Node:
    """Paddle pads in five dimensions whatever the data has, so the added ones come off first."""
    inner = unshaped(x)
    shape = [a + size + b for size, (a, b) in zip(x.shape, padding, strict=True)]
    for axes in itertools.combinations(range(x.rank), inner.rank):
        kept = tuple(x.shape[axis] for axis in axes) == inner.shape
        if kept and all(padding[i] == (0, 0) for i in range(x.rank) if i not in axes):
            x, padding = inner, [padding[axis] for axis in axes]
            break
    return view(ops.pad(x, padding=padding, mode=mode, value=value or 0), shape)


@converts("pad", ops.pad)
def _pad(x: Node, value: Node, *, paddings: Sequence[int]) -> Node:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True))
    return _padded(x, pairs, "constant", number(value))


@converts("pad3d", ops.pad)
def _pad3d(x: Node, paddings: _Integers, *, mode: str, pad_value: float, data_format: str) -> Node:
    widths = sizes(paddings)
    pairs = list(zip(widths[-2::-2], widths[::-2], strict=True))
    pairs.insert(3 if channels_are_last(data_format) else 0, (0, 0))
    return _padded(x, [(0, 0), *pairs], mode, pad_value)


@converts("pixel_shuffle")
def _pixel_shuffle(x: Node, *, upscale_factor: int, data_format: str) -> Node:
    return channels_first(x, data_format, partial(spellings.pixel_shuffle, factor=upscale_factor))


@converts("pixel_unshuffle")
def _pixel_unshuffle(x: Node, *, downscale_factor: int, data_format: str) -> Node:
    unshuffle = partial(spellings.pixel_unshuffle, factor=downscale_factor)
    return channels_first(x, data_format, unshuffle)


@converts("channel_shuffle shuffle_channel")
def _channel_shuffle(
    x: Node, *, groups: int = 0, group: int = 0, data_format: str = "NCHW"
) -> Node:
    shuffle = partial(spellings.channel_shuffle, groups=groups or group)
    return channels_first(x, data_format, shuffle)
