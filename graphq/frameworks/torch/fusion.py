"""Fusing named groups of layers in the user's own model."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frameworks.torch.eager import copied, example_of, run, same_results
from graphq.frameworks.torch.tracing import trace_module
from graphq.ir import Graph, Node, ops

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, *_TRANSPOSED)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh),
)
_KINDS = {"w": _WEIGHTED, "n": _NORMS, "a": _ACTIVATIONS}
_GROUPS = ("wn", "wna", "wa", "na")


class _Refused(Exception):
    """The reason why one group cannot be fused."""


def fuse_layers(model: Any, example_inputs: Any, layers: Any, inplace: bool) -> nn.Module:
    """Each group's batch norm is folded. An activation stays, since it may be used elsewhere."""
    if not isinstance(model, nn.Module):
        raise GraphqError(f"layers= needs a torch.nn.Module, not a {type(model).__name__}.")
    groups = _groups(model, layers)
    call, tensors = example_of(model, example_inputs)
    graph = trace_module(model, call, tensors).graph
    pairs: list[Sequence[str]] = []
    for group in groups:
        try:
            if _checked_kinds(model, graph, group).startswith("wn"):
                if any(name in pair for pair in pairs for name in group[:2]):
                    raise _Refused("an earlier group has the same layers; name each once")
                pairs.append(group[:2])
        except _Refused as reason:
            raise GraphqError(f"Cannot fuse {list(group)}: {reason}.") from None
    fused = _folded(copied(model), pairs)
    try:
        same = same_results(run(model, call, tensors), run(fused, call, tensors))
    except AttributeError:
        same = False
    if not same:
        raise GraphqError(
            f"Cannot fuse {[list(pair) for pair in pairs]}: the model also reads their parameters "
            "directly, so its result would change. Call fuse without layers=."
        )
    return _folded(model, pairs) if inplace else fused


def _groups(model: nn.Module, layers: Any) -> list[Sequence[str]]:
    def is_group(names: Any) -> bool:
        return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)

    groups = [layers] if layers and is_group(layers) else layers
    if not isinstance(groups, list | tuple) or not all(map(is_group, groups)):
        raise GraphqError("layers must be groups of layer names, such as [['conv1', 'bn1']].")
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    for name in (name for group in groups for name in group if name not in paths):
        near = difflib.get_close_matches(name, paths, 1)
        hint = f"did you mean {near[0]!r}?" if near else "see model.named_modules()."
        raise GraphqError(f"The model has no layer {name!r}; {hint}")
    return list(groups)


def _checked_kinds(model: nn.Module, graph: Graph, group: Sequence[str]) -> str:
    modules = [model.get_submodule(name) for name in group]
    kinds = "".join(
        next((k for k, cls in _KINDS.items() if isinstance(m, cls)), "?") for m in modules
    )
    if kinds not in _GROUPS:
        raise _Refused(
            f"it is {', '.join(type(module).__name__ for module in modules)}, and a group is two "
            "or three of convolution or linear, batch norm and activation, in that order"
        )
    nodes = [_nodes_of(model, graph, module) for module in modules]
    for i, name in enumerate(group):
        if not nodes[i]:
            raise _Refused(f"the result does not depend on {name} for this example")
        if i and not any(operand in nodes[i - 1] for node in nodes[i] for operand in node.inputs):
            raise _Refused(
                f"they are not adjacent: {name} does not read the output of {group[i - 1]}"
            )
    if kinds.startswith("wn"):
        _check_layers(group, *modules[:2])
        _check_flow(group, graph, *nodes[:2])
    return kinds


def _nodes_of(model: nn.Module, graph: Graph, module: nn.Module) -> list[Node]:
    names = {path for path, other in model.named_modules(remove_duplicate=False) if other is module}
    return [node for node in graph.nodes if node.layer in names and not node.is_const]


def _check_layers(names: Sequence[str], layer: nn.Module, norm: nn.Module) -> None:
    for name, module in zip(names, (layer, norm), strict=False):
        if type(module).forward not in {cls.forward for cls in (*_WEIGHTED, *_NORMS)}:
            raise _Refused(f"{name} has a forward of its own; call fuse without layers=")
    if not {"weight", "bias"} <= layer._parameters.keys():
        raise _Refused(f"{names[0]} is reparametrised; remove that, or call fuse without layers=")
    if norm.running_mean is None:
        raise _Refused(f"{names[1]} keeps no running statistics, so there is nothing to fold")
    if layer._forward_hooks or norm._forward_pre_hooks:
        raise _Refused(f"a hook runs between {names[0]} and {names[1]}; remove it first")


def _check_flow(names: Sequence[str], graph: Graph, firsts: list[Node], norms: list[Node]) -> None:
    products = [node for node in firsts if node.op in ops.WEIGHT_OPS]
    norms = [node for node in norms if node.op is ops.batch_norm]
    for node in products:
        if node in graph.outputs or any(user not in norms for user in graph.users(node)):
            raise _Refused(
                f"an output of {names[0]} is also used without {names[1]}, and would change"
            )
        if node.op is ops.linear and node.rank != 2:
            raise _Refused(f"{names[1]} works along axis 1, and {names[0]} along the last axis")
    if any(node.inputs[0] not in products for node in norms):
        raise _Refused(f"{names[1]} is also called on something other than {names[0]}'s output")


def _folded(model: nn.Module, pairs: Sequence[Sequence[str]]) -> nn.Module:
    for layer, norm in [list(map(model.get_submodule, pair)) for pair in pairs]:
        _fold(layer, norm)
        identity = nn.Identity().train(norm.training)
        # The dictionaries themselves move, so that the hooks' handles still remove them.
        for name in (
            "_forward_hooks",
            "_forward_hooks_with_kwargs",
            "_forward_hooks_always_called",
        ):
            setattr(layer, name, getattr(norm, name))
        for parent in list(model.modules()):
            parent._modules.update({k: identity for k, m in parent._modules.items() if m is norm})
    return model


def _fold(layer: nn.Module, norm: nn.Module) -> None:
    """The layer gets new parameters, since another may share its old ones."""
    with torch.no_grad():
        scale = (norm.running_var.double() + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        bias = ((0 if layer.bias is None else layer.bias) - norm.running_mean.double()) * scale
        bias = bias if norm.bias is None else bias + norm.bias
        old = layer.weight
        if isinstance(layer, _TRANSPOSED):
            grouped = old.reshape(layer.groups, -1, old.shape[1], old[0, 0].numel())
            weight = grouped * scale.reshape(layer.groups, 1, -1, 1)
        else:
            weight = old.flatten(1) * scale[:, None]
        layer.weight = nn.Parameter(weight.reshape(old.shape).to(old.dtype), old.requires_grad)
        layer.bias = nn.Parameter(bias.to(old.dtype), old.requires_grad)
