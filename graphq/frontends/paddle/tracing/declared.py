"""Freeing the input sizes that a saved program declares and its ops do not need.

Paddle's predictor checks none of them, so programs in use are fed other sizes than they say.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphq.check.stand_ins import usual_shapes
from graphq.errors import GraphqError
from graphq.frontends.converting.free_sizes import (
    Types,
    all_hold,
    example_sizes,
    settled,
    symbolic_types,
)
from graphq.ir import Array, Graph, Node, ops
from graphq.ir.size import evaluate, symbol_name

_SIDES = (224, 64, 640, 48, 1)
_Axis: TypeAlias = tuple[int, int]
"""An input's position, and one of its axes."""


def declared_sizes(declared: Types, inputs: Sequence[Node]) -> dict[str, int]:
    """What the program says of each symbol that stands in the place of a number."""
    return {
        name: number
        for node, tensor in zip(inputs, declared.values(), strict=True)
        for size, number in zip(node.shape, tensor.shape, strict=True)
        if (name := symbol_name(size)) and isinstance(number, int) and number >= 0
    }


def loosened(
    declared: Types, example: Sequence[Array], build: Callable[[list[Node]], Graph]
) -> Graph:
    """``build``'s graph with as many free sizes as cost no host op."""
    search = _Search(declared, example, build)
    fixed = [
        (index, axis)
        for index, tensor in enumerate(declared.values())
        for axis, size in enumerate(tensor.shape)
        if size != -1
    ]
    loosest = search.attempt(fixed) if fixed else None
    if loosest and not _hosts(loosest):
        return loosest
    best, free = search.traced([]), list[_Axis]()
    if loosest and _hosts(loosest) <= _hosts(best):
        return loosest
    for axis in fixed if fixed[1:] else ():
        if (graph := search.attempt([*free, axis])) and _hosts(graph) <= _hosts(best):
            best, free = graph, [*free, axis]
    return best


def _hosts(graph: Graph) -> int:
    return sum(node.op is ops.host for node in graph.nodes)


class _Search:
    def __init__(
        self, declared: Types, example: Sequence[Array], build: Callable[[list[Node]], Graph]
    ) -> None:
        self.declared, self.example, self.build = declared, example, build
        self.shapes = [tensor.shape for tensor in declared.values()]
        self.graphs: dict[frozenset[_Axis], Graph] = {}

    def traced(self, free: Sequence[_Axis]) -> Graph:
        if (key := frozenset(free)) not in self.graphs:
            types = {
                name: replace(
                    x, shape=tuple(-1 if (i, a) in key else n for a, n in enumerate(x.shape))
                )
                for i, (name, x) in enumerate(self.declared.items())
            }
            self.graphs[key] = settled(symbolic_types(types, self.declared), self.build)
        return self.graphs[key]

    def attempt(self, free: Sequence[_Axis]) -> Graph | None:
        """The graph in which those of the axes are ``free`` that can take another size."""
        try:
            graph = self.traced(free)
        except GraphqError:
            return None
        said = declared_sizes(self.declared, graph.inputs)
        guards = [*graph.guards, *(guard for node in graph.nodes for guard in node.guards)]
        whole = (others | said for others in self._open_sizes(graph))
        sizes = next((sizes for sizes in whole if all_hold(guards, sizes)), None)
        if sizes is None or self._contradicts(graph, said):
            return None
        needed = [
            (index, axis)
            for index, axis in free
            if (name := symbol_name(graph.inputs[index].shape[axis]))
            and not any(all_hold(guards, {**sizes, name: n}) for n in self._others(index, axis))
        ]
        return self.attempt([axis for axis in free if axis not in needed]) if needed else graph

    def _open_sizes(self, graph: Graph) -> Iterator[dict[str, int]]:
        """Values to try for the sizes that the program itself leaves open."""
        if self.example:
            yield example_sizes(graph.inputs, self.example)
        for side in _SIDES:
            shapes = zip(graph.inputs, usual_shapes(graph, side), strict=True)
            pairs = (pair for x, shape in shapes for pair in zip(x.shape, shape, strict=True))
            yield {name: number for size, number in pairs if (name := symbol_name(size))}

    def _contradicts(self, graph: Graph, sizes: dict[str, int]) -> bool:
        """Whether it refuses what was declared, as where a batch of 1 is broadcast to another."""
        pairs = [
            (size, number)
            for node, shape in zip(graph.inputs, self.shapes, strict=True)
            for size, number in zip(node.shape, shape, strict=True)
        ]
        ones = {size for size, number in pairs if number == 1 and symbol_name(size)}
        return any(
            size in ones if number == -1 else evaluate(size, sizes) != number
            for size, number in pairs
        )

    def _others(self, index: int, axis: int) -> set[int]:
        size = evaluate(self.shapes[index][axis], {})
        given = self.example[index].shape[axis : axis + 1] if self.example else ()
        return {2 * size, size + 16, size + 32, size // 2, *given} - {0, size}
