"""Sorting, sampling and the ops on boxes, in Paddle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn import functional as F

Tensor = Any


def _argsort(x: Tensor, *, axis: int, descending: bool, count: Any) -> Tensor:
    """``count`` is None in a program that wants them all."""
    if count is None or (isinstance(count, int) and count == x.shape[axis]):
        return paddle.argsort(x, axis, descending, stable=True)
    return paddle.topk(x, count, axis, descending)[1]


def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding: str, align_corners: bool
) -> Tensor:
    if mode != "linear":  # it has no cubic mode, and takes another pixel at a tie
        return NotImplemented
    return F.grid_sample(x, grid, "bilinear", padding, align_corners)


def _nms(boxes: Tensor, *counts: Tensor, threshold: float, measure: str) -> Tensor:
    if counts or boxes.ndim != 2 or measure != "plain" or not 0 <= threshold <= 1:
        return NotImplemented
    kept = paddle._C_ops.nms(boxes, threshold)
    marks = paddle.scatter(
        paddle.zeros_like(boxes[:, 0]), kept, paddle.ones_like(kept, boxes.dtype)
    )
    return paddle.cast(marks, "bool")


def multiclass_nms(boxes: Tensor, scores: Tensor, **attrs: Any) -> list[Tensor]:
    if attrs["measure"] == "plain":
        return NotImplemented  # type: ignore[no-any-return]
    limits = (attrs[name] for name in ("least_score", "most_tried", "most_kept", "threshold"))
    rest = attrs["measure"] == "checked", 1.0, attrs["background"]
    results = list(paddle._C_ops.multiclass_nms3(boxes, scores, None, *limits, *rest))
    if not attrs["marks_none"]:
        return results
    rows = results[0]
    is_any = paddle.shape(rows)[0] > 0
    ways = (lambda: paddle.assign(rows)), (lambda: paddle.full([1, 1], -1, boxes.dtype))
    return [paddle.static.nn.cond(is_any, *ways)]


def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    size: Any,
    scale: float,
    samples: int,
    aligned: bool,
) -> Tensor:
    """Paddle takes the boxes image by image, with how many each has."""
    images = paddle.cast(images, "int64")
    order = paddle.argsort(images, 0, stable=True)
    batch = paddle.arange(paddle.cast(paddle.shape(x)[0], "int64"), dtype="int64")
    is_own = paddle.equal(paddle.unsqueeze(batch, 1), paddle.unsqueeze(images, 0))
    counts = paddle.cast(paddle.sum(paddle.cast(is_own, "int64"), 1), "int32")
    y = paddle._C_ops.roi_align(
        x, paddle.gather(boxes, order), counts, *size, scale, samples, aligned
    )
    return paddle.gather(y, paddle.argsort(order, 0))


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "argsort": _argsort,
    "grid_sample": _grid_sample,
    "multiclass_nms": multiclass_nms,
    "nms": _nms,
    "nonzero": lambda mask, *, results: [paddle.flatten(paddle.nonzero(mask))],
    "roi_align": _roi_align,
}
