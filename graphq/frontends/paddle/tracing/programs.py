"""Tracing a static Program or a saved one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from graphq.check.original import Hosted, nothing_hosted
from graphq.errors import GraphqError
from graphq.frontends.converting.free_sizes import example_sizes, settled, symbolic_types
from graphq.frontends.doubles import narrowed
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.original import of_program
from graphq.frontends.paddle.saved.source import Source
from graphq.frontends.paddle.tracing.blocks import BlockReader
from graphq.frontends.paddle.tracing.declared import declared_sizes, loosened
from graphq.frontends.paddle.tracing.legacy import LegacyProgram, LegacyReader
from graphq.frontends.paddle.tracing.names import layer_of
from graphq.frontends.programs import TracedProgram, named_arrays
from graphq.ir import Graph, Node, TensorType
from graphq.ir.binding import bind_inputs
from graphq.isolation import rehearsal

_NO_WORK = {"data", "feed", "parameter", "full", "full_int_array", "shadow_output"}


def trace_program(source: Source, example_inputs: Any) -> TracedProgram:
    """Without an example, every size that the program leaves open is taken to be free."""
    with _explained(source):
        program = LegacyProgram(source.program) if source.is_legacy else _PirProgram(source)
        declared = program.input_types()
    if any(kind.endswith("_grad") for kind in program.kinds):
        raise GraphqError(
            f"Cannot trace {source.label}, which computes gradients; give the inference program: "
            "clone it with for_test=True before adding the optimizer."
        )
    if not declared or not program.outputs:
        raise GraphqError(
            f"There are no inputs or no outputs in {source.label}; save it with "
            "paddle.jit.save or paddle.static.save_inference_model."
        )
    arrays = [] if example_inputs is None else named_arrays(declared, example_inputs)

    def build(inputs: list[Node], hosted: Hosted = nothing_hosted) -> Graph:
        given = inputs, source.parameters, example_sizes(inputs, arrays), False, hosted
        said = declared_sizes(declared, inputs)
        with rehearsal() if source.files else nullcontext():
            if isinstance(program, LegacyProgram):
                results = LegacyReader(*given, said).outputs(program)
            else:
                results = program.read(BlockReader(*given, said))
        return narrowed(Graph(tuple(inputs), tuple(results), output_names=tuple(program.outputs)))

    with _explained(source):
        if source.files:
            graph = loosened(declared, arrays, build)
        else:  # Paddle's executor holds a Program to its sizes
            graph = settled(symbolic_types(declared), build)
    if arrays:
        bind_inputs(graph, arrays)
    values = program.values if isinstance(program, _PirProgram) else ()
    original = of_program(source, values, graph, arrays or None)
    return TracedProgram(
        graph,
        sources=source.files,
        original=replace(original, retrace=partial(build, list(graph.inputs))),
        declared_sizes=declared_sizes(declared, graph.inputs),
    )


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except GraphqError as error:
        raise GraphqError(f"Cannot trace {source.label}. {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise GraphqError(
            f"Cannot trace {source.label}, which may be damaged: {pir.summary(error)}."
        ) from error


class _PirProgram:
    def __init__(self, source: Source) -> None:
        self.ops, self.parameters = source.program.global_block().ops, source.parameters
        self.kinds = set(map(pir.short_name, self.ops))
        named = _outputs(self.ops)
        self.outputs, self.values = [name for name, _ in named], [value for _, value in named]

    def input_types(self) -> dict[str, TensorType]:
        return {
            name: TensorType(pir.numpy_dtype(op.result(0).dtype), tuple(op.result(0).shape))
            for op in pir.in_order(self.ops, "data", "feed")
            if (name := op.attrs()["name"]) not in self.parameters
        }

    def read(self, reader: BlockReader) -> list[Node]:
        for op in self.ops:
            reader.read(op, layer_of(op))
        return list(map(reader.node, self.values))


def _outputs(program_ops: list[Any]) -> list[tuple[str, Any]]:
    """What the program fetches, or else every result that it leaves unused."""
    if fetches := pir.in_order(program_ops, "fetch"):
        return [(op.attrs()["name"], op.operand_source(0)) for op in fetches]
    return [(f"output_{index}", value) for index, value in enumerate(_unused(program_ops))]


def _unused(program_ops: list[Any]) -> Iterator[Any]:
    for op in program_ops:
        if pir.short_name(op) not in _NO_WORK and all(x.use_empty() for x in op.results()):
            several = op.name() == "builtin.split" or op.num_regions()
            yield from op.results() if several else op.results()[:1]
