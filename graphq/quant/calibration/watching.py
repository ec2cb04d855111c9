"""Running a float graph so as to see some of the tensors inside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphq.caching import cached_property
from graphq.ir import Array, Graph, Node, ops
from graphq.ir.binding import bind_inputs
from graphq.ir.size import evaluate, symbols
from graphq.lowering import Program

Listener: TypeAlias = Callable[[int, Array], object]
"""Is given a tensor's position among those watched, and its values."""

_MOST_HELD = 2**25  # values


class Watch:
    """The ``tensors`` of a small input are all held at once, and a large one's one at a time."""

    def __init__(self, graph: Graph, tensors: Sequence[Node]) -> None:
        self.graph, self.tensors = graph, tensors
        self._listeners: list[Listener] = []

    def values(self, arrays: Sequence[Array]) -> int:
        """How many there are to see, but for those whose number a host op decides."""
        known = bind_inputs(self.graph, arrays)
        shapes = (x.shape for x in self.tensors if all(symbols(n) <= known.keys() for n in x.shape))
        return sum(math.prod(evaluate(size, known) for size in shape) for shape in shapes)

    def is_large(self, arrays: Sequence[Array]) -> bool:
        return self.values(arrays) > _MOST_HELD

    def at_once(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The graph's outputs, and the tensors."""
        results, count = self._at_once(arrays), len(self.graph.outputs)
        return [np.require(y, requirements="C") for y in results[:count]], results[count:]

    def in_turn(self, arrays: Sequence[Array], listener: Listener) -> list[Array]:
        """The graph's outputs. Each tensor is dropped once ``listener`` and the graph are done."""
        self._listeners.append(listener)
        try:
            return self._in_turn(arrays)
        finally:
            self._listeners.pop()

    @cached_property
    def _at_once(self) -> Program:
        graph = self.graph.with_outputs([*self.graph.outputs, *self.tensors])
        return Program(graph, any_layout=True)

    @cached_property
    def _in_turn(self) -> Program:
        def tapped(old: Node, new: Node) -> Node:
            positions = tuple(i for i, tensor in enumerate(self.tensors) if tensor is old)
            tap = _Tap(positions, self._listeners)
            return ops.host_results(tap, [new], [new.type])[0] if positions else new

        return Program(self.graph.rebuild(tapped))


@dataclass(frozen=True, eq=False)
class _Tap:
    """A host op that shows its operand to the listener, and passes it on."""

    positions: tuple[int, ...]
    listeners: list[Listener]
    name = framework = "graphq"
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        for position in self.positions:
            self.listeners[-1](position, arrays[0])
        return list(arrays)

    def dump(self) -> bytes:
        raise NotImplementedError("A watched graph is never stored.")
