"""Which of Arm's optional instructions the system offers, found without loading LLVM."""

from __future__ import annotations

import ctypes
import platform
import sys

from numpy._core._multiarray_umath import __cpu_features__

_LIBC = ctypes.CDLL(None)
_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13


def is_arm() -> bool:
    return platform.machine() in ("aarch64", "arm64")


def arm_features() -> dict[str, bool]:
    """By LLVM's names. A system that does not say has none."""
    if not is_arm():
        return {}
    return {"dotprod": __cpu_features__.get("ASIMDDP", False), "i8mm": _has_i8mm(sys.platform)}


def _has_i8mm(system: str) -> bool:
    """NumPy does not report this one."""
    if system == "darwin":
        answer = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(answer))
        places = ctypes.pointer(answer), ctypes.pointer(size), None, ctypes.c_size_t(0)
        failed = _LIBC.sysctlbyname(b"hw.optional.arm.FEAT_I8MM", *places)
        return not failed and answer.value > 0
    return system == "linux" and bool(_LIBC.getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM)
