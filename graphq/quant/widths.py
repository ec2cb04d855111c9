"""How wide a tensor must be for the layers that come after it.

A layer gains nothing from 16 bits if an add or a pool before it has read only 8.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphq.ir import Graph, Node, ops
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, Site


def bits_read(graph: Graph, layers: Mapping[Node, int]) -> dict[Node, int]:
    """What each op needs of its operands: the most bits of the ``layers`` that it feeds."""
    needed: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        if node.op in ops.WEIGHT_OPS:
            needed[node] = layers.get(node, 0)
        else:
            needed[node] = max((needed[user] for user in graph.users(node)), default=0)
    return needed


def stored_bits(placement: Placement) -> dict[Site, int]:
    """The bits that each site's ``others`` need."""
    layers = {
        node: choice.activation_encoding.bits
        for node, choice in placement.choices.items()
        if isinstance(choice, QConfig)
    }
    needed = bits_read(placement.graph, layers)
    return {
        site: max((needed[reader] for reader in site.others), default=0) for site in placement.sites
    }
