"""Writing quantize and dequantize nodes into a float graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, Array, Encoding, Graph, Node, const, ops, rewired
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import Quantized, Scheme, Static
from graphq.quant.config import QConfig
from graphq.quant.feedback import Inputs
from graphq.quant.placement import Placement, Site, is_imported
from graphq.quant.recurrence import Int8Recurrence
from graphq.quant.tables import Int8Table
from graphq.quant.weights import Rounded, grouped, is_depthwise, rounded
from graphq.quant.widths import stored_bits

SiteKey = tuple[Node, Node | None]


@dataclass(frozen=True)
class Int8Layer:
    """A weight op's new operands. With ``folded``, its input's steps are in the weight."""

    weight: Node
    bias_change: Array | None = None
    folded: bool = False

    def apply(self, layer: Node, x: Quantized) -> Node:
        bias = layer.inputs[2]
        if self.bias_change is not None:
            change = self.bias_change.astype(FLOAT)
            bias = const(bias.value + change) if bias.is_const else bias + change
        return layer.with_inputs(x.unscaled if self.folded else x.whole, self.weight, bias)


def int8_layer(
    layer: Node, config: QConfig, scheme: Scheme | None = None, seen: Statistics | None = None
) -> Int8Layer:
    """Round ``layer``'s weight for an input in ``scheme``, of which calibration has ``seen``."""
    if is_imported(layer.inputs[1]):
        return Int8Layer(layer.inputs[1])
    weight = grouped(layer)
    if scheme is None:
        return Int8Layer(rounded(weight, config).node(layer))
    groups, _, inputs, _ = weight.shape
    folded = is_folded(layer, scheme.encoding)
    step = np.broadcast_to(scheme.step if folded else np.float32(1), groups * inputs)
    scaled = weight * step.reshape(groups, 1, -1, 1) if folded else weight
    result = rounded(scaled, config, _inputs(layer, config, step, seen) if seen else None)
    change = _bias_change(layer, result, scheme, step, seen if config.bias_correction else None)
    return Int8Layer(result.node(layer), change, folded)


def is_folded(layer: Node, encoding: Encoding) -> bool:
    """Whether the steps of an input in ``encoding`` go into ``layer``'s weight."""
    if is_depthwise(layer):  # whose kernel takes a scale for each channel, or one for each example
        return encoding.sharing == "example"
    return encoding.sharing != "tensor"


def _inputs(layer: Node, config: QConfig, step: Array, seen: Statistics) -> Inputs:
    """Weights are fitted to the sample only if it is of many examples, and tells of none."""
    window = layer.inputs[1].value.shape[2:] if layer.op is ops.conv else ()
    wanted = config.bias_correction and not (is_depthwise(layer) or config.weight_encoding.is_wide)
    if not wanted or not (profile := Profile.of(seen)).has_correlations:
        return Inputs(window, seen.correlation)
    return Inputs(window, seen.correlation, (seen.sample - profile.mean) / step)


def _bias_change(
    layer: Node, result: Rounded, scheme: Scheme, step: Array, seen: Statistics | None
) -> Array:
    """What puts back the input's centre, and gives the float layer's mean result on ``seen``."""

    def through(summed: Array, inputs: Array) -> Array:
        inputs = np.broadcast_to(inputs, step.shape).reshape(len(summed), -1)
        return np.asarray(np.einsum("goi,gi->go", summed, inputs, dtype=np.float64).ravel())

    weight = grouped(layer)
    exact = weight[..., 0] if weight.shape[3] == 1 else weight.sum(3)
    if seen is None:
        return through(exact, scheme.centre)
    profile = Profile.of(seen)
    drift = _drift(scheme, seen.sample) if profile.has_common_values else 0
    change = through(exact, profile.mean)
    change -= through(result.summed(), (profile.mean + drift - scheme.centre) / step)
    # Each result of a transposed convolution meets only one tap in every stride.
    return change / (math.prod(layer.attrs["stride"]) if layer.op is ops.conv_transpose else 1)


def _drift(scheme: Scheme, sample: Array) -> Array:
    """Each channel's mean rounding error, where the sample shows it to be more than chance."""
    error = scheme.rounded(sample) - sample
    mean = error.mean(0)
    return np.where(mean**2 * (len(sample) - 1) > 9 * error.var(0), mean, 0)


@dataclass(frozen=True)
class Operands:
    """All that is computed for a placement, which also serves one with more ops in float."""

    schemes: Mapping[SiteKey, Scheme]
    layers: Mapping[Node, Int8Layer]
    tables: Mapping[Node, Int8Table | Int8Recurrence]

    def scheme(self, site: Site) -> Scheme:
        return self.schemes[site.tensor, site.layers[0] if site.layers else None]


def insert(placement: Placement, operands: Operands) -> tuple[Graph, dict[Node, Node]]:
    """The quantized graph, and the node in it for each node of the float one."""
    graph = placement.graph
    sites: dict[Node, list[Site]] = {}
    for site in placement.sites:
        sites.setdefault(site.tensor, []).append(site)
    bits = stored_bits(placement)
    done: dict[Node, Node] = {}
    inputs: dict[Node, Quantized] = {}
    copies: dict[tuple[Node, Node | None], Node] = {}  # by tensor and reader; None is the caller
    for node in graph.nodes:
        new = rewired(node, {x: copies.get((x, node), done[x]) for x in node.inputs})
        if isinstance(placement.choices.get(node), QConfig):
            if node.op not in ops.WEIGHT_OPS:
                new = operands.tables[node].apply(new)
            else:
                x = inputs.get(node) or Quantized(new.inputs[0], new.inputs[0])
                new = operands.layers[node].apply(new, x)
        done[node] = new
        own = {site: operands.scheme(site).apply(new, site.axis) for site in sites.get(node, ())}
        for site, quantized in own.items():
            inputs.update(dict.fromkeys(site.layers, quantized))
            stored = quantized.whole
            if operands.scheme(site).encoding.bits < bits[site]:
                stored = _wide_copy(new, site, own, operands)
            readers = (*site.others, *[None] * site.returned)
            copies.update({(node, reader): stored for reader in readers})
    outputs = tuple(copies.get((node, None), done[node]) for node in graph.outputs)
    return replace(graph, outputs=outputs), done


def _wide_copy(x: Node, site: Site, copies: Mapping[Site, Quantized], operands: Operands) -> Node:
    """``x`` in 16 bits, for the other readers of an 8-bit ``site``. A layer's own copy serves."""
    for other, quantized in copies.items():
        if operands.scheme(other).encoding.is_wide:
            return quantized.whole
    scheme = operands.scheme(site)
    assert isinstance(scheme, Static)  # a tensor with other readers has fixed scales
    return scheme.widened(replace(site.config, activation_bits=16)).apply(x, site.axis).whole
