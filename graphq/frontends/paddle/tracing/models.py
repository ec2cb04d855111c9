"""Tracing a Layer: with as many free sizes as it allows, and checked against the Layer itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from graphq.check.inputs import sample
from graphq.check.original import Hosted, nothing_hosted
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.calls import Call, Interface, output_names
from graphq.frontends.converting.free_sizes import Types, example_sizes, settled, symbolic_types
from graphq.frontends.eager import agree, example_of, run
from graphq.frontends.original import of_model
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.eager import PADDLE
from graphq.frontends.paddle.emitting.model import GraphLayer
from graphq.frontends.paddle.marks import quantized_outputs
from graphq.frontends.paddle.tracing.recording import record
from graphq.frontends.paddle.wrapper import QuantizedLayer
from graphq.frontends.traced import TracedModel
from graphq.ir import Array, Graph, Node, TensorType, reference
from graphq.ir.binding import bind_inputs
from graphq.model import Runner

_SHARE, _SLACK = 1e-2, 1e-6  # this looks for a wrong graph, not for rounding


class _Traced(TracedModel):
    @property
    def wrap(self) -> Callable[[Runner], QuantizedLayer]:
        return partial(QuantizedLayer, self.interface)

    def emit(self, graph: Graph) -> GraphLayer:
        return GraphLayer(graph, self.interface)


def trace(model: Any, example_inputs: Any) -> TracedModel:
    if isinstance(model, QuantizedLayer):
        raise GraphqError("This model is already quantized; give the float model.")
    if isinstance(model, GraphLayer):
        traced = _Traced(model._compiled.graph, model._interface)
        return replace(traced, original=traced.original_of(model, example_inputs))
    call, arrays = example_of(PADDLE, model, example_inputs)
    return replace(trace_call(model, call, arrays, ""), marks=PADDLE.marks(model, call, arrays))


def trace_call(model: Any, call: Call, arrays: list[Array], path: str) -> TracedModel:
    run(model, call, arrays)  # first, so that no global cache fills with static tensors
    failure = Exception()
    found: list[_Traced] = []
    for types in _candidates(call.input_names, arrays):
        if any(_free(types.values()) <= _free(x.type for x in t.graph.inputs) for t in found):
            continue
        try:
            found.append(_attempt(model, path, call, arrays, types))
        except Untraceable:
            raise
        except Exception as error:  # the user's code may raise anything at a symbolic size
            failure = error
    if not found:
        raise Untraceable(
            f"Paddle cannot turn {type(model).__name__} into one graph: {pir.summary(failure)}."
        ) from failure
    best = max(found, key=lambda traced: _free(node.type for node in traced.graph.inputs))
    original, written = of_model(model, best.interface.call, best.graph, arrays)
    free = {node.attrs["name"]: node.type for node in best.graph.inputs}

    def retrace(hosted: Hosted) -> Graph:
        return _recorded(model, path, call, arrays, free, hosted).graph

    return best.finished(replace(original, retrace=retrace)).keeping(model, written)


def _free(types: Iterable[TensorType]) -> int:
    return sum(not isinstance(size, int) for tensor in types for size in tensor.shape)


def _candidates(names: list[str], arrays: list[Array]) -> Iterator[Types]:
    """From most sizes free to none. Paddle's layers demand fixed channels, first or last."""
    choices: list[Callable[[int, Array], bool]] = [
        lambda axis, x: axis != 1 or x.dtype.kind != "f" or x.ndim < 4,
        lambda axis, x: axis != 1 or x.dtype.kind != "f",
        lambda axis, x: axis == 0 or axis != x.ndim - 1 or x.dtype.kind != "f",
        lambda axis, x: axis == 0,
        lambda axis, x: False,
    ]
    shapes = [
        tuple(tuple(-1 if is_free(i, x) else n for i, n in enumerate(x.shape)) for x in arrays)
        for is_free in choices
    ]
    for chosen in dict.fromkeys(shapes):
        declared = (TensorType(x.dtype, shape) for x, shape in zip(arrays, chosen, strict=True))
        yield symbolic_types(dict(zip(names, declared, strict=True)))


def _attempt(model: Any, path: str, call: Call, arrays: list[Array], types: Types) -> _Traced:
    """Static mode differs from dynamic mode in ways that Paddle does not report."""
    traced = _recorded(model, path, call, arrays, types, nothing_hosted)
    few = sample(traced.graph, arrays)
    expected = run(model, call, few)
    if agree(reference.run(traced.graph, few)[: len(expected)], expected, _SHARE, _SLACK):
        return traced
    is_random = not agree(run(model, call, few), expected, _SHARE, _SLACK)
    if not is_random:
        raise GraphqError("in static mode it gives another result than in dynamic mode")
    return traced


def _recorded(
    model: Any, path: str, call: Call, arrays: list[Array], types: Types, hosted: Hosted
) -> _Traced:
    recordings = []

    def build(inputs: list[Node]) -> Graph:
        recordings.append(record(model, path, call, inputs, example_sizes(inputs, arrays), hosted))
        return recordings[-1].graph

    graph, last = settled(types, build), recordings[-1]
    if not graph.outputs:
        raise Untraceable(f"{type(model).__name__} returns no tensor.")
    bind_inputs(graph, arrays)
    names = output_names(last.result, [call.input_names[index] for index in last.updates])
    layers = PADDLE.layers(model, path, duplicates=True)
    graph, outputs = quantized_outputs(replace(graph, output_names=names), layers, last.stubbed)
    interface = Interface(replace(call, result=last.result, updates=last.updates))
    return _Traced(graph, interface, layers=PADDLE.classes(model, path), quantized_outputs=outputs)
