"""The kinds of CPU: their vectors, their features, and how each rounds floats to levels.

The instructions that multiply are in ``microkernels``, which are chosen by those features.
"""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import binding as llvm

from graphq.errors import GraphqError
from graphq.ir import INT16, INT32, INT64, UINT8, UINT16, Encoding
from graphq.lowering.jit.ownership import with_owner
from graphq.lowering.jit.values import DType, Value, clamp, intrinsic, joined, maximum, minimum
from graphq.lowering.runtime.arm import arm_features, is_arm

BYTE = Encoding.of_dtype(UINT8)


def _portable_levels(x: Value, unsigned: Encoding, lanes: int) -> Value:
    shifted = minimum(maximum(x.like(unsigned.low), x), unsigned.high) + 2.0**23
    return shifted.view(INT32).cast(unsigned.dtype)


def _x86_round(x: Value) -> Value:
    if x.lanes == 8:
        return intrinsic("x86.avx.cvt.ps2dq.256", INT32, 8, x)
    rest = ("<16 x i32> poison", "i16 -1", "i32 4")  # every lane, in the current rounding mode
    return intrinsic("x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *rest)


def _x86_levels(x: Value, unsigned: Encoding, lanes: int) -> Value:
    """Packing works inside blocks of 128 bits, and so deals the vectors out like cards."""
    if x.lanes % lanes:
        return _portable_levels(x, unsigned, lanes)
    if x.lanes > (most := 4 * lanes):
        blocks = (x.pick(range(at, min(at + most, x.lanes))) for at in range(0, x.lanes, most))
        levels = [_x86_levels(block, unsigned, lanes).resized(most) for block in blocks]
        return joined(levels).resized(x.lanes)

    def packed(how: str, dtype: DType, a: Value, b: Value) -> Value:
        name = {8: "x86.avx2.{}", 16: "x86.avx512.{}.512"}[lanes].format(how)
        return intrinsic(name, dtype, 2 * a.lanes, a, b)

    a, b, c, d = ([_x86_round(part) for part in x.split(lanes)] * 4)[:4]
    if unsigned != BYTE:
        order = [block * 2 + vector for vector in range(2) for block in range(lanes // 4)]
        halves = [packed("packusdw", UINT16, *two).view(INT64) for two in ((a, b), (c, d))]
        return joined([half.pick(order) for half in halves]).view(UINT16).resized(x.lanes)
    order = [block * 4 + vector for vector in range(4) for block in range(lanes // 4)]
    halves = [packed("packssdw", INT16, *two) for two in ((a, b), (c, d))]
    return packed("packuswb", UINT8, *halves).view(INT32).pick(order).view(UINT8).resized(x.lanes)


def _neon_levels(x: Value, unsigned: Encoding, lanes: int) -> Value:
    if x.lanes % lanes:
        return _portable_levels(x, unsigned, lanes)
    whole = [intrinsic("aarch64.neon.fcvtns", INT32, 4, part) for part in x.split(4)]
    return clamp(joined(whole), unsigned.low, unsigned.high).cast(unsigned.dtype)


@dataclass(frozen=True)
class Target:
    """A kind of CPU. ``cpu`` is LLVM's name for it; an empty one means this very CPU.

    ``needs`` are the CPU features that its code may use, and ``tuning`` is further features that
    only steer LLVM.
    """

    name: str
    lanes: int
    registers: int
    rounding: Callable[[Value, Encoding, int], Value]
    needs: tuple[str, ...] = ()
    cpu: str = ""
    tuning: tuple[str, ...] = ()

    @property
    def block(self) -> int:
        """The lanes of four vectors, whose bytes fill one register."""
        return 4 * self.lanes

    def to_levels(self, x: Value, unsigned: Encoding) -> Value:
        """Floats below 2**31, rounded to the nearest levels."""
        return self.rounding(x, unsigned, self.lanes)


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_V3 = "x86-64-v3"
_WHOLE_DOTS = ("fast-dpwssd",)  # or LLVM splits each into two instructions, for their latency

TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", 16, 32, _x86_levels, (*_AVX512, "avx512vnni"), tuning=_WHOLE_DOTS),
        Target("avxvnni", 8, 16, _x86_levels, (*_AVX2, "avxvnni"), _V3, _WHOLE_DOTS),
        Target("avx512", 16, 32, _x86_levels, _AVX512),
        Target("avx2", 8, 16, _x86_levels, _AVX2, _V3),
        Target("i8mm", 4, 32, _neon_levels, ("dotprod", "i8mm")),
        Target("neon", 4, 32, _neon_levels, ("dotprod",)),
        Target("generic", 8, 16, _portable_levels),
    )
}
"""Fastest first."""


@functools.cache
def host_features() -> dict[str, bool]:
    if is_x86():
        return dict(with_owner(lambda _: llvm.get_host_cpu_features()))
    if not is_arm():
        raise GraphqError(
            f"graphq has no kernels for {platform.machine()}; run it on x86-64 or 64-bit Arm."
        )
    # LLVM does not report Arm's dot product instructions on every system.
    # LLVM also takes a core's name to mean scalable vectors, which a system may have turned off.
    return {**arm_features(), "sve": False, "sme": False}


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "amd64")


def supported() -> list[Target]:
    """The targets that this CPU runs, fastest first."""
    features = host_features()
    return [t for t in TARGETS.values() if all(features.get(name) for name in t.needs)]


def chosen() -> Target:
    """The target that ``GRAPHQ_TARGET`` names, or else the fastest."""
    runs = {target.name: target for target in supported()}
    name = os.environ.get("GRAPHQ_TARGET", "").strip().lower() or next(iter(runs))
    if name not in runs:
        why = "this CPU does not run it" if name in TARGETS else "graphq has no such target"
        raise GraphqError(
            f"GRAPHQ_TARGET is {name!r}, but {why}; unset it, or use one of {', '.join(runs)}."
        )
    return runs[name]
