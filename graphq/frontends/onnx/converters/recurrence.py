"""LSTM, GRU and plain recurrent layers, with their usual activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import array, ints
from graphq.frontends.converting.views import permuted, view
from graphq.frontends.onnx.converters.table import converts
from graphq.frontends.recurrence import Weights, stacked_layers
from graphq.frontends.spellings import broadcast, pieces
from graphq.ir import Node, const, ops
from graphq.ir.ops.recurrence import REVERSED

_GATE_ORDERS = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2], "gru_reset_first": [1, 0, 2]}
"""Where each of graphq's gates is among ONNX's."""
_DIRECTIONS = {"forward": "forward", "reverse": "reverse", "bidirectional": "both"}


def _layer(
    cell: str,
    x: Node,
    of_input: Node,
    of_state: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    *states: Node | None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Node, ...]:
    order, direction = _GATE_ORDERS.get(cell, [0]), _DIRECTIONS[direction]
    count, _, units = ints(of_state.shape)
    require(count == len(REVERSED[direction]) and hidden_size in (None, units))

    def timed(y: Node) -> Node:
        return permuted(y, (1, 0, 2)) if layout else y

    def reordered(y: Node, at: int) -> Node:
        if y.is_const:
            return const(
                np.concatenate([np.split(y.value[at], len(order))[i] for i in order]), y.dtype
            )
        gates = pieces(view(pieces(y, 0, [1] * count)[at], y.shape[1:]), 0, [units] * len(order))
        return ops.concat(*(gates[i] for i in order), axis=0)

    biases = pieces(bias, 1, [len(order) * units] * 2) if bias else []
    if bias and bias.is_const:
        biases = [const(array(half), half.dtype) for half in biases]
    parameters = of_input, of_state, *biases
    weights = [Weights(*(reordered(y, at) for y in parameters)) for at in range(count)]
    time, batch, _ = (x := timed(x)).shape
    zeros = broadcast(const(0, x.dtype), (count, batch, units))
    initial = [timed(state) if state else zeros for state in states]
    y, *finals = stacked_layers(cell, direction, x, initial, weights, lengths)
    if lengths:  # a row of no steps ends on zeros, and not on its initial state
        finals = [ops.where(ops.less(0, view(lengths, (batch, 1))), each, 0) for each in finals]
    y = permuted(view(y, (time, batch, count, units)), (1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return y, *map(timed, finals)


def _are(activations: Sequence[str], *usual: str) -> bool:
    names = tuple(name.lower() for name in activations)
    return names in ((), usual, usual * 2)


def _padded(operands: Sequence[Node | None], count: int) -> list[Any]:
    return [*operands, *[None] * (count - len(operands))]


@converts("LSTM", ops.recurrent)
def _lstm(
    *operands: Node | None, activations: Sequence[str] = (), input_forget: int = 0, **attrs: Any
) -> tuple[Node, ...]:
    """An eighth input would be peepholes."""
    require(
        len(operands) <= 7 and not input_forget and _are(activations, "sigmoid", "tanh", "tanh")
    )
    return _layer("lstm", *_padded(operands, 7), **attrs)


@converts("GRU", ops.recurrent)
def _gru(
    *operands: Node | None,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    **attrs: Any,
) -> tuple[Node, ...]:
    require(_are(activations, "sigmoid", "tanh"))
    cell = "gru" if linear_before_reset else "gru_reset_first"
    return _layer(cell, *_padded(operands, 6), **attrs)


@converts("RNN", ops.recurrent)
def _rnn(*operands: Node | None, activations: Sequence[str] = (), **attrs: Any) -> tuple[Node, ...]:
    require(_are(activations, "tanh") or _are(activations, "relu"))
    return _layer("tanh" if _are(activations, "tanh") else "relu", *_padded(operands, 6), **attrs)
