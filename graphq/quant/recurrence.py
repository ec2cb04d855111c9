"""Recurrent layers in integers. Their state is scaled at each step, and needs no calibration."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import Node, ops
from graphq.quant.config import QConfig
from graphq.quant.selection import Choice
from graphq.quant.weights import rounded


@dataclass(frozen=True)
class Int8Recurrence:
    """``weights`` stand for the layer's weight, and then for its projection if it has one."""

    weights: tuple[Node, ...]
    state_bits: int

    def apply(self, layer: Node) -> Node:
        (inputs, _, *others), (weight, *projection) = layer.inputs[:5], self.weights
        return layer.with_inputs(inputs, weight, *others, *projection, state_bits=self.state_bits)


def int8_recurrence(layer: Node, config: QConfig) -> Int8Recurrence:
    def quantized(weight: Node) -> Node:
        result = rounded(weight.value[None, :, :, None], replace(config, weight_symmetric=True))
        values = result.values.reshape(weight.value.shape)
        return ops.dequantize(values, result.scale.reshape(-1, 1), result.zero)

    weights = tuple(map(quantized, ops.recurrent_weights(layer)))
    return Int8Recurrence(weights, config.activation_encoding.bits)


def recurrence_choice(layer: Node, wanted: Choice) -> Choice:
    """What the user ``wanted``, unless the layer has to stay in float."""
    if isinstance(wanted, str):
        return wanted
    weights = (*ops.recurrent_weights(layer), layer.inputs[2])
    if not all(weight.is_const for weight in weights):
        return "its weight is computed at run time"
    is_finite = all(np.isfinite(weight.value).all() for weight in weights)
    return wanted if is_finite else "its weight holds NaN or infinity"
