"""16 bits for examples that barely vary about an offset, where a norm then magnifies them.

A dark frame is such a one, once it has been normalized. It may be too rare to steer the climb, and
a scale of its own would still have to span the offset.
"""

from __future__ import annotations

from graphq.ir import ancestors, ops
from graphq.quant.choice.example_scales import differ_widely
from graphq.quant.choice.schemes import Static
from graphq.quant.conversion import Conversion
from graphq.quant.guard.sites import first_sites
from graphq.quant.placement import Site, is_imported
from graphq.quant.rungs import Step, Steps

_FEWEST_POSITIONS = 128


def contrast_steps(conversion: Conversion) -> Steps:
    graph, sites = conversion.placement.graph, conversion.placement.sites

    def is_uneven(site: Site) -> bool:
        seen = conversion.seen(site)
        return seen.positions >= _FEWEST_POSITIONS and differ_widely(seen.contrasts)

    if not any(map(is_uneven, first_sites(graph, sites))):
        return {}
    magnified = set(ancestors([node for node in graph.nodes if node.op is ops.group_norm]))
    return {
        Step("input", site.layers, site): "for the examples of low contrast"
        for site in sites
        if site.tensor in magnified and is_uneven(site) and _is_free(site)
        if isinstance(conversion.scheme(site), Static)
    }


def _is_free(site: Site) -> bool:
    config = site.config
    is_open = (config.activation_bits, config.activation_observer) == (None, "auto")
    is_given = site.returned or any(is_imported(layer.inputs[1]) for layer in site.layers)
    return is_open and config.activation_granularity == "auto" and not is_given
