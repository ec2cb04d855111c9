"""A graph rewritten in the ops that have kernels, with its bytes moved as bytes.

Here a node's ``layer`` is the position, in the user's graph, of the node that it came from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from graphq.ir import FLOAT, INT64, Array, Graph, Node, const, expanded, in_layer, ops
from graphq.ir.ops.movement import reshaped, with_size
from graphq.ir.ops.products import WEIGHT_OPS
from graphq.lowering.plan.filters import interleave, lowered_product
from graphq.lowering.plan.fixed import FixedValues

_NARROWEST_EPILOGUE = 8
_DEEPEST_HOIST = 8


class _Named:
    """The nodes that have a layer, which those of a new replacement do not."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and bool(node.layer)


class _Simplifier:
    def __init__(self) -> None:
        self._fixed = FixedValues()
        self._shared: set[Node] = set()
        self._concats: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def apply(self, graph: Graph, change: Callable[[Node], Node]) -> Graph:
        """``change`` on each node that depends on data."""
        seen: set[Node] = set()
        shared: set[Node] = set()
        for operand in [*graph.outputs, *(x for node in graph.nodes for x in set(node.inputs))]:
            (shared if operand in seen else seen).add(operand)

        def changed(old: Node, new: Node) -> Node:
            if new.inputs and not self._fixed.is_fixed(new):
                result = change(new)
                new = new if result is new else in_layer(result, _Named(), new.layer)
            if old in shared:
                self._shared.add(new)
            return new

        return graph.rebuild(changed)

    def in_kernel_ops(self, node: Node) -> Node:
        if node.op in WEIGHT_OPS:
            return lowered_product(node, self._fixed)
        if node.op is ops.attention and len(node.inputs) > 3:
            *given, mask = node.inputs
            if mask.shape[-1:] in ((), (1,)):
                keys = given[1].shape[-2]
                return node.with_inputs(*given, ops.expand(mask, shape=(*mask.shape[:-1], keys)))
        if node.op is ops.argmax:
            return _argmax(node.inputs[0], node.attrs["axis"])
        return node

    def without_composites(self, node: Node, keep_interleave: bool = True) -> Node:
        kept = (ops.dequantize, interleave) if keep_interleave else (ops.dequantize,)
        return expanded(node, lambda inner: inner.op in kept)

    def with_early_work(self, node: Node) -> Node:
        """Moves a quantize up to where its values are made, and work ahead of an interleave."""
        if node.op is ops.quantize and (parameters := self._parameters(node)):
            node = self._quantized(node.inputs[0], *parameters, _DEEPEST_HOIST) or node
        return self._before_interleave(node) if node.op.elementwise else node

    def _parameters(self, node: Node) -> tuple[Array, Array] | None:
        """The scale and zero point of a quantize or dequantize, if positive and constant."""
        if not all(map(self._fixed.is_constant, node.inputs[1:])):
            return None
        scale, zero = (_of_rank(self._fixed.value(x), node.rank) for x in node.inputs[1:])
        return (scale, zero) if (scale > 0).all() else None

    def _quantized(self, x: Node, scale: Array, zero: Array, depth: int) -> Node | None:
        def quantized(part: Node, *parameters: Array) -> Node:
            early = self._quantized(part, parameters[0], parameters[1], depth - 1)
            return early or self._before_interleave(ops.quantize(part, *parameters))

        if x.op is ops.dequantize and (known := self._parameters(x)):
            same = all(
                a.dtype == b.dtype and _equal(a, b)
                for a, b in zip(known, (scale, zero), strict=True)
            )
            return x.inputs[0] if same else None
        if x in self._shared or not depth:
            return None
        pools_floats = x.op is ops.max_pool and x.inputs[0].op is not ops.dequantize
        if pools_floats and _by_channel(scale, zero):
            return x.with_inputs(quantized(x.inputs[0], scale, zero))
        if x.op is ops.concat:
            axis = x.attrs["axis"]
            sizes = [part.shape[axis] for part in x.inputs]
            if pieces := _pieces((scale, zero), axis, sizes):
                return x.with_inputs(*map(quantized, x.inputs, *pieces))
        return None

    def _before_interleave(self, node: Node) -> Node:
        data = [x for x in node.inputs if not self._fixed.is_constant(x)]
        if not data or any(x.op is not interleave or x.shape != node.shape for x in data):
            return node
        first = data[0]
        layout = {**first.attrs, "type": None}
        if node.op is ops.dequantize or any({**x.attrs, "type": None} != layout for x in data):
            return node
        channels, groups = first.inputs[0].shape[1], first.attrs["groups"]
        if not isinstance(channels, int) or channels < _NARROWEST_EPILOGUE:
            return node
        operands = []
        for x in node.inputs:
            if x in data:
                operands.append(x.inputs[0])
                continue
            values = _of_rank(self._fixed.value(x), node.rank)
            if not _by_channel(values):
                return node
            if values.size > 1:
                spread = np.tile(values.reshape(groups, -1), math.prod(first.attrs["stride"]))
                values = spread.reshape(with_size(values.shape, 1, channels))  # type: ignore[arg-type]
            operands.append(const(values))
        if (
            len(
                {
                    operand.shape
                    for operand, x in zip(operands, node.inputs, strict=True)
                    if x in data
                }
            )
            > 1
        ):
            return node
        return first.with_inputs(node.with_inputs(*operands), type=node.type)

    def with_late_floats(self, node: Node) -> Node:
        """Pools and joins bytes, and dequantizes afterwards."""
        if node.op is ops.concat:
            node = self._on_earlier_concat(node)
        if node.op not in (ops.max_pool, ops.concat):
            return node
        known = [self._parameters(x) if x.op is ops.dequantize else None for x in node.inputs]
        parameters = [pair for pair in known if pair]
        if len(parameters) < len(known) or len({zero.dtype for _, zero in parameters}) > 1:
            return node
        if not all(_by_channel(*pair) for pair in parameters):
            return node
        scale, zero = parameters[0]
        if node.op is ops.concat and node.attrs["axis"] == 1:
            sizes = [x.shape[1] for x in node.inputs]
            if not all(isinstance(size, int) for size in sizes):
                return node
            scale, zero = (_joined(column, sizes) for column in zip(*parameters, strict=True))
        elif not all(_equal(s, scale) and _equal(z, zero) for s, z in parameters):
            return node
        return ops.dequantize(node.with_inputs(*(x.inputs[0] for x in node.inputs)), scale, zero)

    def _on_earlier_concat(self, node: Node) -> Node:
        """A concat that extends an earlier one is written so, and then copies nothing again."""
        axis, parts = node.attrs["axis"], node.inputs
        if earlier := self._concats.get((axis, parts[:-1])):
            node = node.with_inputs(earlier, parts[-1])
        self._concats[axis, parts] = node
        return node


