"""Integer products spelled out in plain arithmetic, on any CPU."""

from __future__ import annotations

from graphq.ir import INT8, INT16, INT32, UINT8
from graphq.lowering.jit.values import Value
from graphq.lowering.microkernels.lanewise import Lanewise


class PortableWords(Lanewise):
    dtypes = INT16, INT16
    rate = 2 / 6
    spare = 6

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        products = data.view(INT16).cast(INT32) * weights.view(INT16).cast(INT32)
        even, odd = (products.pick(range(side, products.lanes, 2)) for side in (0, 1))
        return sums + (even + odd)


class PortableBytes(PortableWords):
    """The lower byte of each 16 bits, and then the upper one."""

    dtypes = UINT8, INT8
    rate = 4 / 17

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        x, w = data.view(INT16), weights.view(INT16)
        sums = super().dot(sums, x & 0xFF, (w << 8) >> 8)
        return super().dot(sums, (x >> 8) & 0xFF, w >> 8)
