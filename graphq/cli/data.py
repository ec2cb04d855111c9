"""Calibration data from files: arrays as NumPy saves them, or images."""

from __future__ import annotations

import logging
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphq.caching import cached_property
from graphq.cli.images import IMAGE_SUFFIXES, Images, lacks_decoder
from graphq.errors import GraphqError
from graphq.ir import Array, Graph, Node
from graphq.ir.binding import bind_inputs

_LOG = logging.getLogger("graphq")
_ARRAY_SUFFIXES = (".npy", ".npz")
_UNREADABLE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


@dataclass(frozen=True)
class Batches:
    """One array for each of ``inputs`` at a time. Files are read again on every pass."""

    path: Path
    inputs: Sequence[Node]
    images: Images

    @cached_property
    def files(self) -> list[Path]:
        return _files(self.path)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        for file in self.files:
            if file.suffix.lower() in IMAGE_SUFFIXES:
                yield (self.images.read(file, self.inputs),)
            else:
                yield from _split(file, _arrays(file, self.inputs), self.inputs)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise GraphqError(f"{path} does not exist; give a .npy or .npz file, or a folder.")
    real = path.resolve()
    entries = list(_walk(path, {real, *real.parents})) if path.is_dir() else [path]
    found = [file for file in entries if os.path.isfile(file) and not lacks_decoder(file)]
    if left_out := sorted(set(entries) - set(found)):
        _LOG.warning(
            f"graphq: Calibration leaves out {len(left_out)} unreadable file(s), starting with "
            f"{left_out[0]}. Mend broken links and permissions, and convert images to PNG or JPEG."
        )
    arrays = [file for file in found if file.suffix.lower() in _ARRAY_SUFFIXES]
    images = [file for file in found if file.suffix.lower() in IMAGE_SUFFIXES]
    if arrays and images:
        raise GraphqError(f"{path} holds both arrays and images; give a folder of one kind.")
    if not arrays and not images:
        raise GraphqError(f"{path} holds no data; give .npy or .npz files, or images.")
    return arrays or images


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """All but the folders that it enters. Links are followed, to each folder once."""
    # Hidden files include the "._name.npy" that macOS leaves beside each real one.
    for entry in sorted(entry for entry in folder.iterdir() if entry.name[0] != "."):
        if not (os.path.isdir(entry) and os.access(entry, os.R_OK | os.X_OK)):
            yield entry
        elif (real := entry.resolve()) not in seen:
            seen.add(real)
            yield from _walk(entry, seen)


def _arrays(file: Path, inputs: Sequence[Node]) -> list[Array]:
    names = [node.attrs["name"] for node in inputs]
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            found, arrays = "one array", [loaded] if len(inputs) == 1 else None
        else:
            with loaded:
                found, keys = f"the arrays {', '.join(loaded)}", _keys(list(loaded), names)
                arrays = [np.asarray(loaded[key]) for key in keys] if keys else None
    except _UNREADABLE as error:
        raise GraphqError(
            f"Cannot read {file}: it is damaged, or holds Python objects. Write arrays of numbers "
            "with numpy.save or numpy.savez."
        ) from error
    if arrays is None:
        raise GraphqError(
            f"{file} holds {found}, but the model takes {', '.join(names)}; use numpy.savez with "
            "those names."
        )
    return arrays


def _keys(present: list[str], names: list[str]) -> list[str] | None:
    """By name, beside any labels; or else in the order given to ``numpy.savez``."""
    if set(names) <= set(present):
        return names
    ordered = len(present) == 1 or present == [f"arr_{i}" for i in range(len(present))]
    return present if ordered and len(present) == len(names) else None


def _split(file: Path, arrays: list[Array], inputs: Sequence[Node]) -> Iterator[tuple[Array, ...]]:
    """A file holds one sample, samples along the first axis, or batches along the first axis."""
    for array, node in zip(arrays, inputs, strict=True):
        kinds = "f" if node.dtype.kind == "f" else "iub"
        if array.dtype.kind not in kinds or abs(array.ndim - node.rank) > 1:
            raise GraphqError(
                f"{file} holds {array.dtype}{list(array.shape)}, but {node.attrs['name']!r} takes "
                f"{node.type}; save the data as the model gets it, after preprocessing."
            )
    extra = {array.ndim - node.rank for array, node in zip(arrays, inputs, strict=True)}
    counts = {array.shape[:1] for array in arrays}
    batches: list[list[Array]] = [arrays]
    if extra == {-1}:
        batches = [[array[None] for array in arrays]]
    elif extra == {1} and len(counts) == 1:
        batches = [list(batch) for batch in zip(*arrays, strict=True)]
    elif extra == {0} and len(counts) == 1 and len(sizes := {x.shape[:1] for x in inputs}) == 1:
        size = next(iter(sizes.pop()), 0)
        rows = size if isinstance(size, int) else 1
        if rows:
            batches = [[a[i : i + rows] for a in arrays] for i in range(0, len(arrays[0]), rows)]
    for batch in batches:
        converted = tuple(np.array(a, x.dtype) for a, x in zip(batch, inputs, strict=True))
        try:
            bind_inputs(Graph(tuple(inputs), ()), converted)
        except GraphqError as error:
            raise GraphqError(f"{file}: {error}") from error
        yield converted
