"""The graph that a model under training is deployed as, tied to the weight ops that training sees.

Installation and conversion both start here, so both see the placement that ``quantize`` would give.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graphq.ir import Array, Graph, Node, ops
from graphq.patterns import constants, weights
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, place
from graphq.quant.selection import Choice, lineage
from graphq.quant.weights import grouped, ungrouped
from graphq.rewrite import RuleSet, rewrite
from graphq.training.simulation import ProductCall, ProductName, Recording, Simulation, TensorName

UNSIMULATED = "training cannot put fake quantization on it"

_COMPUTE_WEIGHTS = RuleSet(constants.RULES, weights.matmul_as_linear)
# These change what a weight op reads, which training has already given a scale. The ops that they
# would remove join the kernel before them instead.
_MOVE_INPUTS = (
    weights.fold_input_scale,
    weights.fold_input_shift,
    weights.fold_input_batch_norm,
    weights.fold_scale_past_shift,
)


@dataclass(frozen=True)
class Deployed:
    """``products`` holds, for each int8 weight op, the ops in training that it stands for."""

    placement: Placement
    products: Mapping[Node, tuple[ProductName, ...]]
    counts: Mapping[str, int]


def with_trained_weights(
    graph: Graph, prefix: str, simulation: Simulation, recording: Recording
) -> Graph:
    """``graph``, traced from the layer at ``prefix``, with its weights as training rounds them.

    A rounded weight is no longer the user's parameter, so it takes the ``_path`` of its product.
    """
    graph = rewrite(graph, _COMPUTE_WEIGHTS).graph
    layers = (x for x in graph.nodes if x.op in ops.WEIGHT_OPS and x.inputs[1].is_const)
    calls = {layer: _calls_of(layer, prefix, simulation, recording) for layer in layers}
    claims = Counter(calls.values())

    def rounded(old: Node, new: Node) -> Node:
        # With more ops than calls, one of them uses the weight in a way that training cannot see.
        if not (found := calls.get(old)) or claims[found] > len(found):
            return new
        weight = ungrouped(old, simulation.rounded(found[0].product, grouped(old)))
        origin = replace(new.origin, parameters=tuple(_path(call.product) for call in found))
        return new.with_inputs(new.inputs[0], weight, new.inputs[2]).at(origin)

    return graph.rebuild(rounded)


def deployed(
    graph: Graph,
    recording: Recording,
    choices: Mapping[str, Choice],
    rules: RuleSet,
    arrays: Sequence[Array] | None,
    outputs: Collection[str],
) -> Deployed:
    """A graph ``with_trained_weights``, rewritten and placed."""
    names = {_path(c.product): c.product for calls in recording.products.values() for c in calls}

    def products(node: Node) -> tuple[ProductName, ...]:
        return tuple(names[path] for path in dict.fromkeys(node.origin.parameters) if path in names)

    sources = {name: _unmoved(node.inputs[0]) for node in graph.nodes for name in products(node)}

    def group(node: Node) -> object:
        """Ops that read one tensor may merge. Ops in a row may not: training rounds in between."""
        choice = choices[node.layer]
        source = next(map(sources.get, products(node)), None)
        return choice, source, node.layer if _has_one_scale(choice) else None

    unwanted = [*_MOVE_INPUTS]
    if any(map(_has_one_scale, choices.values())):
        unwanted.append(weights.fold_output_scale)
    rules -= [rule for rule in unwanted if rule in rules]
    result = rewrite(graph, rules, inputs=arrays, group=group)
    placement = place(result.graph, choices, outputs)
    found = {node: products(node) for node in int8_nodes(placement) if node.op is not ops.take}
    placement = placement.without({node: UNSIMULATED for node in found if not found[node]})
    return Deployed(placement, found, result.counts)


def int8_nodes(placement: Placement) -> dict[Node, QConfig]:
    return {node: c for node, c in placement.choices.items() if isinstance(c, QConfig)}


def tensor_names(graph: Graph) -> dict[Node, TensorName]:
    """Names that are the same when the model is traced again with other weights."""
    before: Counter[tuple[str, str]] = Counter()
    names = {}
    for node in graph.nodes:
        kind = node.layer, node.op.name
        names[node] = (*kind, before[kind])
        before[kind] += 1
    return names


def _unmoved(x: Node) -> Node:
    return _unmoved(x.inputs[0]) if x.op in (ops.reshape, ops.transpose) else x


def _has_one_scale(choice: Choice) -> bool:
    return isinstance(choice, QConfig) and choice.weight_granularity == "tensor"


def _path(product: ProductName) -> str:
    return ":".join(product)


def _calls_of(
    layer: Node, prefix: str, simulation: Simulation, recording: Recording
) -> tuple[ProductCall, ...]:
    """Those on ``layer``'s parameters, in its own layer or in a parent that borrows the weight."""
    shape = grouped(layer).shape

    def is_same(call: ProductCall) -> bool:
        # The trace of a part knows a tied parameter only by its paths within that part.
        paths = (path for path in call.parameters if prefix in lineage(path))
        return call.shape == shape and all(path in layer.origin.parameters for path in paths)

    parents = lineage(simulation.first_paths.get(layer.layer, layer.layer))
    return tuple(call for path in parents for call in recording.products[path] if is_same(call))
