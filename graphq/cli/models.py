"""Models named by path: opening them, and writing results without harming them."""

from __future__ import annotations

import logging
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphq import frontend
from graphq.check.stand_ins import Shapes, usual_shapes
from graphq.errors import GraphqError
from graphq.export import export
from graphq.ir import Graph
from graphq.notes import Notes
from graphq.store.files import PADDLE_SUFFIXES, read, save

_OUTPUTS = (".graphq", ".onnx", *PADDLE_SUFFIXES)
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pdparams")


@dataclass(frozen=True)
class Source:
    """A float model, as the library takes it, and the files that hold it."""

    model: Any
    files: Sequence[Path]

    def trace(self) -> frontend.Traced:
        return frontend.trace(self.model, None)


def is_graphq(path: Path) -> bool:
    return path.suffix.lower() == ".graphq"


def open_source(path: Path) -> Source:
    if is_graphq(path):
        raise GraphqError(f"{path} is already compiled; give the model that it was made from.")
    if path.suffix.lower() in _CHECKPOINTS:
        raise GraphqError(
            f"Cannot read {path}: give an .onnx file, a saved Paddle inference program, or a .pt2 "
            "file from torch.export.save."
        )
    if path.suffix.lower() == ".pt2":
        return Source(_exported_program(path), [path])
    return Source(path, _onnx_files(path) if frontend.is_onnx_file(path) else _program_files(path))


def open_graph(path: Path) -> tuple[Graph, Notes, Sequence[Path]]:
    """Any model's graph, what is noted of it, and its files."""
    if is_graphq(path):
        document = read(path)
        return document.graph, document.notes or Notes(), [path]
    source = open_source(path)
    traced = source.trace()
    shapes = tuple(declared_shapes(traced)) if traced.declared_sizes else ()
    return traced.graph, Notes(shapes=shapes), source.files


def declared_shapes(traced: frontend.Traced) -> Shapes:
    """A usual input, but with the sizes that the model's file declares."""
    return usual_shapes(traced.graph, known=traced.declared_sizes)


def _onnx_files(path: Path) -> Sequence[Path]:
    frontend.named("onnx")
    from graphq.frontends.onnx.saved.source import read

    return read(path).files


def _program_files(path: Path) -> Sequence[Path]:
    frontend.named("paddle")
    from graphq.frontends.paddle.saved.source import source_files

    return source_files(path)


def _exported_program(path: Path) -> Any:
    if not path.is_file():
        raise GraphqError(f"There is no file {path}.")
    if not zipfile.is_zipfile(path):
        raise GraphqError(f"{path} is not a .pt2 file, or is cut short; use torch.export.save.")
    frontend.named("torch")
    import torch

    logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback, then raises
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise GraphqError(
            f"torch cannot read {path} ({type(error).__name__}); write it with torch.export.save, "
            "from this version of torch."
        ) from error


def check_output(output: Path, source: Source, overwrite: bool) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    suffix = output.suffix.lower()
    if suffix not in _OUTPUTS:
        raise GraphqError(f"Cannot tell the format of {output}: end it with {', '.join(_OUTPUTS)}.")
    written = [output, *([output.with_suffix(".pdiparams")] if suffix in PADDLE_SUFFIXES else [])]
    for target in filter(Path.exists, written):
        if not overwrite and any(map(target.samefile, source.files)):
            raise GraphqError(
                f"Writing {output} would replace {target}, which is part of the source model; "
                "choose another name, or pass --overwrite."
            )


def write(model: Any, output: Path, overwrite: bool, weight_bits: int | None = None) -> int:
    """The number of bytes written."""
    if is_graphq(output):
        save(model, output)
    else:
        export(model, output, weight_bits=weight_bits, overwrite=overwrite)
    if output.suffix.lower() in PADDLE_SUFFIXES:
        return size_of(_program_files(output))
    return size_of([output])


def size_of(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)
