"""Convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.products import same_padding
from graphq.frontends.converting.values import array, ints, sizes
from graphq.frontends.converting.views import view
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.paddle.converters.views import channels_first, spatial, windowed
from graphq.ir import FLOAT, Dim, Node, Op, Shape, ops
from graphq.ir.ops.movement import Padding
from graphq.ir.ops.spellings import has_run_time_padding
from graphq.ir.ops.windows import window_count
from graphq.ir.size import ceil_div, larger

Ints = Sequence[int]


def _padding(shape: Shape, window: Shape, strides: Ints, paddings: Ints, algorithm: str) -> Padding:
    if algorithm == "VALID":
        return ((0, 0),) * len(shape)
    if algorithm == "SAME":
        return same_padding(shape, window, strides)
    if len(paddings) == len(shape):
        return tuple((width, width) for width in paddings)
    return tuple(zip(paddings[::2], paddings[1::2], strict=True))


def _weighted(op: Op, weight: Node, channels: Dim, x: Node, *, window: Shape, **attrs: Any) -> Node:
    bias = np.zeros(ints([channels]), FLOAT)
    return op(x, view(weight, (*weight.shape[:2], *window)), bias, **attrs)


@converts("conv2d depthwise_conv2d conv3d", ops.conv)
def _conv(
    x: Node,
    weight: Node,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Node:
    window = weight.shape[2:]
    return windowed(
        partial(_weighted, ops.conv, weight, weight.shape[0]),
        x,
        data_format,
        window=window,
        stride=tuple(strides),
        padding=_padding(spatial(x, data_format), window, strides, paddings, padding_algorithm),
        # Paddle ignores the dilation of a "same" convolution.
        dilation=(1,) * len(window) if padding_algorithm == "SAME" else tuple(dilations),
        groups=groups,
    )


@converts("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", ops.conv_transpose)
def _conv_transpose(
    x: Node,
    weight: Node,
    size: Node | list[Node] | None = None,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    groups: int,
    padding_algorithm: str,
    data_format: str,
    output_padding: Ints = (),
    output_size: Ints = (),
) -> Node:
    data_format = "NHWC" if data_format == "NHWC" else "NCHW"  # even for NDHWC
    shape, window = spatial(x, data_format), weight.shape[2:]
    padding = _padding(shape, window, strides, paddings, padding_algorithm)
    dilations = (1,) * len(window) if padding_algorithm == "SAME" else tuple(dilations)
    if wanted := sizes(size or output_size):
        axes = zip(wanted, shape, strides, window, dilations, padding, strict=True)
        extra = [out - ((n - 1) * s + (k - 1) * d + 1 - a - b) for out, n, s, k, d, (a, b) in axes]
        output_padding = ints(extra)
    return windowed(
        partial(_weighted, ops.conv_transpose, weight, weight.shape[1] * groups),
        x,
        data_format,
        window=window,
        stride=tuple(strides),
        padding=padding,
        output_padding=tuple(output_padding) or (0,) * len(window),
        dilation=dilations,
        groups=groups,
    )


def _adaptive(kind: str, x: Node, *, size: Shape) -> Node:
    if all(count == 1 for count in size):
        return (ops.mean if kind == "avg" else ops.reduce_max)(x, axes=tuple(range(2, x.rank)))
    return (ops.adaptive_avg_pool if kind == "avg" else ops.adaptive_max_pool)(x, size=size)


@converts("max_pool2d_with_index max_pool3d_with_index", ops.adaptive_max_pool)
@converts("pool2d pool3d", ops.max_pool, ops.avg_pool, ops.adaptive_avg_pool)
def _pool(
    x: Node,
    kernel: Node | list[Node] | None = None,
    *,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool,
    adaptive: bool,
    kernel_size: Ints = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    pooling_type: str = "indexed",
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    may_be_short: bool = False,
) -> Node:
    """Paddle pools an axis that is shorter than the window as one window. Where the axis is free,
    that takes padding at run time, which only an input that ``may_be_short`` gets."""
    require(pooling_type in ("max", "avg", "indexed"))
    shape, window = spatial(x, data_format), sizes(kernel or kernel_size)
    if global_pooling or adaptive:
        kept = [n if k == -1 else k for n, k in zip(shape, window, strict=True)]
        size = (1,) * len(shape) if global_pooling else tuple(kept)
        require(pooling_type != "max" or set(size) == {1})  # its windows are not the usual ones
        return windowed(partial(_adaptive, pooling_type), x, data_format, size=size)
    padding = _padding(shape, window, strides, paddings, padding_algorithm)
    if ceil_mode:
        # Paddle keeps a last window that starts past the input, and graphq does not.
        for n, k, step, (a, b) in zip(shape, window, strides, padding, strict=True):
            require(window_count(n, k, step, (a, b), 1, True) == ceil_div(n + a + b - k, step) + 1)
    elif exclusive or pooling_type != "avg" or not any(a + b for a, b in padding):
        exclusive = True
        axes = zip(shape, window, padding, strict=True)
        padding = tuple(
            _reaching(n, k, pair) if may_be_short or isinstance(n, int) else pair
            for n, k, pair in axes
        )
    attrs = {"window": window, "stride": tuple(strides), "padding": padding, "ceil_mode": ceil_mode}
    if pooling_type != "avg":
        return windowed(ops.max_pool, x, data_format, **attrs, dilation=(1,) * len(shape))
    require(exclusive or all(before == after for before, after in padding))
    padded = any(widths != (0, 0) for widths in padding)
    return windowed(ops.avg_pool, x, data_format, count_padding=not (exclusive and padded), **attrs)


def _reaching(size: Dim, window: Dim, widths: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
    before, after = widths
    return before, after + larger(window - size - before - after, 0)


def paddles_padding(node: Node) -> Padding | None:
    """For a pool whose run-time padding Paddle's own op supplies, what to give that op."""
    if node.op not in (ops.max_pool, ops.avg_pool) or not has_run_time_padding(node):
        return None
    shape, attrs = node.inputs[0].shape[2:], node.attrs
    even = tuple((before, before) for before, _ in attrs["padding"])
    is_plain = not attrs["ceil_mode"] and not attrs.get("count_padding")
    is_fixed = all(isinstance(before, int) for before, _ in even)
    reaching = tuple(map(_reaching, shape, attrs["window"], even))
    is_dense = set(attrs.get("dilation", (1,))) == {1} and node.dtype == FLOAT
    return even if is_plain and is_fixed and is_dense and reaching == attrs["padding"] else None


