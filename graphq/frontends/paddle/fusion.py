"""Fusing named groups of layers in the user's own Layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from graphq.errors import GraphqError
from graphq.frontends.groups import Group, Refused, changed_result, named_groups, pairs_to_fold
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.eager import agree, by_path, copied, run
from graphq.frontends.paddle.inputs import example_call
from graphq.frontends.paddle.tracing.models import trace_call

_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_WEIGHTED = (nn.Conv1D, nn.Conv2D, nn.Conv3D, nn.Linear, *_TRANSPOSED)
_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)
_ACTIVATIONS = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.Silu, nn.Swish, nn.Mish),
    *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh),
)
_KINDS = {"w": _WEIGHTED, "n": _NORMS, "a": _ACTIVATIONS}
_POST_HOOKS = (
    "_forward_post_hooks",
    "_forward_post_hooks_with_kwargs_flag",
    "_forward_post_hooks_always_called",
)


def fuse_layers(model: Any, example_inputs: Any, layers: Any, inplace: bool) -> Any:
    """Each group's batch norm is folded. An activation stays, since it may be used elsewhere."""
    if not isinstance(model, nn.Layer):
        raise GraphqError("layers= needs a paddle.nn.Layer; for a program, call fuse without it.")
    modules = by_path(model, duplicates=True)
    groups = named_groups(layers, list(modules))
    call, arrays = example_call(model, example_inputs)
    graph = trace_call(model, call, arrays).graph
    pairs = pairs_to_fold(groups, modules, _KINDS, graph, _check_layers)
    fused = _folded(copied(model), pairs)
    expected = run(model, call, arrays)
    try:
        same = agree(run(fused, call, arrays), expected, 1e-3)
    except GraphqError:
        same = False
    if not same:
        raise changed_result(pairs)
    return _folded(model, pairs) if inplace else fused


def _check_layers(names: Group, layer: Any, norm: Any) -> None:
    for name, member in zip(names, (layer, norm), strict=False):
        if type(member).forward not in {cls.forward for cls in (*_WEIGHTED, *_NORMS)}:
            raise Refused(f"{name} has a forward of its own; call fuse without layers=")
    if "weight" not in layer._parameters:
        raise Refused(f"{names[0]} is reparametrised; remove that, or call fuse without layers=")
    if getattr(norm, "_act", None):
        raise Refused(f"{names[1]} has an activation built in; call fuse without layers=")
    if layer._forward_post_hooks or norm._forward_pre_hooks:
        raise Refused(f"a hook runs between {names[0]} and {names[1]}; remove it first")


def _folded(model: Any, pairs: Sequence[Group]) -> Any:
    modules = by_path(model, duplicates=True)
    for layer, norm in ([modules[name] for name in pair] for pair in pairs):
        with pir.eager():
            _fold(layer, norm)
        identity = nn.Identity()
        identity.training = norm.training
        for name in _POST_HOOKS:  # the dictionaries move, so the hooks' handles still work
            vars(layer)[name] = vars(norm)[name]
        for parent in modules.values():
            children = parent._sub_layers
            children.update({key: identity for key, child in children.items() if child is norm})
    return model


def _fold(layer: Any, norm: Any) -> None:
    """The layer gets new parameters, since another may share its old ones."""

    def values(tensor: Any, absent: float = 0) -> Any:
        return absent if tensor is None else tensor.numpy().astype(np.float64)

    scale = values(norm.weight, 1) / np.sqrt(values(norm._variance) + norm._epsilon)
    bias = (values(layer.bias) - values(norm._mean)) * scale + values(norm.bias)
    old = layer.weight
    if isinstance(layer, nn.Linear):
        weight = values(old) * scale
    elif isinstance(layer, _TRANSPOSED):
        grouped = values(old).reshape(
            layer._groups, old.shape[0] // layer._groups, old.shape[1], -1
        )
        weight = grouped * scale.reshape(layer._groups, 1, -1, 1)
    else:
        weight = values(old).reshape(len(scale), -1) * scale[:, None]
    for name, array in (("weight", weight.reshape(old.shape)), ("bias", bias)):
        parameter = EagerParamBase.from_tensor(paddle.to_tensor(array, old.dtype, old.place))
        parameter.stop_gradient = old.stop_gradient
        setattr(layer, name, parameter)
