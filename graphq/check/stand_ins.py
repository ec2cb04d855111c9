"""Made-up inputs, to time a model and to count its work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphq.ir import Array, Graph, Node
from graphq.ir.size import resolve, symbols

Shapes = Sequence[tuple[int, ...]]
_SIDE, _LENGTH = 224, 128


def usual_shapes(
    graph: Graph,
    side: int | None = None,
    last: int | None = None,
    known: Mapping[str, int] | None = None,
) -> Shapes:
    """A batch of one, with a common size for any other axis that is free, or the sizes given."""

    def usual(node: Node, axis: int) -> int:
        return (axis == node.rank - 1 and last) or side or (_SIDE if node.rank >= 4 else _LENGTH)

    sizes = {
        name: usual(node, axis) if axis else 1
        for node in graph.inputs
        for axis, size in enumerate(node.shape)
        for name in symbols(size)
    }
    return [resolve(node.shape, {**sizes, **(known or {})}) for node in graph.inputs]


def stand_ins(graph: Graph, shapes: Shapes) -> list[Array]:
    """Integers are zero, the one index that every table has; a mask hides nothing."""
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal(shape).astype(node.dtype)
        if node.dtype.kind == "f"
        else np.full(shape, node.dtype.kind == "b" or "mask" in node.attrs["name"], node.dtype)
        for node, shape in zip(graph.inputs, shapes, strict=True)
    ]