def _scaled(size: Dim, factor: float) -> Dim:
    if isinstance(size, int):
        return int(size * factor)
    ratio = Fraction(factor)
    require(ratio.denominator <= 256)  # any finer, and Paddle's float product rounds
    return size * ratio.numerator // ratio.denominator


def _may_copy(shape: Shape, size: Shape, factors: Sequence[float]) -> bool:
    """Whether some input keeps every size, so that Paddle copies it, yet the factors move it."""
    axes = zip(shape, size, factors, strict=True)
    kept = all(old == new if isinstance(old, int) else 1 <= f < 2 for old, new, f in axes)
    return kept and any(1 < factor < 1.5 for factor in factors)


@converts("nearest_interp linear_interp bilinear_interp trilinear_interp", ops.resize)
@converts("bicubic_interp", ops.resize)
def _resize(
    x: Node,
    out_size: Node | None,
    size_tensor: list[Node] | None,
    scale_tensor: Node | None,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: Sequence[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> Node:
    data_format = "NCHW" if data_format == "NCHW" else "NHWC"  # even for NCDHW
    shape = spatial(x, data_format)
    given = list(scale) if scale_tensor is None else array(scale_tensor).reshape(-1).tolist()
    factors = tuple(given * len(shape))[: len(shape)] if given and given[0] > 0 else None
    if source := size_tensor or out_size:
        size = sizes(source)
        # Factors place the samples even so.
        require(not factors or size == tuple(map(_scaled, shape, factors)))
    elif factors:
        size = tuple(map(_scaled, shape, factors))
    else:
        size = (out_d, out_h, out_w)[-len(shape) :]
    mode = {"nearest": "nearest", "bicubic": "cubic"}.get(interp_method, "linear")
    centred = mode == "cubic" or (mode == "linear" and align_mode == 0)
    half_pixel = "half_pixel_or_first" if len(shape) == 2 else "half_pixel"
    unaligned = half_pixel if centred else "asymmetric"
    coordinates = "align_corners" if align_corners else unaligned
    if align_corners or not factors or all(factor % 1 == 0 for factor in factors):
        factors = None
    if size == shape:
        return x
    require(not factors or not _may_copy(shape, size, factors))
    resize = partial(ops.resize, size=size, mode=mode, coordinates=coordinates, factors=factors)
    return channels_first(x, data_format, resize)
