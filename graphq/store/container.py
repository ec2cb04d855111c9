"""The outside of a .graphq file: safetensors, with a version and a checksum in its metadata."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from graphq.errors import GraphqError
from graphq.ir import BOOL, Array
from graphq.lowering.runtime.arena import require_headroom
from graphq.store import limits
from graphq.store.limits import at_most, require

WHOLE, IN_PARTS = "1", "2"
"""The formats: with a graph of the whole model, which any graphq loads, and without one."""

START_BYTES = 9

_SPARE_BYTES = 8 << 20


def checksum(model: str, tensors: Mapping[str, Array]) -> str:
    """Independent of the tensors' order and offsets, so any safetensors writer can keep it."""
    digest = hashlib.sha256(model.encode())
    for name in sorted(tensors):
        array = tensors[name]
        digest.update(f"\n{name} {_code(array)} {list(array.shape)}\n".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def pieces(
    model: str, tensors: Mapping[str, Array], version: str = WHOLE
) -> list[bytes | memoryview]:
    """The file's bytes, in two pieces."""
    size = sum(array.nbytes for array in tensors.values())
    at_most(size, limits.FILE_BYTES, "The tensors' size in bytes")
    metadata = {"graphq": version, "checksum": checksum(model, tensors), "model": model}
    require_headroom(2 * size + _SPARE_BYTES)
    data = safetensors.numpy.save({name: np.asarray(x, order="C") for name, x in tensors.items()})
    # The metadata is added here, as the library writes it in another order each time.
    end = 8 + int.from_bytes(data[:8], "little")
    entries = {"__metadata__": metadata, **json.loads(data[8:end])}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    at_most(len(header), limits.HEADER_BYTES, "The header's size in bytes")
    return [len(header).to_bytes(8, "little") + header, memoryview(data)[end:]]


def header_end(start: bytes, size: int) -> int:
    """For a file of ``size`` bytes, of which ``START_BYTES`` are enough to refuse many."""
    require(start, "It is empty")
    is_pointer = start.startswith(b"version h")
    require(not is_pointer, "It is a Git LFS pointer; run `git lfs pull` to get the model")
    require(start[8:9] == b"{", "It is not a .graphq file; write one with graphq.save")
    length = int.from_bytes(start[:8], "little")
    at_most(length, limits.HEADER_BYTES, "The header's size in bytes")
    require(8 + length <= size, "It ends inside its header; it was cut short, so copy it again")
    at_most(size - 8 - length, limits.FILE_BYTES, "The tensors' size in bytes")
    return 8 + length


def read(data: bytes) -> tuple[str, dict[str, Array]]:
    """The model's JSON text and its read-only tensors, once the checksum has been verified."""
    end = header_end(data, len(data))
    metadata = _metadata(data[8:end])
    require_headroom(len(data) + 16 * end + _SPARE_BYTES)
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise GraphqError(
            f"Its tensors are not as its header lists them ({error!s:.200}); it was cut short or "
            "changed, so copy it again."
        ) from None
    require(
        checksum(metadata["model"], tensors) == metadata.get("checksum"),
        "It is damaged: its checksum does not match. Copy it again, or save the model again",
    )
    for name, array in tensors.items():
        array.flags.writeable = False
        at_most(array.ndim, limits.RANK, f"The rank of tensor {name!r}")
        extent = math.prod(size or 1 for size in array.shape) * array.itemsize
        at_most(extent, limits.TENSOR_BYTES, f"The size of tensor {name!r} in bytes")
        valid = array.dtype != BOOL or array.view(np.uint8).max(initial=0) <= 1
        require(valid, f"It is damaged: the booleans of {name!r} are not all 0 or 1")
    return metadata["model"], tensors


def _code(array: Array) -> str:
    """The name of its dtype in safetensors."""
    kind, bits = array.dtype.kind, 8 * array.itemsize
    known = kind in "biufc" and bits <= 64 and array.dtype.isnative
    require(known, f"A constant of dtype {array.dtype} cannot be stored")
    return "BOOL" if kind == "b" else f"{kind.upper()}{bits}"


def _metadata(header: bytes) -> Any:
    """The library gives this only for a path, and a model may come from a state dict."""
    try:
        metadata = json.loads(header.decode()).get("__metadata__")
    except (ValueError, RecursionError) as error:
        raise GraphqError(f"It is damaged: its header is not JSON ({error}).") from None
    is_ours = isinstance(metadata, dict) and "graphq" in metadata
    require(is_ours, "It is a safetensors file, but not one written by graphq.save")
    require(
        metadata["graphq"] in (WHOLE, IN_PARTS),
        f"It is of format {str(metadata['graphq'])[:20]!r}, and this graphq reads formats "
        f"{WHOLE} and {IN_PARTS}; upgrade graphq",
    )
    require(isinstance(metadata.get("model"), str), "It is damaged: it holds no graph")
    return metadata
