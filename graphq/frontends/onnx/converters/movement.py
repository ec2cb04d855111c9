"""Ops that move values and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.free_sizes import stretched
from graphq.frontends.converting.indexing import between, bounds
from graphq.frontends.converting.values import Integers, array, ints, sizes
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.onnx.converters.sizes import Facts
from graphq.frontends.onnx.converters.table import Use, axis_in, converts
from graphq.ir import Dim, Node, Shape, const, ops
from graphq.ir.size import ceil_div, larger, never_negative, product, smaller
from graphq.store.limits import INTEGER

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def axes_in(source: Integers, rank: int) -> list[int]:
    axes = [axis_in(axis, rank) for axis in ints(source)]
    require(len(set(axes)) == len(axes))
    return axes


converts("Identity")(lambda x: x)


@converts("Reshape", ops.reshape)
def _reshape(x: Node, shape: Node, *, allowzero: int = 0) -> Node:
    wanted = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(sizes(shape))]
    require(wanted.count(-1) <= 1)
    return view(x, wanted)


@converts("Flatten", ops.reshape)
def _flatten(x: Node, *, axis: int = 1) -> Node:
    require(abs(axis) <= x.rank)
    return view(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze", ops.reshape)
def _squeeze(x: Node, named: Node | None = None, *, axes: Sequence[int] = (), use: Use) -> Node:
    """With no axes, the rank depends on the sizes. An empty list of them is ambiguous."""
    gone = axes_in(named or axes, x.rank)
    require(gone or not named)
    why = "A Squeeze with no axes makes a rank depend on the sizes, so it must drop the example's"
    gone = gone or [i for i, size in enumerate(x.shape) if use.facts.holds(size, "==", 1, why)]
    for axis in gone:  # one at a time, so that each has a guard of its own
        x = view(x, ops.with_size(x.shape, axis, 1))
    return view(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@converts("Unsqueeze", ops.reshape)
def _unsqueeze(x: Node, named: Node | None = None, *, axes: Sequence[int] = ()) -> Node:
    rank, old = x.rank + len(ints(named or axes)), iter(x.shape)
    added = axes_in(named or axes, rank)
    return view(x, [1 if axis in added else next(old) for axis in range(rank)])


@converts("Transpose", ops.transpose)
def _transpose(x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return permuted(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand", ops.expand)
def _expand(x: Node, shape: Node, *, use: Use) -> Node:
    """Either may broadcast."""
    x, wanted = stretched([x, ops.expand(const(True), shape=sizes(shape))], use.facts.example)
    full = ops.where(wanted, x, x).shape
    padded = (1,) * (len(full) - x.rank) + x.shape
    return view(x, full) if padded == full else ops.expand(x, shape=full)


@converts("Tile")
def _tile(x: Node, repeats: Node) -> Node:
    require(repeats.shape == (x.rank,))
    return spellings.tiled(x, sizes(repeats))


@converts("Concat", ops.concat)
def concat(*parts: Node, axis: int) -> Node:
    axis = axis_in(axis, parts[0].rank)
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return ops.concat(*filled, axis=axis) if filled[1:] else filled[0]


@converts("Split", ops.slice_)
def split(
    x: Node,
    given: Node | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int | None = None,
    use: Use,
) -> tuple[Node, ...]:
    """Only from opset 18 on may the last of equal parts be shorter."""
    axis, count = axis_in(axis, x.rank), use.results
    size, lengths = x.shape[axis], sizes(given or split)
    if not lengths and num_outputs:
        require(num_outputs == count)
        each = ceil_div(size, count)
        lengths = (*[each] * (count - 1), size - each * (count - 1))
    lengths = lengths or (size // count,) * count
    require(len(lengths) == count)
    return tuple(
        spellings.pieces(view(x, ops.with_size(x.shape, axis, sum(lengths))), axis, lengths)
    )


@converts("Slice", ops.slice_)
def _slice(
    x: Node,
    starts: Node,
    ends: Node,
    axes: Node | None = None,
    steps: Node | None = None,
    *,
    use: Use,
) -> Node:
    firsts, lasts = bounds(starts), bounds(ends)
    strides = ints(steps) if steps else [1] * len(firsts)
    cut = axes_in(axes or range(len(firsts)), x.rank)
    for axis, start, end, step in zip(cut, firsts, lasts, strides, strict=True):
        if isinstance(start, Node) or isinstance(end, Node):
            require(step == 1)
            x = between(x, axis, start, end, next(use.facts.fresh))
        elif step > 0:
            x = _forward(x, axis, start, end, min(step, INTEGER), use.facts)
        else:
            first, last = ints([start, end])
            x = _backward(x, axis, first, last, min(-step, INTEGER), use.facts)
    return x


def _backward(x: Node, axis: int, start: int, end: int, step: int, facts: Facts) -> Node:
    """A start before the first value is moved up to it, where Python would take nothing."""
    require(end < INTEGER)  # onnxruntime takes that for "to the first value"
    first: Dim = -1 - start
    if start < -1:
        first = smaller(min(-1 - start, INTEGER), larger(x.shape[axis] - 1, 0))
    return _forward(spellings.flipped(x, [axis]), axis, first, -1 - end, step, facts)


def _forward(x: Node, axis: int, start: Dim, end: Dim, step: int, facts: Facts) -> Node:
    size = x.shape[axis]

    def position(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= INTEGER:
            return size if bound > 0 else 0
        if facts.is_count(bound):
            return smaller(bound, size)
        if facts.is_count(-bound - 1):
            return larger(size + bound, 0)
        return smaller(larger(bound + size * smaller(larger(-bound, 0), 1), 0), size)

    if isinstance(start, int) and isinstance(end, int) and min(start, end) > -INTEGER:
        return ops.sliced(x, axis, start, end, step)
    first, last = position(start), position(end)
    if (first, last, step) == (0, size, 1):
        return x
    is_ordered = first == 0 or last == size or never_negative(last - first)
    return ops.slice_(
        x, axis=axis, start=first, stop=last if is_ordered else larger(first, last), step=step
    )


@converts("Pad", ops.pad)
def _pad(
    x: Node,
    pads: Node,
    value: Node | None = None,
    axes: Node | None = None,
    *,
    mode: str = "constant",
    use: Use,
) -> Node:
    """A negative width cuts."""
    named, widths = axes_in(axes or range(x.rank), x.rank), sizes(pads)
    pairs = dict(
        zip(named, zip(widths[: len(named)], widths[len(named) :], strict=True), strict=True)
    )
    padding = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    added = [(use.facts.at_least_zero(a), use.facts.at_least_zero(b)) for a, b in padding]
    shape: Shape = tuple(a + size + b for size, (a, b) in zip(x.shape, padding, strict=True))
    require(mode == "constant" or added == padding)
    if value and mode == "constant" and (x.dtype.kind != "f" or not value.is_const):
        for axis in named:
            x = ops.bordered(x, axis, *added[axis], view(value, ())) if added[axis] != (0, 0) else x
    elif any(pair != (0, 0) for pair in added):
        fill = array(value).item() if value and mode == "constant" else 0
        x = ops.pad(x, padding=added, mode=_PAD_MODES[mode], value=fill or 0)
    for axis, (wanted, given) in enumerate(zip(padding, added, strict=True)):
        if wanted != given:
            start = given[0] - wanted[0]
            x = ops.slice_(x, axis=axis, start=start, stop=start + shape[axis])
    return x


@converts("DepthToSpace")
def _depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    require(x.rank == 4 and mode in ("DCR", "CRD"))
    ordered = spellings.channel_shuffle(x, blocksize**2) if mode == "DCR" else x
    return spellings.pixel_shuffle(ordered, blocksize)


@converts("SpaceToDepth")
def _space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    require(x.rank == 4 and mode in ("DCR", "CRD"))
    y = spellings.pixel_unshuffle(x, blocksize)
    return spellings.channel_shuffle(y, ints(x.shape[1])[0]) if mode == "DCR" else y
