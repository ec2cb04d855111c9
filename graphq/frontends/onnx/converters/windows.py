"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.products import same_padding
from graphq.frontends.converting.values import ints
from graphq.frontends.onnx.converters.table import converts
from graphq.ir import Dim, Node, Shape, const, ops
from graphq.ir.ops.movement import Padding

Ints = Sequence[int]


def _pairs(pads: Ints, rank: int) -> Padding:
    pads = pads or (0,) * 2 * rank
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _geometry(
    x: Node,
    window: Shape,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
) -> dict[str, Any]:
    ones = (1,) * len(window)
    stride, dilation, padding = strides or ones, dilations or ones, _pairs(pads, len(window))
    require(auto_pad in ("NOTSET", "") or not any(pads))
    if auto_pad not in ("NOTSET", "", "VALID"):
        spans = ints([(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)])
        # Where the stride skips more than one position, runtimes differ on where to start.
        require(all(step <= span + 1 for step, span in zip(stride, spans, strict=True)))
        order = {"SAME_UPPER": 1, "SAME_LOWER": -1}[auto_pad]
        padding = tuple(pair[::order] for pair in same_padding(x.shape[2:], spans, stride))  # type: ignore[misc]
    return {"stride": stride, "padding": padding, "dilation": dilation}


def _bias(bias: Node | None, count: Dim, x: Node) -> Node:
    return bias or const(np.zeros(ints(count)), x.dtype)


@converts("Conv", ops.conv)
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Node:
    require(kernel_shape in ((), weight.shape[2:]))
    geometry = _geometry(x, weight.shape[2:], **window)
    return ops.conv(x, weight, _bias(bias, weight.shape[0], x), groups=group, **geometry)


@converts("ConvTranspose", ops.conv_transpose)
def _conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Node:
    """With a size to reach, the padding is what must be cut off for that."""
    require(kernel_shape in ((), weight.shape[2:]))
    require(
        auto_pad in ("NOTSET", "", "SAME_UPPER", "SAME_LOWER") or not any(window.get("pads", ()))
    )
    attrs = _geometry(x, weight.shape[2:], **window)
    attrs |= {"groups": group, "output_padding": output_padding or (0,) * (x.rank - 2)}
    operands = x, weight, _bias(bias, weight.shape[1] * group, x)
    if output_shape or auto_pad.startswith("SAME"):
        full = ops.conv_transpose(*operands, **attrs | {"padding": _pairs((), x.rank - 2)})
        scaled = [size * step for size, step in zip(x.shape[2:], attrs["stride"], strict=True)]
        totals = [a - b for a, b in zip(full.shape[2:], output_shape or scaled, strict=True)]
        order = 1 if auto_pad == "SAME_UPPER" else -1
        attrs["padding"] = [(n // 2, n - n // 2)[::order] for n in ints(totals)]
    return ops.conv_transpose(*operands, **attrs)


def _pooling(x: Node, kernel_shape: Ints, ceil_mode: int, window: dict[str, Any]) -> dict[str, Any]:
    """The standard and onnxruntime differ on ``ceil_mode`` with automatic padding."""
    require(not ceil_mode or window.get("auto_pad", "") in ("NOTSET", ""))
    geometry = _geometry(x, tuple(kernel_shape), **window)
    return {"window": kernel_shape, "ceil_mode": bool(ceil_mode), **geometry}


@converts("MaxPool", ops.max_pool)
def _max_pool(
    x: Node, *, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Node:
    return ops.max_pool(x, **_pooling(x, kernel_shape, ceil_mode, window))


@converts("AveragePool", ops.avg_pool)
def average_pool(
    x: Node, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Node:
    attrs = _pooling(x, kernel_shape, ceil_mode, window)
    require(set(attrs.pop("dilation")) == {1})
    is_padded = any(widths != (0, 0) for widths in attrs["padding"])
    return ops.avg_pool(x, count_padding=bool(count_include_pad) or not is_padded, **attrs)
