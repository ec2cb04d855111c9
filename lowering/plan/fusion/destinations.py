"""Where a value is stored. The parts of a concat are written straight into it."""

from __future__ import annotations

from collections.abc import Iterator

from graphq.ir import Dim, Graph, Node, ops
from graphq.lowering.plan.views import Order, View, new_view


def _starts(concat: Node) -> Iterator[tuple[Node, Dim]]:
    start: Dim = 0
    for part in concat.inputs:
        yield part, start
        start = start + part.shape[concat.attrs["axis"]]


def _slot(concat: Node, view: View, part: Node, start: Dim) -> View:
    axis = concat.attrs["axis"]
    return view.sliced(axis, start, part.shape[axis]).broadcast(part.shape)


class Destinations:
    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Node, tuple[Node, Dim]] = {}
        self._concats: dict[Node, View] = {}
        for node in graph.nodes:
            if node.op is ops.concat:
                for part, start in _starts(node):
                    self._parents.setdefault(part, (node, start))

    def of(self, node: Node, order: Order) -> View:
        """Where ``node`` is written. The first part to ask sets the layout of its concat."""
        chain = [node]
        while chain[-1] in self._parents and chain[-1] not in self._concats:
            chain.append(self._parents[chain[-1]][0])
        top = chain.pop()
        view = self._concats.get(top) or new_view(top.dtype, top.shape, order)
        if chain and not view.is_contiguous_along(order[-1]):
            return new_view(node.dtype, node.shape, order)
        for part in reversed(chain):
            concat, start = self._parents[part]
            self._concats[concat] = view
            view = _slot(concat, view, part, start)
        return view

    def slots(self, concat: Node, order: Order) -> tuple[View, list[View]]:
        """The view of a concat, and of each of its parts within it."""
        view = self._concats[concat] = self.of(concat, order)
        return view, [_slot(concat, view, part, start) for part, start in _starts(concat)]
