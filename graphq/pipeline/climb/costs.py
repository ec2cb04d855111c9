"""What a graph's parts cost to run, counted in 8-bit multiply-adds.

Nothing is timed, so that the same model climbs in the same way on every machine.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from graphq.ir import Dim, Graph, Node, ancestors, ops
from graphq.ir.size import evaluate, product, symbols
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.placement import MOVES
from graphq.quant.weights import is_depthwise

FLOAT_BYTES, NIBBLE_BYTES = 4, 0.5
# By the operands' widths multiplied. With 16 bits in both, a product is slower than in float.
_SLOWDOWN = {1: 1, 2: 2, 4: 5, FLOAT_BYTES**2: 4}
_BYTE = 8  # read or written
_RESULT = 16  # scaling a sum, and its activation
_GATE = 100  # the same for a recurrent layer, with its exponential
_DEPTHWISE_PRODUCT = 4  # no operand is used twice
_WRITTEN_TOKENS = 128  # in a typical text


def stepped_layers(graph: Graph) -> set[Node]:
    """Of a graph with a step, whose other results are its encoder's: what runs for each token."""
    if not (encoder := set(ancestors(graph.outputs[1:]))):
        return set()
    reached = set(graph.inputs) - encoder
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def language_head(calibrator: Calibrator) -> Node | None:
    """The layer that makes the logits, if the model is a decoder with no encoder."""
    graph = calibrator.placement.graph
    if not calibrator.has_step or len(graph.outputs) > 1:
        return None
    return next((node for node in reversed(graph.nodes) if node.op is ops.linear), None)


class Costs:
    """At the sizes ``known``. Widths are in bytes: ``NIBBLE_BYTES``, 1, 2, or ``FLOAT_BYTES``.

    The ``stepped`` layers read their weights again for each token that is written. Of a prompt,
    the ``head`` computes only the last row.
    """

    def __init__(
        self,
        known: Mapping[str, int],
        calls: int,
        stepped: Collection[Node] = (),
        head: Node | None = None,
    ) -> None:
        self._known = dict(known)
        self._calls, self._stepped, self._head = calls, stepped, head

    def of_layer(self, layer: Node, input_width: int, weight_width: float) -> int:
        if layer.op is ops.take:
            # A float table takes no more time, but spare time should not multiply a file's size.
            as_layer = product(layer.inputs[0].shape) * (product(layer.inputs[1].shape) + _BYTE)
            growth = self._count(as_layer) * (math.ceil(weight_width) - 1)
            return self.of_tensor(layer, math.ceil(weight_width)) + growth
        slowdown = _SLOWDOWN[input_width * math.ceil(weight_width)]
        if layer.op is ops.recurrent:
            gates = product(layer.inputs[0].shape) * _GATE
            return self._count(ops.multiply_adds(layer) * slowdown + gates)
        slowdown *= _DEPTHWISE_PRODUCT if is_depthwise(layer) else 1
        work = ops.multiply_adds(layer) * slowdown + product(layer.shape) * _RESULT
        if layer is self._head:
            work = product(layer.inputs[1].shape) * slowdown
        if layer in self._stepped:  # at 16 bits in both, one row is as slow as in float
            is_slow = min(input_width, weight_width) == 2
            weight_width = (FLOAT_BYTES if is_slow else weight_width) * _WRITTEN_TOKENS
        return self._count(work + product(layer.inputs[1].shape) * round(weight_width * _BYTE))

    def of_second_copy(self, layer: Node) -> int:
        """Of its weight, in float. That takes no time, but no spare time should buy it either."""
        rows = ops.multiply_adds(layer) * _SLOWDOWN[FLOAT_BYTES**2]
        return self._count(rows + product(layer.inputs[1].shape) * FLOAT_BYTES * _BYTE)

    def of_tensor(self, tensor: Node, width: int) -> int:
        """Written once and read once."""
        return self._count(product(tensor.shape) * 2 * width * _BYTE)

    def of_rest(self, graph: Graph) -> int:
        """At least: the results of norms, pools and attention. Elementwise ops are fused."""
        free = (*ops.WEIGHT_OPS, *MOVES, ops.take, ops.host, *ops.ARGUMENT_OPS)
        nodes = (x for x in graph.nodes if x.inputs and not x.op.elementwise and x.op not in free)
        return sum(self.of_tensor(node, FLOAT_BYTES) for node in nodes)

    def _count(self, size: Dim) -> int:
        found_later = dict.fromkeys(symbols(size), 1)  # by a host op or a loop
        return evaluate(size, found_later | self._known) * self._calls
