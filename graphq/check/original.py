"""The user's own model, which defines what a graph must compute."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphq.errors import GraphqError
from graphq.ir import Array, Graph, ops
from graphq.model import Runner

Seeding: TypeAlias = Callable[[], AbstractContextManager[Any]]

Hosted: TypeAlias = Callable[[str, str], bool]
"""Whether the framework's op of this name, in this layer, is to stay in the framework."""


_MOST_TRIES = 20
_PATIENCE = 2, 0.05  # seconds, before the second try and after it


class Unavailable(GraphqError):
    """A program's own framework cannot run it, or not on this input."""


def nothing_hosted(op: str, layer: str) -> bool:
    return False


def fastest(call: Callable[[], object]) -> float:
    """The least seconds that ``call`` takes, of as many tries as are quickly done."""
    times: list[float] = []
    while len(times) < _MOST_TRIES and sum(times) < _PATIENCE[len(times) > 1]:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def seeding(graph: Graph, seeded: Seeding) -> Seeding:
    """Only a host op draws random numbers, and other threads share the generator."""
    return seeded if any(node.op is ops.host for node in graph.nodes) else nullcontext


@dataclass(frozen=True)
class Original:
    """A model as it runs at inference: in eval mode, without gradients, and left as it was.

    ``start`` gives the model as it is before any call. ``retrace`` makes its graph again, with
    more host ops. ``seeded`` makes random ops draw the same numbers each time. ``precision`` is the
    spacing of its coarsest float type. ``timed`` gives the seconds of one call of a model that
    stands in for it, or for None, of its own.
    """

    name: str
    start: Callable[[], Runner]
    example: Sequence[Array] | None
    retrace: Callable[[Hosted], Graph] | None = None
    seeded: Seeding = nullcontext
    precision: float = 0
    timed: Callable[[Any, Sequence[Array]], float] | None = None

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self.start()(arrays)

    def __deepcopy__(self, memo: object) -> Original:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of what holds this must not take the user's model along."""
        return type(None), ()
