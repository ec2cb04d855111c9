"""graphq makes trained torch and Paddle models small and fast on CPUs."""

import os
import sys

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise ImportError(
        "graphq runs on Linux and macOS. Windows is not supported, as its generated kernels, "
        "threads and code cache need a POSIX system; use WSL or a Linux container."
    )

from graphq import patterns
from graphq.api import convert, freeze, fuse, prepare, prepare_qat, quantize, trace
from graphq.errors import GraphqError
from graphq.export import export
from graphq.lowering import set_num_threads
from graphq.quant import observers
from graphq.quant.config import QConfig
from graphq.report import report
from graphq.store import load, save
from graphq.version import __version__

__all__ = [
    "GraphqError",
    "QConfig",
    "convert",
    "export",
    "freeze",
    "fuse",
    "load",
    "observers",
    "patterns",
    "prepare",
    "prepare_qat",
    "quantize",
    "report",
    "save",
    "set_num_threads",
    "trace",
]
