"""What the range guard's slow path needs besides the quantized weights.

Rounding suits the calibration data: a channel that was quiet there keeps few bits of its weights,
and the bias makes up for errors on the mean input. Neither holds for an example far outside.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphq.check.inputs import cropped
from graphq.check.stand_ins import stand_ins
from graphq.errors import GraphqError
from graphq.guard.fallback import weight_of
from graphq.guard.ranges import Columns, LayerKey, Repair, column_axis
from graphq.ir import FLOAT, INT32, WEIGHT, Array, Graph, Node, encoding_of, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.blocks import inner_nodes
from graphq.ir.encoding import NIBBLE
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.sites import site_rows
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import Scheme, Static
from graphq.quant.placement import Site
from graphq.quant.ranges import symmetric_step
from graphq.quant.weights import grouped, ungrouped

_POOR_AT_INPUT, _POOR_INSIDE = 10 ** (-30 / 10), 10 ** (-24 / 10)
# The most that is stored: a share of a weight's columns, but at the input at least so many bytes.
_SHARE_AT_INPUT, _SHARE_INSIDE, _BYTES_AT_INPUT = 1 / 16, 1 / 32, 4096
_NOISE_OF_NIBBLES = 128
_NEGLIGIBLE_SHIFT = 1e-3  # of the bias
_MOST_VALUES = 2**20  # in one tensor


def resting_means(
    graph: Graph, sites: Sequence[Site], zeroed: Sequence[Site], example: Sequence[Array]
) -> dict[Site, Array]:
    """The ``sites``' means if those ``zeroed`` hold zeros, as they nearly do for a small example.

    Of ``example`` only the shapes are used. A host op need not take what is made up.
    """
    inner, arrays = inner_nodes(graph.nodes), cropped(graph, example, _MOST_VALUES)
    if arrays is None or any(node.op is ops.host for node in graph.nodes):
        return {}
    silenced = {site.tensor for site in zeroed}
    sites = [site for site in sites if site.layers and site.tensor not in inner]
    graph = graph.with_outputs(site.tensor for site in sites)
    graph = graph.rebuild(lambda old, new: new * 0 if old in silenced else new)
    given = dict(zip(graph.inputs, stand_ins(graph, [x.shape for x in arrays]), strict=True))
    means = {}
    with contextlib.suppress(GraphqError):
        found = reference.each_value(graph.outputs, given, bind_inputs(graph, arrays))
        for site, values in zip(sites, found, strict=True):
            if values.size and np.isfinite(values).all():
                means[site] = site_rows(site, values).mean(0, np.float64)
    return means


def poor_channels(layer: Node, image: Node, step: Array) -> Array:
    """Which input channels of a first ``layer`` have lost their weights in its ``image``."""
    exact = grouped(layer) * _by_input(layer, step)
    lost = _power(exact - grouped(image)) / _coarseness(image)
    return np.asarray(lost > _POOR_AT_INPUT * _power(exact)).ravel()


def _coarseness(image: Node) -> float:
    """How much more noise than at 8 bits is to be expected in any column of its weight."""
    return _NOISE_OF_NIBBLES if encoding_of(image.inputs[1]) == NIBBLE else 1


@dataclass(frozen=True)
class Rounding:
    """A float ``layer`` and its quantized ``image``, which has ``step`` folded into its weight.

    Its bias is corrected for the mean of what was ``seen``, if that is given.
    """

    layer: Node
    image: Node
    scheme: Scheme
    step: Array
    seen: Statistics | None

    def repair(self, key: LayerKey, is_first: bool, at_rest: Array) -> Repair | None:
        """``at_rest`` is the mean of each channel that the layer reads, for an input of zeros."""
        columns = None
        if is_first or (isinstance(self.scheme, Static) and self.step.min() < self.step.max()):
            columns = _poor_columns(self.layer, self.image, self.step, is_first)
        smaller = self._shift(columns, at_rest)
        if columns is None:
            return None if smaller is None else Repair(key, smaller=smaller)
        larger = self._shift(columns, Profile.of(self.seen).mean if self.seen else np.zeros(1))
        return Repair(key, columns, larger, smaller)

    def _shift(self, columns: Columns | None, inputs: Array) -> Array | None:
        """What the bias lacks to give the float layer's result for ``inputs``."""
        layer, image = self.layer, self.image
        if not layer.inputs[2].is_const:
            return None
        if columns is not None:
            image = image.with_inputs(image.inputs[0], weight_of(image, columns), image.inputs[2])
        bias, level = layer.inputs[2].value, (inputs - self.scheme.centre) / self.step
        change = bias + _through(layer, inputs) - _through(image, level) - image.inputs[2].value
        is_felt = np.linalg.norm(change) > _NEGLIGIBLE_SHIFT * np.linalg.norm(bias) * (
            columns is None
        )
        return change.astype(FLOAT) if is_felt else None


def _poor_columns(layer: Node, image: Node, step: Array, is_first: bool) -> Columns | None:
    """An input's channels have units of their own. Further in, one is as large as another."""
    steps, weight = _by_input(layer, step), grouped(layer)
    error = weight * steps - grouped(image)

    def columns(values: Array) -> Array:
        by_column = ungrouped(layer, values).swapaxes(0, column_axis(layer))
        return by_column.reshape(len(by_column), -1)

    def by_column(power: Array) -> Array:
        return np.asarray(power.ravel() if layer.op is ops.conv_transpose else power.sum(0))

    lost, power = by_column(_power(error) / steps[:, 0, :, 0] ** 2), by_column(_power(weight))
    lost = lost / _coarseness(image)
    if is_first:
        harm = lost / np.where(power, power, np.median(power) or 1) / _POOR_AT_INPUT
        most = max(len(harm) * _SHARE_AT_INPUT, _BYTES_AT_INPUT * len(harm) / weight.size, 1)
    else:
        harm, most = lost / (power.mean() or 1) / _POOR_INSIDE, len(power) * _SHARE_INSIDE
    indices = np.sort(np.argsort(-harm)[: min(int(most), int((harm > 1).sum()))])
    if not len(indices):
        return None
    errors = columns(error)[indices].astype(np.float64)
    scales = symmetric_step(WEIGHT, abs(errors).max(1))
    levels = np.rint(errors / scales[:, None]).astype(WEIGHT.dtype)
    return Columns(indices.astype(INT32), levels, scales.astype(FLOAT))


def _power(weight: Array) -> Array:
    """Of a ``grouped`` weight, by group and input."""
    return np.asarray(np.einsum("goit,goit->gi", weight, weight, dtype=np.float64))


def _by_input(layer: Node, values: Array) -> Array:
    groups, _, inputs, _ = grouped(layer).shape
    return np.broadcast_to(values, groups * inputs).reshape(groups, 1, inputs, 1)


def _through(layer: Node, inputs: Array) -> Array | float:
    """The mean result without the bias, if each channel holds its value of ``inputs`` all over."""
    if not inputs.any():
        return 0
    weight = grouped(layer)
    inputs = np.broadcast_to(inputs, len(weight) * weight.shape[2]).reshape(len(weight), -1)
    strides = math.prod(layer.attrs["stride"]) if layer.op is ops.conv_transpose else 1
    return np.asarray(np.einsum("goit,gi->go", weight, inputs, dtype=np.float64).ravel() / strides)
