"""graphq makes trained torch and Paddle models small and fast on CPUs."""

from graphq import patterns
from graphq.api import convert, freeze, fuse, prepare, prepare_qat, quantize, trace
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
