"""What may share a scale in a tensor, by the settings and the graph alone."""

from __future__ import annotations

from graphq.ir import Node, ops
from graphq.ir.encoding import Sharing
from graphq.quant.placement import Site, is_imported

NORMS = (ops.layer_norm, ops.rms_norm)
_MOST_TAPS, _FEWEST_IN_ROW = 3, 32


def sharings(site: Site) -> tuple[Sharing, ...]:
    """Of two, the values choose."""
    wanted = site.config.activation_granularity
    # Channel scales are folded into the weights, which imported weights do not allow.
    fixed = any(is_imported(layer.inputs[1]) for layer in site.layers)
    if wanted == "tensor" or site.axis is None or fixed:
        return ("tensor",)
    linear = bool(site.layers) and all(layer.op is ops.linear for layer in site.layers)
    # Whoever picks an observer wants the ranges that it gives.
    observed = wanted == "auto" and site.config.activation_observer != "auto"
    if wanted == "channel" or observed or not linear or site.others or site.returned:
        return ("channel",)
    # After a norm, a row's scale comes for free. Elsewhere it costs a pass over the tensor.
    return ("row",) if wanted == "row" or site.tensor.op in NORMS else ("channel", "row")


def has_rows(site: Site) -> bool:
    """Whether a feature map's positions may each take a scale at run time, as rows do.

    Each tap of the readers' windows is then a product of its own, so the windows must be small.
    """

    def suits(layer: Node) -> bool:
        if layer.op is not ops.conv or layer.attrs["groups"] > 1:
            return False
        shape: tuple[int, ...] = layer.inputs[1].value.shape
        _, channels, *window = shape
        if channels < _FEWEST_IN_ROW:
            return False
        if len(window) == 1:
            return window[0] <= _MOST_TAPS
        return {*window, *layer.attrs["stride"]} == {1} and layer.shape[2:] == sides

    sides = site.tensor.shape[2:]
    is_open = is_open_map(site) and bool(site.layers) and not site.others
    return is_open and all(map(suits, site.layers))


def is_open_map(site: Site) -> bool:
    """Whether ``site`` is a feature map whose scales are left wholly to graphq."""
    config = site.config
    is_open = config.activation_granularity == config.activation_observer == "auto"
    is_map = site.axis == 1 and all(layer.op is not ops.linear for layer in site.layers)
    return is_open and is_map and sharings(site) == ("channel",) and not site.returned
