"""Operators that move values: views, joins, splits and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.indexing import positions
from graphq.frontends.spellings import broadcast, compact, typed
from graphq.frontends.torch.converters.table import axis_of, converts, prefix
from graphq.ir import Dim, Node, Shape, TensorType, ops
from graphq.ir.size import larger, never_negative, product, smaller


def _viewed(x: Node, shape: Shape) -> Node:
    """A reshape. One that only adds or drops axes of size 1 is done before any broadcast."""
    if x.op is ops.expand and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        small = compact(x)
        return broadcast(ops.reshaped(small, ops.refitted(small.shape, x.shape, shape)), shape)
    return ops.reshaped(x.inputs[0] if x.op is ops.reshape else x, shape)


@converts("view _unsafe_view view_copy reshape view_as reshape_as unflatten ravel", ops.reshape)
@converts("squeeze", ops.reshape)
def view(out: TensorType, x: Node, *args: Any) -> Node:
    """A squeeze has the traced rank; the reader guards the axes that stayed."""
    require(out.dtype == x.dtype)
    return _viewed(x, out.shape)


@converts("flatten", ops.reshape)
def flatten(out: TensorType, x: Node, first: int = 0, last: int = -1) -> Node:
    first, last = axis_of(x, first), axis_of(x, last) + 1
    return _viewed(x, (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@converts("unsqueeze", ops.reshape)
def unsqueeze(out: TensorType, x: Node, dim: int) -> Node:
    axis = dim % (x.rank + 1)
    return _viewed(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("expand expand_as broadcast_to", ops.expand)
def expand(out: TensorType, x: Node, *args: Any, **options: Any) -> Node:
    return broadcast(x, out.shape)


@converts("broadcast_tensors", ops.expand)
def broadcast_tensors(outs: Sequence[TensorType], tensors: Sequence[Node]) -> list[Node]:
    return [broadcast(x, out.shape) for x, out in zip(tensors, outs, strict=True)]


@converts("meshgrid", ops.expand)
def meshgrid(outs: Sequence[TensorType], lines: Sequence[Node], indexing: str = "ij") -> list[Node]:
    rank = len(lines)
    axes = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    return [
        broadcast(ops.reshaped(x, ops.with_size((1,) * rank, axis, -1)), out.shape)
        for x, axis, out in zip(lines, axes, outs, strict=True)
    ]


@converts("permute", ops.transpose)
def permute(out: TensorType, x: Node, dims: Sequence[int]) -> Node:
    return ops.permuted(x, [axis_of(x, dim) for dim in dims])


@converts("transpose swapaxes swapdims mT", ops.transpose)
def transpose(out: TensorType, x: Node, a: int = -2, b: int = -1) -> Node:
    return ops.swapped(x, axis_of(x, a), axis_of(x, b))


@converts("t numpy_T", ops.transpose)
def reverse_axes(out: TensorType, x: Node) -> Node:
    return ops.permuted(x, range(x.rank)[::-1])


@converts("movedim moveaxis", ops.transpose)
def movedim(out: TensorType, x: Node, source: Any, destination: Any) -> Node:
    if isinstance(source, int):
        source, destination = [source], [destination]
    moved = {axis_of(x, to): axis_of(x, at) for at, to in zip(source, destination, strict=True)}
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return ops.permuted(
        x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)]
    )


@converts("slice", ops.slice_)
def slice_(
    out: TensorType, x: Node, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Node:
    axis = axis_of(x, dim)
    if start in (None, 0) and step == 1 and out.shape[axis] in (x.shape[axis], stop):
        return prefix(x, axis, out.shape[axis])
    return ops.sliced(x, axis, start, stop, step)


def _from_start(x: Node, axis: int, index: Dim) -> Dim:
    return index + x.shape[axis] if index != 0 and never_negative(-index) else index


@converts("narrow", ops.slice_)
def narrow(out: TensorType, x: Node, dim: int, start: Dim, length: Dim) -> Node:
    require(not isinstance(start, Node))
    axis = axis_of(x, dim)
    start = _from_start(x, axis, start)
    return ops.slice_(x, axis=axis, start=start, stop=start + length)


@converts("select", ops.slice_)
def select(out: TensorType, x: Node, dim: int, index: Dim) -> Node:
    return ops.reshaped(narrow(out, x, dim, index, 1), ops.with_size(x.shape, axis_of(x, dim)))


@converts("unbind", ops.slice_)
def unbind(outs: Sequence[TensorType], x: Node, dim: int = 0) -> list[Node]:
    return [select(out, x, dim, index) for index, out in enumerate(outs)]


@converts("split split_with_sizes chunk unsafe_split unsafe_chunk", ops.slice_)
def split(outs: Sequence[TensorType], x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    return spellings.pieces(x, axis_of(x, dim), (out.shape[dim] for out in outs))


@converts("tensor_split", ops.slice_)
def tensor_split(outs: Sequence[TensorType], x: Node, cuts: Any, dim: int = 0) -> list[Node]:
    require(not isinstance(cuts, Node))
    if isinstance(cuts, int):
        return split(outs, x, cuts, dim)
    return [ops.sliced(x, axis_of(x, dim), *ends) for ends in itertools.pairwise([0, *cuts, None])]


@converts("cat concat concatenate", ops.concat)
def cat(out: TensorType, parts: Sequence[Node], dim: int = 0) -> Node:
    kept = [typed(part, out.dtype) for part in parts if part.shape != (0,)]
    require(kept)
    kept = [part for part in kept if part.shape[dim] != 0] or kept
    return kept[0] if len(kept) == 1 else ops.concat(*kept, axis=dim % out.rank)


@converts("stack", ops.concat)
def stack(out: TensorType, parts: Sequence[Node], dim: int = 0) -> Node:
    return cat(out, [unsqueeze(out, part, dim) for part in parts], dim)


@converts("slice_scatter", ops.concat)
def slice_scatter(
    out: TensorType,
    x: Node,
    source: Node,
    dim: int = 0,
    start: Dim | None = None,
    stop: Dim | None = None,
    step: int = 1,
) -> Node:
    axis = axis_of(x, dim)
    size, count = x.shape[axis], source.shape[axis]
    first = smaller(larger(_from_start(x, axis, start or 0), 0), size)
    if step == 1:
        before = ops.slice_(x, axis=axis, start=0, stop=first)
        return cat(
            out, [before, source, ops.slice_(x, axis=axis, start=first + count, stop=size)], axis
        )
    offset = ops.arange(count=size) - first
    index = ops.minimum(ops.maximum(ops.floor_div(offset, step), 0), count - 1)
    hit = ops.reshaped(ops.equal(index * step, offset), (size, *[1] * (x.rank - axis - 1)))
    return ops.where(hit, ops.take(typed(source, x.dtype), index, axis=axis), x)


@converts("select_scatter", ops.concat)
def select_scatter(out: TensorType, x: Node, source: Node, dim: int, index: Dim) -> Node:
    return slice_scatter(out, x, unsqueeze(out, source, dim), dim, index)


@converts("roll", ops.concat)
def roll(out: TensorType, x: Node, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Node:
    require(dims)
    return spellings.rolled(x, [axis_of(x, dim) for dim in dims], shifts)


@converts("repeat_interleave", ops.expand)
def repeat_interleave(
    out: TensorType, x: Node, count: Any = None, dim: int | None = None, **options: Any
) -> Node:
    require(count is not None and not isinstance(count, Node))
    x, axis = (ops.reshaped(x, (-1,)), 0) if dim is None else (x, axis_of(x, dim))
    return spellings.repeated(x, axis, (x.shape[axis], 1), (x.shape[axis], count))


def padded(x: Node, widths: Sequence[tuple[Dim, Dim]], mode: str, value: float = 0) -> Node:
    """``widths`` are for the last axes. A negative one crops."""
    padding = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    for axis, (before, after) in enumerate(padding):
        if any(isinstance(width, int) and width < 0 for width in (before, after)):
            require(mode == "constant")
            start, stop = larger(-before, 0), x.shape[axis] + smaller(after, 0)
            x = ops.slice_(x, axis=axis, start=start, stop=stop)
            padding[axis] = larger(before, 0), larger(after, 0)
    if all(pair == (0, 0) for pair in padding):
        return x
    return ops.pad(x, padding=padding, mode=mode, value=value)


@converts("pad", ops.pad)
def pad(
    out: TensorType, x: Node, widths: Sequence[Dim], mode: str = "constant", value: Any = None
) -> Node:
    require(isinstance(value, int | float | None))
    return padded(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], mode, value or 0)


@converts("constant_pad_nd", ops.pad)
def constant_pad(out: TensorType, x: Node, widths: Sequence[Dim], value: float = 0) -> Node:
    return pad(out, x, widths, "constant", value)


@converts("reflection_pad1d reflection_pad2d reflection_pad3d", ops.pad)
def reflection_pad(out: TensorType, x: Node, widths: Sequence[Dim]) -> Node:
    return pad(out, x, widths, "reflect")


@converts("replication_pad1d replication_pad2d replication_pad3d", ops.pad)
def replication_pad(out: TensorType, x: Node, widths: Sequence[Dim]) -> Node:
    return pad(out, x, widths, "replicate")


def _diagonals(x: Node) -> Node:
    return positions(x.shape[-1], 1, 2) - positions(x.shape[-2], 0, 2)


@converts("eye")
def eye(out: TensorType, *sizes: Dim, **options: Any) -> Node:
    rows, columns = (positions(size, axis, 2) for axis, size in enumerate(out.shape))
    return typed(ops.equal(rows, columns), out.dtype)


@converts("tril", ops.where)
def tril(out: TensorType, x: Node, diagonal: Dim = 0) -> Node:
    return ops.where(ops.less_equal(_diagonals(x), diagonal), x, typed(0, x.dtype))


@converts("triu", ops.where)
def triu(out: TensorType, x: Node, diagonal: Dim = 0) -> Node:
    return ops.where(ops.less_equal(diagonal, _diagonals(x)), x, typed(0, x.dtype))


converts("repeat tile", ops.expand)(lambda out, x, counts: spellings.tiled(x, counts))
converts("channel_shuffle")(lambda out, x, groups: spellings.channel_shuffle(x, groups))
converts("pixel_shuffle")(lambda out, x, factor: spellings.pixel_shuffle(x, factor))
converts("pixel_unshuffle")(lambda out, x, factor: spellings.pixel_unshuffle(x, factor))
