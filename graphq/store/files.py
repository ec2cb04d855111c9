"""Graphs to and from .graphq files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphq import frontend
from graphq.bundle import Bundle
from graphq.errors import GraphqError, explains_no_memory
from graphq.model import Compiled, compiled_of
from graphq.store import atomic, bundles, document
from graphq.store.loading import Loaded, checked_path, opened

PADDLE_SUFFIXES = (".json", ".pdmodel")


@explains_no_memory
def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write ``model`` as a .graphq file. Until that is whole, ``path`` keeps what it held."""
    if checked_path(path).suffix.lower() in (".onnx", *PADDLE_SUFFIXES):
        raise GraphqError(f"save writes graphq's own format; use graphq.export for {path}.")
    found = (frontend.named(name).bundle(model) for name in frontend.frameworks_of(model))
    bundle = next(found, None) or Bundle([whole(model, "save")], None)
    if (compiled := compiled_of(model)) and is_among(Path(path), compiled.sources):
        raise GraphqError(f"Writing {path} would replace the source model; choose another name.")
    try:
        pieces = [model._entry.file] if isinstance(model, Loaded) else bundles.pieces(bundle)
    except GraphqError as error:
        raise GraphqError(f"Cannot save this model. {error}") from error.__cause__
    atomic.write({Path(path): pieces})


def is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(map(path.samefile, filter(Path.exists, files)))


def read(path: str | os.PathLike[str]) -> Compiled:
    with opened(path) as file:
        return document.from_bytes(file.read())


def whole(model: Any, verb: str) -> Compiled:
    if compiled := compiled_of(model):
        return compiled
    raise GraphqError(
        f"Cannot {verb} a {type(model).__name__}: give what graphq.quantize, convert, fuse or load "
        "returned. A prepared model needs convert first. One that was quantized in parts has no "
        "single graph, so only graphq.save takes it."
    )
