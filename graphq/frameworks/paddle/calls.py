"""How a Layer is called, and the nested values that go in and come out."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.frameworks.plain import as_array
from graphq.frameworks.signature import Signature, Slot, slots
from graphq.ir import Array

TENSORS = (paddle.Tensor, paddle.pir.Value, np.ndarray)


def mapped(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """``tree`` in containers of the same classes, with each leaf of ``kind`` changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        parts = [mapped(part, kind, change) for part in tree]
        return type(tree)(*parts) if hasattr(type(tree), "_make") else type(tree)(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
        return dataclasses.replace(tree, **mapped(fields, kind, change))
    if isinstance(tree, Mapping):
        result = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, part in tree.items():
            result[key] = mapped(part, kind, change)
        return result
    return tree


def slotted(tree: Any) -> tuple[Any, list[Any]]:
    """``tree`` with a slot for each tensor, and the tensors."""
    leaves: list[Any] = []

    def slot(tensor: Any) -> Slot:
        leaves.append(tensor)
        return Slot(len(leaves) - 1)

    return mapped(tree, TENSORS, slot), leaves


def filled(tree: Any, leaves: list[Any]) -> Any:
    return mapped(tree, Slot, lambda slot: leaves[slot.index])


@dataclass(frozen=True)
class Call:
    """The example's arguments, with slots. ``positional`` names those that may go by position."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    positional: tuple[str, ...]
    updates: tuple[int, ...] = ()

    @property
    def arguments(self) -> dict[str, Any]:
        return {**dict(zip(self.positional, self.args, strict=False)), **self.kwargs}

    @property
    def names(self) -> list[str]:
        return [path for _, path in sorted(slots(self.arguments))]

    def signature(self, result: Any) -> Signature:
        return Signature(self.positional, self.arguments, result, self.updates)

    def apply(self, layer: Any, tensors: list[Any]) -> Any:
        return layer(*filled(self.args, tensors), **filled(dict(self.kwargs), tensors))

    def arrays(self, batch: Any) -> list[Array]:
        """The graph's inputs in a batch, which may hold labels too."""
        wanted, signature = self.arguments, self.signature(None)
        if isinstance(batch, tuple | list) and batch and _holds(batch[0], wanted):
            batch = batch[0]
        if isinstance(batch, Mapping):
            given = signature.flatten((), {k: v for k, v in batch.items() if k in wanted})
        else:
            values = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
            given = signature.flatten((), dict(zip(wanted, values, strict=False)))
        return [as_array(tensor) for tensor in given]


def _holds(first: Any, wanted: Mapping[str, Any]) -> bool:
    """Whether a batch is ``(inputs, labels)``, with the inputs in a container."""
    takes_tensor = isinstance(next(iter(wanted.values())), Slot)
    return takes_tensor and isinstance(first, Mapping | tuple | list)


def example_call(layer: Any, example: Any) -> tuple[Call, list[Array]]:
    if isinstance(example, Mapping):
        return call_of(layer, (), example)
    return call_of(layer, tuple(example) if isinstance(example, tuple | list) else (example,), {})


def call_of(
    layer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Call, list[Array]]:
    forward = inspect.signature(getattr(layer.forward, "dygraph_function", layer.forward))
    try:
        forward.bind(*args, **kwargs)
    except TypeError as error:
        raise GraphqError(
            f"The example does not suit {type(layer).__name__}.forward{forward}: {error}. Give a "
            "tensor, a tuple of positional arguments, or a mapping of keyword arguments."
        ) from None
    parameters = forward.parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    positional += [f"args_{index}" for index in range(len(args) - len(positional))]
    (args, kwargs), leaves = slotted((args, dict(kwargs)))
    if not leaves:
        raise GraphqError("The example holds no tensor; give the tensors that the model takes.")
    return Call(args, kwargs, tuple(positional)), [as_array(leaf) for leaf in leaves]
