"""The multiply-adds of a layer that graphq does not compile, from its shapes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

_Shapes: TypeAlias = Sequence[tuple[int, ...]]


def weight_work(weights: _Shapes, inputs: _Shapes, outputs: _Shapes) -> int:
    """Each weight counts once for each position of the first float input or of the result.

    That is exact for linear, convolution and recurrent layers. A lookup table has no float input,
    and counts for nothing.
    """
    if not inputs:
        return 0
    x, y = inputs[0], outputs[0] if outputs else ()

    def positions(weight: tuple[int, ...]) -> int:
        if len(weight) == len(x) == len(y) > 2 and weight[0] in (x[1], y[1]):
            is_transposed = weight[0] != y[1]
            return x[0] * math.prod((x if is_transposed else y)[2:])
        if len(weight) == 2 and any(x[-1:] in (each[:1], each[1:]) for each in weights):
            return math.prod(x[:-1])
        return 1

    return sum(math.prod(weight) * positions(weight) for weight in weights)
