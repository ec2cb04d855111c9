"""Whether the graph in a state dict can take the place of a model's own."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Dim, Graph, Node, ops
from graphq.ir.binding import bind_inputs
from graphq.ir.size import evaluate, symbols
from graphq.model import Compiled
from graphq.signature import Signature, Slot, leaves_of

_LOG = logging.getLogger("graphq")
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
"""In the text of a function or an object. It differs from one process to the next."""


def fitted(state: Compiled, model: Compiled) -> Graph:
    """The state's graph, with the float types of the model's inputs and outputs."""
    updates = model.signature.updates if model.signature else ()
    lacks_updates = updates and not state.signature
    if lacks_updates:
        state = replace(state, graph=_leaving_inputs(state.graph, model.graph, updates))
    if difference := next(_differences(state, model), None):
        raise GraphqError(
            f"The state dict is of a model with {difference[0]}, but this one has {difference[1]}; "
            "load it into a model quantized from the same architecture and example."
        )
    if lacks_updates:
        _LOG.warning(
            "graphq: This state dict is of a model that left its inputs as they were, and so now "
            "does this one. To have them overwritten as in the float model, quantize it again."
        )
    return _retyped(state.graph, model.graph)


def _leaving_inputs(graph: Graph, like: Graph, updates: Sequence[int]) -> Graph:
    """A state dict with no signature has no outputs for the inputs that its model overwrites."""
    if len(graph.inputs) != len(like.inputs):
        return graph
    outputs = (*graph.outputs, *(graph.inputs[index] for index in updates))
    names = graph.output_names and (*graph.output_names, *like.output_names[-len(updates) :])
    return replace(graph, outputs=outputs, output_names=names)


def _differences(state: Compiled, model: Compiled) -> Iterator[tuple[str, str]]:
    """What the state has, and what the model has instead."""
    theirs, ours = state.graph, model.graph
    for names in (_input_names, _output_names):
        if names(theirs) != names(ours):
            yield names(theirs), names(ours)
    if state.signature and model.signature:
        unused = tuple(f"{name}." for name in {**state.signature.unused, **model.signature.unused})
        a, b = _arguments(state.signature, unused), _arguments(model.signature, unused)
        for name in sorted(a | b):
            if a.get(name) != b.get(name):
                yield a.get(name, f"no argument {name}"), b.get(name, f"no argument {name}")
    labels = [f"the input {node.attrs['name']!r}" for node in ours.inputs]
    labels += [f"the output {name!r}" for name in ours.output_names or range(len(ours.outputs))]
    ends = [(*graph.inputs, *graph.outputs) for graph in (theirs, ours)]
    # Two examples can give one size two formulas, so free sizes are compared by value.
    for their_sizes, our_sizes in [({}, {}), *_common_sizes(state, model)]:
        for label, x, y in zip(labels, *ends, strict=True):
            shapes = _shape(x, their_sizes), _shape(y, our_sizes)
            if not _convertible(x.dtype, y.dtype) or not _could_be_equal(*shapes):
                yield f"{x.dtype}{shapes[0]} for {label}", f"{y.dtype}{shapes[1]}"


def _input_names(graph: Graph) -> str:
    return f"the inputs ({', '.join(node.attrs['name'] for node in graph.inputs)})"


def _output_names(graph: Graph) -> str:
    return f"the outputs ({', '.join(graph.output_names or ['output'] * len(graph.outputs))})"


def _arguments(signature: Signature, unused: tuple[str, ...]) -> dict[str, str]:
    """Those that are not tensors, and so are part of the graph."""
    return {
        name: f"the argument {name}={_ADDRESS.sub('', repr(value))}"
        for value, name in leaves_of(signature.arguments)
        if value is not None and not isinstance(value, Slot) and not f"{name}.".startswith(unused)
    }


def _common_sizes(state: Compiled, model: Compiled) -> Iterator[list[dict[str, int]]]:
    """The symbols of both graphs, for each of their examples that both take."""
    for shapes in (side.notes.shapes for side in (state, model) if side.notes):
        with contextlib.suppress(GraphqError, ValueError):
            yield [_bound(side.graph, shapes) for side in (state, model)]


def _bound(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    pairs = zip(graph.inputs, shapes, strict=True)
    return bind_inputs(graph, [np.broadcast_to(np.zeros((), x.dtype), shape) for x, shape in pairs])


def _shape(node: Node, known: dict[str, int]) -> list[Dim]:
    return [evaluate(size, known) if symbols(size) <= known.keys() else size for size in node.shape]


def _could_be_equal(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    fixed = ((m, n) for m, n in zip(a, b, strict=True) if isinstance(m, int) and isinstance(n, int))
    return len(a) == len(b) and all(m == n for m, n in fixed)


def _convertible(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    return a == b or (a.kind == b.kind and a.kind in "fc")


def _retyped(graph: Graph, like: Graph) -> Graph:
    """Some state dicts of a float64 model take and give float32."""
    inputs = {
        old: ops.input_(name=old.attrs["name"], type=replace(old.type, dtype=wanted.dtype))
        for old, wanted in zip(graph.inputs, like.inputs, strict=True)
    }
    # An output that is an input passes it on with all its digits.
    cast = graph.rebuild(lambda old, new: _as(inputs[old], old) if old in inputs else new)
    outputs = map(inputs.get, graph.outputs, cast.outputs)
    return replace(
        graph, inputs=tuple(inputs.values()), outputs=tuple(map(_as, outputs, like.outputs))
    )


def _as(node: Node, like: Node) -> Node:
    return node if node.dtype == like.dtype else ops.cast(node, dtype=like.dtype)
