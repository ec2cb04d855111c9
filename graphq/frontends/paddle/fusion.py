"""The Paddle layers that ``fuse(layers=...)`` takes."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from graphq.frontends.fusion import Fusible, Refused
from graphq.ir import Array


def _statistics(name: str, norm: Any) -> tuple[Any, Any, float]:
    if getattr(norm, "_act", None):
        raise Refused(f"{name} has an activation built in; call fuse without layers=")
    return norm._mean, norm._variance, norm._epsilon


def _parameter(values: Array, like: Any) -> Any:
    parameter = EagerParamBase.from_tensor(paddle.to_tensor(values, like.dtype, like.place))
    parameter.stop_gradient = like.stop_gradient
    return parameter


FUSIBLE = Fusible(
    outputs_first=(nn.Conv1D, nn.Conv2D, nn.Conv3D),
    inputs_first=(nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose, nn.Linear),
    norms=(nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm),
    activations=(
        *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.Silu, nn.Swish, nn.Mish),
        *(nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.Sigmoid, nn.Tanh),
    ),
    identity=nn.Identity,
    children="_sub_layers",
    pre_hooks="_forward_pre_hooks",
    post_hooks=(
        "_forward_post_hooks",
        "_forward_post_hooks_with_kwargs_flag",
        "_forward_post_hooks_always_called",
    ),
    statistics=_statistics,
    parameter=_parameter,
)
