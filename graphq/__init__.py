"""graphq makes trained torch and Paddle models small and fast on CPUs."""

from graphq import patterns
from graphq.api import convert, fuse, prepare, quantize, trace
from graphq.errors import GraphqError
from graphq.formats import export, load, save
from graphq.lowering import set_num_threads
from graphq.quant import observers
from graphq.quant.config import QConfig
from graphq.report import report
from graphq.version import __version__

__all__ = [
    "GraphqError",
    "QConfig",
    "convert",
    "export",
    "fuse",
    "load",
    "observers",
    "patterns",
    "prepare",
    "quantize",
    "report",
    "save",
    "set_num_threads",
    "trace",
]
