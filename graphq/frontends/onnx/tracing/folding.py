"""Working out at once what constants and sizes decide, so that later ops find numbers there."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import numpy as np

from graphq.frontends.converting.indexing import is_all, is_unsigned
from graphq.frontends.converting.values import ints, symbolic
from graphq.frontends.onnx.converters.sizes import Facts, is_short, rounded_sizes, tensor_of
from graphq.frontends.spellings import broadcast
from graphq.ir import BOOL, Dim, Node, ancestors, const, ops, reference, rewired
from graphq.ir.node import symbols_of
from graphq.ir.size import never_negative
from graphq.lowering.plan.fixed import FixedValues

_LARGEST_GROWN = 1024
_KEPT = (ops.dequantize, ops.input_, ops.item, *ops.ARGUMENT_OPS)


class Folder:
    def __init__(self, facts: Facts) -> None:
        self.facts, self.fixed = facts, FixedValues()

    def __call__(self, results: Sequence[Node], old: Container[Node]) -> list[Node]:
        """``results``, with all between them and the ``old`` nodes folded."""
        done: dict[Node, Node] = {}
        for node in ancestors(results, stop=old):
            done[node] = self._folded(rewired(node, done))
        return [self._tidied(done[x]) if x in done else x for x in results]

    def _folded(self, node: Node) -> Node:
        if node.is_const or node.op in _KEPT or not self.fixed.is_fixed(node):
            return node
        if all(x.is_const for x in node.inputs) and not symbols_of(node):
            values = [x.value for x in node.inputs]
            if math.prod(ints(node.shape)) > max(_LARGEST_GROWN, sum(x.size for x in values)):
                return node
            return const(np.asarray(reference.compute(node, values, {}), order="C"), node.dtype)
        if node.op is ops.less_equal and is_all(node.inputs[0], 0) and is_unsigned(node.inputs[1]):
            return broadcast(const(True), node.shape)  # how transformers says that a query sees all
        if not is_short(node):
            return node
        if node.op in (ops.equal, ops.less, ops.less_equal):
            return self._compared(node)
        if node.op is ops.where and node.inputs[0].is_const:
            yes, no = map(symbolic, node.inputs[1:])
            if yes is not None and no is not None:
                return tensor_of(np.where(node.inputs[0].value, yes, no), node.dtype)
        if node.op is ops.cast and node.dtype.kind == "i" and node.inputs[0].dtype.kind == "f":
            sizes = rounded_sizes(node.inputs[0], self.facts)
            return node if sizes is None else tensor_of(sizes, node.dtype)
        return node

    def _tidied(self, node: Node) -> Node:
        """A number that is picked out of a shape forgets the free sizes beside it."""
        is_sizes = node.dtype.kind == "i" and is_short(node) and self.fixed.is_fixed(node)
        if is_sizes and not node.is_const and (sizes := symbolic(node)) is not None:
            return tensor_of(sizes, node.dtype)
        return node

    def _compared(self, node: Node) -> Node:
        left, right = map(symbolic, node.inputs)
        if left is None or right is None:
            return node

        def is_less(a: Dim, b: Dim) -> bool:
            is_mark = isinstance(a, int) and a < 0  # exporters look for the -1 in a shape
            return never_negative(b - a - 1) or (is_mark and self.facts.is_count(b))

        def verdict(a: Dim, b: Dim) -> bool | None:
            if node.op is ops.equal:
                return a == b or (False if is_less(a, b) or is_less(b, a) else None)
            b += node.op is ops.less_equal
            return is_less(a, b) or (False if never_negative(a - b) else None)

        verdicts = [verdict(a, b) for a, b in np.broadcast(left, right)]
        if None in verdicts:
            return node
        return const(np.array(verdicts, BOOL).reshape(ints(node.shape)))
