"""Evening out a tensor's channels for a per-tensor scale, without adding an op.

The op that makes the tensor multiplies each channel by a factor, and the weight ops that read it
divide by the same. The float graph computes what it did before.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping

from graphq.ir import Array, Graph, Node, ops
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.choice.scales import equalizing_factors
from graphq.quant.placement import Site, channel_axis
from graphq.quant.weights import grouped, ungrouped

_Edit = Callable[[Node, Array], Node]

_ANY_AXIS = (ops.relu, ops.leaky_relu, ops.prelu)
_BY_CHANNEL = (ops.max_pool, ops.avg_pool, ops.adaptive_avg_pool, ops.resize)


def equalized(calibrator: Calibrator) -> Calibrator:
    """``calibrator`` as if it had watched the equalized graph; itself if there is nothing to do."""
    graph, statistics = calibrator.graph, list(calibrator.statistics)
    edits: dict[Node, list[tuple[_Edit, Array]]] = {}
    scaled: dict[Node, Array] = {}
    watched = {site.tensor for site in calibrator.placement.sites}
    for position, (site, seen) in enumerate(
        zip(calibrator.placement.sites, statistics, strict=True)
    ):
        if not _wants(site, graph) or seen.masked or not seen.count:
            continue
        assert site.axis is not None
        if (makers := _makers(site.tensor, site.axis, graph, watched)) is None:
            continue
        factors = equalizing_factors(site, seen, calibrator.has_few_examples)
        statistics[position] = seen.scaled(factors)
        for node, edit in [*makers.items(), *((layer, _divide_inputs) for layer in site.layers)]:
            edits.setdefault(node, []).append((edit, factors))
        scaled |= dict.fromkeys(makers, factors)
    if not edits:
        return calibrator

    def change(old: Node, new: Node) -> Node:
        for edit, factors in edits.get(old, ()):
            new = edit(new, factors)
        return new

    result = copy.copy(calibrator)  # without what it had derived from the graph
    result.graph, result.statistics = graph.rebuild(change), statistics
    extremes = zip(calibrator.portable_convs, calibrator.extremes, strict=True)
    result.extremes = [values * scaled.get(conv, 1) for conv, values in extremes]
    return result


def _wants(site: Site, graph: Graph) -> bool:
    config = site.config
    return (
        (config.activation_granularity, config.activation_observer) == ("tensor", "auto")
        and config.weight_granularity == "channel"
        and len(site.layers) == len(graph.users(site.tensor))
        and all(layer.inputs[1].is_const for layer in site.layers)
    )


def _makers(node: Node, axis: int, graph: Graph, watched: set[Node]) -> Mapping[Node, _Edit] | None:
    """The edits that scale ``node``'s channels and nothing else, if there are any."""
    if node in graph.outputs or not node.inputs:
        return None
    x, *parameters = node.inputs
    if not all(parameter.is_const for parameter in parameters):
        return None
    if node.op in ops.WEIGHT_OPS:
        return {node: _multiply_outputs} if channel_axis(node) == axis else None
    own_axis = {ops.batch_norm: 1, ops.layer_norm: node.rank - 1, ops.rms_norm: node.rank - 1}
    if own_axis.get(node.op) == axis:
        return {node: _multiply_parameters}

    def by_channel(new: Node, factors: Array) -> Node:
        return _multiply_parameters(new, factors.reshape(-1, *[1] * (node.rank - 1 - axis)))

    if node.op is ops.mul:
        return {node: by_channel}
    passes = node.op in (*_ANY_AXIS, ops.add) and x.shape == node.shape
    passes |= node.op in _BY_CHANNEL and axis == 1
    passes &= len(graph.users(x)) == 1 and x not in watched
    if not passes or (before := _makers(x, axis, graph, watched)) is None:
        return None
    return {**before, node: by_channel} if node.op is ops.add else before


def _multiply_parameters(node: Node, factors: Array) -> Node:
    return node.with_inputs(node.inputs[0], *(x.value * factors for x in node.inputs[1:]))


def _multiply_outputs(layer: Node, factors: Array) -> Node:
    weight = grouped(layer)
    weight = ungrouped(layer, weight * factors.reshape(len(weight), -1, 1, 1))
    return layer.with_inputs(layer.inputs[0], weight, layer.inputs[2].value * factors)


def _divide_inputs(layer: Node, factors: Array) -> Node:
    weight = grouped(layer)
    weight = ungrouped(layer, weight / factors.reshape(len(weight), 1, -1, 1))
    return layer.with_inputs(layer.inputs[0], weight, layer.inputs[2])
