"""An SSD detector's prior boxes, and its predictions decoded against them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.spellings import typed
from graphq.ir import Node, const, ops

_SAME_RATIO = 1e-6


def _sides(
    least: Sequence[float], most: Sequence[float], ratios: Sequence[float], squares_first: bool
) -> Iterator[tuple[float, float]]:
    """The width and height of each of a cell's boxes."""
    for at, side in enumerate(least):
        square, *oblongs = [(side * math.sqrt(r), side / math.sqrt(r)) for r in ratios]
        large = [(math.sqrt(side * most[at]),) * 2] if most else []
        yield from [square, *large, *oblongs] if squares_first else [square, *oblongs, *large]


@converts("prior_box")
def _prior_box(
    x: Node,
    image: Node,
    *,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool,
) -> tuple[Node, Node]:
    """They follow from sizes alone, and so are worked out once for each."""
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= _SAME_RATIO for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    halves = np.array([*_sides(min_sizes, max_sizes, ratios, min_max_aspect_ratios_order)]) / 2
    shape, corners = (*x.shape[2:], len(halves), 1), []
    for sign in (-1, 1):
        for axis, step, half in zip((1, 0), (step_w, step_h), halves.T, strict=True):
            cells, whole = (typed(y.shape[2 + axis], x.dtype) for y in (x, image))
            stride = typed(step, x.dtype) if step_w and step_h else whole / cells
            centres = (typed(ops.arange(count=shape[axis]), x.dtype) + offset) * stride
            centres = view(centres, ops.with_size((1, 1, 1, 1), axis, shape[axis]))
            corners.append(ops.expand((centres + sign * half[:, None]) / whole, shape=shape))
    boxes = ops.concat(*corners, axis=3)
    boxes = ops.clip(boxes, low=0.0, high=1.0) if clip else boxes
    return boxes, ops.expand(const(variances, x.dtype), shape=boxes.shape)


@converts("box_coder")
def _box_coder(
    priors: Node,
    variances: Node | None,
    x: Node,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: Sequence[float],
) -> Node:
    require(code_type == "decode_center_size" and x.rank == 3 and axis in (0, 1))
    x, along = view(x, (*x.shape[:2], 4)), (priors.shape[0], *[1] * axis, 4)
    if variances or variance:
        x = x * (view(variances, along) if variances else const(variance, x.dtype))

    def halves(y: Node) -> tuple[Node, Node]:
        return ops.sliced(y, y.rank - 1, 0, 2), ops.sliced(y, y.rank - 1, 2, 4)

    (low, high), (shift, growth) = halves(view(priors, along)), halves(x)
    edge = 0 if box_normalized else 1
    size = high - low + edge
    centre, half = shift * size + (low + size / 2), ops.exp(growth) * size / 2
    return ops.concat(centre - half, centre + half - edge, axis=2)
