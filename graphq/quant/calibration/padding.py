"""Finding the padding among a tensor's rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from graphq.check.inputs import MASK
from graphq.ir import Array, Graph, Node, Shape, ops, reference
from graphq.quant.placement import MOVES, Site


def visibilities(graph: Graph) -> dict[Shape, Node]:
    """By (batch, length): the highest that any mask is at each position, over all queries.

    Where that is still a mask's huge negative value, nothing attends to the position.
    """
    masks: dict[Shape, dict[Node | None, None]] = {}
    for node in graph.nodes:
        if node.op is ops.attention and node.rank == 4:
            positions = node.shape[0], node.inputs[1].shape[2]
            mask = node.inputs[3] if len(node.inputs) > 3 else None
            usable = mask and mask.rank == 4 and (mask.shape[0], mask.shape[3]) == positions
            masks.setdefault(positions, {})[mask if usable else None] = None
    return {
        positions: functools.reduce(
            ops.maximum, [ops.reduce_max(mask, axes=(1, 2)) for mask in found if mask]
        )
        for positions, found in masks.items()
        if None not in found
    }


def real_positions(
    graph: Graph, visible: Mapping[Shape, Node], arrays: Sequence[Array]
) -> dict[Shape, Array]:
    """By (batch, length): which positions of ``arrays`` are no padding, given ``visibilities``."""
    if not visible:
        return {}
    highest = reference.run(graph.with_outputs(visible.values()), arrays)
    return {size: values[:, 0, 0] > MASK for size, values in zip(visible, highest, strict=True)}


def has_zero_rows(site: Site) -> bool:
    """Whether linear layers read zero padding here, at some size of the input.

    Such rows must give exactly the bias: a norm after the layer would magnify any error in a zero.
    """
    waiting = [site.tensor] if any(layer.op is ops.linear for layer in site.layers) else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if node.op is ops.pad and node.attrs["mode"] == "constant" and not node.attrs["value"]:
            return True
        if node.op in (*MOVES, ops.take):
            waiting += set(node.inputs) - seen
            seen.update(node.inputs)
    return False
