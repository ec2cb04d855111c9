"""Paddle's recurrent Layers while they are recorded: each becomes ``rnn`` ops, at a free batch."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddle.pir import Value

from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters.recurrence import MODES
from graphq.isolation import patched

_RNN: Any = importlib.import_module("paddle.nn.layer.rnn")


@contextlib.contextmanager
def recurrent_layers(as_value: Callable[[Any], Any]) -> Iterator[None]:
    """``as_value`` gives the static tensor for a parameter."""
    own = _RNN.RNNBase.forward

    def forward(
        layer: Any, inputs: Any, initial_states: Any = None, sequence_length: Any = None
    ) -> Any:
        """Paddle makes a number of the batch for its own zeros."""
        if initial_states is None and isinstance(inputs, Value):
            batch = paddle.shape(inputs)[int(layer.time_major)]
            count = layer.num_layers * layer.num_directions
            initial_states = [paddle.zeros([count, batch, n], inputs.dtype) for n in _widths(layer)]
        return own(layer, inputs, initial_states, sequence_length)

    with (
        patched(_RNN.RNNBase, forward=forward),
        patched(paddle._C_ops, rnn=partial(_recorded, paddle._C_ops.rnn, as_value)),
        patched(_RNN, _rnn_static_graph=partial(_over_time, _RNN._rnn_static_graph)),
    ):
        yield


def _recorded(op: Callable[..., Any], as_value: Callable[[Any], Any], *arguments: Any) -> Any:
    """A Layer keeps a list of its own weights, and a state for dropout that holds nothing."""
    x, states, weights, lengths, _, *settings = arguments
    if not isinstance(x, Value):  # another thread's call
        return op(*arguments)
    states = [paddle.assign(as_value(state)) for state in states]
    # The shape rule refuses a batch that it knows for the input and not for the state.
    for state in states:
        pir.set_shape(state, [state.shape[0], x.shape[1], state.shape[2]])
    weights, nothing = list(map(as_value, weights)), paddle.full([1], 0, "uint8")
    return op(x, states, weights, lengths, nothing, *settings)


def _widths(layer: Any) -> list[int]:
    """Of the states of a cell, or of a stack of them."""
    is_lstm = isinstance(layer, nn.LSTM | nn.LSTMCell)
    return [getattr(layer, "proj_size", 0) or layer.hidden_size, *[layer.hidden_size] * is_lstm]


def _kind(cell: Any) -> str | None:
    """Of one of Paddle's own cells that no hook changes."""
    if cell._forward_pre_hooks or cell._forward_post_hooks:
        return None
    if type(cell) is nn.SimpleRNNCell:
        return str(cell.activation)
    return {nn.LSTMCell: "lstm", nn.GRUCell: "gru"}.get(type(cell))


def _over_time(loop: Callable[..., Any], cell: Any, *arguments: Any, **keywords: Any) -> Any:
    """In the place of Paddle's ``loop``, an op that only graphq's converter reads."""
    x, states, lengths, time_major, is_reverse = arguments
    if (kind := _kind(cell)) is None or keywords or not isinstance(x, Value) or x.ndim != 3:
        return loop(cell, *arguments, **keywords)
    x = x if time_major else x.transpose([1, 0, 2])
    if states is None:
        states = [paddle.zeros([paddle.shape(x)[1], n], x.dtype) for n in _widths(cell)]
    states = paddle.utils.flatten(states)
    zeros = paddle.zeros(cell.weight_ih.shape[:1], x.dtype)
    biases = [zeros if bias is None else bias for bias in (cell.bias_ih, cell.bias_hh)]
    projection = [cell.weight_ho.T] if getattr(cell, "proj_size", 0) else []
    y, _, [final] = paddle._C_ops.rnn(
        *(x, [paddle.concat(states, 1).unsqueeze(0)]),
        [cell.weight_ih, cell.weight_hh, *biases, *projection],
        *(lengths, None, 0.0, False, cell.input_size, _widths(cell)[0], 1),
        *(f"{MODES[kind]} {'reverse' if is_reverse else 'forward'}", 0, True),
    )
    finals = paddle.split(final.squeeze(0), _widths(cell), 1)
    if lengths is not None:
        y = _with_padding(cell, x, y, lengths, states if is_reverse else finals)
    return y if time_major else y.transpose([1, 0, 2]), tuple(finals) if finals[1:] else finals[0]


def _with_padding(cell: Any, x: Any, y: Any, lengths: Any, states: list[Any]) -> Any:
    """Past a row's end Paddle keeps its ``states``, but gives what the cell makes of them."""
    time = paddle.shape(x)[0]
    held = [paddle.tile(state, [time, 1]) for state in states]
    idle = cell(x.reshape([-1, cell.input_size]), held if held[1:] else held[0])[0]
    steps = paddle._C_ops.cumsum(paddle.full([time, 1, 1], 1, "int64"), 0, False, False, False)
    exists = steps <= lengths.astype("int64").reshape([-1, 1])
    return paddle.where(exists, y, idle.reshape([time, -1, _widths(cell)[0]]))
