"""Sorting, selecting by a mask, and what detectors do with boxes.

``fresh`` gives a symbol for each size that depends on values.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphq.frontends import spellings
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import axes_of, sizes
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.ir import INT32, INT64, Node, Size, TensorType, ops

_MODES = {"bilinear": "linear", "nearest": "nearest"}


@converts("argsort", ops.argsort)
def _argsort(x: Node, *, axis: int, descending: bool) -> tuple[Node, Node]:
    require(x.rank)
    (axis,) = axes_of(axis, x.rank)
    return ops.sorted_along(x, axis, descending, x.shape[axis])


@converts("topk", ops.argsort)
def _topk(x: Node, count: Node, *, axis: int, largest: bool) -> tuple[Node, Node]:
    """Paddle leaves open which of equal values come first. Here the earliest do."""
    require(x.rank)
    return ops.sorted_along(x, axes_of(axis, x.rank)[0], largest, sizes(count)[0])


@converts("nonzero", ops.nonzero)
def _nonzero(x: Node, *, fresh: Iterator[Size]) -> Node:
    require(x.rank)
    return spellings.true_coordinates(x, next(fresh))


@converts("masked_select", ops.nonzero)
def _masked_select(x: Node, mask: Node, *, fresh: Iterator[Size]) -> Node:
    return spellings.masked_values(x, mask, next(fresh))


@converts("nms", ops.nms)
def _nms(boxes: Node, *, threshold: float, fresh: Iterator[Size]) -> Node:
    return ops.true_positions(
        ops.nms(view(boxes, (boxes.shape[0], 4)), threshold=threshold), next(fresh)
    )


def _classes(marks_none: bool) -> Any:
    def convert(
        boxes: Node,
        scores: Node,
        counts: Node | None = None,
        *,
        score_threshold: float,
        nms_top_k: int,
        keep_top_k: int,
        nms_threshold: float = 0.3,
        normalized: bool = True,
        nms_eta: float = 1.0,
        background_label: int = 0,
        fresh: Iterator[Size],
    ) -> tuple[Node, ...]:
        require(counts is None and (nms_eta >= 1 or nms_threshold <= 0.5))  # or the limit shrinks
        found = next(fresh)
        results = [TensorType(boxes.dtype, (found, next(fresh) if marks_none else 6))]
        if not marks_none:
            results += [TensorType(INT32, (found, 1)), TensorType(INT32, scores.shape[:1])]
        node = ops.multiclass_nms(
            view(boxes, (scores.shape[0], scores.shape[-1], 4)),
            scores,
            least_score=score_threshold,
            most_tried=max(nms_top_k, -1),
            threshold=nms_threshold,
            measure="checked" if normalized else "pixels",
            most_kept=max(keep_top_k, -1),
            background=background_label,
            marks_none=marks_none,
            results=results,
        )
        return tuple(ops.items(node))

    return convert


converts("multiclass_nms", ops.multiclass_nms)(_classes(marks_none=True))
converts("multiclass_nms3", ops.multiclass_nms)(_classes(marks_none=False))


@converts("roi_align", ops.roi_align)
def _roi_align(
    x: Node,
    boxes: Node,
    counts: Node | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Node:
    """A box's image is the number of images whose boxes end before it."""
    require(counts)  # without them, the boxes' LoD tells
    assert counts is not None
    ends = ops.cumsum(spellings.typed(view(counts, (-1, 1)), INT64), axis=0)
    is_past = ops.less_equal(ends, ops.arange(count=boxes.shape[0]))
    images = view(ops.reduce_sum(spellings.typed(is_past, INT64), axes=(0,)), boxes.shape[:1])
    attrs = {"scale": spatial_scale, "samples": max(sampling_ratio, 0), "aligned": aligned}
    return ops.roi_align(
        x, view(boxes, (boxes.shape[0], 4)), images, size=(pooled_height, pooled_width), **attrs
    )


@converts("grid_sample", ops.grid_sample)
def _grid_sample(x: Node, grid: Node, *, mode: str, padding_mode: str, align_corners: bool) -> Node:
    require(mode in _MODES)
    return ops.grid_sample(
        x, grid, mode=_MODES[mode], padding=padding_mode, align_corners=align_corners
    )
