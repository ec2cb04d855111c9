"""Tensors whose values are in other files, which must lie in the model's folder."""

from __future__ import annotations

import os
from pathlib import Path

from onnx import TensorProto

from graphq.errors import GraphqError
from graphq.store import limits


class ExternalData:
    """For the model at ``path``. If that is a link, as in a download cache, it has two folders."""

    def __init__(self, path: Path | None) -> None:
        self.files: dict[Path, None] = {}
        self._folders = [path.parent.resolve(), path.resolve().parent] if path else []
        self._total = 0

    def read(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = self._file(entries.get("location", ""))
        size = file.stat().st_size
        texts = [entries.get(key, "0") for key in ("offset", "length")]
        offset, length = (
            int(text) if text.isdecimal() and len(text) < 20 else -1 for text in texts
        )
        length = length if "length" in entries else size - offset
        if min(offset, length) < 0 or offset + length > size:
            raise GraphqError(
                f"The data of {tensor.name!a:.80} does not lie within the {size:,} bytes of "
                f"{file}; copy the model and its data again."
            )
        self._total += length
        limits.at_most(length, limits.TENSOR_BYTES, "A tensor's size in bytes")
        limits.at_most(self._total, limits.FILE_BYTES, "The external data's size in bytes")
        self.files[file] = None
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)

    def _file(self, location: str) -> Path:
        if not self._folders:
            raise GraphqError(
                "Its external data is not loaded; give the path of the file, or use onnx.load."
            )
        is_relative = not os.path.isabs(location) and ".." not in Path(location).parts
        file = Path(os.path.realpath(self._folders[0] / location.replace("\0", "?")))
        if not is_relative or not any(map(file.is_relative_to, self._folders)):
            raise GraphqError(
                f"Its external data {location!a:.200} lies outside the model's folder; save the "
                "model with its data beside it."
            )
        if not os.path.isfile(file):
            raise GraphqError(
                f"Its external data {location!a:.200} is missing; put that file in "
                f"{self._folders[0]}."
            )
        return file
