"""Tensors as the graph's arrays. It holds the half types as float32."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from graphq.ir import Array, Node, TensorType

_SHARED = (
    *("float32", "float64", "complex64", "complex128"),
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
)
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _SHARED}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def graph_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which the graph holds values of ``dtype``."""
    if dtype in NUMPY_DTYPES:
        return dtype
    if dtype.is_floating_point:
        return torch.float32
    return torch.complex64 if dtype.is_complex else dtype


def to_array(tensor: torch.Tensor) -> Array:
    """A view of ``tensor`` where it is on the CPU and of the graph's type, else a copy."""
    array: Array = tensor.to(graph_dtype(tensor.dtype)).numpy(force=True)
    return array


def to_tensor(array: Any) -> torch.Tensor:
    """A contiguous tensor that shares nothing with ``array``."""
    return torch.from_numpy(np.array(array, order="C"))


def described(tensors: Sequence[torch.Tensor], types: Sequence[Node | TensorType]) -> list[Any]:
    """Stand-ins for checking tensors against ``types``, on any device and with no copy.

    A float of any width suits a float type.
    """

    def outline(x: torch.Tensor, wanted: np.dtype[Any]) -> Any:
        floats = x.is_floating_point() and wanted.kind == "f"
        dtype = wanted if floats else NUMPY_DTYPES.get(graph_dtype(x.dtype))
        return SimpleNamespace(dtype=dtype, ndim=x.ndim, shape=tuple(x.shape))

    return [outline(x, wanted.dtype) for x, wanted in zip(tensors, types, strict=True)]
