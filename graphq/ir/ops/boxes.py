"""Non-maximum suppression. A box is its left, top, right and bottom."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.ir.node import BOOL, INT32, INT64, Array, Needs, TensorType, primitive

MEASURES = ("plain", "checked", "pixels")
"""How two boxes' overlap is found, as their intersection over their union.

A ``plain`` one takes the corners as they come, and is too much only if it is a number. In the other
two an inverted box has no area, boxes that lie apart have no overlap, and NaN is too much. With
``pixels``, a box includes its right and bottom edges.
"""


def too_close(xp: Any, a: Any, b: Any, threshold: Any, measure: str) -> Any:
    """For the corners of two boxes, in any kind of value.

    ``xp`` has that kind's ``where``, ``less``, ``less_equal``, ``logical_or`` and ``logical_not``.
    """

    def pick(first: Any, second: Any, yes: Any, no: Any) -> Any:
        return xp.where(xp.less(first, second), yes, no)

    def any_less(*pairs: tuple[Any, Any]) -> Any:
        found = xp.less(*pairs[0])
        return xp.logical_or(found, any_less(*pairs[1:])) if pairs[1:] else found

    def area(width: Any, height: Any) -> Any:
        return (width + 1) * (height + 1) if measure == "pixels" else width * height

    low = [pick(a[at], b[at], b[at], a[at]) for at in (0, 1)]
    sides = [pick(b[at], a[at], b[at], a[at]) - low[at - 2] for at in (2, 3)]
    areas = [area(x[2] - x[0], x[3] - x[1]) for x in (a, b)]
    if measure == "plain":
        shared = area(*(pick(0, side, side, 0) for side in sides))
        return xp.less(threshold, shared / (areas[0] + areas[1] - shared))
    inverted = (any_less((x[2], x[0]), (x[3], x[1])) for x in (a, b))
    first, second = map(xp.where, inverted, (0, 0), areas)
    apart = any_less(*((x[at + 2], y[at]) for x, y in ((a, b), (b, a)) for at in (0, 1)))
    overlap = xp.where(apart, 0, area(*sides) / (first + second - area(*sides)))
    return xp.logical_not(xp.less_equal(overlap, threshold))


def _nms(boxes: Array, counts: Array | None = None, *, threshold: float, measure: str) -> Array:
    kept = np.zeros(boxes.shape[:-1], BOOL)
    limit = boxes.dtype.type(threshold)
    for row in np.ndindex(*boxes.shape[:-2]):
        waiting = np.arange(boxes.shape[-2])
        waiting = waiting if counts is None else waiting[waiting < counts[row]]
        while len(waiting):
            kept[row][best := waiting[0]], waiting = True, waiting[1:]
            waiting = waiting[
                ~too_close(np, boxes[row][waiting].T, boxes[row][best], limit, measure)
            ]
    return kept


def _check_boxes(needs: Needs, boxes: TensorType, measure: str) -> None:
    needs.floats(boxes)
    needs.that(boxes.rank >= 2 and boxes.shape[-1] == 4, "a box must be four numbers")
    needs.that(measure in MEASURES, f"unknown measure {measure!r}")


@primitive(_nms)
def nms(
    needs: Needs, boxes: TensorType, *counts: TensorType, threshold: float, measure: str = "plain"
) -> TensorType:
    """Which of a list of boxes overlap no earlier one that is kept by more than ``threshold``.

    Leading axes number the lists. With ``counts``, only so many of each are candidates.
    """
    _check_boxes(needs, boxes, measure)
    kinds = [(x.dtype, x.rank) for x in counts]
    needs.that(kinds in ([], [(INT64, boxes.rank - 2)]), "each list must have one int64 count")
    for size, wanted in zip(counts[0].shape if counts else (), boxes.shape, strict=False):
        needs.equal(size, wanted, "each list must have one count")
    return TensorType(BOOL, boxes.shape[:-1])


def _multiclass_nms(boxes: Array, scores: Array, **attrs: Any) -> list[Array]:
    found: list[tuple[int, int, int]] = []
    rule = {name: attrs[name] for name in ("threshold", "measure")}
    most_tried, most_kept = (
        n if n >= 0 else None for n in (attrs["most_tried"], attrs["most_kept"])
    )
    for image, table in enumerate(scores):
        kept = []
        for label in (label for label in range(len(table)) if label != attrs["background"]):
            tried = np.flatnonzero(table[label] > table.dtype.type(attrs["least_score"]))
            tried = tried[np.argsort(-table[label, tried], kind="stable")][:most_tried]
            kept += [(image, label, box) for box in tried[_nms(boxes[image, tried], **rule)]]
        best = sorted(kept, key=lambda at: -scores[at])[:most_kept]
        found += sorted(best, key=lambda at: at[1])
    image, label, box = np.array(found, INT64).reshape(-1, 3).T
    rows = np.column_stack([label, scores[image, label, box], boxes[image, box]]).astype(
        boxes.dtype
    )
    if attrs["marks_none"]:
        return [rows if found else np.full((1, 1), -1, boxes.dtype)]
    counts = np.bincount(image, minlength=len(boxes))
    return [rows, (image * boxes.shape[1] + box)[:, None].astype(INT32), counts.astype(INT32)]


@primitive(_multiclass_nms, has_items=True)
def multiclass_nms(
    needs: Needs,
    boxes: TensorType,
    scores: TensorType,
    *,
    least_score: float,
    most_tried: int,
    threshold: float,
    measure: str,
    most_kept: int,
    background: int,
    marks_none: bool,
    results: tuple[TensorType, ...],
) -> TensorType:
    """``nms`` for each image and class, on the best boxes that score over ``least_score``.

    ``scores`` are (images, classes, boxes), and a limit of -1 is none. It gives a row of class,
    score and corners for each box that an image keeps, by class and then by score; a column of
    their positions among all boxes; and how many each image has. If it ``marks_none``, it gives
    only the rows, and ``[[-1]]`` where there are none.
    """
    _check_boxes(needs, boxes, measure)
    needs.floats(boxes, scores)
    needs.that(boxes.rank == scores.rank == 3, "the boxes and the scores must have three axes")
    needs.equal(boxes.shape[0], scores.shape[0], "the boxes and the scores must be of one batch")
    needs.equal(boxes.shape[1], scores.shape[2], "each box must have a score")
    wanted = [(boxes.dtype, 2), (INT32, 2), (INT32, 1)][: 1 if marks_none else 3]
    needs.that([(x.dtype, x.rank) for x in results] == wanted, "its results are of other types")
    return TensorType(BOOL, ())
