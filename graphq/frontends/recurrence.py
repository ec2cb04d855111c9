"""Recurrent layers and cells as the frameworks define them, in the graph's ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from graphq.frontends.spellings import broadcast, pieces, typed
from graphq.ir import INT64, Graph, Node, const, ops
from graphq.ir.ops.recurrence import GATES, REVERSED, Activations
from graphq.ir.ops.whole_layers import with_whole_layers

_NODES = Activations(ops.sigmoid, ops.tanh, ops.relu)
_RUNNABLE: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()
"""Each has its key's own constants, which it would lose if a model kept and pickled both."""


@dataclass(frozen=True)
class Weights:
    """Of one direction of one layer, with the gates in the order of ``GATES``."""

    of_input: Node
    of_state: Node
    input_bias: Node | None = None
    state_bias: Node | None = None
    projection: Node | None = None

    @property
    def biases(self) -> list[Node]:
        zeros = const(np.zeros(self.of_input.shape[:1]), self.of_input.dtype)
        return [self.input_bias or zeros, self.state_bias or zeros]


def cell_step(cell: str, x: Node, states: Sequence[Node], weights: Weights) -> list[Node]:
    """The new ``states``: the output, and an LSTM's cell state. Both products are linear ops."""
    operands = zip(
        (x, states[0]), (weights.of_input, weights.of_state), weights.biases, strict=True
    )
    units = [states[-1].shape[-1]] * GATES[cell]
    given, fed = (pieces(ops.linear(*each), x.rank - 1, units) for each in operands)
    return list(_NODES.stepped(cell, given, fed, states[-1]))[: len(states)]


def stacked_layers(
    cell: str,
    direction: str,
    x: Node,
    states: Sequence[Node],
    weights: Sequence[Weights],
    lengths: Node | None = None,
) -> list[Node]:
    """The outputs and the final ``states``, for ``x`` of (time, batch, features).

    ``weights``, and the first axis of each state, count each layer's directions in turn.
    """
    count, (time, batch, _) = len(REVERSED[direction]), x.shape
    if lengths is None:
        lengths = broadcast(typed(time, INT64), (batch,))
    else:  # padding may hold anything, and must not set a range
        lengths = typed(lengths, INT64)
        exists = ops.less(ops.reshaped(ops.arange(count=time), (time, 1)), lengths)
        x = ops.where(ops.reshaped(exists, (time, batch, 1)), x, 0)
    finals = []
    for at in range(0, len(weights), count):
        own = weights[at : at + count]
        of_input, of_state, *biases = (
            _joined(each, 0)
            for each in zip(*((w.of_input, w.of_state, *w.biases) for w in own), strict=True)
        )
        projections = [w.projection for w in own if w.projection]
        state = _joined([ops.sliced(each, 0, at, at + count) for each in states], 2)
        y = ops.recurrent(
            *(ops.linear(x, of_input, biases[0]), of_state, biases[1], state, lengths),
            *([_joined(projections, 0)] if projections else []),
            cell=cell,
            direction=direction,
        )
        x, rest = pieces(y, 0, [time, y.shape[0] - time])
        width, steps = of_state.shape[1], rest.shape[0]
        rest = ops.permuted(ops.reshaped(rest, (steps, batch, count, width)), (2, 1, 0, 3))
        rest = ops.reshaped(rest, (count, batch, steps * width))
        finals.append(pieces(rest, 2, [each.shape[2] for each in states]))
    return [x, *(_joined(each, 0) for each in zip(*finals, strict=True))]


def with_own_layers(graph: Graph, has_operator: Callable[[Node], bool]) -> Graph:
    """What a fused model runs: its framework's operator is far quicker than a loop in Python."""

    def is_wanted(layer: Node) -> bool:
        is_float = not layer.attrs["state_bits"]
        return is_float and layer.inputs[0].op is ops.linear and has_operator(layer)

    if graph not in _RUNNABLE:
        _RUNNABLE[graph] = with_whole_layers(graph, is_wanted)
    return _RUNNABLE[graph]


def _joined(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    if all(part.is_const for part in parts):
        return const(np.concatenate([part.value for part in parts], axis), parts[0].dtype)
    return ops.concat(*parts, axis=axis)
