"""Tracing a whole model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ValueInfoProto

from graphq.check.original import Hosted, nothing_hosted
from graphq.errors import GraphqError
from graphq.frontends.converting.free_sizes import example_sizes, settled
from graphq.frontends.doubles import narrowed
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.original import of_source
from graphq.frontends.onnx.saved import standard
from graphq.frontends.onnx.saved.source import Source, explained
from graphq.frontends.onnx.sessions import check_computes
from graphq.frontends.onnx.tracing.blocks import BlockReader
from graphq.frontends.onnx.tracing.inputs import HALF, declared_dtype, input_types
from graphq.frontends.onnx.tracing.names import Names
from graphq.frontends.onnx.wrapper import TracedOnnx, refuse_overrides
from graphq.frontends.programs import named_arrays
from graphq.frontends.spellings import typed
from graphq.ir import FLOAT, Graph, Node, TensorType, ops
from graphq.ir.binding import bind_inputs
from graphq.ir.node import symbols_of

_OLDEST_IN_RUNTIME = 7


def trace_model(source: Source, example_inputs: Any) -> TracedOnnx:
    with explained(source.label):
        source = replace(source, model=standard.inlined(source.model))
        upgraded = standard.upgraded(source.model)
        if protos.opsets_of(source.model).get("", 0) < _OLDEST_IN_RUNTIME:
            source = replace(source, model=upgraded)
        model, precision = standard.widened(upgraded)
        check_computes(protos.needed_nodes(model.graph), protos.opsets_of(model))
        defaults = {x.name for x in model.graph.initializer} & {x.name for x in model.graph.input}
        given = [value for value in model.graph.input if value.name not in defaults]
        dtypes = {value.name: TensorType(declared_dtype(value), ()) for value in given}
        if not given:
            raise GraphqError("It has no inputs; export it with the tensors that it is called on.")
        names = Names(model.graph)
    refuse_overrides(defaults, example_inputs)
    arrays = [] if example_inputs is None else named_arrays(dtypes, example_inputs)
    types = input_types(given, arrays)
    if arrays:
        bind_inputs(Graph(tuple(ops.input_(name=k, type=x) for k, x in types.items()), ()), arrays)

    def build(inputs: list[Node], hosted: Hosted = nothing_hosted) -> Graph:
        measured: set[str] = set()
        while True:
            known = example_sizes(inputs, arrays)
            reader = BlockReader(model, source.weights, names, inputs, known, hosted, measured)
            results = reader.outputs({x.attrs["name"]: _widened(x) for x in inputs})
            graph = _graph(inputs, results, model.graph.output, reader)
            # An op that only gives a size must still run, so its shape is left to onnxruntime.
            if not (more := reader.measurers(_unfixed_symbols(graph)) - measured):
                return narrowed(graph)
            measured |= more

    with explained(source.label):
        graph = settled(types, build)
        original = of_source(source, graph, arrays or None)
    if arrays:
        bind_inputs(graph, arrays)
    return TracedOnnx(
        graph,
        defaults,
        sources=source.files,
        aliases=names.aliases,
        original=replace(original, retrace=partial(build, list(graph.inputs)), precision=precision),
    )


def _widened(x: Node) -> Node:
    return typed(x, FLOAT) if x.dtype == HALF else x


def _graph(
    inputs: list[Node], results: list[Node], outputs: Sequence[ValueInfoProto], reader: BlockReader
) -> Graph:
    halves = (
        protos.DTYPES.get(value.type.tensor_type.elem_type, FLOAT) == HALF for value in outputs
    )
    results = [typed(y, HALF) if is_half else y for y, is_half in zip(results, halves, strict=True)]
    names = tuple(value.name for value in outputs)
    return Graph(tuple(inputs), tuple(results), tuple(reader.facts.guards), names)


def _unfixed_symbols(graph: Graph) -> set[str]:
    fixers = (x for x in graph.nodes if x.op.has_items or x.op in (ops.input_, ops.carried))
    return set().union(*map(symbols_of, graph.nodes)).difference(*map(symbols_of, fixers))
