"""Sorting, sampling and the ops on boxes, in ONNX's."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphq.export.onnx.builder import Builder
from graphq.ir import BOOL, FLOAT, INT64, Graph, Node, ops
from graphq.ir.suppression import spelled_nms, with_spelled_classes


def with_standard_nms(graph: Graph) -> Graph:
    """ONNX's own op measures overlap only in the plain way. Any other is written as a loop."""

    def standard(_: Node, node: Node) -> Node:
        if node.op is not ops.nms:
            return node
        [boxes, *counts], attrs = node.inputs, node.attrs
        is_plain = (boxes.rank, boxes.dtype, attrs["measure"], counts) == (2, FLOAT, "plain", [])
        return node if is_plain and 0 <= attrs["threshold"] <= 1 else spelled_nms(node)

    return with_spelled_classes(graph).rebuild(standard)


def _argsort(b: Builder, node: Node) -> str:
    [x], attrs = node.inputs, node.attrs
    keys = b[x]
    if x.dtype.kind == "f":  # ONNX gives NaN no place
        keys = b("Where", b("IsNaN", keys), b.const(np.inf, x.dtype), keys)
    count = b.shape([attrs["count"]])
    values = b("TopK", keys, count, axis=attrs["axis"], largest=int(attrs["descending"]))
    b.nodes[-1].output.append(order := f"{values}/order")
    return order


def _nms(b: Builder, node: Node) -> str:
    """An inverted box, which ONNX would turn round, is flattened: neither overlaps anything."""
    boxes, count = b[node.inputs[0]], b.shape(node.shape)
    low, high = (b("Slice", boxes, b.shape([at]), b.shape([at + 2]), b.shape([1])) for at in (0, 2))
    boxes = b("Unsqueeze", b("Concat", low, b("Max", low, high), axis=1), b.shape([0]))
    ranks = b("Range", b.scalar(node.shape[0]), b.const(0, INT64), b.const(-1, INT64))
    scores = b("Unsqueeze", b.cast(ranks, FLOAT), b.shape([0, 1]))
    threshold = b.const([node.attrs["threshold"]], FLOAT)
    kept = b(
        "Gather", b("NonMaxSuppression", boxes, scores, count, threshold), b.const(2, INT64), axis=1
    )
    ones = b("Expand", b.const(1, INT64), b("Shape", kept))
    return b.cast(b("ScatterElements", b("Expand", b.const(0, INT64), count), kept, ones), BOOL)


def _roi_align(b: Builder, node: Node) -> str:
    (x, boxes, images), attrs = node.inputs, node.attrs
    return b(
        *("RoiAlign", b[x], b[boxes], b.cast(b[images], INT64)),
        coordinate_transformation_mode="half_pixel" if attrs["aligned"] else "output_half_pixel",
        output_height=attrs["size"][0],
        output_width=attrs["size"][1],
        sampling_ratio=attrs["samples"],
        spatial_scale=float(attrs["scale"]),
    )


WRITERS: dict[str, Callable[[Builder, Node], str]] = {
    "argsort": _argsort,
    "nms": _nms,
    "nonzero": lambda b, node: b("Squeeze", b("NonZero", b[node.inputs[0]]), b.shape([0])),
    "roi_align": _roi_align,
}
