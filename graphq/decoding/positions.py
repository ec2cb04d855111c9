"""Masks, tables of positions and all else that varies along a text, but not with its tokens."""

from __future__ import annotations

from collections.abc import Callable, Container

from graphq.decoding.axes import TIME, NoStep, Sizes, resized, time_axes
from graphq.ir import Node, ancestors, ops
from graphq.ir.node import symbols_of
from graphq.ir.size import product


class Positions:
    """Gives the ``timed`` nodes in full at other ``sizes``, or only at the positions ``index``.

    ``outside`` gives any other node, and the inputs, as the step has them.
    """

    def __init__(
        self, timed: Container[Node], outside: Callable[[Node], Node], sizes: Sizes, index: Node
    ) -> None:
        self._timed, self._outside, self._sizes, self._index = timed, outside, sizes, index
        self._whole: dict[Node, Node] = {}
        self._rows: dict[tuple[Node, int], Node] = {}

    def whole(self, node: Node) -> Node:
        if node not in self._whole:
            if node.op is ops.size and symbols_of(node) & self._sizes.keys():
                raise NoStep.at(node)
            if node.op is ops.input_ or not (node in self._timed or _has_only_sizes(node)):
                return self._outside(node)
            self._whole[node] = resized(node, list(map(self.whole, node.inputs)), self._sizes)
        return self._whole[node]

    def rows(self, node: Node, axis: int) -> Node:
        """The choice is made as early as it can be, so that a step's work is not for all rows."""
        if (node, axis) not in self._rows:
            if node.shape[axis] != TIME:
                raise NoStep.at(node)
            self._rows[node, axis] = self._chosen_early(node, axis) or ops.take(
                self.whole(node), self._index, axis=axis
            )
        return self._rows[node, axis]

    def _chosen_early(self, node: Node, axis: int) -> Node | None:
        if node.op is ops.arange:
            return self._index
        if node.op is ops.slice_ and node.attrs["axis"] == axis:
            is_start = (node.attrs["step"], time_axes(node.inputs[0]).count(axis)) == (1, 0)
            if not is_start or not isinstance(start := node.attrs["start"], int):
                return None
            return ops.take(self.whole(node.inputs[0]), self._index + start, axis=axis)
        if (axes := _operand_axes(node, axis)) is None:
            return None
        operands = [
            self.whole(x) if at is None else self.rows(x, at)
            for x, at in zip(node.inputs, axes, strict=True)
        ]
        if "shape" not in node.attrs:
            return resized(node, operands, self._sizes)
        shape = resized(ops.input_(name="x", type=node.type), (), self._sizes).shape
        return resized(node, operands, {}, shape=ops.with_size(shape, axis, *self._index.shape))


def _has_only_sizes(node: Node) -> bool:
    return not any(x.op is ops.input_ for x in ancestors([node]))


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """The axis of each operand that becomes ``axis``, if the op keeps those positions apart."""
    if node.op.elementwise or node.op is ops.expand:
        found = [(x, axis - node.rank + x.rank) for x in node.inputs]
        return [at if at >= 0 and x.shape[at] != 1 else None for x, at in found]
    if node.op is ops.transpose:
        return [node.attrs["axes"][axis]]
    if node.op is ops.reshape:
        [x], after = node.inputs, product(node.shape[axis + 1 :])
        same = (at for at in time_axes(x) if product(x.shape[at + 1 :]) == after)
        first = next((at for at in same if x.shape[at] == TIME), None)
        return None if first is None else [first]
    if node.op is ops.take:
        at, rank = axis - node.attrs["axis"], node.inputs[1].rank
        return [None, at] if 0 <= at < rank else [axis if at < 0 else axis - rank + 1, None]
    if node.op in (ops.concat, ops.slice_) and node.attrs["axis"] != axis:
        return [axis] * len(node.inputs)
    return None
