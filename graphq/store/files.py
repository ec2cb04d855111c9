"""``save`` and ``load``."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Any

from graphq.errors import GraphqError, explains_no_memory
from graphq.model import Compiled, compiled_of
from graphq.plain import Plain
from graphq.store import atomic, document

PADDLE_SUFFIXES = (".json", ".pdmodel")


@explains_no_memory
def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write ``model`` as a .graphq file. Until that is whole, ``path`` keeps what it held."""
    if checked_path(path).suffix.lower() in (".onnx", *PADDLE_SUFFIXES):
        raise GraphqError(f"save writes graphq's own format; use graphq.export for {path}.")
    compiled = whole(model, "save")
    try:
        pieces = document.pieces(compiled)
    except GraphqError as error:
        raise GraphqError(f"Cannot save this model. {error}") from error.__cause__
    atomic.write({Path(path): pieces})


@explains_no_memory
def load(path: str | os.PathLike[str]) -> Plain:
    """The model in a .graphq file. It takes NumPy arrays, or either framework's tensors."""
    return Plain.of(read(path).ready())


def read(path: str | os.PathLike[str]) -> Compiled:
    source = checked_path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise GraphqError("It is not a regular file.")
        with source.open("rb") as file:
            return document.read(file)
    except OSError as error:
        raise GraphqError(f"Cannot load {path}: {error.strerror}.") from error
    except GraphqError as error:
        raise GraphqError(f"Cannot load {path}. {error}") from error.__cause__


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise GraphqError(f"A {type(path).__name__} is not a path; give the file's name.")
    return Path(path)


def whole(model: Any, verb: str) -> Compiled:
    if compiled := compiled_of(model):
        return compiled
    raise GraphqError(
        f"Cannot {verb} a {type(model).__name__}: give what graphq.quantize, convert, fuse or load "
        "returned. A model that was quantized in parts has no single graph; keep it with its own "
        "framework's save."
    )
