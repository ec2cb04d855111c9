"""Running a float graph so as to see some of the tensors inside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from graphq.caching import cached_property
from graphq.ir import Array, Graph, Node, ops
from graphq.ir.binding import bind_inputs
from graphq.ir.blocks import inner_nodes
from graphq.ir.size import evaluate, symbols
from graphq.lowering import Program
from graphq.quant.calibration.passes import Passes

Listener: TypeAlias = Callable[[int, Array], object]
"""Is given a tensor's position among those watched, and its values."""

_MOST_HELD = 2**25  # values


class Watch:
    """The ``tensors`` of a small input are all held at once, and a large one's one at a time.

    One that lies in a body is seen in each pass, or in all as ``Passes`` along its axis.
    """

    def __init__(self, graph: Graph, tensors: Sequence[Node], axes: Sequence[int | None]) -> None:
        self.graph, self.tensors = graph, tensors
        inner = inner_nodes(graph.nodes)
        self._inner = {at: axes[at] for at, tensor in enumerate(tensors) if tensor in inner}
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
        passes, count = (
            {at: Passes(axis) for at, axis in self._inner.items()},
            len(self.graph.outputs),
        )
        results = self._heard(self._at_once, arrays, lambda at, values: passes[at].add(values))
        for at, seen in passes.items():
            results.insert(count + at, seen.joined())
        return [np.require(y, requirements="C") for y in results[:count]], results[count:]

    def in_turn(self, arrays: Sequence[Array], listener: Listener) -> list[Array]:
        """The graph's outputs. Each tensor is dropped once ``listener`` and the graph are done."""
        return self._heard(self._in_turn, arrays, listener)

    def _heard(self, program: Program, arrays: Sequence[Array], listener: Listener) -> list[Array]:
        self._listeners.append(listener)
        try:
            return program(arrays)
        finally:
            self._listeners.pop()

    @cached_property
    def _at_once(self) -> Program:
        outer = (x for at, x in enumerate(self.tensors) if at not in self._inner)
        graph = self.graph.with_outputs([*self.graph.outputs, *outer])
        return Program(self._tapped(graph, self._inner), any_layout=True)

    @cached_property
    def _in_turn(self) -> Program:
        return Program(self._tapped(self.graph, range(len(self.tensors))))

    def _tapped(self, graph: Graph, watched: Collection[int]) -> Graph:
        def tapped(old: Node, new: Node) -> Node:
            positions = tuple(at for at in watched if self.tensors[at] is old)
            tap = _Tap(positions, self._listeners)
            return ops.host_results(tap, [new], [new.type])[0] if positions else new

        return graph.rebuild(tapped)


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
