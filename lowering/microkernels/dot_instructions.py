"""One instruction for a word's products and their sum: VNNI on x86, and the dots of Arm."""

from __future__ import annotations

from dataclasses import replace

from graphq.ir import INT8, INT16, INT32, UINT8
from graphq.lowering.jit.targets import BYTE
from graphq.lowering.jit.values import Value, intrinsic
from graphq.lowering.microkernels.interface import Packed
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.plan.filters import Filter

_VNNI = "avx512vnni", "avxvnni"
_LONGEST_ROLLED = 64


class VnniBytes(Lanewise):
    features = _VNNI
    dtypes = UINT8, INT8
    rate = 4

    def pack(self, filter: Filter, taps: int) -> Packed:
        packed = super().pack(filter, taps)
        unrolls = packed.steps > _LONGEST_ROLLED and packed.steps % 2 == 0
        return replace(packed, microkernel=replace(self, unrolled=1 + unrolls))

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        name = f"x86.avx512.vpdpbusd.{sums.lanes * 32}"
        return intrinsic(name, INT32, sums.lanes, sums, data.view(UINT8), weights.view(INT8))


class VnniWords(Lanewise):
    features = _VNNI
    dtypes = INT16, INT16
    rate = 2

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        name = f"x86.avx512.vpdpwssd.{sums.lanes * 32}"
        return intrinsic(name, INT32, sums.lanes, sums, data.view(INT16), weights.view(INT16))


class NeonBytes(Lanewise):
    """The instruction takes signed data, which flipping the top bit gives."""

    features = ("dotprod",)
    dtypes = UINT8, INT8
    rate = 4
    data_offset = BYTE.middle

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        signed = data.view(INT8) ^ -self.data_offset
        return intrinsic("aarch64.neon.sdot", INT32, 4, sums, signed, weights.view(INT8))


class MixedSignBytes(Lanewise):
    """Arm's matrix extension also has a dot that takes the data as it is."""

    features = ("i8mm",)
    dtypes = UINT8, INT8
    rate = 4

    def dot(self, sums: Value, data: Value, weights: Value) -> Value:
        return intrinsic("aarch64.neon.usdot", INT32, 4, sums, data.view(UINT8), weights.view(INT8))
