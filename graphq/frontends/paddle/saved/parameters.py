"""Paddle's parameter files, read in NumPy so that a damaged one cannot crash the process.

A file is a run of nameless tensors. Each has a version, its sequence offsets, another version, a
protobuf header with its dtype and shape, and its values.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from paddle.base.proto.framework_pb2 import VarType

from graphq.errors import GraphqError
from graphq.ir import Array, TensorType

DTYPES: dict[int, np.dtype[Any]] = {
    getattr(VarType, code): np.dtype(code.lower().replace("fp", "float"))
    for code in ("BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64")
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise GraphqError(
            f"Cannot read {path}: {error.strerror}. Keep a program and its parameters together."
        ) from error


def read_parameters(path: Path, expected: Mapping[str, TensorType | None]) -> dict[str, Array]:
    """The tensors in ``path``, which stand in the sorted order of their names."""
    data, offset, arrays = read_bytes(path), 0, {}
    fix = "use the parameters that were saved with this program"
    for name, declared in sorted(expected.items()):
        try:
            arrays[name], offset = _tensor(data, offset)
        except (struct.error, DecodeError, KeyError, ValueError, OverflowError) as error:
            raise GraphqError(
                f"{path} is cut short, damaged or of another model: it has no whole tensor for "
                f"{name!r}; {fix}."
            ) from error
        found = TensorType(arrays[name].dtype, arrays[name].shape)
        if declared and not _suits(found, declared):
            raise GraphqError(
                f"{path} does not match the program: {name!r} is {found}, not {declared}; {fix}."
            )
    if offset != len(data):
        raise GraphqError(f"{path} holds more than the program's {len(expected)} tensors; {fix}.")
    return arrays


def _suits(found: TensorType, declared: TensorType) -> bool:
    """Paddle's quantizers store int8 weights as floats, and the reverse, whatever they declare."""
    dtypes = {found.dtype.name, declared.dtype.name}
    scalars = found.shape in ((), (1,)) and declared.shape in ((), (1,))
    same = scalars or found.shape == declared.shape or -1 in declared.shape
    return same and (len(dtypes) == 1 or dtypes == {"float32", "int8"})


def _tensor(data: bytes, offset: int) -> tuple[Array, int]:
    version, levels = struct.unpack_from("<IQ", data, offset)
    offset += 12
    for _ in range(levels):
        offset += 8 + struct.unpack_from("<Q", data, offset)[0]
    inner_version, length = struct.unpack_from("<II", data, offset)
    offset += 8 + length
    header = VarType.TensorDesc.FromString(data[offset - length : offset])
    if version or inner_version or min(header.dims, default=0) < 0:
        raise ValueError("not a tensor")
    values = np.frombuffer(data, DTYPES[header.data_type], math.prod(header.dims), offset)
    return values.reshape(tuple(header.dims)).copy(), offset + values.nbytes


def parameter_bytes(arrays: Mapping[str, Array]) -> Iterable[bytes]:
    for _, array in sorted(arrays.items()):
        header = VarType.TensorDesc(data_type=CODES[array.dtype], dims=array.shape)
        yield struct.pack("<IQII", 0, 0, 0, header.ByteSize()) + header.SerializeToString()
        yield array.tobytes()
