"""All but the graph that decides what compiling gives, found without loading LLVM."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys

import llvmlite
import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

import graphq.version
from graphq.forking import NO_FORK
from graphq.lowering.runtime.arm import arm_features

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")


def source_digest() -> str:
    """Of graphq's own files, which in a checkout change under one version."""
    digest, root = hashlib.sha256(), os.path.dirname(graphq.version.__file__)
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                digest.update(file.read())
    return digest.hexdigest()


IMPORTED_SOURCE = source_digest()


def fingerprint() -> str:
    versions = graphq.version.__version__, llvmlite.__version__, np.__version__, sys.version
    system = sys.platform, os.uname().machine
    target = os.environ.get("GRAPHQ_TARGET", "")
    # NumPy asks the CPU itself, which under an emulator is not the one that the system describes.
    features = __cpu_features__, arm_features()
    return repr((IMPORTED_SOURCE, versions, system, target, _cpu(), features))


def _cpu() -> object:
    """Linux's description of the first core. Only where there is none is LLVM asked."""
    try:
        with open("/proc/cpuinfo") as file:
            lines = file.read(1 << 13).partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    if described := [line for line in lines if line.startswith(_CPU_FIELDS)]:
        return described
    with NO_FORK:
        from graphq.lowering.jit.compiler import host_cpu
    return host_cpu()
