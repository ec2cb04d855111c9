"""The largest sublayers that can be traced, of a Layer that cannot be as a whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import paddle

from graphq.check.original import Original
from graphq.check.work import weight_work
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.paddle.calls import Call, mapped, slotted
from graphq.frontends.paddle.eager import agree, by_path, called, copied, run, twin
from graphq.frontends.paddle.emitting.model import GraphLayer
from graphq.frontends.paddle.inputs import call_of, example_call
from graphq.frontends.paddle.marks import Marks, marks_of
from graphq.frontends.paddle.original import of_whole, seeded
from graphq.frontends.paddle.tracing.models import TracedLayer, trace_call
from graphq.frontends.parts import largest
from graphq.ir import Array
from graphq.ir.binding import bind_inputs
from graphq.model import Runner


@dataclass(frozen=True)
class Parts:
    """As ``graphq.frontend.Parts``."""

    model: Any
    call: Call
    traced: Mapping[str, TracedLayer]
    calls: Mapping[str, int]
    left: Mapping[str, int]
    reason: str
    original: Original | None

    @property
    def layers(self) -> Mapping[str, type]:
        return {path: type(layer) for path, layer in by_path(self.model).items()}

    @property
    def marks(self) -> Marks:
        return marks_of(by_path(self.model))

    def arrays(self, batch: Any) -> list[Array]:
        return self.call.arrays(batch)

    def assemble(self, modules: Mapping[str, Any]) -> Any:
        assembled = copied(self.model, modules)
        for layer in assembled.sublayers(include_self=True):
            layer.training = False
        return assembled

    def runner(self, assembled: Any) -> Runner:
        return lambda arrays: called(assembled, self.call, arrays, "this input")[0]

    def emptied(self) -> Parts:
        return replace(self, traced={})


def trace_parts(
    model: Any, example_inputs: Any, error: Untraceable, refused: Collection[str]
) -> Parts:
    if not isinstance(model, paddle.nn.Layer) or isinstance(model, GraphLayer):
        raise error
    call, arrays = example_call(model, example_inputs)
    layers, watched = by_path(model), twin(model)
    calls = {path: _Calls(layer) for path, layer in by_path(watched).items()}
    with seeded():
        expected, _ = called(watched, call, arrays)

    def can_stand_in(traced: Mapping[str, TracedLayer]) -> bool:
        floats = {path: part.emit(part.graph) for path, part in traced.items()}
        try:
            with seeded():
                return agree(run(copied(model, floats), call, arrays), expected)
        except GraphqError:
            return False

    def trace(path: str) -> TracedLayer | None:
        if path in refused or calls[path].is_impure:
            return None
        return _traced(layers[path], path, calls[path].arguments)

    weighted = [path for path, layer in layers.items() if _weights(layer)]
    traced, left, reason = largest(list(layers), weighted, trace, can_stand_in, error)
    counts = {path: len(calls[path].arguments) for path in traced}
    # Weights that were read and not called count for one use.
    once = {path: sum(map(math.prod, _weights(layers[path]))) for path in left}
    work = {path: calls[path].work if calls[path].arguments else once[path] for path in left}
    return Parts(model, call, traced, counts, work, reason, of_whole(model, call, arrays))


class _Calls:
    """Watches a twin's layer: the arguments of each call, and whether it overwrites them."""

    def __init__(self, layer: Any) -> None:
        self.arguments: list[Any] = []
        self.is_impure, self.work = False, 0
        layer.register_forward_pre_hook(self._note, prepend=True, with_kwargs=True)
        vars(layer)["forward"] = partial(self._call, _weights(layer), layer.forward)

    def _note(self, _: Any, args: Any, kwargs: Any) -> None:
        self.arguments.append(mapped((args, kwargs), paddle.Tensor, paddle.Tensor.numpy))

    def _call(self, weights: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in slotted((args, kwargs))[1] if isinstance(x, paddle.Tensor)]
        before = [tensor.inplace_version for tensor in tensors]
        result = forward(*args, **kwargs)
        self.is_impure |= before != [tensor.inplace_version for tensor in tensors]
        floats = [tuple(x.shape) for x in tensors if x.is_floating_point()]
        self.work += weight_work(weights, floats, [tuple(y.shape) for y in slotted(result)[1]])
        return result


def _weights(layer: Any) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in layer.parameters(include_sublayers=False) if x.ndim >= 2]


def _traced(layer: Any, path: str, calls: list[Any]) -> TracedLayer | None:
    """One graph must serve every call of the layer."""
    if not calls:
        return None
    try:
        traced = trace_call(layer, *call_of(layer, *calls[0]), path)
        for args, kwargs in calls[1:]:
            given = traced.interface.signature.flatten(args, kwargs)
            bind_inputs(traced.graph, traced.interface.call.as_arrays(given))
    except GraphqError:
        return None
    return traced
