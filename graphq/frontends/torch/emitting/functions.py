"""The graph's ops as ordinary, differentiable torch functions.

Each takes tensors and the op's attributes with their sizes worked out. A composite op that is not
here is run as its expansion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphq.errors import GraphqError
from graphq.frontends.torch.emitting import selection, sequences
from graphq.frontends.torch.tensors import TORCH_DTYPES
from graphq.ir import Encoding, ops
from graphq.ir.ops.movement import INDEX_OUT_OF_RANGE
from graphq.ir.ops.windows import floor_padding

Ints = Sequence[int]
Widths = Sequence[tuple[int, int]]


def _layer(name: str, x: Tensor) -> Any:
    return getattr(F, f"{name}{x.ndim - 2}d")


def _padded(x: Tensor, padding: Widths, value: float = 0) -> Tensor:
    widths = [width for pair in reversed(padding) for width in pair]
    return F.pad(x, widths, value=value) if any(widths) else x


def _conv(x: Tensor, weight: Tensor, bias: Tensor, *, padding: Widths, **window: Any) -> Tensor:
    even = [min(pair) for pair in padding]
    x = _padded(x, [(a - min(a, b), b - min(a, b)) for a, b in padding])
    return _layer("conv", x)(x, weight, bias, padding=even, **window)


def _conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor, *, padding: Widths, output_padding: Ints, **window: Any
) -> Tensor:
    full = _layer("conv_transpose", x)(x, weight, None, **window)
    full = _padded(full, [(0, extra) for extra in output_padding])
    return _padded(full, [(-a, -b) for a, b in padding]) + _per_channel(bias, x)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _is_native(window: Ints, padding: Widths) -> bool:
    return all(a == b <= size // 2 for size, (a, b) in zip(window, padding, strict=True))


def _max_pool(
    x: Tensor, *, window: Ints, stride: Ints, padding: Widths, dilation: Ints, ceil_mode: bool
) -> Tensor:
    pool = _layer("max_pool", x)
    if _is_native(window, padding):
        return pool(x, window, stride, [a for a, _ in padding], dilation, ceil_mode=ceil_mode)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    x = _padded(x, floor_padding(window, stride, padding, dilation, ceil_mode), lowest)
    return pool(x, window, stride, 0, dilation)


def _avg_pool(
    x: Tensor, *, window: Ints, stride: Ints, padding: Widths, ceil_mode: bool, count_padding: bool
) -> Tensor:
    pool = _layer("avg_pool", x)
    if _is_native(window, padding):
        return pool(x, window, stride, [a for a, _ in padding], ceil_mode, count_padding)
    reach = floor_padding(window, stride, padding, [1] * len(window), ceil_mode)
    counted = _padded(torch.ones_like(x[:1, :1]), padding, float(count_padding))
    beyond = [(0, far - b) for (_, far), (_, b) in zip(reach, padding, strict=True)]
    return pool(_padded(x, reach), window, stride) / pool(_padded(counted, beyond), window, stride)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, scale: float, causal: bool
) -> Tensor:
    if not masks:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    mask = masks[0].expand(*masks[0].shape[:-2], q.shape[-2], k.shape[-2])
    if causal:
        mask = mask.where(torch.ones(mask.shape[-2:], device=q.device).tril().bool(), -math.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _take(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    try:
        picked = x.index_select(axis, index.reshape(-1))
    except (IndexError, RuntimeError) as error:
        raise GraphqError(INDEX_OUT_OF_RANGE) from error
    return picked.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    encoding = Encoding(8 * zero.element_size(), zero.dtype.is_signed)
    levels = torch.round(x / scale) + zero.to(x.dtype)
    return levels.clamp(encoding.low, encoding.high).to(zero.dtype)


def _reducing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes: function(x, axes, keepdim=True).to(x.dtype) if axes else x


_IN_TORCH = (*ops.elementwise_primitives(), "ceil", "rsqrt", "expm1", "log1p", "sigmoid", "matmul")
_IN_FUNCTIONAL = ("relu", "silu", "mish", "gelu", "hardswish", "softplus", "linear")

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _IN_TORCH if hasattr(torch, name)},
    **{name: getattr(F, name) for name in _IN_FUNCTIONAL},
    **{op.name: op.compute for op in (ops.item, ops.reshape, ops.slice_) if op.compute},
    "floor_div": torch.floor_divide,
    "rint": torch.round,
    "equal": torch.eq,
    "cast": lambda x, *, dtype: x.to(TORCH_DTYPES[dtype]),
    "clip": lambda x, *, low, high: x.clamp(low, high),
    "leaky_relu": lambda x, *, slope: F.leaky_relu(x, slope),
    "elu": lambda x, *, alpha: F.elu(x, alpha),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "power": lambda x, *, exponent: x**exponent,
    "exponential": lambda x, *, base: base**x,
    "logarithm": lambda x, *, base: x.log10() if base == 10 else x.log2() / math.log2(base),
    "size": lambda *, value, device: torch.full((), value, dtype=torch.int64, device=device),
    "arange": lambda *, count, device: torch.arange(count, device=device),
    "transpose": lambda x, *, axes: x.permute(axes),
    "expand": lambda x, *, shape: x.expand(shape),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "take": _take,
    "reduce_sum": _reducing(torch.sum),
    "reduce_max": _reducing(torch.amax),
    "reduce_min": _reducing(torch.amin),
    "mean": _reducing(torch.mean),
    "argmax": lambda x, *, axis: x.argmax(axis, keepdim=True),
    "cumsum": lambda x, *, axis: x.cumsum(axis, dtype=x.dtype),
    "batch_norm": lambda x, scale, shift: x * _per_channel(scale, x) + _per_channel(shift, x),
    "layer_norm": lambda x, weight, bias, *, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    "rms_norm": lambda x, weight, *, eps: F.rms_norm(x, weight.shape, weight, eps),
    "group_norm": lambda x, weight, bias, *, groups, eps: torch.group_norm(
        x, groups, weight, bias, eps
    ),
    "softmax": lambda x, *, axis: x.softmax(axis),
    "log_softmax": lambda x, *, axis: x.log_softmax(axis),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "attention": _attention,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": lambda x, *, size: _layer("adaptive_avg_pool", x)(x, size),
    "adaptive_max_pool": lambda x, *, size: _layer("adaptive_max_pool", x)(x, size),
    "quantize": _quantize,
    **selection.FUNCTIONS,
    "count_to": sequences.count_to,
    "recurrent": sequences.recurrent,
    "reduce_segments": sequences.reduce_segments,
    "whole_layer": sequences.whole_layer,
}
"""By op name. ``size`` and ``arange`` have no operand to take a device from, and are given one."""
