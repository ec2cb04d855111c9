"""Made-up inputs, to time a model and to count its work."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.ir import Array, Graph
from graphq.ir.size import resolve, symbols

Shapes = Sequence[tuple[int, ...]]
_SIDE, _LENGTH = 224, 128


def usual_shapes(graph: Graph) -> Shapes:
    """A batch of one, with a common size for any other axis that is free."""
    known = {
        name: 1 if axis == 0 else _SIDE if node.rank >= 4 else _LENGTH
        for node in graph.inputs
        for axis, size in enumerate(node.shape)
        for name in symbols(size)
    }
    return [resolve(node.shape, known) for node in graph.inputs]


def stand_ins(graph: Graph, shapes: Shapes) -> list[Array]:
    """Integers are zero, the one index that every table has; a mask hides nothing."""
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal(shape).astype(node.dtype)
        if node.dtype.kind == "f"
        else np.full(shape, node.dtype.kind == "b" or "mask" in node.attrs["name"], node.dtype)
        for node, shape in zip(graph.inputs, shapes, strict=True)
    ]
