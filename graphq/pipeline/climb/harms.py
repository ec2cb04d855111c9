"""The noise that each quantized operand, alone, leaves in a graph's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from graphq.check.continuous import continuous_outputs
from graphq.check.fidelity import powers
from graphq.check.original import Seeding
from graphq.ir import BOOL, Array, Graph, Node, TensorType, ops, rewired
from graphq.lowering import Program
from graphq.pipeline.assessment import output_masks
from graphq.quant.choice.schemes import Quantized, Scheme, Static
from graphq.quant.conversion import Conversion
from graphq.quant.placement import Site
from graphq.quant.rungs import Step, climbed

Operand: TypeAlias = tuple[Site | Node, bool]
"""A site, or a layer for its weight; and whether the site has climbed to 16 bits.

A recurrent op stands for its weight and its state together, and may have climbed like a site.
"""

_WORTH_A_LOOK = 0.03  # of all the harm


def harms(
    conversion: Conversion,
    sites: Sequence[Site],
    tables: Sequence[Node],
    examples: Sequence[Sequence[Array]],
    seeded: Seeding,
) -> dict[Operand, float]:
    """In proportion to the noise's share of each output's power, summed over the outputs.

    The most harmful sites are tried at 16 bits too. What they clip may be clipped there as well,
    and the weights that read them often do less harm, with evener scales folded in.
    """
    probe = _Probe(conversion, sites, tables, is_wide=False)
    found = [probe.harms(example, seeded) for example in examples]
    del probe
    # A hard example counts for more than an easy one, but does not decide alone.
    weights = [(sum(each.values()) or 1) ** -0.5 for each in found]

    def pooled(found: Sequence[Mapping[Site | Node, float]], is_wide: bool) -> dict[Operand, float]:
        return {(x, is_wide): float(np.dot(weights, [one[x] for one in found])) for x in found[0]}

    total = pooled(found, False)
    least = _WORTH_A_LOOK * sum(total.values())
    worst = [site for site in sites if total[site, False] > least]
    loops = [x for x in tables if x.op is ops.recurrent and total[x, False] > least]
    if worst or loops:
        wide = _Probe(conversion, worst, loops, is_wide=True)
        total |= pooled([wide.harms(example, seeded) for example in examples], True)
    return total


class _Probe:
    """The float graph with a switch for each operand's rounding, so that it compiles once."""

    def __init__(
        self, conversion: Conversion, sites: Sequence[Site], tables: Sequence[Node], is_wide: bool
    ) -> None:
        self._sites, self._tables = sites, tables
        operands: list[Site | Node] = [*sites, *tables, *(x for s in sites for x in s.layers)]
        self._switches = {
            operand: ops.input_(name=f"switch_{position}", type=TensorType(BOOL, ()))
            for position, operand in enumerate(operands)
        }
        source = conversion.placement.graph
        self._graph = source.with_outputs(continuous_outputs(source))
        inputs = (*source.inputs, *self._switches.values())
        self._program = Program(Graph(inputs, self._switched(conversion, is_wide), source.guards))

    def harms(self, arrays: Sequence[Array], seeded: Seeding) -> dict[Site | Node, float]:
        masks = output_masks(self._graph, arrays)

        def run(*rounded: Site | Node) -> list[Array]:
            with seeded():  # or other random numbers would pass for harm
                return self._program([*arrays, *(np.asarray(x in rounded) for x in self._switches)])

        def noise(before: Sequence[Array], after: Sequence[Array]) -> float:
            outputs = zip(before, after, masks, strict=True)
            found = (powers(a[mask], b[mask]) for a, b, mask in outputs if a.shape == b.shape)
            return sum(each.noise / each.signal for each in found if each.signal)

        exact = run()
        found: dict[Site | Node, float] = {x: noise(exact, run(x)) for x in self._tables}
        for site in self._sites:
            found[site] = noise(exact, with_input := run(site))
            # An integer layer rounds both operands. Its weight's harm is what that adds.
            for layer in site.layers:
                found[layer] = noise(with_input, run(site, layer))
        return found

    def _switched(self, conversion: Conversion, is_wide: bool) -> tuple[Node, ...]:
        steps = {Step("input", site.layers, site): "" for site in self._sites if is_wide}
        steps |= {Step("input", (layer,)): "" for layer in self._tables if is_wide}
        operands = conversion.operands(climbed(conversion.placement, steps))
        done: dict[Node, Node] = {}
        copies: dict[tuple[Node, Node], Node] = {}  # by tensor and reader
        levels: dict[Node, Quantized] = {}
        for node in self._graph.nodes:
            new = rewired(node, {x: copies.get((x, node), done[x]) for x in node.inputs})
            if node in self._switches:
                if node.op not in ops.WEIGHT_OPS:
                    rounded = operands.tables[node].apply(new)
                else:
                    rounded = operands.layers[node].apply(new, levels[node])
                new = ops.where(self._switches[node], rounded, new)
            done[node] = new
            for site in (site for site in self._sites if site.tensor is node):
                scheme = operands.scheme(site)
                quantized = scheme.apply(new, site.axis)
                levels |= dict.fromkeys(site.layers, quantized)
                copy = ops.where(self._switches[site], _values(scheme, quantized, site), new)
                copies |= {(node, reader): copy for reader in (*site.layers, *site.others)}
        return tuple(done[node] for node in self._graph.outputs)


def _values(scheme: Scheme, x: Quantized, site: Site) -> Node:
    """What the levels stand for."""
    if isinstance(scheme, Static):
        return x.whole
    assert site.axis is not None
    step = scheme.step.reshape(-1, *[1] * (site.tensor.rank - 1 - site.axis))
    return x.unscaled * step + scheme.centre
