"""What tracing a rule's example needs of Paddle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from graphq.ir import Array

Module = paddle.nn.Layer


def as_module(function: Callable[..., Any]) -> paddle.nn.Layer:
    class Example(paddle.nn.Layer):
        def forward(self, *tensors: paddle.Tensor) -> Any:
            return function(*tensors)

    return Example()


def assign(parameter: paddle.Tensor, values: Array) -> None:
    parameter.set_value(values)
