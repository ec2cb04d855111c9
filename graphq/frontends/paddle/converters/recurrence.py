"""Paddle's ``rnn``: stacked LSTM, GRU and plain layers."""

from __future__ import annotations

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.recurrence import Weights, stacked_layers
from graphq.frontends.spellings import pieces, typed
from graphq.ir import INT64, UINT8, Node, const, ops

MODES = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN_TANH", "relu": "RNN_RELU"}
"""Paddle's name for each cell."""


@converts("rnn", ops.recurrent)
def rnn(
    x: Node,
    states: list[Node],
    parameters: list[Node],
    lengths: Node | None,
    dropout_state: Node | None = None,
    *,
    mode: str,
    is_bidirec: bool = False,
    num_layers: int = 1,
    dropout_prob: float = 0,
    is_test: bool = False,
) -> tuple[Node, Node, list[Node]]:
    """The weights come first, and then the biases.

    A cell that ``tracing/cells.py`` wrote has its direction in the mode, its states joined, and
    any projection last.
    """
    mode, _, direction = mode.partition(" ")
    cells, count = {theirs: ours for ours, theirs in MODES.items()}, num_layers * (1 + is_bidirec)
    require(mode in cells and x.rank == 3 and (is_test or not dropout_prob or num_layers == 1))
    require(direction or (len(states), len(parameters)) == (1 + (mode == "LSTM"), 4 * count))
    matrices, others = parameters[: 2 * count], parameters[2 * count :]
    weights = [
        Weights(*matrices[at : at + 2], *others[at : at + 2], *others[2 * count :])
        for at in range(0, 2 * count, 2)
    ]
    if lengths is not None:  # Paddle makes a mask of them, and so takes any
        lengths = ops.minimum(
            ops.maximum(typed(ops.reshaped(lengths, (-1,)), INT64), 0), x.shape[0]
        )
    direction = direction or ("both" if is_bidirec else "forward")
    is_joined = mode == "LSTM" and len(states) == 1
    if is_joined:
        width = matrices[1].shape[1]
        states = pieces(states[0], 2, [width, states[0].shape[2] - width])
    y, *finals = stacked_layers(cells[mode], direction, x, states, weights, lengths)
    return y, const(np.zeros(0, UINT8)), [ops.concat(*finals, axis=2)] if is_joined else finals
