"""graphq makes trained torch and Paddle models small and fast on CPUs."""

import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise ImportError(
        "graphq runs on Linux and macOS. Windows is not supported, as its generated kernels, "
        "threads and code cache need a POSIX system; use WSL or a Linux container."
    )

from graphq.caching import lazy_names
from graphq.errors import GraphqError
from graphq.version import __version__

if TYPE_CHECKING:
    from graphq import patterns
    from graphq.api import convert, freeze, fuse, prepare, prepare_qat, quantize, trace
    from graphq.export import export
    from graphq.lowering import set_num_threads
    from graphq.quant import observers
    from graphq.quant.config import QConfig
    from graphq.report import report
    from graphq.store.files import save
    from graphq.store.loading import load
else:
    # A process that only serves a model imports no more than it needs for that.
    __getattr__ = lazy_names(
        __name__,
        {
            "QConfig": ".quant.config",
            "convert": ".api",
            "export": ".export",
            "freeze": ".api",
            "fuse": ".api",
            "load": ".store.loading",
            "observers": ".quant.observers",
            "patterns": ".patterns",
            "prepare": ".api",
            "prepare_qat": ".api",
            "quantize": ".api",
            "report": ".report",
            "save": ".store.files",
            "set_num_threads": ".lowering",
            "trace": ".api",
        },
    )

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


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """Importing the package ``export`` or ``report`` must not hide the function."""
        if name not in ("export", "report") or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *__all__})


sys.modules[__name__].__class__ = _Package
