"""Telling a NumPy array from either framework's tensor, with no import of a framework."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.ir import Array

_MAKERS = {"torch": "from_numpy", "paddle": "to_tensor"}


def framework_of(value: Any) -> str | None:
    for name in _MAKERS:
        if isinstance(value, getattr(sys.modules.get(name), "Tensor", ())):
            return name
    return None


def maker(like: Any) -> Callable[[Array], Any]:
    """What turns an array into the kind of thing that ``like`` is."""
    framework = None if isinstance(like, np.ndarray) else framework_of(like)
    if framework is None:
        return np.asarray
    make: Callable[[Array], Any] = getattr(sys.modules[framework], _MAKERS[framework])
    return make
