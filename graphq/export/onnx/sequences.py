"""Recurrent layers and reductions over segments, in ONNX's ops."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import numpy_helper

from graphq.export.onnx.builder import Builder
from graphq.ir import INT32, INT64, Node
from graphq.ir.ops.recurrence import REVERSED

# ONNX's op, where each of its gates is among graphq's, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "gru_reset_first": ("GRU", [1, 0, 2], {"linear_before_reset": 0}),
    "tanh": ("RNN", [0], {}),
    "relu": ("RNN", [0], {}),
}
_IDLE_CLIP = 1e38
"""At free sizes OpenVINO's own kernel ignores the lengths. A layer that clips gets another."""


def whole_layer(b: Builder, node: Node) -> str:
    cell, direction = node.attrs["cell"], node.attrs["direction"]
    (op, order, attrs), parameters = _CELLS[cell], node.inputs[1:5]
    (count, _, units), held = parameters[1].shape, 1 + (cell == "lstm")
    states, lengths = node.inputs[5 : 5 + held], node.inputs[5 + held :]

    def reordered(x: Node) -> str:
        gates = b("Reshape", b[x], b.shape([count, len(order), -1]))
        return b("Reshape", b("Gather", gates, b.shape(order), axis=1), b.shape(x.shape))

    of_input, of_state, *biases = map(reordered, parameters)
    if op == "RNN":
        attrs = {"activations": [cell.capitalize()] * len(REVERSED[direction])}
    if lengths:
        attrs = {**attrs, "clip": _IDLE_CLIP}
    y = b(
        *(op, b[node.inputs[0]], of_input, of_state, b("Concat", *biases, axis=1)),
        b.cast(b[lengths[0]], INT32) if lengths else "",
        *(b[state] for state in states),
        direction="bidirectional" if direction == "both" else direction,
        hidden_size=units,
        **attrs,
    )
    finals = [f"{y}/final_{at}" for at in range(held)]
    b.nodes[-1].output.extend(finals)
    steps = b("Concat", y, *(b("Unsqueeze", x, b.shape([0])) for x in finals), axis=0)
    return b("Reshape", b("Transpose", steps, perm=(0, 2, 1, 3)), b.shape([0, 0, node.shape[2]]))


def count_to(b: Builder, node: Node) -> str:
    return b("Range", b.const(0, INT64), b[node.inputs[0]], b.const(1, INT64))


def reduce_segments(b: Builder, node: Node) -> str:
    """Each row is scattered to the count of the bounds up to it. The first and last are cut off."""
    (x, bounds), (count, width) = node.inputs, node.shape
    reduction, start = ("add", 0) if node.attrs["reduction"] == "sum" else ("max", -np.inf)

    def filled(value: float, dtype: np.dtype[Any], *shape: Any) -> str:
        fill = numpy_helper.from_array(np.array([value], dtype))
        return b("ConstantOfShape", b.shape(shape), value=fill)

    marks = filled(0, INT64, x.shape[0] + 1), b[bounds], filled(1, INT64, count + 1)
    numbers = b("CumSum", b("ScatterElements", *marks, reduction="add"), b.const(0, INT64))
    numbers = b("Unsqueeze", b("Slice", numbers, b.shape([0]), b.shape([-1])), b.shape([1]))
    places = b("Expand", numbers, b.shape(x.shape))
    totals = filled(start, node.dtype, count + 2, width)
    totals = b("ScatterElements", totals, places, b[x], reduction=reduction)
    return b("Slice", totals, b.shape([1]), b.shape([-1]))
