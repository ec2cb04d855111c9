"""The kinds of CPU: their vectors, their features, and how each rounds floats to bytes.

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
from graphq.ir import INT16, INT32, UINT8, Encoding
from graphq.lowering.jit.ownership import with_owner
from graphq.lowering.jit.values import Value, clamp, intrinsic, joined, maximum
from graphq.lowering.runtime.arm import arm_features, is_arm

BYTE = Encoding.of_dtype(UINT8)


def to_levels(x: Value, unsigned: Encoding) -> Value:
    """Any floats rounded to the nearest levels, on any CPU."""
    shifted = clamp(maximum(x.like(unsigned.low), x), unsigned.low, unsigned.high) + 2.0**23
    return shifted.view(INT32).cast(unsigned.dtype)


def _portable_bytes(x: Value, lanes: int) -> Value:
    return to_levels(x, BYTE)


def _x86_round(x: Value) -> Value:
    if x.lanes == 8:
        return intrinsic("x86.avx.cvt.ps2dq.256", INT32, 8, x)
    rest = ("<16 x i32> poison", "i16 -1", "i32 4")  # every lane, in the current rounding mode
    return intrinsic("x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *rest)


def _x86_bytes(x: Value, lanes: int) -> Value:
    if x.lanes % lanes or x.lanes > 4 * lanes:
        return _portable_bytes(x, lanes)
    name = {8: "x86.avx2.{}", 16: "x86.avx512.{}.512"}[lanes]
    whole = [_x86_round(part) for part in x.split(lanes)]
    a, b, c, d = (whole * 4)[:4]
    halves = [
        intrinsic(name.format("packssdw"), INT16, lanes * 2, *two) for two in ((a, b), (c, d))
    ]
    packed = intrinsic(name.format("packuswb"), UINT8, lanes * 4, *halves).view(INT32)
    # Packing works inside blocks of 128 bits, and so deals the four vectors out like cards.
    order = (block * 4 + vector for vector in range(4) for block in range(lanes // 4))
    return packed.pick(order).view(UINT8).resized(x.lanes)


def _neon_bytes(x: Value, lanes: int) -> Value:
    if x.lanes % lanes:
        return _portable_bytes(x, lanes)
    whole = [intrinsic("aarch64.neon.fcvtns", INT32, 4, part) for part in x.split(4)]
    return clamp(joined(whole), BYTE.low, BYTE.high).cast(UINT8)


@dataclass(frozen=True)
class Target:
    """A kind of CPU. ``cpu`` is LLVM's name for it; an empty one means this very CPU.

    ``to_bytes`` rounds floats below 2**31 to the nearest uint8. ``needs`` are the CPU features that
    its code may use, and ``tuning`` is further features that only steer LLVM.
    """

    name: str
    lanes: int
    registers: int
    to_bytes: Callable[[Value, int], Value]
    needs: tuple[str, ...] = ()
    cpu: str = ""
    tuning: tuple[str, ...] = ()

    @property
    def block(self) -> int:
        """The lanes of four vectors, whose bytes fill one register."""
        return 4 * self.lanes


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_V3 = "x86-64-v3"
_WHOLE_DOTS = ("fast-dpwssd",)  # or LLVM splits each into two instructions, for their latency

TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", 16, 32, _x86_bytes, (*_AVX512, "avx512vnni"), tuning=_WHOLE_DOTS),
        Target("avxvnni", 8, 16, _x86_bytes, (*_AVX2, "avxvnni"), _V3, _WHOLE_DOTS),
        Target("avx512", 16, 32, _x86_bytes, _AVX512),
        Target("avx2", 8, 16, _x86_bytes, _AVX2, _V3),
        Target("i8mm", 4, 32, _neon_bytes, ("dotprod", "i8mm")),
        Target("neon", 4, 32, _neon_bytes, ("dotprod",)),
        Target("generic", 8, 16, _portable_bytes),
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
