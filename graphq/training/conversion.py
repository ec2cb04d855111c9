"""From a trained simulation to the Q/DQ graph that computes the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from graphq.ir import Graph, Node, ops
from graphq.notes import LayerNote
from graphq.quant.choice.schemes import Scheme
from graphq.quant.config import QConfig
from graphq.quant.insertion import Int8Layer, Operands, SiteKey, insert
from graphq.quant.placement import Placement, Site
from graphq.quant.tables import int8_table
from graphq.quant.weights import grouped, rounded
from graphq.training.deployment import UNSIMULATED, Deployed, int8_nodes, tensor_names
from graphq.training.installation import is_folded
from graphq.training.quantizers import ActivationQuantizer
from graphq.training.simulation import Simulation


def converted(simulation: Simulation, deployed: Deployed) -> tuple[Graph, tuple[LayerNote, ...]]:
    """``deployed`` holds the weights as training rounded them."""
    placement = deployed.placement.without(dict(_left_in_float(simulation, deployed)))
    sites = dict(_sites(simulation, deployed, placement))
    schemes: dict[SiteKey, Scheme] = {}
    layers: dict[Node, Int8Layer] = {}
    for site, quantizer in sites.items():
        scheme = quantizer.scheme()
        schemes |= {(site.tensor, layer): scheme for layer in site.layers or [None]}
        for layer in site.layers:
            layers[layer] = _int8_layer(layer, site.config, scheme, is_folded(layer, quantizer))
    tables = {
        node: int8_table(node, replace(config, weight_observer="minmax"), exact_rows=False)
        for node, config in int8_nodes(placement).items()
        if node.op is ops.take
    }
    graph, _ = insert(replace(placement, sites=tuple(sites)), Operands(schemes, layers, tables))

    def note(node: Node) -> LayerNote:
        if isinstance(reason := placement.choices[node], str):
            return LayerNote(node.layer, reason)
        scales = "per table row" if node in tables else schemes[node.inputs[0], node].name
        merged = tuple(
            path for path, _ in deployed.products.get(node, ()) if path in node.origin.fused
        )
        return LayerNote(node.layer, "it was trained with its scales", scales, merged=merged)

    return graph, tuple(map(note, placement.choices))


def _left_in_float(simulation: Simulation, deployed: Deployed) -> Iterator[tuple[Node, str]]:
    for node in int8_nodes(deployed.placement):
        if node.op is ops.take:
            if node.layer not in simulation.tables:
                yield node, UNSIMULATED
        elif (product := simulation.products.get(deployed.products[node][0])) is None:
            yield node, UNSIMULATED
        elif not product.activation.batches:
            yield node, "no training data reached it"


def _sites(
    simulation: Simulation, deployed: Deployed, placement: Placement
) -> Iterator[tuple[Site, ActivationQuantizer]]:
    """A tensor's other readers take its 8-bit copy just where they did in training."""
    graph = placement.graph
    tapped = {
        tensor: quantizer
        for tensor, name in tensor_names(graph).items()
        if (quantizer := simulation.tapped.get(name)) and quantizer.batches
    }

    def shared(site: Site) -> Site:
        others = tuple(user for user in graph.users(site.tensor) if user not in site.layers)
        return replace(site, others=others, returned=site.tensor in graph.outputs)

    for site in placement.sites:
        if site.layers:
            product = simulation.products[deployed.products[site.layers[0]][0]]
            alone = replace(site, others=(), returned=False)
            yield shared(site) if product.shared else alone, product.activation
    read = {product.activation for product in simulation.products.values()}
    for tensor, quantizer in tapped.items():
        if quantizer not in read:
            axis = None if quantizer.encoding.sharing == "tensor" else 1
            yield shared(Site(tensor, axis, QConfig())), quantizer


def _int8_layer(layer: Node, config: QConfig, scheme: Scheme, folded: bool) -> Int8Layer:
    """The weight is on its grid already, so rounding it again only finds that grid."""
    weight = grouped(layer)
    steps = scheme.step.reshape(len(weight), 1, -1, 1) if folded else np.float32(1)
    result = rounded(weight * steps, replace(config, weight_observer="minmax"))
    centred = weight[0, :, :, 0] @ scheme.centre if scheme.centre.ndim else None
    return Int8Layer(result.node(layer), centred, folded)
