"""The largest sublayers that can be traced, of a Layer that cannot be as a whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from graphq.errors import GraphqError
from graphq.frameworks import Untraceable
from graphq.frameworks.paddle.calls import Call, call_of, example_call, mapped, slotted
from graphq.frameworks.paddle.eager import agree, borrowed, by_path, copied, run
from graphq.frameworks.paddle.layers import TracedLayer, trace_call
from graphq.frameworks.paddle.marks import Marks, marks_of
from graphq.frameworks.plain import as_array
from graphq.frameworks.subtrees import largest
from graphq.ir.binding import bind_inputs


@dataclass(frozen=True)
class Parts:
    """As ``graphq.frameworks.Parts``."""

    model: Any
    call: Call
    traced: Mapping[str, TracedLayer]
    left: tuple[str, ...]
    reason: str

    @property
    def layers(self) -> Mapping[str, type]:
        return {path: type(layer) for path, layer in by_path(self.model).items()}

    @property
    def marks(self) -> Marks:
        return marks_of(by_path(self.model))

    def assemble(self, modules: Mapping[str, Any]) -> Any:
        assembled = copied(self.model, modules)
        for layer in assembled.sublayers(include_self=True):
            layer.training = False
        return assembled

    def run(self, assembled: Any, batch: Any) -> None:
        run(assembled, self.call, self.call.arrays(batch), "this batch")


def parts(model: Any, example_inputs: Any, error: Untraceable) -> Parts:
    call, arrays = example_call(model, example_inputs)
    layers = by_path(model)
    calls: dict[str, list[Any]] = defaultdict(list)
    with borrowed(model):
        for path, layer in layers.items():
            _watch(layer, calls[path])
        expected = run(model, call, arrays)

    def can_stand_in(traced: Mapping[str, TracedLayer]) -> bool:
        floats = {path: part.emit(part.graph) for path, part in traced.items()}
        try:
            return agree(run(copied(model, floats), call, arrays), expected)
        except GraphqError:
            return False

    weighted = [
        path
        for path, layer in layers.items()
        if any(weight.ndim >= 2 for weight in layer.parameters(include_sublayers=False))
    ]
    found = largest(
        list(layers), weighted, lambda p: _traced(layers[p], p, calls[p]), can_stand_in, error
    )
    return Parts(model, call, *found)


def _watch(layer: Any, calls: list[Any]) -> None:
    """Note the arguments of each call, or None if the layer overwrites them."""
    forward = layer.forward

    def noted(_: Any, args: Any, kwargs: Any) -> None:
        calls.append(mapped((args, kwargs), paddle.Tensor, paddle.Tensor.numpy))

    def checked(*args: Any, **kwargs: Any) -> Any:
        tensors = [x for x in slotted((args, kwargs))[1] if isinstance(x, paddle.Tensor)]
        before = [tensor.inplace_version for tensor in tensors]
        result = forward(*args, **kwargs)
        if before != [tensor.inplace_version for tensor in tensors]:
            calls.append(None)
        return result

    layer.register_forward_pre_hook(noted, prepend=True, with_kwargs=True)
    vars(layer)["forward"] = checked


def _traced(layer: Any, path: str, calls: list[Any]) -> TracedLayer | None:
    """One graph must serve every call of the layer."""
    if not calls or any(call is None for call in calls):
        return None
    try:
        traced = trace_call(layer, *call_of(layer, *calls[0]), path)
        for args, kwargs in calls[1:]:
            given = traced.interface.signature.flatten(args, kwargs)
            bind_inputs(traced.graph, [as_array(x) for x in given])
    except GraphqError:
        return None
    return traced
