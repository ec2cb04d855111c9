"""The outside of a .graphq file: safetensors, with a version and a checksum in its metadata.

The layout is read here, not by the safetensors package, so that serving needs NumPy alone.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import BOOL, Array
from graphq.store import limits
from graphq.store.limits import at_most, require

VERSION = 1

_DTYPES = {
    "BOOL": BOOL,
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def checksum(model: str, tensors: Mapping[str, Array]) -> str:
    """Independent of the tensors' order and offsets, so any safetensors writer can keep it."""
    digest = hashlib.sha256(model.encode())
    for name in sorted(tensors):
        array = tensors[name]
        digest.update(f"\n{name} {_CODES[array.dtype]} {list(array.shape)}\n".encode())
        digest.update(_raw(array))
    return digest.hexdigest()


def pieces(model: str, tensors: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    """The file's bytes, a piece at a time."""
    # Widest first, so that every tensor is aligned with no gap before it.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    entries, end = {}, 0
    for name, array in ordered:
        require(array.dtype in _CODES, f"A constant of dtype {array.dtype} cannot be stored")
        start, end = end, end + array.nbytes
        code = _CODES[array.dtype]
        entries[name] = {"dtype": code, "shape": array.shape, "data_offsets": (start, end)}
    metadata = {"graphq": str(VERSION), "checksum": checksum(model, tensors), "model": model}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    at_most(len(header), limits.HEADER_BYTES, "The header's size in bytes")
    at_most(end, limits.FILE_BYTES, "The tensors' size in bytes")
    yield len(header).to_bytes(8, "little") + header
    yield from (_raw(array) for _, array in ordered)


def read(file: BinaryIO) -> tuple[str, dict[str, Array]]:
    """The model's JSON text and its read-only tensors, once the checksum has been verified."""
    header, size = _header(file)
    metadata = header.pop("__metadata__", None)
    is_ours = isinstance(metadata, dict) and "graphq" in metadata
    require(is_ours, "It is a safetensors file, but not one written by graphq.save")
    require(
        metadata["graphq"] == str(VERSION),
        f"It is of format {str(metadata['graphq'])[:20]!r}, and this graphq reads format "
        f"{VERSION}; upgrade graphq",
    )
    require(isinstance(metadata.get("model"), str), "It is damaged: it holds no graph")
    at_most(size, limits.FILE_BYTES, "The tensors' size in bytes")
    layout = sorted((_entry(name, entry) for name, entry in header.items()), key=lambda e: e[:2])
    end = 0
    for start, stop, name, _, _ in layout:
        require(start == end, f"It is damaged: tensor {name!r} does not follow the one before it")
        end = stop
    require(
        end == size,
        f"It holds {size:,} bytes of tensors where its header lists {end:,}; it was cut short or "
        "changed, so copy it again",
    )
    tensors = {
        name: np.frombuffer(file.read(stop - start), dtype).reshape(shape)
        for start, stop, name, dtype, shape in layout
    }
    require(
        checksum(metadata["model"], tensors) == metadata.get("checksum"),
        "It is damaged: its checksum does not match. Copy it again, or save the model again",
    )
    for name, array in tensors.items():
        valid = array.dtype != BOOL or array.view(np.uint8).max(initial=0) <= 1
        require(valid, f"It is damaged: the booleans of {name!r} are not all 0 or 1")
    return metadata["model"], tensors


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The header, and the number of bytes after it."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(9)
    require(start, "It is empty")
    require(start != b"version h", "It is a Git LFS pointer; run `git lfs pull` to get the model")
    require(start[8:] == b"{", "It is not a .graphq file; write one with graphq.save")
    length = int.from_bytes(start[:8], "little")
    at_most(length, limits.HEADER_BYTES, "The header's size in bytes")
    require(8 + length <= size, "It ends inside its header; it was cut short, so copy it again")
    file.seek(8)
    try:
        return json.loads(file.read(length).decode()), size - 8 - length
    except (ValueError, RecursionError) as error:
        raise GraphqError(f"It is damaged: its header is not JSON ({error}).") from None


def _entry(name: str, entry: Any) -> tuple[int, int, str, np.dtype[Any], list[int]]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
            at_most(len(shape), limits.RANK, f"The rank of tensor {name!r}")
            if code in _DTYPES and all(type(size) is int and size >= 0 for size in shape):
                itemsize = _DTYPES[code].itemsize
                extent = math.prod(size or 1 for size in shape) * itemsize
                at_most(extent, limits.TENSOR_BYTES, f"The size of tensor {name!r} in bytes")
                if math.prod(shape) * itemsize == stop - start:
                    return start, stop, name, _DTYPES[code], shape
    raise GraphqError(f"It is damaged: the type, shape and size of tensor {name!r} do not agree.")
