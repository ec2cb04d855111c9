"""What differs between CPUs: a vector width, a register count and a few primitives.

No other file names an instruction set.
"""

from __future__ import annotations

import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import binding as llvm
from numpy._core._multiarray_umath import __cpu_features__

from graphq.errors import GraphqError
from graphq.ir import INT8, INT32, UINT8
from graphq.lowering.jit.ownership import with_owner
from graphq.lowering.jit.values import INT16, DType, Value, clamp, joined, maximum, type_text

Dot: TypeAlias = Callable[[Value, Value, Value], Value]

DOT_DEPTH = 4
"""How many byte products each lane of a dot product sums."""
SHUFFLED = 16
"""How many neighbouring bytes a shuffle reorders among themselves."""


def _intrinsic(name: str, dtype: DType, lanes: int, *operands: Value | str) -> Value:
    first = next(operand for operand in operands if isinstance(operand, Value))
    listed = ", ".join(map(str, operands))
    return first.new(f"call {type_text(dtype, lanes)} @llvm.{name}({listed})", dtype, lanes)


def portable_word_dot(sums: Value, data: Value, weights: Value) -> Value:
    """``sums`` plus, in each lane, two signed 16-bit values times two such weights."""
    products = data.view(INT16).cast(INT32) * weights.view(INT16).cast(INT32)
    even, odd = (products.pick(range(side, products.lanes, 2)) for side in (0, 1))
    return sums + (even + odd)


def portable_dot(sums: Value, data: Value, weights: Value) -> Value:
    """``sums`` plus, in each lane, four unsigned bytes of ``data`` times four signed weights."""
    x, w = data.view(INT16), weights.view(INT16)
    sums = portable_word_dot(sums, x & 255, (w << 8) >> 8)
    return portable_word_dot(sums, (x >> 8) & 255, w >> 8)


def _vnni_dot(sums: Value, data: Value, weights: Value) -> Value:
    name = f"x86.avx512.vpdpbusd.{sums.lanes * 32}"
    return _intrinsic(name, INT32, sums.lanes, sums, data.view(UINT8), weights.view(INT8))


def _vnni_word_dot(sums: Value, data: Value, weights: Value) -> Value:
    name = f"x86.avx512.vpdpwssd.{sums.lanes * 32}"
    return _intrinsic(name, INT32, sums.lanes, sums, data.view(INT16), weights.view(INT16))


def _x86_word_dot(sums: Value, data: Value, weights: Value) -> Value:
    name = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[sums.lanes]
    return sums + _intrinsic(name, INT32, sums.lanes, data.view(INT16), weights.view(INT16))


def _x86_pairs(data: Value, weights: Value) -> Value:
    name = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[data.lanes]
    return _intrinsic(name, INT16, data.lanes * 2, data.view(UINT8), weights.view(INT8))


def _paired_dot(sums: Value, data: Value, weights: Value) -> Value:
    pairs = _x86_pairs(data, weights)
    return _x86_word_dot(sums, pairs, pairs.like(1))


def _neon_dot(sums: Value, data: Value, weights: Value) -> Value:
    signed = data.view(INT8) ^ -128
    return _intrinsic("aarch64.neon.sdot", INT32, 4, sums, signed, weights.view(INT8))


def _x86_permute(vector: Value, order: Value) -> Value:
    name = {8: "x86.avx2.permd", 16: "x86.avx512.permvar.si.512"}[vector.lanes]
    return _intrinsic(name, INT32, vector.lanes, vector, order)


def _x86_shuffle(data: Value, order: Value) -> Value:
    name = {32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}[data.lanes]
    return _intrinsic(name, UINT8, data.lanes, data, order)


def _portable_bytes(x: Value, lanes: int) -> Value:
    shifted = clamp(maximum(x.like(0), x), 0, 255) + 2.0**23
    return shifted.view(INT32).cast(UINT8)


