"""Norms, pooling and resizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.spellings import typed
from graphq.frontends.torch.converters.products import batched, each
from graphq.frontends.torch.converters.table import axis_of, converts, vector
from graphq.ir import Dim, Node, Op, TensorType, ops
from graphq.ir.size import product


@converts("batch_norm native_batch_norm _native_batch_norm_legit_functional", ops.batch_norm)
def batch_norm(
    out: Any,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool = False,
) -> Node:
    weight, bias = vector(weight, x.shape[1], 1, x), vector(bias, x.shape[1], 0, x)
    if training or mean is None or variance is None:
        axes = (0, *range(2, x.rank))
        centred = x - ops.mean(x, axes=axes)
        spread = ops.rsqrt(ops.mean(centred * centred, axes=axes) + eps)
        return ops.batch_norm(centred * spread, weight, bias)
    if not all(part.is_const for part in (weight, bias, mean, variance)):
        computed = weight * ops.rsqrt(variance + eps)
        return ops.batch_norm(x, computed, bias - mean * computed)
    scale = weight.value / np.sqrt(variance.value.astype(np.float64) + eps)
    return ops.batch_norm(x, scale, bias.value - mean.value * scale)


@converts("_native_batch_norm_legit_no_training", ops.batch_norm)
def batch_norm_in_eval(out: Any, x: Node, *arguments: Any) -> Node:
    weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm(out, x, weight, bias, mean, variance, False, momentum, eps)


@converts("instance_norm", ops.group_norm)
def instance_norm(out: TensorType, x: Node, *arguments: Any) -> Node:
    weight, bias, mean, variance, own_statistics, momentum, eps, _ = arguments
    if not own_statistics:
        return batch_norm(out, x, weight, bias, mean, variance, False, momentum, eps)
    return group_norm(out, x, x.shape[1], weight, bias, eps)


@converts("group_norm", ops.group_norm)
def group_norm(
    out: Any,
    x: Node,
    groups: Dim,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = False,
) -> Node:
    weight, bias = vector(weight, x.shape[1], 1, x), vector(bias, x.shape[1], 0, x)
    if not isinstance(groups, int):
        require(groups == x.shape[1])
        return ops.batch_norm(layer_norm(out, x, x.shape[2:], eps=eps), weight, bias)
    return ops.group_norm(x, weight, bias, groups=groups, eps=eps)


@converts("native_group_norm", ops.group_norm)
def native_group_norm(out: Any, x: Node, weight: Any, bias: Any, *sizes: Any) -> Node:
    return group_norm(out, x, sizes[-2], weight, bias, sizes[-1])


def _rows(x: Node, shape: Sequence[Dim]) -> Node:
    return ops.reshaped(x, (*x.shape[: -len(shape)], product(x.shape[-len(shape) :])))


@converts("layer_norm native_layer_norm", ops.layer_norm)
def layer_norm(
    out: Any,
    x: Node,
    shape: Sequence[Dim],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn: bool = False,
) -> Node:
    rows = _rows(x, shape)
    weight, bias = vector(weight, rows.shape[-1], 1, x), vector(bias, rows.shape[-1], 0, x)
    return ops.reshaped(ops.layer_norm(rows, weight, bias, eps=eps), x.shape)


@converts("rms_norm", ops.rms_norm)
def rms_norm(
    out: Any, x: Node, shape: Sequence[Dim], weight: Node | None = None, eps: float | None = None
) -> Node:
    rows = _rows(x, shape)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return ops.reshaped(ops.rms_norm(rows, vector(weight, rows.shape[-1], 1, x), eps=eps), x.shape)


@converts("softmax _softmax", ops.softmax)
def softmax(out: TensorType, x: Node, dim: int, dtype: Any = None) -> Node:
    return ops.softmax(typed(x, out.dtype), axis=axis_of(x, dim))


@converts("_safe_softmax", ops.softmax)
def safe_softmax(out: TensorType, x: Node, dim: int, dtype: Any = None) -> Node:
    empty = ops.equal(ops.reduce_max(x, axes=(axis_of(x, dim),)), -np.inf)
    return ops.where(empty, 0.0, softmax(out, x, dim))


@converts("log_softmax _log_softmax", ops.log_softmax)
def log_softmax(out: TensorType, x: Node, dim: int, dtype: Any = None) -> Node:
    return ops.log_softmax(typed(x, out.dtype), axis=axis_of(x, dim))


def _window(rank: int, window: Any, stride: Any, padding: Any) -> dict[str, Any]:
    return {
        "window": each(window, rank),
        "stride": each(stride or window, rank),
        "padding": [(width, width) for width in each(padding, rank)],
    }


def _max_pool(rank: int) -> Callable[..., Node]:
    def pool(
        out: Any,
        x: Node,
        window: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Node:
        attrs = _window(rank, window, stride, padding)
        attrs |= {"dilation": each(dilation, rank), "ceil_mode": ceil_mode}
        return batched(x, rank, lambda x: ops.max_pool(x, **attrs))

    return pool


def _avg_pool(rank: int) -> Callable[..., Node]:
    def pool(
        out: TensorType,
        x: Node,
        window: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Node:
        attrs = _window(rank, window, stride, padding)
        attrs |= {"ceil_mode": ceil_mode, "count_padding": count_padding or bool(divisor)}
        require(not (divisor and ceil_mode))
        y = batched(x, rank, lambda x: ops.avg_pool(x, **attrs))
        return y * product(attrs["window"]) / divisor if divisor else y

    return pool


def _adaptive(rank: int, op: Op, whole: Op) -> Callable[..., Node]:
    def pool(out: Any, x: Node, size: Any) -> Node:
        size = each(size, rank)
        if size == x.shape[-rank:]:
            return x
        if all(count == 1 for count in size):
            return whole(x, axes=tuple(range(x.rank - rank, x.rank)))
        return batched(x, rank, lambda x: op(x, size=size))

    return pool


def _resized(out: TensorType, x: Node, mode: str, coordinates: str, factors: Sequence[Any]) -> Node:
    """``factors`` is one list, or one number for each axis, as the overload has it."""
    if factors and not isinstance(factors[0], int | float):
        factors = factors[0] or ()
    require(all(isinstance(factor, int | float) for factor in factors))
    require(len(factors) in (0, x.rank - 2))
    size = out.shape[2:]
    exact = all(f % 1 == 0 for f in factors) and (
        not factors or size == tuple(n * int(f) for n, f in zip(x.shape[2:], factors, strict=True))
    )
    if size == x.shape[2:]:
        require(exact)
        return x
    given = None if exact else tuple(map(float, factors))
    if given and any(factor > 1 and factor % 1 for factor in given):
        if (mode, coordinates) == ("linear", "half_pixel"):
            coordinates = "half_pixel_or_same"
        elif (mode, coordinates, x.rank) == ("nearest", "asymmetric", 4):
            coordinates = "asymmetric_or_whole"
    return ops.resize(x, size=size, mode=mode, coordinates=coordinates, factors=given)


@converts("upsample_nearest1d upsample_nearest2d upsample_nearest3d", ops.resize)
def nearest(out: TensorType, x: Node, size: Any, *factors: Any) -> Node:
    return _resized(out, x, "nearest", "asymmetric", factors)


@converts(
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", ops.resize
)
def nearest_exact(out: TensorType, x: Node, size: Any, *factors: Any) -> Node:
    return _resized(out, x, "nearest", "half_pixel", factors)


@converts("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", ops.resize)
def bilinear(out: TensorType, x: Node, size: Any, corners: bool, *factors: Any) -> Node:
    return _resized(out, x, "linear", "align_corners" if corners else "half_pixel", factors)


@converts("upsample_bicubic2d", ops.resize)
def bicubic(out: TensorType, x: Node, size: Any, corners: bool, *factors: Any) -> Node:
    return _resized(out, x, "cubic", "align_corners" if corners else "half_pixel", factors)


for _n in (1, 2, 3):
    converts(f"max_pool{_n}d max_pool{_n}d_with_indices", ops.max_pool)(_max_pool(_n))
    converts(f"avg_pool{_n}d", ops.avg_pool)(_avg_pool(_n))
    converts(
        f"adaptive_avg_pool{_n}d" + f" _adaptive_avg_pool{_n}d" * (_n > 1), ops.adaptive_avg_pool
    )(_adaptive(_n, ops.adaptive_avg_pool, ops.mean))
    converts(f"adaptive_max_pool{_n}d", ops.adaptive_max_pool)(
        _adaptive(_n, ops.adaptive_max_pool, ops.reduce_max)
    )
