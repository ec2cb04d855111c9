"""Fusing named groups of layers in a user's own model."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphq.errors import GraphqError
from graphq.frontends.eager import answers_as, example_of, run
from graphq.frontends.framework import Framework
from graphq.frontends.traced import Tracer
from graphq.ir import DOUBLE, Array, Graph, Node, TensorType, const, ops
from graphq.patterns.weights import fold_batch_norm
from graphq.rewrite import rewrite

_Names: TypeAlias = Sequence[str]
_ORDERS = ("wn", "wna", "wa", "na")  # of a weight layer, a norm and an activation


class Refused(Exception):
    """The reason why one group cannot be fused."""


@dataclass(frozen=True)
class Fusible:
    """A framework's layers. A weight has its output channels first, or its input channels.

    ``children`` and the hooks name dictionaries in a layer. ``statistics`` gives a named norm's
    mean, variance and epsilon, or raises ``Refused``. ``parameter`` makes one like another.
    """

    outputs_first: tuple[Any, ...]
    inputs_first: tuple[Any, ...]
    norms: tuple[Any, ...]
    activations: tuple[Any, ...]
    identity: type
    children: str
    pre_hooks: str
    post_hooks: tuple[str, ...]
    statistics: Callable[[str, Any], tuple[Any, Any, float]]
    parameter: Callable[[Array, Any], Any]


def fuse_layers(
    framework: Framework,
    tracer: Tracer,
    fusible: Fusible,
    model: Any,
    example_inputs: Any,
    layers: Any,
    inplace: bool,
) -> Any:
    """Each group's batch norm is folded. An activation stays, since it may be used elsewhere."""
    if not isinstance(model, framework.twins.layer):
        raise GraphqError("layers= needs a model made of layers; for a program, leave it out.")
    modules = framework.layers(model, duplicates=True)
    groups = _named_groups(layers, list(modules))
    call, arrays = example_of(framework, model, example_inputs)
    traced = tracer(model, call, arrays, "")
    assert traced.original is not None
    pairs = _pairs_to_fold(framework, fusible, groups, modules, traced.graph)
    fused = _folded(framework, fusible, framework.copied(model), pairs)
    with framework.seeded():
        expected = run(model, call, arrays)
    if not answers_as(expected, fused, call, arrays, traced.original.precision):
        raise GraphqError(
            f"Cannot fuse {[list(pair) for pair in pairs]}: the model also reads their parameters "
            "directly, so its result would change. Call fuse without layers=."
        )
    return _folded(framework, fusible, model, pairs) if inplace else fused


def _named_groups(layers: Any, paths: Sequence[str]) -> list[_Names]:
    """The user's ``layers``, which may be a single group, once each name is known."""

    def is_group(names: Any) -> bool:
        return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)

    groups = [layers] if layers and is_group(layers) else layers
    if not isinstance(groups, list | tuple) or not all(map(is_group, groups)):
        raise GraphqError("layers must be groups of layer names, such as [['conv1', 'bn1']].")
    for name in (name for group in groups for name in group if not name or name not in paths):
        near = difflib.get_close_matches(name, paths, 1)
        hint = f"did you mean {near[0]!r}?" if near else "print the model to see its names."
        raise GraphqError(f"The model has no layer {name!r}; {hint}")
    return list(groups)


def _pairs_to_fold(
    framework: Framework,
    fusible: Fusible,
    groups: Sequence[_Names],
    modules: Mapping[str, Any],
    graph: Graph,
) -> list[_Names]:
    """Each weight layer with its batch norm. ``modules`` has a shared layer under all its paths."""
    pairs: list[_Names] = []
    for group in groups:
        try:
            spelled = _spelled([modules[name] for name in group], fusible)
            nodes = _adjacent_nodes(group, modules, graph)
            if spelled.startswith("wn"):
                _check_layers(framework, fusible, group, *(modules[name] for name in group[:2]))
                _check_flow(group, graph, *nodes[:2])
                if any(modules[a] is modules[b] for a in group[:2] for p in pairs for b in p):
                    raise Refused("an earlier group has the same layers; name each once")
                pairs.append(group[:2])
        except Refused as reason:
            raise GraphqError(f"Cannot fuse {list(group)}: {reason}.") from None
    return pairs


def _spelled(members: Sequence[Any], fusible: Fusible) -> str:
    weighted = (*fusible.outputs_first, *fusible.inputs_first)
    kinds = {"w": weighted, "n": fusible.norms, "a": fusible.activations}
    spelled = "".join(
        next((kind for kind, classes in kinds.items() if isinstance(member, classes)), "?")
        for member in members
    )
    if spelled not in _ORDERS:
        raise Refused(
            f"it is {', '.join(type(member).__name__ for member in members)}, and a group is two "
            "or three of convolution or linear, batch norm and activation, in that order"
        )
    return spelled


