"""What convolution and pooling share: a window that slides over the axes after the channels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from graphq.ir.node import Array, Needs
from graphq.ir.ops.movement import Padding
from graphq.ir.size import Dim, Shape, smaller

Ints = tuple[int, ...]


def trailing(index: Iterable[int | slice]) -> Any:
    """A NumPy index into the last axes."""
    return (..., *index)


def check_window(needs: Needs, rank: int, padding: Padding, *steps: Shape) -> None:
    """``steps`` are the window, stride and dilation: positive integers, one for each axis."""
    needs.that(1 <= rank <= 3, "the input needs a batch, channels and 1 to 3 further axes")
    for values in steps:
        valid = len(values) == rank and all(isinstance(v, int) and v >= 1 for v in values)
        needs.that(valid, f"{values} must be {rank} positive integers")
    pairs = len(padding) == rank and all(len(pair) == 2 for pair in padding)
    needs.that(pairs, f"the padding must be {rank} (before, after) pairs")
    for width in itertools.chain(*padding):
        needs.at_least(width, 0, "padding cannot be negative")


def window_count(
    size: Dim, window: Dim, stride: int, padding: tuple[Dim, Dim], dilation: int, ceil_mode: bool
) -> Dim:
    """How many windows fit along one axis. With ``ceil_mode``, none starts past the input."""
    slack = padding[1] - (window - 1) * dilation - 1
    if ceil_mode:
        slack = smaller(slack + stride - 1, -1)
    return (size + padding[0] + slack) // stride + 1


def floor_padding(
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Sequence[tuple[Any, Any]]:
    """The padding that gives the same windows without ``ceil_mode``."""
    if not ceil_mode:
        return padding
    axes = zip(window, stride, padding, dilation, strict=True)
    return [(a, smaller(b + step - 1, (k - 1) * gap)) for k, step, (a, b), gap in axes]


def window_counts(
    needs: Needs,
    sizes: Shape,
    window: Shape,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool = False,
) -> Shape:
    check_window(needs, len(sizes), padding, window, stride, dilation)
    axes = zip(sizes, window, stride, padding, dilation, strict=True)
    counts = tuple(window_count(*axis, ceil_mode) for axis in axes)
    for count in counts:
        needs.at_least(count, 1, "the input is smaller than the window")
    return counts


def taps(
    x: Array,
    window: Sequence[int],
    stride: Ints,
    padding: Sequence[tuple[int, int]],
    dilation: Ints,
    ceil_mode: bool = False,
    fill: float = 0,
) -> Iterator[tuple[Ints, Array]]:
    """For each position in the window, the value of ``x`` there in every window."""
    axes = zip(x.shape[2:], window, stride, padding, dilation, strict=True)
    counts = [window_count(*axis, ceil_mode) for axis in axes]
    widths = [(a, b + step * ceil_mode) for (a, b), step in zip(padding, stride, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    for tap in np.ndindex(*window):
        index = (
            slice(at * gap, at * gap + (count - 1) * step + 1, step)
            for at, gap, count, step in zip(tap, dilation, counts, stride, strict=True)
        )
        yield tap, padded[trailing(index)]
