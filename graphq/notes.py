"""What quantization decided and measured, as plain data that a file can hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphq.ir import Array, Graph, Node, const


@dataclass(frozen=True)
class Histogram:
    """A sample of a layer's input, in equal bins between ``edges``, and the range ``kept``."""

    edges: tuple[float, float]
    counts: tuple[int, ...]
    kept: tuple[float, float]


@dataclass(frozen=True)
class LayerNote:
    """One weight op or embedding. A layer that is called twice has two, in the graph's order.

    The two ratios are of the op's output against float, in dB: with only this op in int8, and with
    everything before it too. ``clipped`` is the share of its input's values outside their range.
    ``output_range`` holds each output channel's least and greatest value, for a portable conv.
    ``merged`` names the other layers whose weights this op holds, such as a key and a value.
    ``multiply_adds`` is noted for a layer that is in no graph, or in one that finds its own sizes.
    """

    name: str
    reason: str
    scales: str = ""
    alone_db: float | None = None
    accumulated_db: float | None = None
    clipped: float | None = None
    histogram: Histogram | None = None
    output_range: Array | None = field(default=None, compare=False)
    merged: tuple[str, ...] = ()
    multiply_adds: int | None = None


@dataclass(frozen=True)
class Speed:
    """One call of the float model and one of its quantized form, on inputs of ``shapes``."""

    float_seconds: float
    seconds: float
    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Notes:
    """``rules`` counts the rewrites made, and ``shapes`` are those of the example's inputs.

    The two ratios are of the whole model against the user's, on the inputs ``measured_on``. A part
    of a model has so many ``calls`` for one of the whole. No file holds ``before`` or ``speed``.
    A model ``has_step`` if its graph, a token at a time, was found to answer as with its cache.
    """

    layers: tuple[LayerNote, ...] = ()
    rules: Mapping[str, int] = field(default_factory=dict)
    shapes: tuple[tuple[int, ...], ...] = ()
    sqnr_db: float | None = None
    messages: tuple[str, ...] = ()
    before: Graph | None = None
    worst_sqnr_db: float | None = None
    measured_on: str = ""
    calls: int = 1
    speed: Speed | None = None
    has_step: bool = False


def outline(graph: Graph) -> Graph:
    """``graph`` for drawing only: its weights keep their shapes and take no memory."""

    def hollow(_: Node, node: Node) -> Node:
        if not node.is_const or node.value.size <= 1:
            return node
        blank = np.broadcast_to(np.zeros((), node.dtype), node.value.shape)
        return const(blank, node.dtype).named(node.layer)

    return graph.rebuild(hollow)
