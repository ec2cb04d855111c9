"""A recurrent layer as other runtimes have it: one float op, its input's product included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.ir.graph import Graph, expanded, located
from graphq.ir.node import Array, Needs, Node, Op, TensorType, const
from graphq.ir.ops.elementwise import less, maximum, where
from graphq.ir.ops.movement import concat, expand, pad, permuted, reshaped, sliced, swapped
from graphq.ir.ops.products import linear, matmul
from graphq.ir.ops.recurrence import GATES, NUMPY, REVERSED, recurrent
from graphq.ir.ops.sources import size
from graphq.ir.origin import Origin
from graphq.ir.size import evaluate


def _layer_type(needs: Needs, x: TensorType, *others: TensorType, **attrs: Any) -> TensorType:
    count, _, units = others[1].shape
    needs.equal(x.shape[2], others[0].shape[2], "the input's features must match the weight")
    for each in others[4:]:
        batch = each.shape[1] if each.rank == 3 else each.shape[0]
        needs.equal(batch, x.shape[1], "the state and the lengths must match the batch")
    return TensorType(
        x.dtype, (x.shape[0] + 1 + (attrs["cell"] == "lstm"), x.shape[1], count * units)
    )


def _layer(x: Array, *operands: Array, cell: str, direction: str) -> Any:
    weights = [each.reshape(-1, *each.shape[2:]) for each in operands[:4]]
    state = np.concatenate([each for each in operands[4:] if each.ndim == 3], 2)
    lengths = operands[-1] if operands[-1].ndim == 1 else np.full(x.shape[1], len(x))
    given = x @ weights[0].T + weights[2], weights[1], weights[3], state, lengths
    return NUMPY.recurrent(*given, cell=cell, direction=direction, state_bits=0)


whole_layer = Op("whole_layer", _layer_type, _layer)
"""Takes the input; the input's and the state's weight, then bias, each with the directions first;
the initial output, and an LSTM's cell state; and any lengths. It gives what ``recurrent`` does."""


def with_whole_layers(graph: Graph, wanted: Callable[[Node], bool] = bool) -> Graph:
    def change(_: Node, node: Node) -> Node:
        if node.op is not recurrent or not wanted(node):
            return node
        inputs = node.inputs[0]
        product = inputs.inputs if inputs.op is linear else ()
        return located(as_whole_layer(node, *product), {*node.inputs, *product}, Origin(node.layer))

    return graph.rebuild(change)


def as_whole_layer(node: Node, *product: Node) -> Node:
    """``product`` is the operands of the linear op before it. Without one, an identity serves."""
    inputs, weight, bias, state, lengths, *projection = node.inputs
    cell, direction, rows = node.attrs["cell"], node.attrs["direction"], weight.shape[0]
    if not product:
        identity = np.eye(evaluate(rows, {}))
        product = inputs, const(identity, node.dtype), const(identity[0] * 0, node.dtype)
    count, (time, batch, _), width = len(REVERSED[direction]), inputs.shape, weight.shape[1]
    # In plain arithmetic, which runtimes work out as they load, where they leave a dequantize.
    weights = [reshaped(_unpacked(x), (count, -1, x.shape[1])) for x in (product[1], weight)]
    biases = [reshaped(x, (count, -1)) for x in (product[2], bias)]
    states = [sliced(state, 2, 0, width), sliced(state, 2, width, None)][: 1 + (cell == "lstm")]

    def layer(*operands: Node) -> Node:
        if has_full_lengths(node):
            return whole_layer(product[0], *operands, cell=cell, direction=direction)
        # Runtimes disagree on a row of no length.
        y = whole_layer(product[0], *operands, maximum(lengths, 1), cell=cell, direction=direction)
        initial = (reshaped(swapped(x, 0, 1), (1, *y.shape[1:])) for x in operands[4:])
        idle = concat(expand(const(0, y.dtype), shape=(time, *y.shape[1:])), *initial, axis=0)
        return where(less(0, reshaped(lengths, (batch, 1))), y, idle)

    if not projection:
        return layer(*weights, *biases, *states)
    matrix = reshaped(_unpacked(projection[0]), (count, width, -1))
    return _projected(node, layer, matrix, weights, biases, states)


def _unpacked(weight: Node) -> Node:
    return expanded(weight) if weight.op.name == "dequantize" else weight


def has_full_lengths(layer: Node) -> bool:
    lengths, time = layer.inputs[4], layer.inputs[0].shape[0]
    each = lengths.inputs[0] if lengths.op is expand else lengths
    if each.is_const:
        return isinstance(time, int) and bool((each.value == time).all())
    return each.op is size and bool(each.attrs["value"] == time)


def _projected(
    node: Node,
    layer: Callable[..., Node],
    matrix: Node,
    weights: list[Node],
    biases: list[Node],
    states: list[Node],
) -> Node:
    """A projection moves into the weight that reads it, and behind the layer.

    The initial output is no projection of anything. It starts in further units, which have no
    weights and so are zero from the first step on.
    """
    count, width, units = (evaluate(n, {}) for n in matrix.shape)
    time, batch = node.inputs[0].shape[:2]

    def padded(x: Node, axis: int, before: int, after: int) -> Node:
        return pad(x, padding=[(before, after) if i == axis else (0, 0) for i in range(x.rank)])

    def with_more_units(x: Node) -> Node:
        gates = reshaped(x, (count, GATES["lstm"], units, *x.shape[2:]))
        return reshaped(padded(gates, 2, 0, width), (count, -1, *x.shape[2:]))

    identity = const(np.tile(np.eye(width), (count, 1, 1)), node.dtype)
    matrix = concat(matrix, identity, axis=2)
    operands = map(with_more_units, (weights[0], matmul(weights[1], matrix), *biases))
    y = layer(*operands, padded(states[0], 2, units, 0), padded(states[1], 2, 0, width))
    y = permuted(reshaped(y, (time + 2, batch, count, units + width)), (0, 2, 1, 3))
    outputs = matmul(sliced(y, 0, 0, time + 1), swapped(matrix, 1, 2))
    memory = sliced(sliced(y, 0, time + 1, None), 3, 0, units + -units % width)
    pieces = reshaped(memory, (count, batch, -(-units // width), width))
    both = concat(swapped(outputs, 1, 2), permuted(pieces, (2, 1, 0, 3)), axis=0)
    return reshaped(both, node.shape)
