"""Python numbers that meet a float64 tensor. Static mode would round them to float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle


def _exact(number: Any) -> Any:
    if isinstance(number, int | float):
        return paddle.full([], number, "float64")
    return paddle.cast(number, "float64").reshape([])


def _scale(x: Any, factor: Any, bias: Any, bias_after_scale: bool) -> Any:
    factor, bias = _exact(factor), _exact(bias)
    return x * factor + bias if bias_after_scale else (x + bias) * factor


def _clip(x: Any, low: Any, high: Any) -> Any:
    return paddle.minimum(paddle.maximum(x, _exact(low)), _exact(high))


def _for_doubles(op: Callable[..., Any], exact: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **named: (
        exact(x, *args) if x.dtype == paddle.float64 else op(x, *args, **named)
    )


EXACT_OPS: Mapping[str, Callable[..., Any]] = {
    "scale": _for_doubles(paddle._C_ops.scale, _scale),
    "clip": _for_doubles(paddle._C_ops.clip, _clip),
}
"""What stands in for Paddle's ops of these names while a program is built."""