def simplified(graph: Graph) -> Graph:
    positions = {node: str(position) for position, node in enumerate(graph.nodes)}
    graph = graph.rebuild(
        lambda old, new: new if old in graph.inputs else new.named(positions[old])
    )
    steps = _Simplifier()
    for change in (
        steps.in_kernel_ops,
        steps.without_composites,
        steps.with_early_work,
        steps.with_late_floats,
        lambda node: steps.without_composites(node, keep_interleave=False),
    ):
        graph = steps.apply(graph, change)
    return graph


def _argmax(x: Node, axis: int) -> Node:
    """A NaN counts as the largest value, as in NumPy."""
    count = x.shape[axis]
    best = ops.equal(x, ops.reduce_max(x, axes=(axis,)))
    if x.dtype == FLOAT:
        best = ops.logical_or(best, ops.logical_not(ops.equal(x, x)))
    positions = reshaped(ops.arange(count=count), (count, *[1] * (x.rank - axis - 1)))
    never = const(np.iinfo(INT64).max, INT64)
    return ops.reduce_min(ops.where(best, positions, never), axes=(axis,))


def _of_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _by_channel(*arrays: Array) -> bool:
    return all(array.ndim > 1 and array.size == array.shape[1] for array in arrays)


def _equal(a: Array, b: Array) -> bool:
    return bool((a == b).all())


def _joined(arrays: Sequence[Array], sizes: Sequence[object]) -> Array:
    stretched = (
        np.broadcast_to(array, (1, size, *array.shape[2:]))  # type: ignore[arg-type]
        for array, size in zip(arrays, sizes, strict=True)
    )
    return np.concatenate(list(stretched), 1)


def _pieces(arrays: Sequence[Array], axis: int, sizes: Sequence[object]) -> list[list[Array]]:
    """Each array cut to go with the parts of a concat; nothing if that needs run-time sizes."""
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes) and any(array.shape[axis] > 1 for array in arrays):
        return []
    return [
        np.split(array, np.cumsum(fixed)[:-1], axis)
        if array.shape[axis] > 1
        else [array] * len(sizes)
        for array in arrays
    ]
