"""Tracing a Layer: with as many free sizes as it allows, and checked against the Layer itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from graphq.check.inputs import sample
from graphq.check.original import Hosted, Original, nothing_hosted
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.calls import Call
from graphq.frontends.paddle.eager import agree, run
from graphq.frontends.paddle.emitting.model import GraphLayer
from graphq.frontends.paddle.inputs import example_call
from graphq.frontends.paddle.marks import Marks, marks_of, quantized_outputs
from graphq.frontends.paddle.original import of_layer
from graphq.frontends.paddle.tracing.recording import record
from graphq.frontends.paddle.tracing.shapes import Types, example_sizes, settled, symbolic_types
from graphq.frontends.paddle.wrapper import Interface, QuantizedLayer
from graphq.frontends.rounded_inputs import in_working_types
from graphq.ir import DOUBLE, Array, Graph, Node, TensorType, reference
from graphq.ir.binding import bind_inputs
from graphq.model import Runner
from graphq.signature import Signature, slots


@dataclass(frozen=True)
class TracedLayer:
    """As ``graphq.frontend.Traced``."""

    graph: Graph
    interface: Interface
    original: Original | None = None
    layers: Mapping[str, type] = field(default_factory=dict)
    marks: Marks = field(default_factory=dict)
    quantized_outputs: Collection[str] = ()
    sources: tuple[Path, ...] = ()

    @property
    def signature(self) -> Signature:
        return self.interface.signature

    def arrays(self, batch: Any) -> list[Array]:
        return self.interface.call.arrays(batch)

    @property
    def wrap(self) -> Callable[[Runner], QuantizedLayer]:
        return partial(QuantizedLayer, interface=self.interface)

    def emit(self, graph: Graph) -> GraphLayer:
        return GraphLayer(graph, self.interface)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedLayer, (self.graph, self.interface)  # a local class would not pickle


def trace_layer(model: Any, example_inputs: Any) -> TracedLayer:
    if isinstance(model, QuantizedLayer):
        raise GraphqError("This model is already quantized; give the float model.")
    if isinstance(model, GraphLayer):
        traced = TracedLayer(model._compiled.graph, model._interface)
        bind_inputs(traced.graph, arrays := traced.arrays(example_inputs))
        return replace(
            traced, original=of_layer(model, traced.interface.call, traced.graph, arrays)[0]
        )
    return trace_call(model, *example_call(model, example_inputs))


def trace_call(model: Any, call: Call, arrays: list[Array], path: str = "") -> TracedLayer:
    run(model, call, arrays)  # first, so that no global cache fills with static tensors
    failure = Exception()
    found: list[TracedLayer] = []
    for types in _candidates(call.names, arrays):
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
    original, written = of_layer(model, best.interface.call, best.graph, arrays)
    free = {node.attrs["name"]: node.type for node in best.graph.inputs}

    def retrace(hosted: Hosted) -> Graph:
        return _recorded(model, path, call, arrays, free, hosted).graph

    graph, original = in_working_types(best.graph, replace(original, retrace=retrace))
    doubles = frozenset(at for at, node in enumerate(graph.inputs) if node.dtype == DOUBLE)
    taken = replace(best.interface.call, doubles=doubles)
    interface = replace(best.interface, call=taken, attributes=_plain_attributes(model, written))
    return replace(best, graph=graph, interface=interface, original=original)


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


def _attempt(model: Any, path: str, call: Call, arrays: list[Array], types: Types) -> TracedLayer:
    """Static mode differs from dynamic mode in ways that Paddle does not report."""
    traced = _recorded(model, path, call, arrays, types, nothing_hosted)
    few = sample(traced.graph, arrays)
    expected = run(model, call, few)
    if agree(reference.run(traced.graph, few)[: len(expected)], expected):
        return traced
    is_random = not agree(run(model, call, few), expected)
    if not is_random:
        raise GraphqError("in static mode it gives another result than in dynamic mode")
    return traced


def _recorded(
    model: Any, path: str, call: Call, arrays: list[Array], types: Types, hosted: Hosted
) -> TracedLayer:
    recordings = []

    def build(inputs: list[Node]) -> Graph:
        recordings.append(record(model, path, call, inputs, example_sizes(inputs, arrays), hosted))
        return recordings[-1].graph

    graph, last = settled(types, build), recordings[-1]
    if not graph.outputs:
        raise Untraceable(f"{type(model).__name__} returns no tensor.")
    bind_inputs(graph, arrays)
    keys = [key or "output" for _, key in sorted(slots(last.result))]
    names = [f"output_{key}" if key[0].isdigit() else key for key in keys]
    names += [f"{call.names[index]}_updated" for index in last.updates]
    layers = dict(model.named_sublayers(path, include_self=True, remove_duplicate=False))
    named = replace(graph, output_names=tuple(names))
    graph, outputs = quantized_outputs(named, layers, last.stubbed)
    interface = Interface(replace(call, updates=last.updates), last.result, {})
    classes = {name: type(layer) for name, layer in layers.items()}
    return TracedLayer(graph, interface, None, classes, marks_of(layers), outputs)


def _plain_attributes(model: Any, written: Collection[str]) -> dict[str, Any]:
    """What callers may read off the model: its configuration and its public settings."""
    kept = (bool, int, float, str)
    return {
        name: value
        for name, value in vars(model).items()
        if (name == "config" or isinstance(value, kept)) and not name.startswith("_")
        if name not in ("training", *written)
        if inspect.getattr_static(paddle.nn.Layer, name, None) is None
    }
