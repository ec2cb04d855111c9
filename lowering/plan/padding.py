"""Which tensors of a padded batch are needed only up to each example's length.

Nothing is assumed of the inputs. A length comes from the very masks and weights by which the graph
drops positions, so whatever lies beyond it can reach no output.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

from graphq.ir import INT64, Dim, Graph, Node, Shape, Size, const, ops
from graphq.ir.ops.movement import reshaped
from graphq.ir.ops.ordering import numbered
from graphq.ir.size import product, symbols
from graphq.lowering.plan.expressions import REDUCTIONS
from graphq.lowering.plan.filters import sums
from graphq.lowering.plan.fixed import FixedValues

HIDDEN = 1e8
"""A key whose mask is this far below the highest gets a weight of exactly zero."""

Axes: TypeAlias = tuple[int, int]
"""Those of a tensor's examples and of their positions."""


@dataclass
class Padding:
    """In sequences of ``sizes``, the ``packed`` nodes are needed only up to the ``lengths``."""

    sizes: tuple[Size, Size]
    packed: set[Node] = field(default_factory=set)
    demands: dict[object, Node] = field(default_factory=dict)

    def axes(self, shape: Shape) -> Axes | None:
        names = symbols(self.sizes[0]) | symbols(self.sizes[1])
        found = {size: axis for axis, size in enumerate(shape) if symbols(size) & names}
        count = sum(bool(symbols(size) & names) for size in shape)
        if count != 2 or found.keys() != set(self.sizes):
            return None
        return found[self.sizes[0]], found[self.sizes[1]]

    def lengths(self) -> Node:
        """At least 1, so that a dropped position has a live one to stand in for it."""
        longest = ops.expand(const(1, INT64), shape=self.sizes[:1])
        for demand in self.demands.values():
            longest = ops.maximum(longest, demand)
        return longest


def padding_of(graph: Graph) -> Padding | None:
    """For the sequences that most of ``graph``'s attention reads, if some of it can be packed."""
    attentions = [node for node in graph.nodes if node.op is ops.attention]
    counts = Counter((node.shape[0], node.inputs[1].shape[-2]) for node in attentions)
    for (batch, length), _ in counts.most_common(1):
        if isinstance(batch, Size) and isinstance(length, Size):
            found = _Search(graph, Padding((batch, length))).padding
            fixed = FixedValues()
            has_mask = not all(map(fixed.is_fixed, found.demands.values()))
            return found if has_mask and not found.packed.isdisjoint(attentions) else None
    return None


class _Search:
    """From the outputs back: a node is packed if each reader is, or drops positions itself."""

    def __init__(self, graph: Graph, padding: Padding) -> None:
        self.padding, fixed = padding, FixedValues()
        readers: dict[Node, list[Node]] = defaultdict(list)
        self._deep: set[Node] = set()  # the lengths come first, and so cannot depend on these
        for node in graph.nodes:
            if node.op is ops.attention or not self._deep.isdisjoint(node.inputs):
                self._deep.add(node)
            for operand in node.inputs:
                readers[operand].append(node)
        for node in reversed(graph.nodes):
            if node in graph.outputs or fixed.is_fixed(node) or not self._is_by_position(node):
                continue
            found = [self._demands(node, reader) for reader in readers[node]]
            if node.op is ops.attention:
                found.append({} if node.attrs["causal"] else self._seen_keys(node))
            if None not in found:
                padding.packed.add(node)
                for demands in found:
                    padding.demands |= demands or {}

    def _is_by_position(self, node: Node) -> bool:
        """Whether a position's result needs no operand at another, but for attention's keys."""
        if not (axes := self.padding.axes(node.shape)) or node.op is ops.input_:
            return False
        if node.op.elementwise or node.op in (ops.expand, ops.transpose):
            return True
        if node.op is ops.attention:
            return axes == (0, node.rank - 2) and self._has_plain_keys(node)
        first = self.padding.axes(node.inputs[0].shape)
        if node.op is ops.take:
            return not first and self.padding.axes(node.inputs[1].shape) is not None
        if node.op is ops.reshape:
            before = [product(node.shape[:axis]) for axis in axes]
            return bool(first and before == [product(node.inputs[0].shape[:at]) for at in first])
        if node.op is sums:
            return not node.attrs["filter"].window and node.rank - 1 not in axes
        if node.op in (ops.slice_, ops.concat):
            return node.attrs["axis"] not in axes
        return node.op.name in REDUCTIONS and first == axes

    def _has_plain_keys(self, attention: Node) -> bool:
        wanted, keys = (0, attention.rank - 2), attention.inputs[1:3]
        return all(x.rank == attention.rank and self.padding.axes(x.shape) == wanted for x in keys)

    def _demands(self, x: Node, reader: Node) -> dict[object, Node] | None:
        """How long ``x`` must be for ``reader``, or None if it is needed whole."""
        if reader.op is ops.attention:
            if x in reader.inputs[3:]:
                return None
            if reader in self.padding.packed:
                return {}
            is_key = x is not reader.inputs[0] and self._has_plain_keys(reader)
            return self._seen_keys(reader) if is_key and not reader.attrs["causal"] else None
        if reader in self.padding.packed:
            return {}
        axes = self.padding.axes(x.shape)
        assert axes
        if x not in self._deep:
            return None
        if reader.op is ops.slice_ and reader.attrs["axis"] == axes[1]:
            stop: Dim = reader.attrs["stop"]
            return None if stop == x.shape[axes[1]] else {stop: ops.size(value=stop)}
        others = [other for other in reader.inputs if other is not x]
        if reader.shape != x.shape or len(others) != len(reader.inputs) - 1:
            return None
        if reader.op is ops.mul and self._is_mask(others[0], axes, x.rank):
            weight = _unexpanded(others[0])
            needed = ops.logical_not(ops.equal(weight, const(0, weight.dtype)))
        elif reader.op is ops.where and x is not reader.inputs[0] and others[0] not in self._deep:
            needed = _unexpanded(others[0])
            needed = needed if x is reader.inputs[1] else ops.logical_not(needed)
        else:
            return None
        return {(reader, x): self._length(needed, x.rank, axes)}

    def _is_mask(self, weight: Node, axes: Axes, rank: int) -> bool:
        shape = _unexpanded(weight).shape
        varying = {axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1}
        return weight not in self._deep and varying == set(axes)

    def _seen_keys(self, attention: Node) -> dict[object, Node] | None:
        if len(attention.inputs) < 4 or (mask := attention.inputs[3]) in self._deep:
            return None
        own = _unexpanded(mask)
        own = own if own.rank else mask
        gap = own - ops.reduce_max(own, axes=(own.rank - 1,))
        seen = ops.logical_not(ops.less(gap, -HIDDEN))  # also where all are minus infinity
        return {mask: self._length(seen, attention.rank, (0, attention.rank - 1))}

    def _length(self, needed: Node, rank: int, axes: Axes) -> Node:
        """For each example, one past the last position at which ``needed`` holds anywhere."""
        needed = reshaped(needed, (1,) * (rank - needed.rank) + needed.shape)
        shape = [self.padding.sizes[1] if axis == axes[1] else 1 for axis in range(rank)]
        ends = ops.where(needed, numbered(shape, axes[1]) + 1, const(0, INT64))
        last = ops.reduce_max(ends, axes=tuple(x for x in range(rank) if x != axes[0]))
        return reshaped(last, (last.shape[axes[0]],))


def _unexpanded(node: Node) -> Node:
    while node.op is ops.expand:
        node = node.inputs[0]
    return node