def _adjacent_nodes(group: _Names, modules: Mapping[str, Any], graph: Graph) -> list[list[Node]]:
    found: list[list[Node]] = []
    for i, name in enumerate(group):
        paths = {path for path, module in modules.items() if module is modules[name]}
        nodes = [node for node in graph.nodes if node.layer in paths and not node.is_const]
        if not nodes:
            raise Refused(f"the result does not depend on {name} for this example")
        if i and not any(operand in found[-1] for node in nodes for operand in node.inputs):
            raise Refused(
                f"they are not adjacent: {name} does not read the output of {group[i - 1]}"
            )
        found.append(nodes)
    return found


def _check_layers(
    framework: Framework, fusible: Fusible, names: _Names, layer: Any, norm: Any
) -> None:
    stock = {cls.forward for cls in (*fusible.outputs_first, *fusible.inputs_first, *fusible.norms)}
    for name, member in zip(names, (layer, norm), strict=False):
        if type(member).forward not in stock:
            raise Refused(f"{name} has a forward of its own; call fuse without layers=")
    own = framework.parameters(layer)
    if "weight" not in own or ("bias" not in own and layer.bias is not None):
        raise Refused(f"{names[0]} is reparametrised; remove that, or call fuse without layers=")
    fusible.statistics(names[1], norm)
    if getattr(layer, fusible.post_hooks[0]) or getattr(norm, fusible.pre_hooks):
        raise Refused(f"a hook runs between {names[0]} and {names[1]}; remove it first")


def _check_flow(names: _Names, graph: Graph, firsts: list[Node], norms: list[Node]) -> None:
    products = [node for node in firsts if node.op in ops.WEIGHT_OPS]
    norms = [node for node in norms if node.op is ops.batch_norm]
    for node in products:
        if node in graph.outputs or any(user not in norms for user in graph.users(node)):
            raise Refused(
                f"an output of {names[0]} is also used without {names[1]}, and would change"
            )
        if node.op is ops.linear and node.rank != 2:
            raise Refused(f"{names[1]} works along axis 1, and {names[0]} along the last axis")
    if not norms or any(node.inputs[0] not in products for node in norms):
        raise Refused(f"{names[1]} is also called on something other than {names[0]}'s output")


def _folded(framework: Framework, fusible: Fusible, model: Any, pairs: Sequence[_Names]) -> Any:
    modules = framework.layers(model, duplicates=True)

    def values(tensor: Any, absent: float = 0) -> Any:
        return absent if tensor is None else framework.array(tensor).astype(DOUBLE)

    for layer_name, norm_name in pairs:
        layer, norm = modules[layer_name], modules[norm_name]
        mean, variance, eps = fusible.statistics(norm_name, norm)
        with framework.inference():
            scale = values(norm.weight, 1) / np.sqrt(values(variance) + eps)
            shift = values(norm.bias) - values(mean) * scale
            old, bias = layer.weight, values(layer.bias) + np.zeros_like(scale)
            is_transposed = isinstance(layer, fusible.inputs_first)
            folded = _by_rule(values(old), bias, scale, shift, is_transposed)
            # The layer gets new parameters, since another may share its old ones.
            layer.weight, layer.bias = (fusible.parameter(array, old) for array in folded)
        for name in fusible.post_hooks:  # the dictionaries move, so the hooks' handles still work
            vars(layer)[name] = vars(norm)[name]
        identity = fusible.identity()
        identity.training = norm.training
        for parent in modules.values():
            children = getattr(parent, fusible.children)
            for key in [key for key, child in children.items() if child is norm]:
                children[key] = identity
    return model


def _by_rule(
    weight: Array, bias: Array, scale: Array, shift: Array, is_transposed: bool
) -> tuple[Array, Array]:
    """The folded weight and bias. To the rule, any weight layer is a 1-D convolution."""
    flat = weight.reshape(*weight.shape[:2], -1)
    channels = flat.shape[0] if is_transposed else flat.shape[1]
    x = ops.input_(name="x", type=TensorType(DOUBLE, (1, channels, flat.shape[2])))
    operands = x, const(flat, DOUBLE), const(bias, DOUBLE)
    window = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    if is_transposed:
        groups = len(bias) // flat.shape[1]
        layer = ops.conv_transpose(*operands, output_padding=(0,), groups=groups, **window)
    else:
        layer = ops.conv(*operands, **window)
    norm = ops.batch_norm(layer, const(scale, DOUBLE), const(shift, DOUBLE))
    (folded,) = rewrite(Graph((x,), (norm,)), fold_batch_norm).graph.outputs
    if folded.op is not layer.op:
        raise GraphqError("Cannot fold a batch norm whose values are not finite; check the model.")
    return folded.inputs[1].value.reshape(weight.shape), folded.inputs[2].value
