"""The noise that each quantized operand, alone, leaves in a graph's outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from graphq.check.continuous import continuous_outputs
from graphq.check.fidelity import powers
from graphq.ir import BOOL, Array, Graph, Node, TensorType, ops, rewired
from graphq.lowering import Program
from graphq.pipeline.assessment import output_masks
from graphq.quant.choice.schemes import Quantized, Scheme, Static
from graphq.quant.conversion import Conversion
from graphq.quant.placement import Site

Operand: TypeAlias = tuple[Site | Node, Literal[8, 16]]
"""A site, or a layer for its weight, at a width."""

_WORTH_A_LOOK = 0.01  # of all the harm


def harms(
    conversion: Conversion,
    sites: Sequence[Site],
    layers: Sequence[Node],
    examples: Sequence[Sequence[Array]],
) -> dict[Operand, float]:
    """As shares of the signal's power, summed over the outputs. One that is missing is nothing.

    A harmful site is tried at 16 bits too, since what it clips may be clipped there as well.
    """
    probe = _Probe(conversion, sites, layers)
    site_of = {layer: site for site in sites for layer in site.layers}
    total: dict[Operand, float] = {}
    for arrays in examples:
        found = probe.harms(arrays, site_of)
        # A hard example counts for more than an easy one, but does not decide alone.
        weight = (sum(found.values()) or 1) ** -0.5
        for operand, harm in found.items():
            total[operand] = total.get(operand, 0) + weight * harm
    return total


class _Probe:
    """The float graph with a switch for each operand's rounding, so that it compiles once."""

    def __init__(
        self, conversion: Conversion, sites: Sequence[Site], layers: Sequence[Node]
    ) -> None:
        self._sites, self._layers = sites, layers
        operands: list[Operand] = [(x, 8) for x in layers]
        operands += [*((x, 8) for x in sites), *((x, 16) for x in sites)]
        self._switches = {
            operand: ops.input_(name=f"switch_{position}", type=TensorType(BOOL, ()))
            for position, operand in enumerate(operands)
        }
        source = conversion.placement.graph
        self._graph = source.with_outputs(continuous_outputs(source))
        inputs = (*source.inputs, *self._switches.values())
        self._program = Program(Graph(inputs, self._switched(conversion), source.guards))

    def harms(self, arrays: Sequence[Array], site_of: dict[Node, Site]) -> dict[Operand, float]:
        masks = output_masks(self._graph, arrays)

        def run(*rounded: Operand) -> list[Array]:
            return self._program([*arrays, *(np.asarray(x in rounded) for x in self._switches)])

        def noise(before: Sequence[Array], after: Sequence[Array]) -> float:
            outputs = zip(before, after, masks, strict=True)
            found = (powers(a[mask], b[mask]) for a, b, mask in outputs if a.shape == b.shape)
            return sum(each.noise / each.signal for each in found if each.signal)

        exact = run()
        found: dict[Operand, float] = {}
        for site in self._sites:
            found[site, 8] = noise(exact, with_input := run((site, 8)))
            # An integer layer rounds both operands. Its weight's harm is what that adds.
            for layer in site.layers:
                found[layer, 8] = noise(with_input, run((site, 8), (layer, 8)))
        for layer in self._layers:
            if layer not in site_of:
                found[layer, 8] = noise(exact, run((layer, 8)))
        least = _WORTH_A_LOOK * math.fsum(found.values())
        for site in self._sites:
            if found[site, 8] > least:
                found[site, 16] = noise(exact, run((site, 16)))
        return found

    def _switched(self, conversion: Conversion) -> tuple[Node, ...]:
        operands, switches = conversion.operands(conversion.placement), self._switches
        done: dict[Node, Node] = {}
        copies: dict[tuple[Node, Node], Node] = {}  # by tensor and reader
        levels: dict[Node, Quantized] = {}
        for node in self._graph.nodes:
            new = rewired(node, {x: copies.get((x, node), done[x]) for x in node.inputs})
            if (switch := switches.get((node, 8))) is not None:
                if node.op is ops.take:
                    rounded = operands.tables[node].apply(new)
                else:
                    rounded = operands.layers[node].apply(new, levels[node])
                new = ops.where(switch, rounded, new)
            done[node] = new
            for site in (site for site in self._sites if site.tensor is node):
                narrow = conversion.scheme(site)
                wide = conversion.scheme(site, replace(site.config, activation_bits=16))
                quantized = narrow.apply(new, site.axis)
                levels |= dict.fromkeys(site.layers, quantized)
                copy = ops.where(switches[site, 16], _values(wide, wide.apply(new, site.axis)), new)
                copy = ops.where(switches[site, 8], _values(narrow, quantized), copy)
                copies |= {(node, reader): copy for reader in (*site.layers, *site.others)}
        return tuple(done[node] for node in self._graph.outputs)


def _values(scheme: Scheme, x: Quantized) -> Node:
    """What the levels stand for."""
    return x.whole if isinstance(scheme, Static) else x.unscaled * scheme.step + scheme.centre
