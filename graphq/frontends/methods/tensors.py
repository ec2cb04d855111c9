"""The tensors that a model's own code uses outside its graphs, to and from arrays by name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.framework import Framework
from graphq.frontends.methods.shell import joined
from graphq.ir import Array


def arrays_of(framework: Framework, path: str, model: Any) -> Iterator[tuple[str, Array]]:
    for name, value in framework.twins.contents(model):
        if issubclass(type(value), framework.twins.tensor) and not framework.is_blank(value):
            with contextlib.suppress(GraphqError):  # a sparse one is left to the constructor
                yield joined(path, name), framework.array(value)


def refilled(framework: Framework, model: Any, arrays: Mapping[str, Array]) -> tuple[Any, set[int]]:
    """A twin with new tensors for ``arrays``, and the ``id`` of each. It shares the others."""
    twins = framework.twins
    tensors = [(name, x) for name, x in twins.contents(model) if issubclass(type(x), twins.tensor)]
    with framework.inference():
        new = {
            id(tensor): framework.refilled(tensor, arrays[name])
            for name, tensor in tensors
            if name in arrays and arrays[name].shape == tuple(tensor.shape)
        }
        return twins.of(model, {id(x): x for _, x in tensors} | new), set(map(id, new.values()))
