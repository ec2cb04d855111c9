"""How a Layer is called, and the nested values that go in and come out."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from graphq.ir import DOUBLE, FLOAT, Array
from graphq.plain import as_array
from graphq.signature import Signature, Slot, slots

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
    doubles: frozenset[int] = frozenset()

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
        return self.as_arrays(given)

    def as_arrays(self, given: Sequence[Any]) -> list[Array]:
        """Floats become float32, but for the inputs at ``doubles``."""
        return [as_array(x, DOUBLE if at in self.doubles else FLOAT) for at, x in enumerate(given)]


def _holds(first: Any, wanted: Mapping[str, Any]) -> bool:
    """Whether a batch is ``(inputs, labels)``, with the inputs in a container."""
    takes_tensor = isinstance(next(iter(wanted.values())), Slot)
    return takes_tensor and isinstance(first, Mapping | tuple | list)
