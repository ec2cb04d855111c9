"""Fusing named groups of layers in the user's own model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frontends.groups import Group, Refused, changed_result, named_groups, pairs_to_fold
from graphq.frontends.torch.eager import copied, example_of, run, same_results
from graphq.frontends.torch.tracing.models import trace_module

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, *_TRANSPOSED)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh),
)
_KINDS = {"w": _WEIGHTED, "n": _NORMS, "a": _ACTIVATIONS}


def fuse_layers(model: Any, example_inputs: Any, layers: Any, inplace: bool) -> nn.Module:
    """Each group's batch norm is folded. An activation stays, since it may be used elsewhere."""
    if not isinstance(model, nn.Module):
        raise GraphqError(f"layers= needs a torch.nn.Module, not a {type(model).__name__}.")
    modules = dict(model.named_modules(remove_duplicate=False))
    groups = named_groups(layers, list(modules))
    call, tensors = example_of(model, example_inputs)
    graph = trace_module(model, call, tensors).graph
    pairs = pairs_to_fold(groups, modules, _KINDS, graph, _check_layers)
    fused = _folded(copied(model), pairs)
    try:
        same = same_results(run(model, call, tensors), run(fused, call, tensors))
    except AttributeError:
        same = False
    if not same:
        raise changed_result(pairs)
    return _folded(model, pairs) if inplace else fused


def _check_layers(names: Group, layer: nn.Module, norm: nn.Module) -> None:
    for name, module in zip(names, (layer, norm), strict=False):
        if type(module).forward not in {cls.forward for cls in (*_WEIGHTED, *_NORMS)}:
            raise Refused(f"{name} has a forward of its own; call fuse without layers=")
    if not {"weight", "bias"} <= layer._parameters.keys():
        raise Refused(f"{names[0]} is reparametrised; remove that, or call fuse without layers=")
    if norm.running_mean is None:
        raise Refused(f"{names[1]} keeps no running statistics, so there is nothing to fold")
    if layer._forward_hooks or norm._forward_pre_hooks:
        raise Refused(f"a hook runs between {names[0]} and {names[1]}; remove it first")


def _folded(model: nn.Module, pairs: Sequence[Group]) -> nn.Module:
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