def _x86_round(x: Value) -> Value:
    if x.lanes == 8:
        return _intrinsic("x86.avx.cvt.ps2dq.256", INT32, 8, x)
    rest = ("<16 x i32> poison", "i16 -1", "i32 4")  # every lane, in the current rounding mode
    return _intrinsic("x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *rest)


def _x86_bytes(x: Value, lanes: int) -> Value:
    if x.lanes % lanes or x.lanes > 4 * lanes:
        return _portable_bytes(x, lanes)
    name = {8: "x86.avx2.{}", 16: "x86.avx512.{}.512"}[lanes]
    whole = [_x86_round(part) for part in x.split(lanes)]
    a, b, c, d = (whole * 4)[:4]
    halves = [
        _intrinsic(name.format("packssdw"), INT16, lanes * 2, *two) for two in ((a, b), (c, d))
    ]
    packed = _intrinsic(name.format("packuswb"), UINT8, lanes * 4, *halves).view(INT32)
    # Packing works inside blocks of 128 bits, and so deals the four vectors out like cards.
    order = (block * 4 + vector for vector in range(4) for block in range(lanes // 4))
    return packed.pick(order).view(UINT8).resized(x.lanes)


def _neon_bytes(x: Value, lanes: int) -> Value:
    if x.lanes % lanes:
        return _portable_bytes(x, lanes)
    whole = [_intrinsic("aarch64.neon.fcvtns", INT32, 4, part) for part in x.split(4)]
    return clamp(joined(whole), 0, 255).cast(UINT8)


@dataclass(frozen=True)
class Pairs:
    """What stands in for a dot instruction. Its sums can overflow; see ``kernels/overflow.py``.

    ``multiply`` adds the products of each two bytes in 16 bits. ``shuffle`` reorders bytes within
    stretches of ``SHUFFLED``, and ``permute`` the words of a whole vector.
    """

    multiply: Callable[[Value, Value], Value]
    shuffle: Callable[[Value, Value], Value]
    permute: Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Target:
    """A kind of CPU. ``cpu`` is LLVM's name for it; an empty one means this very CPU.

    ``to_bytes`` rounds floats below 2**31 to the nearest uint8. ``dot`` sees each byte of the
    data less ``data_offset``, and needs ``spare`` registers beside sums and weights. A target with
    ``pairs`` makes its ``dot`` of those.
    """

    name: str
    lanes: int
    registers: int
    dot: Dot
    word_dot: Dot | None
    to_bytes: Callable[[Value, int], Value]
    needs: tuple[str, ...] = ()
    cpu: str = ""
    tuning: tuple[str, ...] = ()
    spare: int = 1
    data_offset: int = 0
    pairs: Pairs | None = None

    @property
    def has_dot_instruction(self) -> bool:
        return self.spare == 1

    @property
    def block(self) -> int:
        """The lanes of four vectors, whose bytes fill one register."""
        return 4 * self.lanes


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_V3 = "x86-64-v3"
_WHOLE_DOTS = ("fast-dpwssd",)  # or LLVM splits each into two instructions, for their latency
_VNNI = _vnni_dot, _vnni_word_dot, _x86_bytes
_PAIRED = _paired_dot, _x86_word_dot, _x86_bytes
_X86_PAIRS = Pairs(_x86_pairs, _x86_shuffle, _x86_permute)

TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", 16, 32, *_VNNI, (*_AVX512, "avx512vnni"), tuning=_WHOLE_DOTS),
        Target("avxvnni", 8, 16, *_VNNI, (*_AVX2, "avxvnni"), _V3, _WHOLE_DOTS),
        Target("avx512", 16, 32, *_PAIRED, _AVX512, spare=3, pairs=_X86_PAIRS),
        Target("avx2", 8, 16, *_PAIRED, _AVX2, _V3, spare=3, pairs=_X86_PAIRS),
        Target("neon", 4, 32, _neon_dot, None, _neon_bytes, ("dotprod",), data_offset=128),
        Target("generic", 8, 16, portable_dot, portable_word_dot, _portable_bytes, spare=6),
    )
}
"""Fastest first."""


@functools.cache
def host_features() -> dict[str, bool]:
    if is_x86():
        return dict(with_owner(lambda _: llvm.get_host_cpu_features()))
    if platform.machine() not in ("aarch64", "arm64"):
        raise GraphqError(
            f"graphq has no kernels for {platform.machine()}; run it on x86-64 or 64-bit Arm."
        )
    # LLVM does not report Arm's dot product instructions, and NumPy asks the system for them.
    # LLVM also takes a core's name to mean scalable vectors, which a system may have turned off.
    return {"dotprod": __cpu_features__.get("ASIMDDP", False), "sve": False, "sme": False}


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
