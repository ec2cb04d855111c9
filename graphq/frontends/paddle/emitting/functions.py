"""graphq's ops in Paddle's own. The same table serves dynamic mode, training and static mode.

An entry takes tensors by position and attributes by keyword. A size is an ``int``, or in static
mode a scalar tensor, which no window takes as its padding. An op with no entry is run through
its expansion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import functional as F

from graphq.frontends.paddle import pir
from graphq.frontends.paddle.emitting import recurrence, selection
from graphq.ir import Encoding, ops
from graphq.ir.ops.windows import floor_padding

Tensor = Any
Pairs = Sequence[tuple[Any, Any]]
Ints = Sequence[int]

_FORMATS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _is_fixed(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int) for value in values)


def scalar(size: Any) -> Tensor:
    return paddle.full([], size, "int64") if isinstance(size, int) else size


def _flat(padding: Pairs) -> list[Any]:
    return [width for pair in padding for width in pair]


def _widths(padding: Pairs) -> list[int]:
    return [a for a, _ in padding] if all(a == b for a, b in padding) else _flat(padding)


def _pad(x: Tensor, *, padding: Pairs, mode: str = "constant", value: float = 0) -> Tensor:
    """Never as Paddle's ``pad`` op, whose oneDNN kernel writes out of bounds."""
    untouched = _is_fixed(_flat(padding[:2])) and not any(_flat(padding[:2]))
    if not (untouched and 3 <= x.ndim <= 5 and x.dtype == paddle.float32):
        return NotImplemented
    widths = [*_flat(padding[:1:-1]), *[0] * (10 - 2 * x.ndim)]
    added = list(range(2, 7 - x.ndim))
    y = paddle.unsqueeze(x, added) if added else x
    y = paddle._C_ops.pad3d(y, widths, mode, float(value), "NCDHW")
    return paddle.squeeze(y, added) if added else y


def _planar(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """``op``, which takes two or three spatial axes, on one too."""
    idle = {"window": 1, "stride": 1, "dilation": 1, "size": 1, "output_padding": 0}

    def run(x: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
        if x.ndim > 3:
            return op(x, *others, **attrs)
        first = {**idle, "padding": (0, 0)}
        attrs = {k: (first[k], *v) if k in first else v for k, v in attrs.items()}
        weights = [w if w is None or w.ndim == 1 else paddle.unsqueeze(w, 2) for w in others]
        y = op(paddle.unsqueeze(x, 2), *weights, **attrs)
        return y if y is NotImplemented else paddle.squeeze(y, 2)

    return run


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    return y + (bias if bias.ndim > 1 else paddle.reshape(bias, [1, -1, *[1] * (y.ndim - 2)]))


@_planar
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Ints,
    padding: Pairs,
    dilation: Ints,
    groups: int,
) -> Tensor:
    window = (x, weight, list(stride), _widths(padding), "EXPLICIT")
    if x.ndim == 5:
        return _biased(paddle._C_ops.conv3d(*window, groups, list(dilation), "NCDHW"), bias)
    if groups > 1 and weight.shape[1] == 1:
        return _biased(
            paddle._C_ops.depthwise_conv2d(*window, groups, list(dilation), "NCHW"), bias
        )
    return _biased(paddle._C_ops.conv2d(*window, list(dilation), groups, "NCHW"), bias)


@_planar
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Ints,
    padding: Pairs,
    output_padding: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    op = paddle._C_ops.conv2d_transpose if x.ndim == 4 else paddle._C_ops.conv3d_transpose
    widths = _widths(padding)
    extra = list(output_padding) if any(output_padding) else []
    y = op(x, weight, list(stride), widths, extra, [], "EXPLICIT", groups, list(dilation), "NCHW")
    return _biased(y, bias)


def _pool(
    x: Tensor,
    kind: str,
    window: Sequence[Any],
    stride: Ints = (),
    padding: Pairs = (),
    adaptive: bool = False,
) -> Tensor:
    """In floor mode, and with the padding not counted."""
    rank = x.ndim - 2
    op = paddle._C_ops.pool2d if rank == 2 else paddle._C_ops.pool3d
    sizes = list(window), list(stride) or [1] * rank, _widths(padding) or [0] * rank
    return op(x, *sizes, False, True, _FORMATS[rank], kind, False, adaptive, "EXPLICIT")


@_planar
def _max_pool(
    x: Tensor, *, window: Ints, stride: Ints, padding: Pairs, dilation: Ints, ceil_mode: bool
) -> Tensor:
    if set(dilation) != {1} or not paddle.is_floating_point(x):
        return NotImplemented
    padding = floor_padding(window, stride, padding, dilation, ceil_mode)
    return _pool(x, "max", window, stride, padding)


@_planar
def _avg_pool(
    x: Tensor, *, window: Ints, stride: Ints, padding: Pairs, ceil_mode: bool, count_padding: bool
) -> Tensor:
    reach = floor_padding(window, stride, padding, [1] * len(window), ceil_mode)
    if count_padding and any(_flat(padding)):
        x = _pad(x, padding=[(0, 0), (0, 0), *padding])
        if x is NotImplemented:
            return NotImplemented
        reach = [(0, far - b) for (_, far), (_, b) in zip(reach, padding, strict=True)]
    return _pool(x, "avg", window, stride, reach)


@_planar
def _adaptive_max_pool(x: Tensor, *, size: Ints) -> Tensor:
    return (F.adaptive_max_pool2d if x.ndim == 4 else F.adaptive_max_pool3d)(x, list(size))


def _mean(x: Tensor, *, axes: Ints) -> Tensor:
    if x.ndim == 4 and tuple(axes) == (2, 3):  # the form that Paddle's inference passes know
        return _pool(x, "avg", [1, 1], adaptive=True)
    return paddle.mean(x, list(axes), keepdim=True) if axes else x


def _resize(
    x: Tensor, *, size: Sequence[Any], mode: str, coordinates: str, factors: Sequence[float] | None
) -> Tensor:
    rank = len(size)
    name = {"nearest": "nearest", "linear": _LINEAR[rank], "cubic": "bicubic"}[mode]
    centred = "half_pixel_or_first" if rank == 2 else "half_pixel"
    if "half" in coordinates and (factors or all(isinstance(n, int) and n > 1 for n in size)):
        coordinates = centred
    known = {"nearest": ["asymmetric"], "cubic": [centred]}
    usual = coordinates in known.get(mode, ["asymmetric", "align_corners", centred])
    whole = not any(factor % 1 for factor in factors or ())
    if not (usual and whole and rank in {"nearest": (2, 3), "cubic": (2,)}.get(mode, _LINEAR)):
        return NotImplemented
    return F.interpolate(
        x,
        size=None if factors else list(size),
        scale_factor=list(factors) if factors else None,
        mode=name,
        align_corners=coordinates == "align_corners",
        align_mode=int(coordinates == "asymmetric"),
        data_format=_FORMATS[rank],
    )


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, scale: float, causal: bool
) -> Tensor:
    if mask is not None or causal:
        return NotImplemented
    scores = paddle.matmul(q * scale if scale != 1 else q, k, transpose_y=True)
    return paddle.matmul(F.softmax(scores, -1), v)


