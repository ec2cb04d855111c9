"""``save``, ``load`` and ``export``."""

from __future__ import annotations

import os
import stat
from pathlib import Path
from typing import Any

from graphq.errors import GraphqError, explains_no_memory
from graphq.formats import atomic, document
from graphq.formats.document import Document
from graphq.formats.engine import Engine
from graphq.frameworks import framework
from graphq.frameworks.plain import Plain
from graphq.frameworks.signature import Signature, flat_signature, slots
from graphq.ir import Graph

PADDLE_SUFFIXES = (".json", ".pdmodel")


@explains_no_memory
def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write ``model`` as a .graphq file. Until that is whole, ``path`` keeps what it held."""
    if _path(path).suffix.lower() in (".onnx", *PADDLE_SUFFIXES):
        raise GraphqError(f"save writes graphq's own format; use graphq.export for {path}.")
    contents = _contents(model, "save")
    try:
        pieces = contents.pieces()
    except GraphqError as error:
        raise GraphqError(f"Cannot save this model. {error}") from error.__cause__
    atomic.write({Path(path): pieces})


@explains_no_memory
def load(path: str | os.PathLike[str]) -> Plain:
    """The model in a .graphq file. It takes NumPy arrays, or either framework's tensors."""
    contents = read(path)
    signature = contents.signature or _flat(contents.graph)
    return Plain(Engine(contents.graph, contents.notes), signature)


def read(path: str | os.PathLike[str]) -> Document:
    source = _path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise GraphqError("It is not a regular file.")
        with source.open("rb") as file:
            return document.read(file)
    except OSError as error:
        raise GraphqError(f"Cannot load {path}: {error.strerror}.") from error
    except GraphqError as error:
        raise GraphqError(f"Cannot load {path}. {error}") from error.__cause__


@explains_no_memory
def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    weight_bits: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write ``model`` for another runtime: as ONNX (.onnx) or for Paddle (.pdmodel or .json).

    An int8 model must come from ``QConfig.portable()``. The Paddle program that it was made from
    is replaced only with ``overwrite``. ``weight_bits`` is for ONNX. The default, 7, is right on
    every CPU; 8 is more accurate, but its runtimes' sums then saturate on x86 without VNNI.
    """
    suffix, contents = _path(path).suffix.lower(), _contents(model, "export")
    if weight_bits not in ((None, 7, 8) if suffix == ".onnx" else (None, 8)):
        raise GraphqError(f"weight_bits cannot be {weight_bits!r}; use 8, or 7 for an ONNX file.")
    if suffix == ".onnx":
        atomic.write({Path(path): [_onnx(contents, weight_bits or 7)]})
    elif suffix in PADDLE_SUFFIXES:
        names, sources = output_names(contents), getattr(model, "_sources", ())
        files = framework("paddle").export_program(
            contents.graph, path, names, sources=sources, overwrite=overwrite
        )
        atomic.write({file: [data] for file, data in files.items()})
    else:
        raise GraphqError(
            f"Cannot tell the format of {path}: end it with .onnx, .pdmodel or .json, or use "
            "graphq.save for a .graphq file."
        )


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise GraphqError(f"A {type(path).__name__} is not a path; give the file's name.")
    return Path(path)


def _flat(graph: Graph) -> Signature:
    return flat_signature([node.attrs["name"] for node in graph.inputs], len(graph.outputs))


def _contents(model: Any, verb: str) -> Document:
    engine, signature = getattr(model, "_engine", None), getattr(model, "_signature", None)
    if isinstance(engine, Engine):
        return Document(engine.graph, signature, engine.notes)
    if isinstance(graph := getattr(model, "_graph", None), Graph):
        # A fused torch module's weights are parameters, which may have been changed since.
        graph = model.current_graph() if hasattr(model, "current_graph") else graph
        return Document(graph, signature, getattr(model, "_notes", None))
    raise GraphqError(
        f"Cannot {verb} a {type(model).__name__}: give what graphq.quantize, convert, fuse or load "
        "returned. A model that was quantized in parts has no single graph; keep it with its own "
        "framework's save."
    )


def _onnx(contents: Document, weight_bits: int) -> bytes:
    try:
        from graphq.formats.onnx import to_onnx
    except ModuleNotFoundError as error:
        raise GraphqError(
            f"ONNX export needs {error.name}; install graphq's [onnx] extra."
        ) from None
    return to_onnx(contents.graph, output_names(contents), contents.notes, weight_bits)


def output_names(contents: Document) -> list[str]:
    """The graph's own names or the result's keys, made distinct from each other and the inputs."""
    graph = contents.graph
    keys = dict(reversed(slots((contents.signature or _flat(graph)).result)))
    wanted = graph.output_names or [keys.get(i, "") for i in range(len(graph.outputs))]
    taken = [node.attrs["name"] for node in graph.inputs]
    for name in wanted:
        if not graph.output_names and not name[:1].isalpha():
            name = f"output_{name}".rstrip("_")
        while not name or name in taken:
            name += "_"
        taken.append(name)
    return taken[len(graph.inputs) :]
