"""Recurrent layers in Paddle's ops: step by step in dynamic mode, and as ``rnn`` in a program."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import functional as F

from graphq.errors import GraphqError
from graphq.ir.ops.recurrence import Arrays

MODES = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN_TANH", "relu": "RNN_RELU"}
"""Paddle's name for each cell."""

_TENSORS = Arrays(
    F.sigmoid, paddle.tanh, F.relu, paddle, paddle.concat, lambda x: x.max(-1, keepdim=True)
)


def recurrent(*operands: Any, **attrs: Any) -> Any:
    return _TENSORS.recurrent(*operands, **attrs) if paddle.in_dynamic_mode() else NotImplemented


def whole_layer(x: Any, *operands: Any, cell: str, direction: str) -> Any:
    if cell not in MODES or direction == "reverse":
        raise GraphqError(
            "A Paddle program has no recurrent layer that runs only in reverse, and no GRU that "
            "resets before its product; export to ONNX, or use graphq.save."
        )
    held, (count, _, units) = 1 + (cell == "lstm"), operands[1].shape
    states, lengths = operands[4 : 4 + held], operands[4 + held :]
    weights = [
        paddle.reshape(paddle.slice(each, [0], [at], [at + 1]), each.shape[1:])
        for pair in (operands[:2], operands[2:4])
        for at in range(count)
        for each in pair
    ]
    y, _, finals = paddle._C_ops.rnn(
        *(x, list(states), weights, paddle.cast(lengths[0], "int32") if lengths else None),
        *(paddle.full([1], 0, "uint8"), 0.0),  # of dropout
        *(count == 2, operands[0].shape[2], units, 1, MODES[cell], 0, True),
    )
    rows = [paddle.reshape(paddle.transpose(h, [1, 0, 2]), [1, -1, count * units]) for h in finals]
    return paddle.concat([y, *rows], 0)
