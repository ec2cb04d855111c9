"""Rounding weights to their levels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, Array, Node, ops, reference
from graphq.ir.encoding import GROUP, NIBBLE
from graphq.ir.size import resolve
from graphq.quant.config import QConfig
from graphq.quant.feedback import Inputs, levels, multiples
from graphq.quant.groups import multipliers, output_scales
from graphq.quant.observers import checked_range, fresh
from graphq.quant.ranges import finest_step


@dataclass(frozen=True)
class Rounded:
    """Integer ``values`` in the form that ``grouped`` gives, with their scale and zero point.

    Weights of 4 bits are multiplied out, and have the ``multipliers`` of their groups.
    """

    values: Array
    scale: Array
    zero: Array
    multipliers: Array | None = None

    def summed(self) -> Array:
        """What the values stand for, summed over the window."""
        taps = self.values.shape[3]
        total = self.values.sum(3, FLOAT, keepdims=True) - self.zero.astype(FLOAT) * taps
        return np.asarray(total * self.scale)[..., 0]

    def node(self, layer: Node) -> Node:
        """The weight for ``layer``, in its own layout."""
        groups, outputs, inputs, _ = self.values.shape
        ones = (1,) * (layer.inputs[1].rank - 2)
        transposed = layer.op is ops.conv_transpose

        def laid_out(parameter: Array) -> Array:
            if parameter.size == 1:
                return parameter.reshape(())
            if not transposed:
                return parameter.reshape(-1, 1, *ones)
            by_group = parameter.reshape(groups, outputs, *ones)
            return by_group if groups == 1 else by_group.repeat(inputs, 0)

        values = ungrouped(layer, self.values)
        held = values if self.multipliers is None else ops.from_nibbles(values, self.multipliers)
        return ops.dequantize(held, laid_out(self.scale), laid_out(self.zero))


def grouped(layer: Node) -> Array:
    """Any weight op's weight as (groups, outputs of a group, inputs of a group, window)."""
    weight = layer.inputs[1]
    value: Array = weight.value if weight.is_const else reference.values_of([weight], {}, {})[0]
    groups = layer.attrs.get("groups", 1)
    value = value.reshape(groups, len(value) // groups, value.shape[1], -1)
    return value.swapaxes(1, 2) if layer.op is ops.conv_transpose else value


def ungrouped(layer: Node, weight: Array) -> Array:
    """The inverse of ``grouped``."""
    weight = weight.swapaxes(1, 2) if layer.op is ops.conv_transpose else weight
    return np.ascontiguousarray(weight).reshape(resolve(layer.inputs[1].shape, {}))


def is_depthwise(layer: Node) -> bool:
    weight = layer.inputs[1].shape
    return layer.op is ops.conv and weight[1] == 1 and weight[0] == layer.attrs["groups"]


def rounded(weight: Array, config: QConfig, inputs: Inputs | None = None) -> Rounded:
    """To the nearest levels, unless something is known of the ``inputs``."""
    encoding = config.weight_encoding
    low, high = _ranges(weight, config)
    if encoding == NIBBLE:
        return _in_nibbles(weight, output_scales(np.maximum(-low, high)), inputs or Inputs())
    scale = finest_step(encoding, -low, high, config.weight_symmetric).astype(FLOAT)
    zero = encoding.middle if config.weight_symmetric else np.rint(-low / scale) + encoding.low
    zero = np.asarray(zero, encoding.dtype)
    exact = weight / scale
    if zero.any():
        exact += zero
    return Rounded(levels(exact, encoding, inputs or Inputs()).astype(encoding.dtype), scale, zero)


def _in_nibbles(weight: Array, scale: Array, inputs: Inputs) -> Rounded:
    exact, rows = (weight / scale)[0, :, :, 0], inputs.rows
    power = np.ones(exact.shape[1]) if rows is None else np.square(rows, dtype=np.float64).sum(0)
    of_groups = multipliers(exact, power)
    steps = of_groups.repeat(GROUP, 1)[:, : exact.shape[1]]
    values = multiples(exact, steps, NIBBLE, rows).astype(NIBBLE.dtype)
    return Rounded(values[None, :, :, None], scale, np.zeros((), NIBBLE.dtype), of_groups)


def _ranges(weight: Array, config: QConfig) -> tuple[Array, Array]:
    axes = (2, 3) if config.weight_granularity == "channel" else (0, 1, 2, 3)
    low = weight.min(axes, keepdims=True, initial=0)
    high = weight.max(axes, keepdims=True, initial=0)
    if config.weight_observer != "minmax":
        for index, values in zip(np.ndindex(low.shape), weight.reshape(low.size, -1), strict=True):
            observer = fresh(config.weight_observer, config.weight_encoding)
            observer.observe(values)
            low[index], high[index] = checked_range(observer)
    return low, high
