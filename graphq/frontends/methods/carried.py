"""A streaming model's state, where its own code keeps it: in the attributes of its layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from graphq.check.streams import step
from graphq.errors import GraphqError
from graphq.frontends.framework import Framework
from graphq.frontends.methods.shell import joined
from graphq.ir import Array
from graphq.model import Runner
from graphq.signature import Carried


class Attributes:
    """Those of ``model`` that hold the ``carried`` tensors: each one of them, or a tuple."""

    def __init__(self, framework: Framework, model: Any, carried: Sequence[Carried]) -> None:
        self.framework, self.carried = framework, carried
        self._places: list[tuple[dict[str, Any], str, list[Carried]]] = []
        layers = framework.layers(model, duplicates=True)
        for name, items in groupby(carried, lambda each: each.name):
            path, _, key = name.rpartition(".")
            if path not in layers:
                raise GraphqError(
                    f"The graph carries {name!r}, and this model has no such layer; give one that "
                    "is built like the one that was quantized."
                )
            self._places.append((vars(layers[path]), key, list(items)))

    def holders(self) -> Iterator[tuple[dict[str, Any], str]]:
        """The dictionary that has each attribute now, and its key."""
        return ((self._holder(own, key), key) for own, key, _ in self._places)

    def _holder(self, own: dict[str, Any], key: str) -> dict[str, Any]:
        buffers: dict[str, Any] = own[self.framework.twins.registries[-1]]
        return buffers if key in buffers else own

    def get(self) -> list[Any]:
        """A tensor or None for each of ``carried``."""
        tensors, tensor = [], self.framework.twins.tensor
        for own, key, items in self._places:
            value = self._holder(own, key).get(key, ...)
            if value is None:
                tensors += [None] * len(items)
                continue
            is_bare = items[0].item is None
            found = [value] if is_bare else value if isinstance(value, tuple | list) else ()
            if len(found) != len(items) or not all(isinstance(x, tensor) for x in found):
                wanted = "a tensor" if is_bare else f"a tuple of {len(items)} tensors"
                raise GraphqError(
                    f"The model's graph carries {items[0].name!r} from call to call as {wanted}; "
                    "set it to that."
                )
            tensors += found
        return tensors

    def set(self, tensors: Sequence[Any]) -> None:
        remaining = iter(tensors)
        for own, key, items in self._places:
            found = tuple(next(remaining) for _ in items)
            is_bare = items[0].item is None or found[0] is None
            self._holder(own, key)[key] = found[0] if is_bare else found

    def arrays(self, path: str = "") -> dict[str, Array]:
        """By dotted name, and without those that are None."""
        pairs = zip(self.carried, self.get(), strict=True)
        return {joined(path, x.label): self.framework.array(y) for x, y in pairs if y is not None}

    def restore(self, arrays: Mapping[str, Array | None]) -> list[Any]:
        """The inverse of ``arrays``, whatever the shapes were. It gives the new tensors."""
        found = (arrays.get(each.label) for each in self.carried)
        with self.framework.inference():
            new = [x if x is None else self.framework.typed(x, x.dtype.name) for x in found]
        self.set(new)
        return new

    def call(self, runner: Runner, arrays: Sequence[Array]) -> list[Array]:
        """One call of the graph, which moves the state on. One that is refused leaves it."""
        framework, tensors = self.framework, self.get()
        ids = [id(x) for x in tensors if x is not None]
        for each, x in zip(self.carried, tensors, strict=True) if len({*ids}) < len(ids) else ():
            if each.in_place and ids.count(id(x)) > 1:
                raise GraphqError(
                    f"The model overwrites its {each.name!r}, which is the very tensor that holds "
                    "other state too; give each its own."
                )
        # A copy, as a result may be a view of an input.
        state = [x if x is None else framework.array(x).copy() for x in tensors]
        results, values = step(runner, self.carried, arrays, state)
        for index, (each, value) in enumerate(zip(self.carried, values, strict=True)):
            old, new = tensors[index], framework.tensor_of(value.copy())
            if each.in_place and old is not None and old.shape == new.shape:
                old.detach()[...] = new
            else:
                tensors[index] = new
        self.set(tensors)
        return results
