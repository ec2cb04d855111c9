"""How wide a stored tensor must be for the layers that come after it."""

from __future__ import annotations

from graphq.ir import Node, ops
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, Site


def stored_bits(placement: Placement) -> dict[Site, int]:
    """The bits that each site's ``others`` need: those of the widest layer that they lead to.

    A layer gains nothing from 16 bits if an add or a pool before it has read only 8.
    """
    graph = placement.graph
    needed: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        choice = placement.choices.get(node)
        if node.op not in ops.WEIGHT_OPS:
            needed[node] = max((needed[user] for user in graph.users(node)), default=0)
        else:
            needed[node] = choice.activation_encoding.bits if isinstance(choice, QConfig) else 0
    return {
        site: max((needed[reader] for reader in site.others), default=0) for site in placement.sites
    }
