"""Recurrent layers in Paddle's ops: as its ``rnn``, or in dynamic mode step by step."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn import functional as F

from graphq.errors import GraphqError
from graphq.frontends.paddle.converters.recurrence import MODES
from graphq.ir.ops.recurrence import Arrays

_TENSORS = Arrays(
    F.sigmoid, paddle.tanh, F.relu, paddle, paddle.concat, lambda x: x.max(-1, keepdim=True)
)


def recurrent(*operands: Any, **attrs: Any) -> Any:
    return _TENSORS.recurrent(*operands, **attrs) if paddle.in_dynamic_mode() else NotImplemented


def whole_layer(x: Any, *operands: Any, cell: str, direction: str) -> Any:
    if cell not in MODES:
        raise GraphqError(
            "A Paddle program has no GRU that resets before its product; export to ONNX, or use "
            "graphq.save."
        )
    held, (count, _, units) = 1 + (cell == "lstm"), operands[1].shape
    states, lengths = operands[4 : 4 + held], operands[4 + held :]
    if direction == "reverse":  # Paddle has it only as the second of two
        twice = (paddle.concat([each, each], 0) for each in operands[: 4 + held])
        both = whole_layer(x, *twice, *lengths, cell=cell, direction="both")
        return paddle.slice(both, [2], [units], [2 * units])
    weights = [
        paddle.reshape(paddle.slice(each, [0], [at], [at + 1]), each.shape[1:])
        for pair in (operands[:2], operands[2:4])
        for at in range(count)
        for each in pair
    ]
    # The predictor loses a state if two layers read one list of oneDNN's results.
    copies = list(map(paddle.assign, states))
    y, _, finals = paddle._C_ops.rnn(
        *(x, copies, weights, paddle.cast(lengths[0], "int32") if lengths else None),
        *(paddle.full([1], 0, "uint8"), 0.0),  # of dropout
        *(count == 2, operands[0].shape[2], units, 1, MODES[cell], 0, True),
    )
    rows = [paddle.reshape(paddle.transpose(h, [1, 0, 2]), [1, -1, count * units]) for h in finals]
    return paddle.concat([y, *rows], 0)
