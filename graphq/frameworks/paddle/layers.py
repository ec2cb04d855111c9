"""Tracing a Layer: with as many free sizes as it allows, and checked against the Layer itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.frameworks import Engine, Untraceable
from graphq.frameworks.paddle import pir
from graphq.frameworks.paddle.calls import Call, example_call, slotted
from graphq.frameworks.paddle.emitted import GraphLayer
from graphq.frameworks.paddle.recording import borrowed, record
from graphq.frameworks.paddle.shapes import Types, example_sizes, settled, symbolic_types
from graphq.frameworks.paddle.wrapped import Interface, QuantizedLayer
from graphq.frameworks.plain import as_array
from graphq.frameworks.signature import slots
from graphq.ir import Array, Graph, Node, TensorType, reference
from graphq.ir.binding import bind_inputs

_CHECKED_ROWS = 2
_TOLERANCE = 1e-2  # of the output's norm: this looks for a wrong graph, not for rounding


@dataclass(frozen=True)
class TracedLayer:
    """As ``graphq.frameworks.Traced``."""

    graph: Graph
    interface: Interface
    layers: Mapping[str, type] = field(default_factory=dict)

    def arrays(self, batch: Any) -> list[Array]:
        given = self.interface.signature.flatten(*self.interface.call.without_labels(batch))
        return [as_array(tensor) for tensor in given]

    def wrap(self, engine: Engine) -> QuantizedLayer:
        return QuantizedLayer(engine, self.interface)

    def emit(self, graph: Graph) -> GraphLayer:
        return GraphLayer(graph, self.interface)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedLayer, (self.graph, self.interface)  # a local class would not pickle


def trace_layer(model: Any, example_inputs: Any) -> TracedLayer:
    if isinstance(model, QuantizedLayer):
        raise GraphqError("This model is already quantized; give the float model.")
    if isinstance(model, GraphLayer):
        traced = TracedLayer(model._graph, model._interface)
        bind_inputs(traced.graph, traced.arrays(example_inputs))
        return traced
    return trace_call(model, *example_call(model, example_inputs))


def trace_call(model: Any, call: Call, arrays: list[Array]) -> TracedLayer:
    layers = {path: type(layer) for path, layer in model.named_sublayers(include_self=True)}
    failure, found = Exception(), []
    for types in _candidates(call.names, arrays):
        if any(_free(types.values()) <= _free(x.type for x in t.graph.inputs) for t in found):
            continue
        try:
            found.append(_attempt(model, call, arrays, types))
        except Untraceable:
            _run(model, call, arrays)
            raise
        except Exception as error:  # the user's code may raise anything at a symbolic size
            failure = error
    if found:
        best = max(found, key=lambda traced: _free(node.type for node in traced.graph.inputs))
        return replace(best, layers=layers)
    _run(model, call, arrays)
    raise Untraceable(
        f"Paddle cannot turn {type(model).__name__} into one graph: {pir.summary(failure)}."
    ) from failure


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


def _attempt(model: Any, call: Call, arrays: list[Array], types: Types) -> TracedLayer:
    results = []

    def build(inputs: list[Node]) -> Graph:
        graph, result = record(model, call, inputs, example_sizes(inputs, arrays))
        results.append(result)
        return graph

    graph = settled(types, build)
    if not graph.outputs:
        raise Untraceable(f"{type(model).__name__} returns no tensor.")
    bind_inputs(graph, arrays)
    _check(model, call, graph, _first_rows(graph, arrays))
    names = tuple(path or "output" for _, path in sorted(slots(results[-1])))
    names = tuple(f"output_{name}" if name[0].isdigit() else name for name in names)
    interface = Interface(call, results[-1], _plain_attributes(model))
    return TracedLayer(replace(graph, output_names=names), interface)


def _first_rows(graph: Graph, arrays: list[Array]) -> list[Array]:
    pairs = zip(graph.inputs, arrays, strict=True)
    cut = [x[:_CHECKED_ROWS] if x.ndim and not isinstance(n.shape[0], int) else x for n, x in pairs]
    sole = len({node.shape[0] for node in graph.inputs if node.rank}) == 1
    batch = {str(size) for size in graph.inputs[0].shape[:1]}
    guards = (*graph.guards, *(guard for node in graph.nodes for guard in node.guards))
    guarded = any(name in str(guard) for guard in guards for name in batch)
    return cut if sole and not guarded else arrays


def _run(model: Any, call: Call, arrays: list[Array]) -> list[Array]:
    try:
        with borrowed(model), pir.eager():
            _, outputs = slotted(call.apply(model, [paddle.to_tensor(x) for x in arrays]))
            return [np.asarray(output) for output in outputs]
    except Exception as error:
        raise GraphqError(
            f"{type(model).__name__} itself fails on the example: {pir.summary(error)}. Give an "
            "example that it runs on."
        ) from error


def _check(model: Any, call: Call, graph: Graph, arrays: list[Array]) -> None:
    """Static mode differs from dynamic mode in ways that Paddle does not report."""
    expected = _run(model, call, arrays)
    if _agree(reference.run(graph, arrays), expected):
        return
    is_random = not _agree(_run(model, call, arrays), expected)
    if not is_random:
        raise GraphqError("in static mode it gives another result than in dynamic mode")


def _agree(found: list[Array], expected: list[Array]) -> bool:
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    for a, b in zip(found, expected, strict=True):
        if b.dtype.kind != "f":
            close = np.count_nonzero(a != b) <= _TOLERANCE * b.size  # a tie may fall either way
        else:
            finite = np.isfinite(b)
            a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
            close = np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b) + 1e-6
        if not close:
            return False
    return True


def _plain_attributes(model: Any) -> dict[str, Any]:
    """What callers may read off the model: its configuration and its public settings."""
    kept = (bool, int, float, str)
    return {
        name: value
        for name, value in vars(model).items()
        if (name == "config" or isinstance(value, kept)) and not name.startswith("_")
        if name != "training" and inspect.getattr_static(paddle.nn.Layer, name, None) is None
    }
