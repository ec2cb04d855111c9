"""Paddle's data formats and detours, which are to leave no trace.

Paddle runs a 1-D op as a 2-D one between ``unsqueeze`` and ``squeeze``, and graphq runs a
channels-last op between two transposes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.frontends.converting.views import permuted, view, without_ones
from graphq.ir import Dim, Node, ops


def channels_are_last(data_format: str) -> bool:
    return data_format.endswith("C")


def spatial(x: Node, data_format: str) -> tuple[Dim, ...]:
    return x.shape[1:-1] if channels_are_last(data_format) else x.shape[2:]


def channels_first(x: Node, data_format: str, apply: Callable[[Node], Node]) -> Node:
    """``apply``, which takes (batch, channels, ...), on data in either format."""
    if not channels_are_last(data_format):
        return apply(x)
    y = apply(permuted(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return permuted(y, [0, *range(2, y.rank), 1])


def windowed(op: Callable[..., Node], x: Node, data_format: str, **attrs: Any) -> Node:
    """A sliding-window ``op``. Each tuple in ``attrs`` has an entry for each spatial axis."""
    axis = 1 if channels_are_last(data_format) else 2
    idle = {"window": 1, "padding": (0, 0), "output_padding": 0, "size": 1}
    added = x.op is ops.reshape and x.inputs[0].shape == ops.with_size(x.shape, axis)
    if not (added and x.rank > 3 and all(attrs[k][0] == idle[k] for k in idle.keys() & attrs)):
        return channels_first(x, data_format, lambda data: op(data, **attrs))
    attrs = {key: value[1:] if isinstance(value, tuple) else value for key, value in attrs.items()}
    y = channels_first(x.inputs[0], data_format, lambda data: op(data, **attrs))
    return view(y, (*y.shape[:axis], 1, *y.shape[axis:]))


def with_bias(y: Node, bias: Node) -> Node | None:
    """``y + bias`` as the bias operand of the weight op that ``y`` is, or is a view of."""
    if not bias.is_const or bias.rank > y.rank or bias.dtype != y.dtype:
        return None
    bias = view(bias, (*[1] * (y.rank - bias.rank), *bias.shape))
    if any(size not in (1, full) for size, full in zip(bias.shape, y.shape, strict=True)):
        return None
    if y.op in ops.WEIGHT_OPS:
        x, weight, old = y.inputs
        along_channels = bias.shape[-1 if y.op is ops.linear else 1] == bias.value.size
        if along_channels and old.shape == (bias.value.size,) and not old.value.any():
            return y.with_inputs(x, weight, view(bias, old.shape))
        return None
    if y.op is ops.transpose:
        bias = permuted(bias, np.argsort(y.attrs["axes"]).tolist())
    elif y.op is ops.reshape and without_ones(y.shape) == without_ones(y.inputs[0].shape):
        bias = view(bias, ops.refitted(bias.shape, y.shape, y.inputs[0].shape))
    else:
        return None
    inner = with_bias(y.inputs[0], bias)
    return inner and y.with_inputs(inner)
