"""Sorting, selecting by a mask, and what detectors do with boxes."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.spellings import typed
from graphq.frontends.torch.converters import pointwise  # noqa: F401, for its `where`
from graphq.frontends.torch.converters.table import CONVERTERS, axis_of, converts
from graphq.ir import FLOAT, INT32, INT64, Dim, Node, TensorType, ops

FINDS_A_SIZE = ("nonzero", "nonzero_numpy", "where", "masked_select", "index", "torchvision.nms")
"""These converters fix the size of their result that depends on values."""

_MODES, _PADDINGS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


def _ordered(x: Node, dim: int, descending: bool, count: Dim | None = None) -> tuple[Node, Node]:
    axis, keys = axis_of(x, dim), x if x.dtype.itemsize >= 4 else typed(x, INT32)
    count = x.shape[axis] if count is None else count
    order = ops.argsort(keys, axis=axis, descending=bool(descending), count=count)
    return ops.picked_along(x, order, axis), order


@converts("sort", ops.argsort)
def sort(
    out: Any, x: Node, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Node, Node]:
    return _ordered(x, dim, descending)


@converts("argsort", ops.argsort)
def argsort(out: Any, x: Node, dim: int = -1, descending: bool = False, stable: Any = None) -> Node:
    return _ordered(x, dim, descending)[1]


@converts("topk", ops.argsort)
def topk(
    out: Any, x: Node, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, Node]:
    """torch leaves open which of equal values come first. Here the earliest do."""
    return _ordered(x, dim, largest, k)


@converts("nonzero", ops.nonzero)
def nonzero(out: TensorType, x: Node) -> Node:
    require(x.rank)
    return spellings.true_coordinates(x, out.shape[0])


_choose = CONVERTERS["where"]


@converts("nonzero_numpy", ops.nonzero)
def nonzero_by_axis(out: Any, x: Node) -> list[Node]:
    require(x.rank)
    rows = spellings.true_coordinates(x, out[0].shape[0])
    return [ops.reshaped(y, rows.shape[:1]) for y in spellings.pieces(rows, 1, [1] * x.rank)]


def where(out: Any, condition: Node, *choices: Any) -> Any:
    """With no choices, it is ``nonzero``."""
    return _choose(out, condition, *choices) if choices else nonzero_by_axis(out, condition)


CONVERTERS["where"] = where


@converts("masked_select", ops.nonzero)
def masked_select(out: TensorType, x: Node, mask: Node) -> Node:
    return spellings.masked_values(x, mask, out.shape[0])


@converts("torchvision.nms", ops.nms)
def nms(out: TensorType, boxes: Node, scores: Node, threshold: float) -> Node:
    """torchvision compares in float64, so a float32 threshold is rounded down."""
    if boxes.dtype == FLOAT:
        near = np.float32(threshold)
        threshold = float(near if float(near) <= threshold else np.nextafter(near, -np.inf))
    order = _ordered(scores, 0, True)[1]
    listed = ops.reshaped(boxes, (scores.shape[0], 4))
    kept = ops.nms(ops.take(listed, order, axis=0), threshold=threshold)
    return spellings.masked(order, kept, 0, out.shape[0])


@converts("torchvision.roi_align", ops.roi_align)
def roi_align(
    out: Any, x: Node, rois: Node, scale: float, height: Dim, width: Dim, ratio: int, aligned: bool
) -> Node:
    require(isinstance(height, int) and isinstance(width, int))
    rois = ops.reshaped(rois, (rois.shape[0], 5))
    images = typed(ops.reshaped(ops.sliced(rois, 1, 0, 1), rois.shape[:1]), INT64)
    attrs = {"scale": float(scale), "samples": max(ratio, 0), "aligned": aligned}
    return ops.roi_align(x, ops.sliced(rois, 1, 1, None), images, size=(height, width), **attrs)


@converts("grid_sampler grid_sampler_2d grid_sampler_3d", ops.grid_sample)
def grid_sampler(out: Any, x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    return ops.grid_sample(
        x, grid, mode=_MODES[mode], padding=_PADDINGS[padding], align_corners=corners
    )
