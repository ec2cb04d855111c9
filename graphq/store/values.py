"""Attributes to and from JSON. Reading is led by type annotations, and refuses what breaks them."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphq import frontend
from graphq.errors import GraphqError
from graphq.ir import UINT8, Array, Size
from graphq.ir.ops import HostCall
from graphq.store import limits
from graphq.store.limits import require
from graphq.store.sizes import SizeReader, SizeWriter

_DTYPES = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_NOT_FINITE = ("inf", "-inf", "nan")


@functools.cache
def hints(definition: Any) -> dict[str, Any]:
    """The annotations of a function or a dataclass."""
    return typing.get_type_hints(definition, localns={"Size": Size, "Dim": int | Size})


class Writer:
    """``aside`` takes the host ops that cannot be stored as data; without it they are an error."""

    def __init__(self, aside: list[HostCall] | None = None) -> None:
        self.aside = aside
        self.sizes = SizeWriter()
        self.tensors: dict[str, Array] = {}
        self._names: dict[Any, str] = {}

    def write(self, value: Any) -> Any:
        match value:
            case Size():
                return self.sizes.write(value)
            case np.ndarray():
                return self._tensor(value)
            case np.generic():
                return self.write(value.item())
            case np.dtype():
                return value.name
            case float() if not math.isfinite(value):
                return str(value)
            case None | bool() | int() | float() | str():
                return value
            case tuple() | list():
                return [self.write(item) for item in value]
            case Mapping():
                return {key: self.write(item) for key, item in value.items()}
            case _ if hasattr(value, "dump"):
                return self._host(value)
            case _ if dataclasses.is_dataclass(value):
                fields = dataclasses.fields(value)
                return {field.name: self.write(getattr(value, field.name)) for field in fields}
        raise GraphqError(f"An attribute of type {type(value).__name__} cannot be stored.")

    def _host(self, call: HostCall) -> dict[str, Any]:
        try:
            data = self._tensor(np.frombuffer(call.dump(), UINT8))
        except GraphqError:
            if self.aside is None:
                raise
            self.aside.append(call)
            return {"name": call.name, "aside": len(self.aside) - 1}
        return {"name": call.name, "framework": call.framework, "data": data}

    def _tensor(self, array: Array) -> str:
        """Equal arrays are stored once, which keeps shared weights shared."""
        limits.at_most(array.nbytes, limits.TENSOR_BYTES, "A constant's size in bytes")
        data = array.tobytes()
        name = self._names.setdefault((array.dtype, array.shape, data), f"t{len(self._names)}")
        self.tensors.setdefault(name, np.frombuffer(data, array.dtype).reshape(array.shape))
        return name


@dataclasses.dataclass(frozen=True)
class Reader:
    sizes: SizeReader
    tensors: Mapping[str, Array]
    aside: Sequence[HostCall] = ()

    def read(self, data: Any, hint: Any) -> Any:
        """``data`` as a value of the type ``hint``."""
        kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
        if kind in (typing.Union, types.UnionType):
            if Size in parts and data is not None:
                return self.sizes.read(data)
            if data is None and type(None) in parts:
                return None
            return self.read(data, parts[0])
        match data:
            case bool() | 0 | 1 if kind is bool:
                return bool(data)
            case int() if kind is int and abs(data) <= limits.INTEGER:
                return int(data)
            case int() if kind is float and abs(data) < 2**64:
                return data
            case float() if kind is float:
                return data
            case str() if kind is float and data in _NOT_FINITE:
                return float(data)
            case str() if kind is str:
                return data.encode(errors="replace").decode()
            case str() if kind is np.dtype and data in _DTYPES:
                return np.dtype(data)
            case str() if kind is np.ndarray and data in self.tensors:
                return self.tensors[data]
            case list() if kind is tuple and parts[-1] is ...:
                return tuple(self.read(item, parts[0]) for item in data)
            case list() if kind is tuple and len(data) == len(parts):
                return tuple(map(self.read, data, parts))
            case dict() if kind in (dict, Mapping):
                return {self.read(k, str): self.read(v, parts[1]) for k, v in data.items()}
            case {"framework": name, "data": tensor} if kind is HostCall and name in frontend.NAMES:
                return frontend.named(name).load_host(self.read(tensor, Array).tobytes())
            case {"name": name, "aside": int(place)} if kind is HostCall:
                known = 0 <= place < len(self.aside) and self.aside[place].name == name
                require(known, f"It needs the op {name!a:.60}, which it does not hold")
                return self.aside[place]
            case dict() if isinstance(kind, type) and dataclasses.is_dataclass(kind):
                return kind(**self.fields(data, hints(kind)))
        raise GraphqError(f"{ascii(data)[:40]} is not a valid {getattr(kind, '__name__', kind)}.")

    def fields(self, data: Any, known: Mapping[str, Any]) -> dict[str, Any]:
        require(isinstance(data, dict), "Attributes must be a JSON object")
        for name in data:
            require(name in known, f"There is no attribute {name[:40]!r}")
        return {name: self.read(value, known[name]) for name, value in data.items()}
