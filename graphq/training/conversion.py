"""From a trained simulation to the Q/DQ graph that computes the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphq.guard.ranges import RangeGuard
from graphq.ir import Graph, Node, ops
from graphq.notes import LayerNote
from graphq.quant.choice.schemes import Scheme
from graphq.quant.config import QConfig
from graphq.quant.conversion import Converted
from graphq.quant.guard.assembly import trained_guard
from graphq.quant.insertion import Int8Layer, Operands, SiteKey, insert, int8_layer
from graphq.quant.placement import Placement, Site
from graphq.quant.tables import int8_table
from graphq.training.deployment import UNSIMULATED, Deployed, int8_nodes, tensor_names
from graphq.training.quantizers import ActivationQuantizer
from graphq.training.simulation import Simulation


def converted(
    simulation: Simulation, deployed: Deployed
) -> tuple[Graph, tuple[LayerNote, ...], RangeGuard | None]:
    """``deployed`` holds the weights as training rounded them."""
    placement = deployed.placement.without(dict(_left_in_float(simulation, deployed)))
    sites = dict(_sites(simulation, deployed, placement))
    schemes: dict[SiteKey, Scheme] = {}
    layers: dict[Node, Int8Layer] = {}
    for site, quantizer in sites.items():
        scheme = quantizer.scheme()
        schemes |= {(site.tensor, layer): scheme for layer in site.layers or [None]}
        layers |= {x: int8_layer(x, _on_grid(site.config), scheme) for x in site.layers}
    tables = {
        node: int8_table(node, _on_grid(config), exact_rows=False)
        for node, config in int8_nodes(placement).items()
        if node.op is ops.take
    }
    trained, operands = replace(placement, sites=tuple(sites)), Operands(schemes, layers, tables)
    graph, images = insert(trained, operands)
    guard = trained_guard(Converted(graph, images, trained, operands, {}))

    def note(node: Node) -> LayerNote:
        if isinstance(choice := placement.choices[node], str):
            return LayerNote(node.layer, choice)
        unit = "table row" if node in tables else schemes[node.inputs[0], node].encoding.sharing
        merged = tuple(
            path for path, _ in deployed.products.get(node, ()) if path in node.origin.fused
        )
        why = "it was trained with its scales"
        if 16 in (choice.activation_bits, choice.weight_bits):
            why += ", at the widths that qconfig sets"
        return LayerNote(node.layer, why, f"per {unit}", merged=merged)

    return graph, tuple(map(note, placement.choices)), guard


def _on_grid(config: QConfig) -> QConfig:
    """A weight is on its grid already, so rounding it by its extremes only finds that grid."""
    return replace(config, weight_observer="minmax")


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
    """A tensor's other readers take its rounded copy just where they did in training."""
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
