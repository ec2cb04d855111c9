"""Made-up operands, on which a host op shows the types of its results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.frontends.converting.values import constant, symbolic
from graphq.ir import Array, Node, TensorType
from graphq.ir.size import evaluate, resolve


def stand_in(node: Node, sizes: dict[str, int]) -> Array | TensorType:
    """Its value if that follows from the sizes, or else its type."""
    if (value := constant(node)) is not None:
        return value
    if (value := symbolic(node)) is not None:
        return np.array([evaluate(n, sizes) for n in value.flat], node.dtype).reshape(value.shape)
    return TensorType(node.dtype, resolve(node.shape, sizes))


def made_up(operands: Sequence[Array | TensorType]) -> list[Array]:
    random = np.random.default_rng(0)

    def drawn(tensor: TensorType) -> Array:
        shape = resolve(tensor.shape, {})
        is_float = tensor.dtype.kind == "f"
        return np.asarray(random.random(shape) if is_float else np.ones(shape), tensor.dtype)

    return [drawn(x) if isinstance(x, TensorType) else x for x in operands]
