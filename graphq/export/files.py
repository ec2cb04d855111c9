"""``export``: the choice of a writer by the file's name."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphq import frontend
from graphq.errors import GraphqError, explains_no_memory
from graphq.ir import Graph, Node, const, ops, reference
from graphq.model import Compiled, FloatWrapper
from graphq.signature import flat_signature, slots
from graphq.store import atomic
from graphq.store.files import PADDLE_SUFFIXES, checked_path, is_among, whole


@explains_no_memory
def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    weight_bits: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write ``model`` for another runtime: as ONNX (.onnx) or for Paddle (.pdmodel or .json).

    An int8 model must come from ``QConfig.portable()``. The files that it was made from are
    replaced only with ``overwrite``. ``weight_bits`` is for ONNX. The default, 7, is right on
    every CPU; 8 is more accurate, but its runtimes' sums then saturate on x86 without VNNI.
    """
    suffix, compiled = checked_path(path).suffix.lower(), whole(model, "export")
    if weight_bits not in ((None, 7, 8) if suffix == ".onnx" else (None, 8)):
        raise GraphqError(f"weight_bits cannot be {weight_bits!r}; use 8, or 7 for an ONNX file.")
    compiled = replace(compiled, graph=_in_bytes(compiled.graph))
    if suffix == ".onnx":
        if not overwrite and is_among(Path(path), compiled.sources):
            raise GraphqError(
                f"Writing {path} would replace the source model; choose another name, or pass "
                "overwrite=True."
            )
        atomic.write({Path(path): [_onnx(compiled, weight_bits or 7)]})
    elif suffix in PADDLE_SUFFIXES:
        frontend.named("paddle")
        from graphq.export.paddle.writer import export_program

        files = export_program(
            compiled.graph,
            path,
            output_names(compiled),
            trained=isinstance(model, FloatWrapper),
            sources=compiled.sources,
            overwrite=overwrite,
        )
        atomic.write({file: [data] for file, data in files.items()})
    else:
        raise GraphqError(
            f"Cannot tell the format of {path}: end it with .onnx, .pdmodel or .json, or use "
            "graphq.save for a .graphq file."
        )


def _in_bytes(graph: Graph) -> Graph:
    """4-bit weights as the 8-bit ones that they equal, which every runtime takes."""

    def unpacked(_: Node, node: Node) -> Node:
        if node.op is not ops.unpack_nibbles or not all(x.is_const for x in node.inputs):
            return node
        return const(reference.values_of([node], {}, {})[0]).at(node.origin)

    return graph.rebuild(unpacked)


def _onnx(compiled: Compiled, weight_bits: int) -> bytes:
    try:
        from graphq.export.onnx import to_onnx
    except ModuleNotFoundError as error:
        raise GraphqError(
            f"ONNX export needs {error.name}; install graphq's [onnx] extra."
        ) from None
    return to_onnx(compiled.graph, output_names(compiled), compiled.notes, weight_bits)


def output_names(compiled: Compiled) -> list[str]:
    """The graph's own names or the result's keys, made distinct from each other and the inputs."""
    graph = compiled.graph
    keys = dict(reversed(slots((compiled.signature or flat_signature(graph)).result)))
    wanted = graph.output_names or [keys.get(i, "") for i in range(len(graph.outputs))]
    taken = [node.attrs["name"] for node in graph.inputs]
    for name in wanted:
        if not graph.output_names and not name[:1].isalpha():
            name = f"output_{name}".rstrip("_")
        while not name or name in taken:
            name += "_"
        taken.append(name)
    return taken[len(graph.inputs) :]
