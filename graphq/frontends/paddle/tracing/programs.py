"""Tracing a static Program or a saved one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from graphq.check.original import Hosted, nothing_hosted
from graphq.errors import GraphqError
from graphq.frontends.doubles import narrowed
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.original import of_program
from graphq.frontends.paddle.saved.source import Source
from graphq.frontends.paddle.tracing.reader import Reader
from graphq.frontends.paddle.tracing.sizes import example_sizes, settled, symbolic_types
from graphq.frontends.programs import TracedProgram, named_arrays
from graphq.ir import Graph, Node, TensorType
from graphq.ir.binding import bind_inputs

_NO_WORK = {"data", "feed", "parameter", "full", "full_int_array", "shadow_output"}
_WEIGHT_DEPTH = 3
_WEIGHT_SUFFIX = re.compile(
    r"(\.[wb]_\d+|[._](weights?|bias|scale|offset|mean|variance))(\b|_).*|$"
)


def trace_program(source: Source, example_inputs: Any) -> TracedProgram:
    """Without an example, every size that the program leaves open is taken to be free."""
    program_ops = source.program.global_block().ops
    if any(pir.short_name(op).endswith("_grad") for op in program_ops):
        raise GraphqError(
            f"Cannot trace {source.label}, which computes gradients; give the inference program: "
            "clone it with for_test=True before adding the optimizer."
        )
    declared, outputs = _inputs(program_ops, source), _outputs(program_ops)
    if not declared or not outputs:
        raise GraphqError(
            f"There are no inputs or no outputs in {source.label}; save it with "
            "paddle.jit.save or paddle.static.save_inference_model."
        )
    arrays = [] if example_inputs is None else named_arrays(declared, example_inputs)

    def build(inputs: list[Node], hosted: Hosted = nothing_hosted) -> Graph:
        reader = Reader(inputs, source.parameters, example_sizes(inputs, arrays), hosted=hosted)
        for op in program_ops:
            reader.read(op, layer_of(op))
        results = tuple(reader.node(value) for _, value in outputs)
        graph = Graph(tuple(inputs), results, output_names=tuple(name for name, _ in outputs))
        return narrowed(graph)

    try:
        graph = settled(symbolic_types(declared), build)
    except GraphqError as error:
        raise GraphqError(f"Cannot trace {source.label}. {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise GraphqError(
            f"Cannot trace {source.label}, which may be damaged: {pir.summary(error)}."
        ) from error
    if arrays:
        bind_inputs(graph, arrays)
    original = of_program(source, [value for _, value in outputs], graph, arrays or None)
    retrace = partial(build, list(graph.inputs))
    return TracedProgram(graph, sources=source.files, original=replace(original, retrace=retrace))


def _in_order(program_ops: list[Any], names: tuple[str, ...]) -> list[Any]:
    chosen = [op for op in program_ops if op.name() in names]
    return sorted(chosen, key=lambda op: op.attrs().get("col", 0))


def _inputs(program_ops: list[Any], source: Source) -> dict[str, TensorType]:
    return {
        name: TensorType(pir.numpy_dtype(op.result(0).dtype), tuple(op.result(0).shape))
        for op in _in_order(program_ops, ("pd_op.data", "pd_op.feed"))
        if (name := op.attrs()["name"]) not in source.parameters
    }


def _outputs(program_ops: list[Any]) -> list[tuple[str, Any]]:
    """What the program fetches, or else every result that it leaves unused."""
    if fetches := _in_order(program_ops, ("pd_op.fetch",)):
        return [(op.attrs()["name"], op.operand_source(0)) for op in fetches]
    return [(f"output_{index}", value) for index, value in enumerate(_unused(program_ops))]


def _unused(program_ops: list[Any]) -> Iterator[Any]:
    for op in program_ops:
        if pir.short_name(op) not in _NO_WORK and all(x.use_empty() for x in op.results()):
            several = op.name() == "builtin.split" or op.num_regions()
            yield from op.results() if several else op.results()[:1]


def layer_of(op: Any) -> str:
    """A program keeps no layers, but ``conv2d_3.w_0`` tells of one called ``conv2d_3``."""
    values = op.operands_source()[1:] if op.name().startswith("pd_op.") else []
    for value in filter(pir.is_given, values):
        for _ in range(_WEIGHT_DEPTH):
            source = value.get_defining_op()
            if source.name() == "builtin.parameter":
                return _WEIGHT_SUFFIX.sub("", source.attrs()["parameter_name"], count=1)
            if not source.num_operands() or not pir.is_given(source.operand_source(0)):
                break
            value = source.operand_source(0)
    return ""
