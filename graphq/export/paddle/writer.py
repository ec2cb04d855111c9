"""A graph as an inference program that stock Paddle runs, in PIR or in the legacy format."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.export.paddle import onednn
from graphq.export.paddle.builder import Builder
from graphq.export.paddle.checking import Files, checked_program
from graphq.export.paddle.int8_kernels import rounded_only_for_kernels, with_linear_as_conv
from graphq.export.paddle.legacy import to_legacy
from graphq.export.paddle.legacy_builder import LegacyBuilder
from graphq.export.paddle.zero_points import without_zero_points
from graphq.export.wide_layers import with_wide_layers_in_float
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters.windows import paddles_padding
from graphq.frontends.paddle.saved.parameters import parameter_bytes
from graphq.frontends.paddle.saved.source import parameter_values
from graphq.ir import FLOAT, Array, Graph, Node, ops
from graphq.ir.ops.spellings import has_run_time_padding, padded_apart
from graphq.ir.ops.whole_layers import with_whole_layers
from graphq.isolation import without_native_log

_OTHER_FORMAT = {".json": ".pdmodel", ".pdmodel": ".json"}


def export_program(
    graph: Graph,
    path: str | os.PathLike[str],
    output_names: Sequence[str],
    *,
    trained: bool = False,
    sources: Sequence[Path] = (),
    overwrite: bool = False,
) -> dict[Path, bytes]:
    """What to write for ``path``, a .json or a .pdmodel: the parameters, then the program.

    If the graph's scales are ``trained`` ones, which came with the model, every one is kept.
    """
    path = Path(path)
    legacy = path.suffix.lower() == ".pdmodel"
    graph = _suited(graph, legacy, trained)

    def write(apart: bool) -> Files:
        data, parameters = _written(graph, output_names, legacy, trained, apart)
        files = {path.with_suffix(".pdiparams"): b"".join(parameter_bytes(parameters)), path: data}
        if not overwrite:
            _check_targets(path, files, sources)
        return files

    return checked_program(graph, path, write, sources)


def _suited(graph: Graph, legacy: bool, trained: bool) -> Graph:
    """What the program is to compute."""

    def fixed_padding(_: Node, node: Node) -> Node:
        is_apart = has_run_time_padding(node) and not paddles_padding(node)
        return padded_apart(node, legacy) if is_apart else node

    graph = with_whole_layers(with_wide_layers_in_float(graph)).rebuild(fixed_padding)
    if not legacy:
        return graph
    graph = without_zero_points(with_linear_as_conv(graph), keeps_symmetric=trained)
    return _without_mirrored_products(graph if trained else rounded_only_for_kernels(graph))


def _written(
    graph: Graph, output_names: Sequence[str], legacy: bool, trained: bool, apart: bool
) -> tuple[bytes, dict[str, Array]]:
    program = paddle.pir.Program()
    with pir.building(program), without_native_log():
        inputs = [pir.data(node.attrs["name"], node.type) for node in graph.inputs]
        builder = (LegacyBuilder if legacy else Builder)(graph, inputs, trained)
        stored = dict.fromkeys(filter(builder.is_written_by_its_users, graph.nodes))
        for index, (name, value) in enumerate(zip(output_names, builder.run(stored), strict=True)):
            paddle._C_ops.fetch(value, name, index)
        _drop_dead_ops(program.global_block())
        onednn.plain_products(program.global_block())
        if not legacy:
            onednn.plain_transposes(program.global_block())
            onednn.plain_yields(program.global_block())
            onednn.keep_shared_values(program)
        if apart:
            onednn.keep_apart(program.global_block())
        if not parameter_values(program):  # the predictor refuses a program with none
            builder.parameter(np.zeros(1, FLOAT))
    parameters = {name: builder.parameters[name] for name in parameter_values(program)}
    if isinstance(builder, LegacyBuilder):
        return to_legacy(program, parameters, builder.hosts)
    return pir.to_json(program), parameters


def _without_mirrored_products(graph: Graph) -> Graph:
    """The predictor's passes crash on two matmuls that read the same two variables."""
    seen: set[frozenset[Node]] = set()

    def distinct(_: Node, node: Node) -> Node:
        if node.op is not ops.matmul:
            return node
        if frozenset(node.inputs) in seen:
            return node.with_inputs(-node.inputs[0], -node.inputs[1])
        seen.add(frozenset(node.inputs))
        return node

    return graph.rebuild(distinct)


def _check_targets(path: Path, files: dict[Path, bytes], sources: Collection[Path]) -> None:
    fix = "choose another name, or pass overwrite=True"
    for target in filter(Path.exists, files):
        if any(source.exists() and target.samefile(source) for source in sources):
            raise GraphqError(f"{target} is part of the model that this one was made from; {fix}.")
    other, shared = path.with_suffix(_OTHER_FORMAT[path.suffix.lower()]), next(iter(files))
    if other.is_file() and shared.is_file() and shared.read_bytes() != files[shared]:
        raise GraphqError(f"Writing {path} would replace the parameters of {other}; {fix}.")


def _drop_dead_ops(block: Any) -> None:
    for op in reversed(block.ops):
        for inner in op.blocks():
            _drop_dead_ops(inner)
        kept = op.name() in ("pd_op.data", "pd_op.fetch", "cf.yield") or op.name().endswith("_")
        if not kept and not op.num_regions() and all(x.use_empty() for x in op.results()):
            op.erase()
