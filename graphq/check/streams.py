"""Running a graph whose last inputs are a model's state, and whose last outputs its new values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Array
from graphq.model import Runner
from graphq.signature import Carried

State: TypeAlias = Sequence[Array | None]


def step(
    runner: Runner, carried: Sequence[Carried], arrays: Sequence[Array], state: State
) -> tuple[list[Array], list[Array]]:
    """The model's results for its own inputs ``arrays``, and its state afterwards."""
    try:
        outputs = runner([*arrays, *completed(carried, arrays, state)])
    except GraphqError as error:
        raise GraphqError(
            f"{error} The model's state is among its inputs: for another batch, reset that first."
        ) from error
    results, new = outputs[: -len(carried)], outputs[-len(carried) :]
    for each, old, value in zip(carried, state, new, strict=True):
        if old is None and value.shape != shape_for(each, arrays):
            raise GraphqError(
                f"The graph does not know what shape {each.name!r} starts with for inputs of these "
                "sizes; set it to a tensor, or quantize again with such an example."
            )
    return results, new


def completed(carried: Sequence[Carried], arrays: Sequence[Array], state: State) -> list[Array]:
    """``state`` as the graph takes it: with zeros for None, and one row repeated for a batch."""
    found = []
    for each, value in zip(carried, state, strict=True):
        if value is None:
            if not each.may_be_none:
                raise GraphqError(f"The model's {each.name!r} is None; set it to a tensor.")
            value = np.zeros(shape_for(each, arrays), each.dtype)
        for axis in each.broadcasts if value.ndim == len(each.shape) else ():
            if value.shape[axis] == 1 and (size := shape_for(each, arrays)[axis]) != 1:
                value = value.repeat(size, axis)
        found.append(value)
    return found


def shape_for(carried: Carried, arrays: Sequence[Array]) -> tuple[int, ...]:
    """An input of the wrong rank is left for the graph to refuse."""
    shape = list(carried.shape)
    for axis, index, other in carried.ties:
        if other < arrays[index].ndim:
            shape[axis] = arrays[index].shape[other]
    return tuple(shape)


class Stream:
    """A runner of the model's own inputs and results, which keeps the state between its calls."""

    def __init__(self, runner: Runner, carried: Sequence[Carried], state: State) -> None:
        self._runner, self._carried, self._state = runner, carried, state

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results, new = step(self._runner, self._carried, arrays, self._state)
        self._state = [value.copy() for value in new]
        return results