def _slice(x: Tensor, *, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    if step == 1:
        return paddle.slice(x, [axis], [start], [stop])
    return paddle.strided_slice(x, [axis], [start], [stop], [step])


def _take(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    if axis == 0 and x.ndim == 2 and index.ndim > 1 and x.dtype == paddle.float32:
        return F.embedding(index, x)
    return paddle.gather(x, paddle.flatten(index), axis)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    encoding = Encoding.of_dtype(pir.numpy_dtype(zero.dtype))
    levels = paddle.round(x / scale) + paddle.cast(zero, "float32")
    return paddle.cast(paddle.clip(levels, encoding.low, encoding.high), zero.dtype)


def _clip(x: Tensor, *, low: float, high: float) -> Tensor:
    if (low, high) == (0, 6):
        return F.relu6(x)
    return paddle.clip(x, None if low == -math.inf else low, None if high == math.inf else high)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = paddle.matmul(x, weight, transpose_y=True)
    return y if bias is None else y + bias


def _batch_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _biased(x * paddle.reshape(scale, [1, -1, *[1] * (x.ndim - 2)]), shift)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *, axes: reduce(x, list(axes), keepdim=True) if axes else x


_IN_PADDLE = (*ops.elementwise_primitives(), "ceil", "rsqrt", "matmul")
_IN_FUNCTIONAL = ("relu", "sigmoid", "mish", "gelu", "hardswish", "softplus")

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(paddle, name) for name in _IN_PADDLE if hasattr(paddle, name)},
    **{name: getattr(F, name) for name in _IN_FUNCTIONAL},
    "absolute": paddle.abs,
    "adaptive_avg_pool": _planar(lambda x, *, size: _pool(x, "avg", size, adaptive=True)),
    "adaptive_max_pool": _adaptive_max_pool,
    "arange": lambda *, count: paddle.arange(*map(scalar, (0, count, 1)), dtype="int64"),
    "argmax": lambda x, *, axis: paddle.argmax(x, axis, keepdim=True),
    "attention": _attention,
    "avg_pool": _avg_pool,
    "batch_norm": _batch_norm,
    "cast": lambda x, *, dtype: paddle.cast(x, dtype.name),
    "clip": _clip,
    "concat": lambda *parts, axis: paddle.concat(list(parts), axis),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "count_to": lambda count, **_: [paddle.arange(scalar(0), count, scalar(1), dtype="int64")],
    "cumsum": lambda x, *, axis: paddle.cumsum(x, axis),
    "div": paddle.divide,
    "elu": lambda x, *, alpha: F.elu(x, alpha),
    "expand": lambda x, *, shape: paddle.expand(x, list(shape)),
    "floor_div": paddle.floor_divide,
    "gelu_tanh": lambda x: F.gelu(x, approximate=True),
    "group_norm": lambda x, w, b, *, groups, eps: paddle._C_ops.group_norm(
        x, w, b, eps, groups, "NCHW"
    ),
    "hardsigmoid": lambda x, *, slope, offset: F.hardsigmoid(x, slope, offset),
    "layer_norm": lambda x, w, b, *, eps: paddle._C_ops.layer_norm(x, w, b, eps, x.ndim - 1),
    "leaky_relu": lambda x, *, slope: F.leaky_relu(x, slope),
    "less": paddle.less_than,
    "linear": _linear,
    "log_softmax": lambda x, *, axis: F.log_softmax(x, axis),
    "max_pool": _max_pool,
    "mean": _mean,
    "mul": paddle.multiply,
    "pad": _pad,
    "quantize": _quantize,
    "recurrent": recurrence.recurrent,
    "reduce_max": _reduction(paddle.max),
    "reduce_min": _reduction(paddle.min),
    "reduce_sum": _reduction(paddle.sum),
    "reshape": lambda x, *, shape: paddle.reshape(x, list(shape)),
    "resize": _resize,
    "rint": paddle.round,
    "silu": F.swish,
    "size": lambda *, value: scalar(value),
    "slice": _slice,
    "softmax": lambda x, *, axis: F.softmax(x, axis),
    "sub": paddle.subtract,
    "take": _take,
    "transpose": lambda x, *, axes: paddle.transpose(x, list(axes)),
    **selection.FUNCTIONS,
    "whole_layer": recurrence.whole_layer,
}
