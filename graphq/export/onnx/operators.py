"""Each op in ONNX's. A composite op that has no writer is written as its expansion."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import defs

from graphq.export.onnx import qdq, selection, sequences
from graphq.export.onnx.builder import Builder
from graphq.ir import DOUBLE, FLOAT, INT64, OPS, Node, ops
from graphq.ir.ops.spellings import unit_axes

_OTHER_NAMES = {
    "absolute": "Abs",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "less_equal": "LessOrEqual",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "rint": "Round",
    "hardswish": "HardSwish",
}
_CAPITALIZED = (*ops.elementwise_primitives(), "ceil", "relu", "sigmoid", "gelu")

# graphq's name: ONNX's, and ONNX's name for each attribute.
_RENAMED: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (name.capitalize(), {}) for name in _CAPITALIZED if defs.has(name.capitalize())},
    **{name: (theirs, {}) for name, theirs in _OTHER_NAMES.items()},
    "argmax": ("ArgMax", {"axis": "axis"}),
    "concat": ("Concat", {"axis": "axis"}),
    "take": ("Gather", {"axis": "axis"}),
    "softmax": ("Softmax", {"axis": "axis"}),
    "log_softmax": ("LogSoftmax", {"axis": "axis"}),
    "layer_norm": ("LayerNormalization", {"eps": "epsilon"}),
    "leaky_relu": ("LeakyRelu", {"slope": "alpha"}),
    "elu": ("Elu", {"alpha": "alpha"}),
    "hardsigmoid": ("HardSigmoid", {"slope": "alpha", "offset": "beta"}),
}
_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "mean": "ReduceMean",
}
# OpenVINO lacks "wrap", which is ONNX's circular mode.
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _renamed(b: Builder, node: Node) -> str:
    op, names = _RENAMED[node.op.name]
    attrs: dict[str, Any] = {
        theirs: (int if theirs == "axis" else float)(node.attrs[ours])
        for ours, theirs in names.items()
    }
    return b(op, *(b[operand] for operand in node.inputs), **attrs)


def _reduction(b: Builder, node: Node) -> str:
    x, axes = b[node.inputs[0]], node.attrs["axes"]
    return b(_REDUCTIONS[node.op.name], x, b.shape(axes)) if axes else x


def _ends(padding: Any) -> list[Any]:
    return [widths[side] for side in (0, 1) for widths in padding]


def _window(node: Node) -> dict[str, Any]:
    names = {"window": "kernel_shape", "stride": "strides", "dilation": "dilations"}
    names |= {"groups": "group", "output_padding": "output_padding"}
    attrs = {theirs: node.attrs[ours] for ours, theirs in names.items() if ours in node.attrs}
    if "count_padding" in node.attrs:
        attrs["count_include_pad"] = int(node.attrs["count_padding"])
    return {**attrs, "pads": _ends(node.attrs["padding"])}


def _windowed(op: str) -> Callable[[Builder, Node], str]:
    return lambda b, node: b(op, *(b[operand] for operand in node.inputs), **_window(node))


def _conv(b: Builder, node: Node) -> str:
    x, weight, _ = node.inputs
    return b("Conv", b[x], b[weight], qdq.bias(b, node), **_window(node))


def _linear(b: Builder, node: Node) -> str:
    x, weight, bias = node.inputs
    if x.rank == 2:
        return b("Gemm", b[x], b[weight], qdq.bias(b, node), transB=1)
    return b("Add", b("MatMul", b[x], qdq.transposed(b, weight)), b[bias])


def _reshape(b: Builder, node: Node) -> str:
    value, axes = b[node.inputs[0]], unit_axes(node)
    if axes is None:
        return b("Reshape", value, b.shape(node.shape), allowzero=1)
    for op, some in zip(("Squeeze", "Unsqueeze"), axes, strict=True):
        if some:
            value = b(op, value, b.shape(some))
    return value


def _transpose(b: Builder, node: Node) -> str:
    x = b[node.inputs[0]]
    return b("Transpose", x, perm=node.attrs["axes"]) if node.rank else x


def _slice(b: Builder, node: Node) -> str:
    bounds = (b.shape([node.attrs[key]]) for key in ("start", "stop", "axis", "step"))
    return b("Slice", b[node.inputs[0]], *bounds)


def _pad(b: Builder, node: Node) -> str:
    widths, value = b.shape(_ends(node.attrs["padding"])), b.const(node.attrs["value"], node.dtype)
    return b("Pad", b[node.inputs[0]], widths, value, mode=_PAD_MODES[node.attrs["mode"]])


def _clip(b: Builder, node: Node) -> str:
    bounds = (b.const(node.attrs[key], node.dtype) for key in ("low", "high"))
    return b("Clip", b[node.inputs[0]], *bounds)


def _resize_is_standard(node: Node) -> bool:
    """Elsewhere runtimes round a source position differently, and so pick another pixel."""
    mode, coordinates, factors = (node.attrs[key] for key in ("mode", "coordinates", "factors"))
    whole = ops.whole_factors(node) is not None
    if mode == "nearest":
        return whole and coordinates != "align_corners"
    return mode == "linear" and node.rank == 4 and (whole or factors is None)


def _resize(b: Builder, node: Node) -> str:
    factors, mode = ops.whole_factors(node), node.attrs["mode"]
    target = [b.const([1, 1, *factors], FLOAT)] if factors else ["", b.shape(node.shape)]
    rule = "asymmetric" if mode == "nearest" else node.attrs["coordinates"]
    rule = "pytorch_half_pixel" if rule == "half_pixel_or_first" else rule
    attrs = {"mode": mode, "coordinate_transformation_mode": rule, "nearest_mode": "floor"}
    return b("Resize", b[node.inputs[0]], "", *target, **attrs)


def _arange(b: Builder, node: Node) -> str:
    return b("Range", b.const(0, INT64), b.scalar(node.attrs["count"]), b.const(1, INT64))


def _cumsum(b: Builder, node: Node) -> str:
    x, axis = b[node.inputs[0]], b.const(np.int64(node.attrs["axis"]))
    if node.dtype != FLOAT:
        return b("CumSum", x, axis)
    return b.cast(b("CumSum", b.cast(x, DOUBLE), axis), FLOAT)


def _power(b: Builder, node: Node) -> str:
    return b("Pow", b[node.inputs[0]], b.const(node.attrs["exponent"], node.dtype))


WRITERS: dict[str, Callable[[Builder, Node], str]] = {
    **dict.fromkeys(_RENAMED, _renamed),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **selection.WRITERS,
    "arange": _arange,
    "avg_pool": _windowed("AveragePool"),
    "cast": lambda b, node: b.cast(b[node.inputs[0]], node.dtype),
    "clip": _clip,
    "conv": _conv,
    "conv_transpose": _windowed("ConvTranspose"),
    "count_to": sequences.count_to,
    "cumsum": _cumsum,
    "dequantize": qdq.dequantize,
    "expand": lambda b, node: b("Expand", b[node.inputs[0]], b.shape(node.shape)),
    "floor_div": lambda b, node: b.floor_div(*(b[operand] for operand in node.inputs)),
    "gelu_tanh": lambda b, node: b("Gelu", b[node.inputs[0]], approximate="tanh"),
    "linear": _linear,
    "max_pool": _windowed("MaxPool"),
    "pad": _pad,
    "power": _power,
    "quantize": qdq.quantize,
    "reduce_segments": sequences.reduce_segments,
    "reshape": _reshape,
    "resize": _resize,
    "size": lambda b, node: b.scalar(node.attrs["value"]),
    "slice": _slice,
    "transpose": _transpose,
    "whole_layer": sequences.whole_layer,
}


def has_writer(node: Node) -> bool:
    """A user's op may share a built-in one's name, but not its writer."""
    if node.dtype == DOUBLE and node.op.expand:
        return False  # attributes are float32, and runtimes have few ops in float64
    if node.op is ops.dequantize:
        return qdq.is_standard(node)
    if node.op is ops.pad:
        return node.attrs["mode"] in _PAD_MODES
    if node.op is ops.resize:
        return _resize_is_standard(node)
    return node.op.name in WRITERS and OPS[node.op.name] is node.op
