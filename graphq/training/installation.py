"""Giving a model a fake quantizer for each tensor and weight that will be deployed in integers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import networkx as nx
import numpy as np

from graphq.ir import Array, Node, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.encoding import Sharing
from graphq.quant.calibration.sites import channel_count
from graphq.quant.choice.sharings import sharings
from graphq.quant.insertion import is_folded
from graphq.quant.placement import Site
from graphq.quant.selection import lineage
from graphq.quant.weights import is_depthwise
from graphq.quant.widths import stored_bits
from graphq.training.backend import Backend, Layer
from graphq.training.deployment import Deployed, int8_nodes, tensor_names
from graphq.training.quantizers import ActivationQuantizer, State, WeightQuantizer
from graphq.training.simulation import (
    Edge,
    Product,
    ProductName,
    Recording,
    Simulation,
    Summary,
    Tap,
)


def perturb_vectors(backend: Backend, model: Layer) -> None:
    """Make a fresh ``model`` like a trained one, in which no norm or layer scale is the identity.

    Otherwise its graph, and so the entries of its checkpoints, would depend on its values.
    """
    rng = np.random.default_rng(0)
    for tensor in model.state_dict().values():
        if backend.is_float(tensor) and sum(size != 1 for size in tensor.shape) <= 1:
            values = backend.numpy(tensor)
            values = values + rng.uniform(0.05, 0.15, values.shape)
            backend.assign(tensor, backend.tensor(values))


@dataclass(frozen=True)
class Installer:
    """The outcome depends on the model's structure alone, so checkpoints fit a fresh copy."""

    simulation: Simulation
    deployed: Deployed
    recording: Recording
    learned: bool

    def install(self, arrays: Sequence[Array] | None) -> None:
        """The recording is of a run on ``arrays``. Without them no tensor is shared."""
        simulation, placement = self.simulation, self.deployed.placement
        groups = list(self._groups())
        taps = {} if arrays is None else self._taps(groups, arrays)
        names = tensor_names(placement.graph)
        for sites in groups:
            if tap := taps.get(sites[0]):
                edge, axis = tap
                quantizer = self._activation(sites, *edge, shared=True)
                simulation.taps[edge] = Tap(quantizer, axis)
                simulation.tapped[names[sites[0].tensor]] = quantizer
            elif sites[0].layers:
                path = self._products(sites[0])[0][0]
                quantizer = self._activation(sites, path, "input", shared=False)
            for site in sites:
                for layer in site.layers:
                    self._add_products(layer, site, quantizer, shared=bool(tap))
        for node, config in int8_nodes(placement).items():
            table = simulation.layers.get(node.layer)
            if node.op is ops.take and simulation.backend.is_table(table):
                simulation.tables[node.layer] = config.weight_encoding

    def _products(self, site: Site) -> list[ProductName]:
        return [name for layer in site.layers for name in self.deployed.products[layer]]

    def _groups(self) -> Iterator[list[Site]]:
        """The sites with one quantizer: a layer has the same scales in all its calls."""
        sites = self.deployed.placement.sites
        links: nx.Graph[Site | ProductName] = nx.Graph()
        links.add_nodes_from(sites)
        links.add_edges_from((site, name) for site in sites for name in self._products(site))
        for members in nx.connected_components(links):
            yield [site for site in sites if site in members]

    def _taps(
        self, groups: Sequence[list[Site]], arrays: Sequence[Array]
    ) -> Mapping[Site, tuple[Edge, int]]:
        """For the tensors that are stored only as levels, where they first pass a layer's edge.

        A feature map has no path, and code between layers may change it, so a run must confirm it.
        """
        graph = self.deployed.placement.graph
        copies = Counter(site.tensor for site in self.deployed.placement.sites)
        needed = stored_bits(self.deployed.placement)

        def is_only_copy(site: Site) -> bool:
            everyone = len(site.layers) + len(site.others) == len(graph.users(site.tensor))
            inner = bool(site.others) and everyone and site.tensor not in graph.outputs
            is_enough = site.config.activation_encoding.bits >= needed[site]
            return copies[site.tensor] == 1 and is_enough and (site.returned or inner)

        sites = [site for site, *more in groups if not more and is_only_copy(site)]
        given = dict(zip(graph.inputs, arrays, strict=True))
        values = reference.values_of([s.tensor for s in sites], given, bind_inputs(graph, arrays))
        edges = [each for each in self.recording.tensors if self.recording.calls[each[0][0]] == 1]
        taps = {}
        for site, value in zip(sites, values, strict=True):
            wanted = Summary.of(value, -1 if site.axis is None else site.axis)
            near = {*_edges([site.tensor], "output"), *_edges(graph.users(site.tensor), "input")}
            same = (
                (edge, axis) for edge, axis, seen in edges if edge in near and wanted.matches(seen)
            )
            if found := next(same, None):
                taps[site] = found
                edges = [each for each in edges if each[0] != found[0]]
        return taps

    def _activation(
        self, sites: Sequence[Site], path: str, role: str, shared: bool
    ) -> ActivationQuantizer:
        site, config = sites[0], sites[0].config
        layers = [layer for each in sites for layer in each.layers]
        split = any(
            self._split(name) == "inputs" for each in sites for name in self._products(each)
        )
        sharing: Sharing = "tensor" if split else _sharing(sites, shared)
        channels = 1 if sharing == "tensor" else channel_count(site)
        state, model = self._state(path, role), self.simulation.model
        state.add("range", (3, channels), model)
        state.add("batches", (1,), model)
        if self.learned and sharing != "row" and not split:
            state.add("log_scale", (2 * channels,), model, learned=True)  # for each end
        # Dense weights take on their input's unevenness, so there it is evened out by half.
        exponent = 0.75 if all(map(is_depthwise, layers)) else 0.5
        encoding = replace(config.activation_encoding, sharing=sharing)
        quantizer = ActivationQuantizer(state, encoding, config.activation_symmetric, exponent)
        if config.activation_observer == "minmax":
            quantizer.follows = "widest"
        elif len(sites) > 1 or encoding.is_wide:  # an average would clip the widest call or batch
            quantizer.follows = "peak"
        return quantizer

    def _add_products(
        self, layer: Node, site: Site, activation: ActivationQuantizer, shared: bool
    ) -> None:
        simulation, config = self.simulation, site.config
        source = activation if is_folded(layer, activation.encoding) else None
        # A scale for each output channel takes up a batch norm's exactly, so no level changes.
        whole = config.weight_granularity == "tensor"
        fused = (simulation.layers.get(path) for path in layer.origin.fused if whole)
        norm = next(filter(simulation.backend.is_norm, fused), None)
        for name in self.deployed.products[layer]:
            if name in simulation.products:
                continue
            state = self._state(name[0], "weight")
            if self.learned and self._split(name) is None:
                calls = self.recording.products[name[0]]
                outputs = next(math.prod(c.shape[:2]) for c in calls if c.product == name)
                shape = (1,) if whole else (outputs,)
                state.add("log_scale", shape, simulation.model, learned=True)
            weight = WeightQuantizer(state, config, source, norm)
            simulation.products[name] = Product(activation, weight, shared)

    def _split(self, name: ProductName) -> str | None:
        shard = self.simulation.backend.shard(self.simulation.layers[name[0]])
        return None if shard is None else shard.split

    def _state(self, path: str, role: str) -> State:
        """Under a name that the layer does not use yet."""
        backend, layer = self.simulation.backend, self.simulation.layers[path]
        states = (State(backend, layer, f"qat_{role}{number or ''}") for number in count())
        return next(s for s in states if s["range"] is None and s["log_scale"] is None)


def _edges(nodes: Sequence[Node], role: str) -> set[Edge]:
    """The inputs or outputs of all the layers that hold one of ``nodes``."""
    names = (name for node in nodes for name in (node.layer, *node.origin.fused))
    return {(path, role) for name in names for path in lineage(name)}


def _sharing(sites: Sequence[Site], shared: bool) -> Sharing:
    """Where ``quantize`` would look at the values, a sequence's tokens get a scale each."""
    if not shared:
        sites = [replace(site, others=(), returned=False) for site in sites]
    allowed = [sharings(replace(site, config=sites[0].config)) for site in sites]
    if not all("row" in each for each in allowed):
        return "tensor" if "tensor" in allowed[0] else "channel"
    tokens = any(site.tensor.rank > 2 for site in sites)
    return "row" if tokens or ("row",) in allowed else "channel"
