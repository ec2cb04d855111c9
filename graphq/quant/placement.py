"""Which ops of a float graph run in integers, and which tensors are quantized for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphq.check.continuous import size_deciders
from graphq.ir import FLOAT, WEIGHT, Graph, Node, ops
from graphq.ir.size import product
from graphq.lowering.plan.filters import sum_limit
from graphq.lowering.plan.fusion import passed_between_kernels
from graphq.quant.config import QConfig
from graphq.quant.groups import why_not_nibbles
from graphq.quant.recurrence import recurrence_choice
from graphq.quant.selection import Choice

_SMALLEST_TABLE = 16

_CONVS = (ops.conv, ops.conv_transpose)
_EXACT_MOVES = (ops.max_pool, ops.reshape, ops.transpose, ops.slice_)
MOVES = (*_EXACT_MOVES, ops.concat, ops.pad)
_POOLS = (ops.avg_pool, ops.adaptive_avg_pool, ops.adaptive_max_pool, ops.mean, ops.resize)


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor that is quantized, with its channels along ``axis``, or with none.

    ``layers`` are the weight ops that take it. ``others`` read the quantized copy too, so that the
    float one is never stored; the graph's outputs do only where ``returned`` says so.
    """

    tensor: Node
    axis: int | None
    config: QConfig
    layers: tuple[Node, ...] = ()
    others: tuple[Node, ...] = ()
    returned: bool = False


@dataclass(frozen=True, eq=False)
class Placement:
    """``choices`` holds every weight op, recurrent op and embedding of ``graph``, in order."""

    graph: Graph
    choices: Mapping[Node, Choice]
    sites: tuple[Site, ...]

    def without(self, reasons: Mapping[Node, str]) -> Placement:
        """The same, with some more ops in float. No tensor is quantized that was not before."""
        choices = {node: reasons.get(node, choice) for node, choice in self.choices.items()}
        between = _between(self.graph, choices)
        sites = []
        for site in self.sites:
            layers = tuple(layer for layer in site.layers if layer not in reasons)
            shared = site.returned or site.tensor in between
            others = tuple(n for n in site.others if shared)
            if layers or others or site.returned:
                sites.append(
                    Site(site.tensor, site.axis, site.config, layers, others, site.returned)
                )
        return Placement(self.graph, choices, tuple(sites))


def place(graph: Graph, layers: Mapping[str, Choice], outputs: Collection[str] = ()) -> Placement:
    """``layers`` are the user's choices, and ``outputs`` the layers whose result is quantized."""
    varying = _reached([*graph.inputs, *(x for x in graph.nodes if x.op is ops.carried)], graph)
    tables = embedding_tables(graph)
    choices = {
        node: _choice(node, _within_reach(node, layers[node.layer], tables))
        for node in graph.nodes
        if node.op in (*ops.WEIGHT_OPS, ops.recurrent) or (_is_embedding(node) and node in varying)
    }
    for node in size_deciders(graph) & choices.keys():
        if _is_open(node, choices[node]):
            choices[node] = "it decides the size of the result, which a small error would change"
    between = _between(graph, choices)
    stored = _stored(graph) if between else set()
    sites: list[Site] = []
    for tensor in graph.nodes:
        if tensor.dtype != FLOAT or is_imported(tensor):
            continue
        users, own = graph.users(tensor), layers[tensor.layer]
        found = _layer_sites(tensor, users, choices)
        others = tuple(
            user
            for user in users
            if user not in choices and isinstance(layers[user.layer], QConfig)
        )
        marked = any(
            tensor in graph.outputs or any(user.layer != name for user in users)
            for name in (tensor.layer, *tensor.origin.fused)
            if name in outputs
        )
        if not marked:
            others = tuple(user for user in others if _is_map_op(user) and tensor in between)
        # A tensor that a float layer reads is stored in float anyway.
        whole = len(others) + sum(len(site.layers) for site in found) == len(users)
        worthwhile = marked or (others and whole and tensor in stored)
        if found and (marked or found[0].axis == 1):
            first = found[0]
            found[0] = Site(tensor, first.axis, first.config, first.layers, others, marked)
        elif not found and worthwhile and isinstance(own, QConfig) and tensor in varying:
            axis = 1 if tensor.rank > 2 and isinstance(tensor.shape[1], int) else None
            own = replace(own, weight_bits=None) if own.weight_bits == 4 else own
            found = [Site(tensor, axis, own, (), others, marked)]
        sites += found
    return Placement(graph, choices, tuple(sites))


def is_imported(tensor: Node) -> bool:
    """Whether ``tensor`` came with its own scales."""
    return tensor.op is ops.dequantize


def with_imports_in_place(graph: Graph) -> Graph:
    """``graph`` with each imported scale repeated after the ops that only move its values.

    That gives the weight op behind them a quantized operand, and changes no value. Before imported
    weights, a pool's result is rounded to its input's scale too, as the source's kernels would.
    """

    def repeat(_: Node, node: Node) -> Node:
        if node.op not in ops.WEIGHT_OPS:
            return node
        x = source = node.inputs[0]
        pools = _POOLS if is_imported(node.inputs[1]) else ()
        while source.op in (*_EXACT_MOVES, ops.relu, *pools) or _pads_in_range(source):
            source = source.inputs[0]
        if source is x or not is_imported(source) or any(p.rank for p in source.inputs[1:]):
            return node
        x = ops.dequantize(ops.quantize(x, *source.inputs[1:]), *source.inputs[1:])
        return node.with_inputs(x, *node.inputs[1:])

    return graph.rebuild(repeat)


