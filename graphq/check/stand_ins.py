"""Made-up inputs, to time a model and to count its work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from graphq.check.bounds import bounding_inputs
from graphq.ir import Array, Graph, Node
from graphq.ir.size import evaluate, resolve, symbol_name, symbols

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
    """Integers are zero, the one index that every table has; masks and lengths hide nothing."""
    rng, bounds = np.random.default_rng(0), bounding_inputs(graph)
    axes = (zip(x.shape, shape, strict=True) for x, shape in zip(graph.inputs, shapes, strict=True))
    known = {name: n for pairs in axes for size, n in pairs if (name := symbol_name(size))}

    def whole(node: Node) -> int:
        if node in bounds:
            return evaluate(bounds[node], dict.fromkeys(symbols(bounds[node]), 1) | known)
        return node.dtype.kind == "b" or "mask" in node.attrs["name"]

    return [
        rng.standard_normal(shape).astype(node.dtype)
        if node.dtype.kind == "f"
        else np.full(shape, whole(node), node.dtype)
        for node, shape in zip(graph.inputs, shapes, strict=True)
    ]
