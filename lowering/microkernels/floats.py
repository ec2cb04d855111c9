"""Float32 products, on any CPU."""

from __future__ import annotations

from graphq.ir import FLOAT
from graphq.lowering.jit.values import Value, fma
from graphq.lowering.microkernels.lanewise import Lanewise


class Floats(Lanewise):
    dtypes = FLOAT, FLOAT
    rate = 1

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        return fma(data, weights, sums)
