"""A region that does no work for padding: its examples' live positions become one long example."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from graphq.ir import Dim, Graph, Node, Shape, ops, rewired
from graphq.ir.ops.movement import reshaped, with_size
from graphq.ir.ops.ordering import numbered
from graphq.lowering.plan.live_rows import LIVE, packed_attention, row_numbers
from graphq.lowering.plan.padding import Axes, Padding, padding_of


@dataclass(frozen=True)
class Packing:
    """``count`` is ``LIVE`` in ``graph``, and never over ``most``."""

    graph: Graph
    count: Node | None = None
    most: Dim = 0


def packed(graph: Graph) -> Packing:
    if (padding := padding_of(graph)) is None:
        return Packing(graph)
    packer = _Packer(padding)
    for node in graph.nodes:
        packer.add(node)
    result = graph.with_outputs(map(packer.padded, graph.outputs))
    batch, length = padding.sizes
    return Packing(result, ops.reduce_sum(packer.lengths, axes=(0,)), batch * length)


class _Packer:
    """Gives a node's value in either form, converting it where it was computed in the other."""

    def __init__(self, padding: Padding) -> None:
        self._padding, self.lengths = padding, padding.lengths()
        self._starts = ops.cumsum(self.lengths, axis=0) - self.lengths
        self._padded: dict[Node, Node] = {}
        self._packed: dict[Node, Node] = {}
        self._gathered: dict[tuple[Node, Shape, Axes], Node] = {}
        self._numbers = functools.cache(self._row_numbers)
        positions = ops.minimum(numbered(padding.sizes, 1), reshaped(self.lengths, (-1, 1)) - 1)
        self._slots = reshaped(self._starts, (-1, 1)) + positions

    def add(self, node: Node) -> None:
        if node in self._padding.packed:
            self._packed[node] = self._in_rows(node)
        elif node.op is ops.attention and not self._padding.packed.isdisjoint(node.inputs[1:3]):
            self._padded[node] = self._attention(node, self.padded(node.inputs[0]), node.shape)
        else:
            self._padded[node] = rewired(node, {x: self.padded(x) for x in node.inputs})

    def padded(self, node: Node) -> Node:
        """An example's last live position stands in for those after it."""
        if node not in self._padded:
            x, (batch, position) = self._packed[node], self._axes(node)
            others = [axis for axis in range(node.rank) if axis not in (batch, position)]
            x = ops.transpose(x, axes=(batch, position, *others))
            x = ops.take(reshaped(x, x.shape[1:]), self._slots, axis=0)
            self._padded[node] = _in_order(x, [batch, position, *others])
        return self._padded[node]

    def _axes(self, node: Node) -> Axes:
        axes = self._padding.axes(node.shape)
        assert axes
        return axes

    def _in_rows(self, node: Node) -> Node:
        batch, position = axes = self._axes(node)
        shape = with_size(with_size(node.shape, batch, 1), position, LIVE)
        if node.op is ops.attention:
            return self._attention(node, self._rows(node.inputs[0], node.rank, axes), shape)
        if node.op is ops.take:
            return node.with_inputs(self.padded(node.inputs[0]), self._own_rows(node.inputs[1]))
        if node.op.elementwise or node.op is ops.expand:
            operands = [self._rows(x, node.rank, axes) for x in node.inputs]
        else:
            operands = list(map(self._own_rows, node.inputs))
        return node.with_inputs(*operands, **({"shape": shape} if "shape" in node.attrs else {}))

    def _attention(self, node: Node, queries: Node, shape: Shape) -> Node:
        keys, mask = map(self._own_rows, node.inputs[1:3]), map(self.padded, node.inputs[3:])
        operands = queries, *keys, *mask, self._starts, self.lengths
        sizes = {"heads": shape[:-2], "longest": (node.shape[-2], self._padding.sizes[1])}
        return packed_attention(*operands, **node.attrs, **sizes).at(node.origin)

    def _own_rows(self, node: Node) -> Node:
        return self._rows(node, node.rank, self._axes(node))

    def _rows(self, node: Node, rank: int, axes: Axes) -> Node:
        """``node`` packed, as an operand that broadcasts to ``rank`` axes."""
        if node in self._packed:
            return self._packed[node]
        shape = (1,) * (rank - node.rank) + node.shape
        if all(shape[axis] == 1 for axis in axes):
            return self.padded(node)
        if (node, shape, axes) not in self._gathered:
            order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
            x = ops.transpose(reshaped(self.padded(node), shape), axes=order)
            examples, positions, *rest = x.shape
            steps = 0 if examples == 1 else positions, int(positions != 1)
            x = ops.take(reshaped(x, (examples * positions, *rest)), self._numbers(steps), axis=0)
            self._gathered[node, shape, axes] = _in_order(reshaped(x, (1, *x.shape)), order)
        return self._gathered[node, shape, axes]

    def _row_numbers(self, steps: tuple[Dim, Dim]) -> Node:
        return row_numbers(self._starts, self.lengths, steps=steps, longest=self._padding.sizes[1])


def _in_order(x: Node, order: Sequence[int]) -> Node:
    """Undoes a transpose by ``order``."""
    return ops.transpose(x, axes=tuple(map(order.index, range(x.rank))))
