"""A model that has been called before, as it was before it cached anything by its input's size."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from graphq.errors import GraphqError
from graphq.frontends.calls import Call
from graphq.frontends.eager import answers_as, results, run
from graphq.frontends.torch.eager import TORCH
from graphq.ir import Array
from graphq.isolation import quiet


def without_caches(model: nn.Module, call: Call, arrays: Sequence[Array]) -> nn.Module | None:
    """A twin without the sizes that ``model`` remembers, if it has any and answers the same."""
    with quiet():
        probe = TORCH.twin(model)
        before, keys = _settings(probe), set[tuple[str, str]]()
        for given in _other_sizes(arrays):
            with contextlib.suppress(GraphqError), TORCH.seeded():
                results(probe, call, given)
            keys |= {
                key for key, value in _settings(probe).items() if before.get(key, value) != value
            }
        if not keys:
            return None
        twin = TORCH.twin(model, same_weights=True)
        layers = TORCH.layers(twin)
        for path, name in keys:
            is_count = type(vars(layers[path])[name]) is int
            vars(layers[path])[name] = getattr(type(layers[path]), name, 0 if is_count else None)
        with TORCH.seeded():
            expected = run(model, call, arrays)
        return twin if answers_as(expected, twin, call, arrays, 0) else None


def _settings(model: nn.Module) -> dict[tuple[str, str], Any]:
    """Those that may be sizes, by layer and name."""
    return {
        (path, name): value
        for path, layer in TORCH.layers(model).items()
        for name, value in vars(layer).items()
        if type(value) is int or (isinstance(value, tuple) and TORCH.is_plain([*value]))
    }


def _other_sizes(arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """The example, and then with twice its length along its first, second and last axis."""
    yield list(arrays)
    first = next((x for x in arrays if x.ndim), None)
    for axis in () if first is None else sorted({0, min(1, first.ndim - 1), first.ndim - 1}):
        assert first is not None
        is_alike = [x.ndim > axis and x.shape[axis] == first.shape[axis] for x in arrays]
        yield [
            np.concatenate([x, x], axis) if y else x for x, y in zip(arrays, is_alike, strict=True)
        ]
