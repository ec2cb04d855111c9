"""The graph that a model under training is deployed as, tied to the weight ops that training sees.

Planning and conversion both start here, so both see the placement that ``quantize`` would choose.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphq.ir import Array, Graph, Node, Origin, ops
from graphq.patterns import constants, weights
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, place
from graphq.quant.selection import Choice, lineage
from graphq.quant.weights import grouped, ungrouped
from graphq.rewrite import RuleSet, rewrite
from graphq.training.simulation import Key, Recording, TensorName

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
    """``keys`` holds, for each int8 weight op, the ops in training that it stands for."""

    placement: Placement
    keys: Mapping[Node, tuple[Key, ...]]
    counts: Mapping[str, int]


def deployed(
    graph: Graph,
    recording: Recording,
    choices: Mapping[str, Choice],
    rules: RuleSet,
    arrays: Sequence[Array] | None,
    outputs: Collection[str],
) -> Deployed:
    """``graph`` rewritten and placed, with the weights that the recorded run used."""
    tags = {f"\0{number}": key for number, key in enumerate(recording.weights)}
    tag_of = {key: tag for tag, key in tags.items()}

    sources: dict[str, Node] = {}

    def tagged(old: Node, node: Node) -> Node:
        # Rewrites carry ``fused`` along, also from several ops to the one that replaces them.
        if not (keys := _recorded_as(node, recording)):
            return node
        sources.update({tag_of[key]: _unmoved(old.inputs[0]) for key in keys})
        weight = ungrouped(node, recording.weights[keys[0]][1])
        node = node.with_inputs(node.inputs[0], weight, node.inputs[2])
        return node.at(Origin(node.layer, (*node.origin.fused, *(tag_of[key] for key in keys))))

    def group(node: Node) -> object:
        """Ops that read one tensor may merge. Ops in a row may not: training rounds in between."""
        choice = choices[node.layer]
        source = next((sources[name] for name in node.origin.fused if name in sources), None)
        return choice, source, node.layer if _has_one_scale(choice) else None

    unwanted = [*_MOVE_INPUTS]
    if any(map(_has_one_scale, choices.values())):
        unwanted.append(weights.fold_output_scale)
    rules -= [rule for rule in unwanted if rule in rules]
    graph = rewrite(graph, _COMPUTE_WEIGHTS).graph
    result = rewrite(graph.rebuild(tagged), rules, inputs=arrays, group=group)
    keys: dict[Node, tuple[Key, ...]] = {}

    def untagged(old: Node, new: Node) -> Node:
        new = new.at(Origin(new.layer, tuple(x for x in old.origin.fused if x not in tags)))
        keys[new] = tuple(tags[name] for name in old.origin.fused if name in tags)
        return new

    placement = place(result.graph.rebuild(untagged), choices, outputs)
    int8 = [node for node in int8_nodes(placement) if node.op in ops.WEIGHT_OPS]
    placement = placement.without({node: UNSIMULATED for node in int8 if not keys[node]})
    return Deployed(placement, {node: keys[node] for node in int8 if keys[node]}, result.counts)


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


def _recorded_as(node: Node, recording: Recording) -> list[Key]:
    """The recorded ops with ``node``'s weight, in its layer or a parent that borrows the weight."""
    if node.op not in ops.WEIGHT_OPS or not node.inputs[1].is_const:
        return []
    weight = grouped(node)
    limit = 1e-4 * np.linalg.norm(weight)
    # A layer that has several names was recorded under only one.
    paths = lineage(node.layer) if node.layer in recording.calls else recording.calls
    return [
        key
        for key, (other, _) in recording.weights.items()
        if key[0] in paths and other.shape == weight.shape
        if np.linalg.norm(other - weight) <= limit
    ]