def _pads_in_range(node: Node) -> bool:
    return node.op is ops.pad and (node.attrs["mode"] != "constant" or not node.attrs["value"])


def channel_axis(layer: Node) -> int:
    return layer.rank - 1 if layer.op is ops.linear else 1


def embedding_tables(graph: Graph) -> list[Node]:
    return [node.inputs[0] for node in graph.nodes if _is_embedding(node)]


def _within_reach(node: Node, wanted: Choice, tables: Collection[Node]) -> Choice:
    """A layer that cannot take 4 bits has the default width."""
    if isinstance(wanted, QConfig) and wanted.weight_bits == 4 and why_not_nibbles(node, tables):
        return replace(wanted, weight_bits=None)
    return wanted


def _is_open(node: Node, choice: Choice) -> bool:
    """Whether neither the user nor the model has given the layer's widths."""
    if isinstance(choice, str) or any(map(is_imported, node.inputs)):
        return False
    return choice.activation_bits is None and choice.weight_bits is None


def _is_embedding(node: Node) -> bool:
    if node.op is not ops.take or node.attrs["axis"] or not node.inputs[0].is_const:
        return False
    table = node.inputs[0].value
    return table.dtype == FLOAT and table.ndim == 2 and min(table.shape) >= _SMALLEST_TABLE


def _choice(node: Node, wanted: Choice) -> Choice:
    if node.op is ops.recurrent:
        return recurrence_choice(node, wanted)
    weight = node.inputs[0] if node.op is ops.take else node.inputs[1]
    if is_imported(weight) and is_imported(node.inputs[0]):
        return QConfig.portable()
    if isinstance(wanted, str) or is_imported(weight):
        return wanted
    if not weight.is_const:
        return "its weight is computed at run time"
    if not np.isfinite([weight.value.min(), weight.value.max()]).all():
        return "its weight holds NaN or infinity"
    deepest = _deepest_sum(wanted)
    if node.op is not ops.take and weight.value.size // node.inputs[2].shape[0] > deepest:  # type: ignore[operator]
        return f"it sums more than {deepest} products, which could overflow"
    return wanted


def _deepest_sum(config: QConfig) -> int:
    data, weight = config.activation_encoding, config.weight_encoding
    weight = WEIGHT if weight.bits < WEIGHT.bits else weight  # multiplied out
    largest = weight.largest if config.weight_symmetric else replace(weight, narrow=False).steps
    return sum_limit((data, weight)) // (data.steps * largest)


def _layer_sites(tensor: Node, users: Iterable[Node], choices: Mapping[Node, Choice]) -> list[Site]:
    """One site for each distinct way in which weight ops want ``tensor``."""
    wants = [
        ((channel_axis(user), config), user)
        for user in users
        if user.op in ops.WEIGHT_OPS
        and user.inputs[0] is tensor
        and isinstance(config := choices[user], QConfig)
    ]
    ways = [way for way, _ in wants]
    return [
        Site(tensor, *way, tuple(user for other, user in wants if other == way))
        for position, way in enumerate(ways)
        if way not in ways[:position]
    ]


def _is_map_op(node: Node) -> bool:
    """Whether ``node`` turns feature maps into a feature map, channels still on axis 1."""
    if node.dtype != FLOAT or node.rank < 3 or not isinstance(node.shape[1], int):
        return False
    if node.op in (ops.reshape, ops.transpose):
        return (
            min(node.rank, node.inputs[0].rank) > 3 and node.shape[-1] == node.inputs[0].shape[-1]
        )
    return node.op.elementwise or node.op in (*MOVES, *_POOLS, ops.batch_norm)


def _reached(starts: Iterable[Node], graph: Graph) -> set[Node]:
    reached = set(starts)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def _between(graph: Graph, choices: Mapping[Node, Choice]) -> set[Node]:
    """The feature maps on the way from one int8 convolution to another."""
    convs = {n for n, choice in choices.items() if n.op in _CONVS and isinstance(choice, QConfig)}
    after, before = set(convs), {conv.inputs[0] for conv in convs}
    for node in graph.nodes:
        if _is_map_op(node) and not after.isdisjoint(node.inputs):
            after.add(node)
    for node in reversed(graph.nodes):
        if node in before and _is_map_op(node):
            before.update(node.inputs)
    # A squeeze-excite gate is a few values, which cost nothing to keep in float.
    return {node for node in after & before if product(node.shape[2:]) != 1}


def _stored(graph: Graph) -> set[Node]:
    """The tensors that would take less memory traffic as levels.

    One that is only moved is left to be quantized where it lands. There the lowering takes the
    quantize back up past the moves, whose results therefore always count.
    """
    moved = {node for node in graph.nodes if node.op in MOVES}
    stored = (passed_between_kernels(graph) | moved) - set(graph.outputs)
    return {x for x in stored if len(users := graph.users(x)) != 1 or users[0] not in moved}
