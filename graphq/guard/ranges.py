"""What a range guard knows, as plain data that a file can hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from graphq.ir import Array, Graph, Node, ops

LayerKey: TypeAlias = tuple[str, int]
"""A weight op's layer, and how many of that name come before it."""


class Verdict(IntEnum):
    INSIDE = 0
    SMALLER = 1
    FAINT = 2  # smaller, but for an offset that the model has added
    LARGER = 3


@dataclass(frozen=True, eq=False)
class Bounds:
    """For the tensor that lies so many ``hops`` before ``layer``, by first operands.

    Each channel's excess over ``low`` and ``high`` is multiplied by its ``gain``. An example is
    larger if the squares of those add up to 1 at a typical position. It is smaller if no value
    reaches ``floor``, unless all are zero. With an ``offset`` for each channel, it is faint if
    that holds of its distances from those, and nothing else is asked.
    """

    layer: LayerKey
    hops: int
    low: Array
    high: Array
    gain: Array
    floor: float
    offset: Array | None = None

    def tensor(self, layer: Node) -> Node:
        for _ in range(self.hops):
            layer = layer.inputs[0]
        return layer


@dataclass(frozen=True, eq=False)
class Columns:
    """The rounding errors of a weight's input channels at ``indices``, each with its own scale."""

    indices: Array
    levels: Array
    scales: Array


@dataclass(frozen=True, eq=False)
class Repair:
    """What takes out of ``layer`` that which suits only the calibration data.

    ``larger`` and ``smaller`` are added to its bias, for an example with that verdict.
    """

    layer: LayerKey
    columns: Columns | None = None
    larger: Array | None = None
    smaller: Array | None = None


@dataclass(frozen=True, eq=False)
class RangeGuard:
    """If the graph ``is_separable``, axis 0 of every input and output is a batch of examples that
    never meet."""

    bounds: tuple[Bounds, ...]
    is_separable: bool
    repairs: tuple[Repair, ...] = ()


def layer_keys(graph: Graph) -> dict[Node, LayerKey]:
    keys, counts = {}, Counter[str]()
    for node in graph.nodes:
        if node.op in ops.WEIGHT_OPS:
            keys[node] = node.layer, counts[node.layer]
            counts[node.layer] += 1
    return keys


def keyed_layers(graph: Graph) -> dict[LayerKey, Node]:
    return {key: node for node, key in layer_keys(graph).items()}


def column_axis(layer: Node) -> int:
    """The axis of ``layer``'s weight that runs over input channels."""
    return 0 if layer.op is ops.conv_transpose else 1
