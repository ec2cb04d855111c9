"""The torch layers that ``fuse(layers=...)`` takes."""

from __future__ import annotations

from typing import Any

from torch import nn

from graphq.frontends.fusion import Fusible, Refused
from graphq.frontends.torch import private
from graphq.frontends.torch.tensors import to_tensor
from graphq.ir import Array


def _statistics(name: str, norm: nn.Module) -> tuple[Any, Any, float]:
    if norm.running_mean is None:
        raise Refused(f"{name} keeps no running statistics, so there is nothing to fold")
    return norm.running_mean, norm.running_var, norm.eps


def _parameter(values: Array, like: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(to_tensor(values).to(like), like.requires_grad)


FUSIBLE = Fusible(
    outputs_first=(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear),
    inputs_first=(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    norms=(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    activations=(
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish),
        *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh),
    ),
    identity=nn.Identity,
    children=private.CHILDREN,
    pre_hooks=private.PRE_HOOKS,
    post_hooks=private.POST_HOOKS,
    statistics=_statistics,
    parameter=_parameter,
)
