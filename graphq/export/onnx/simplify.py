"""Ops that ONNX lacks, or on whose corners its runtimes disagree, written in simpler ones."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.ir import Dim, Node, ops

_WHOLE = ((0, 0), (0, 0))


def _is_fixed(padding: Any) -> bool:
    return all(isinstance(width, int) for width in itertools.chain(*padding))


def _none(padding: Any) -> tuple[tuple[int, int], ...]:
    return ((0, 0),) * len(padding)


def _padded(x: Node, padding: Any) -> Node:
    """Zero is exact on the grid, so rounding again changes no value and keeps a layer in int8."""
    padded = ops.pad(x, padding=(*_WHOLE, *padding))
    if x.op is ops.dequantize and x.inputs[0].op is ops.quantize:
        return x.with_inputs(ops.quantize(padded, *x.inputs[1:]), *x.inputs[1:])
    return padded


def _conv(node: Node) -> Node:
    (x, weight, bias), padding = node.inputs, node.attrs["padding"]
    if _is_fixed(padding):
        return node
    return node.with_inputs(_padded(x, padding), weight, bias, padding=_none(padding))


def _conv_transpose(node: Node) -> Node:
    """ONNX's output padding is less than a stride. Each whole stride is one more zero of input."""
    (x, weight, bias), padding = node.inputs, node.attrs["padding"]
    pairs = map(divmod, node.attrs["output_padding"], node.attrs["stride"])
    strides, rest = zip(*pairs, strict=True)
    if any(strides):
        x = _padded(x, [(0, count) for count in strides])
    if _is_fixed(padding):
        return node.with_inputs(x, weight, bias, output_padding=rest)
    y = node.with_inputs(x, weight, bias, output_padding=rest, padding=_none(padding))
    for axis, (before, after) in enumerate(padding, 2):
        y = ops.slice_(y, axis=axis, start=before, stop=y.shape[axis] - after)
    return y


def _max_pool(node: Node) -> Node:
    if node.dtype.kind != "f":
        return ops.spelled_max_pool(node)
    (x,), padding = node.inputs, ops.floor_padding(node)
    pairs = zip(padding, node.attrs["window"], strict=True)
    if not (_is_fixed(padding) and all(max(widths) < size for widths, size in pairs)):  # type: ignore[type-var]
        x, padding = ops.padded_for_max(node), list(_none(padding))
    return node.with_inputs(x, padding=padding, ceil_mode=False)


def _avg_pool(node: Node) -> Node:
    (x,), padding = node.inputs, node.attrs["padding"]
    if _is_fixed(padding) and not node.attrs["ceil_mode"]:
        return node
    past = [
        (0, b - given) for (_, b), (_, given) in zip(ops.floor_padding(node), padding, strict=True)
    ]

    def pooled(values: Node, fill: float) -> Node:
        values = ops.pad(values, padding=(*_WHOLE, *padding), value=fill)
        values = ops.pad(values, padding=(*_WHOLE, *past))
        return node.with_inputs(values, padding=_none(padding), ceil_mode=False)

    ones = ops.expand(np.float32(1), shape=(1, 1, *x.shape[2:]))
    return pooled(x, 0) / pooled(ones, float(node.attrs["count_padding"]))


def _spans(length: Dim, count: Dim) -> Node:
    """(count, length) booleans: which positions each window of an adaptive pool covers."""
    window, position = ops.reshaped(ops.arange(count=count), (count, 1)), ops.arange(count=length)
    first = ops.floor_div(window * length, count)
    last = ops.floor_div((window + 1) * length + (count - 1), count)
    return ops.logical_and(ops.less_equal(first, position), ops.less(position, last))


def _adaptive_pool(node: Node) -> Node:
    (x,), is_mean = node.inputs, node.op is ops.adaptive_avg_pool
    reduce = ops.mean if is_mean else ops.reduce_max
    if whole := tuple(axis for axis, count in enumerate(node.attrs["size"], 2) if count == 1):
        x = reduce(x, axes=whole)
    for axis, count in enumerate(node.attrs["size"], 2):
        length, rest = x.shape[axis], [1] * (x.rank - axis - 1)
        if length == count:
            continue
        covered = ops.reshaped(_spans(length, count), (count, length, *rest))
        spread = ops.reshaped(x, ops.with_size(x.shape, axis, 1, length))
        y = reduce(
            ops.where(covered, spread, np.float32(0 if is_mean else -np.inf)), axes=[axis + 1]
        )
        if is_mean:
            y = y / ops.mean(ops.cast(covered, dtype=y.dtype), axes=(1,))
        x = ops.reshaped(y, ops.with_size(x.shape, axis, count))
    return x


SIMPLER: dict[str, Callable[[Node], Node]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": _adaptive_pool,
    "adaptive_max_pool": _adaptive_pool,
    "attention": ops.spelled_attention,
    "silu": lambda node: node.inputs[0] * ops.sigmoid(node.inputs[0]),
}
