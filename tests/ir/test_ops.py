"""Each op's NumPy meaning and shape rule, held to torch at sizes that the graph leaves free."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from graphq import GraphqError
from graphq.ir import BOOL, INT64, OPS, UINT8, Graph, const, ops, reference
from graphq.ir.size import resolve
from tests.support.graphs import given, graph_of, normal

X = given("n", 4, "h", "w")
SIZES = {"n": 2, "h": 7, "w": 6}
VALUES = normal(2, 4, 7, 6) * 2
W, WT, B, ROW, MATRIX = normal(6, 2, 3, 2), normal(4, 3, 3, 2), normal(6), normal(6), normal(6, 6)
SCALE, SHIFT = normal(4), normal(4)
t = torch.from_numpy
WINDOW = {"stride": (2, 1), "padding": ((1, 1), (0, 0))}
SAME_NAME = ["relu", "sigmoid", "silu", "softplus", "mish", "gelu", "elu", "leaky_relu", "tanh"]
SAME_NAME += ["hardswish", "hardsigmoid"]
IN_TORCH = ["neg", "floor", "ceil", "exp", "sin", "cos", "erf", "absolute"]

CASES = [
    *((OPS[name](X), getattr(F, name)) for name in SAME_NAME),
    *((OPS[name](X), getattr(torch, name)) for name in IN_TORCH),
    *((OPS[n](X * X), lambda x, n=n: getattr(torch, n)(x * x)) for n in ("sqrt", "rsqrt", "log")),
    *((X**n, lambda x, n=n: x**n) for n in (0, 1, 3, -2, 11)),
    ((X * X) ** 1.5, lambda x: (x * x) ** 1.5),
    (ops.rint(ops.floor(X) / 2), lambda x: (x.floor() / 2).round()),
    (ops.gelu_tanh(X), lambda x: F.gelu(x, approximate="tanh")),
    (ops.prelu(X, SCALE[:, None, None]), lambda x: F.prelu(x, t(SCALE))),
    (ops.clip(X, low=-1.0, high=0.5), lambda x: x.clamp(-1, 0.5)),
    (ops.floor_div(ops.cast(X * 9, dtype=INT64), 4), lambda x: (x * 9).long() // 4),
    (
        ops.logical_or(ops.equal(ops.floor(X), 1), ops.logical_not(ops.less(X, 3))),
        lambda x: (x.floor() == 1) | (x >= 3),
    ),
    (
        ops.conv(X, W, B, dilation=(1, 2), groups=2, **WINDOW),
        lambda x: F.conv2d(x, t(W), t(B), (2, 1), (1, 0), (1, 2), 2),
    ),
    (
        ops.conv_transpose(X, WT, B, output_padding=(1, 0), dilation=(1, 2), groups=2, **WINDOW),
        lambda x: F.conv_transpose2d(x, t(WT), t(B), (2, 1), (1, 0), (1, 0), 2, (1, 2)),
    ),
    (ops.linear(X, MATRIX, ROW), lambda x: F.linear(x, t(MATRIX), t(ROW))),
    (ops.matmul(X, MATRIX), lambda x: x @ t(MATRIX)),
    (
        ops.attention(X, X * 2, -X, scale=0.3, causal=True),
        lambda x: F.scaled_dot_product_attention(x, x * 2, -x, scale=0.3, is_causal=True),
    ),
    *(
        (
            ops.max_pool(X, window=(2, 3), dilation=(2, 1), ceil_mode=ceil, **WINDOW),
            lambda x, ceil=ceil: F.max_pool2d(x, (2, 3), (2, 1), (1, 0), (2, 1), ceil),
        )
        for ceil in (False, True)
    ),
    *(
        (
            ops.avg_pool(X, window=(4, 3), ceil_mode=True, count_padding=counted, **WINDOW),
            lambda x, counted=counted: F.avg_pool2d(x, (4, 3), (2, 1), (1, 0), True, counted),
        )
        for counted in (False, True)
    ),
    (ops.adaptive_avg_pool(X, size=(3, 4)), lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
    (ops.adaptive_max_pool(X, size=(3, 4)), lambda x: F.adaptive_max_pool2d(x, (3, 4))),
    (ops.resize(X, size=(10, 4)), lambda x: F.interpolate(x, (10, 4))),
    *(
        (
            ops.resize(X, size=(10, 4), mode=mode, coordinates=coordinates),
            lambda x, m=mode, c=coordinates: F.interpolate(
                x, (10, 4), mode=f"bi{m}", align_corners=c == "align_corners"
            ),
        )
        for mode in ("linear", "cubic")
        for coordinates in ("half_pixel", "align_corners")
    ),
    *(
        (
            ops.pad(X, padding=((0, 0), (0, 0), (2, 0), (1, 3)), mode=mode),
            lambda x, mode=mode: F.pad(x, (1, 3, 2, 0), mode),
        )
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    (
        ops.batch_norm(X, SCALE, SHIFT),
        lambda x: x * t(SCALE)[:, None, None] + t(SHIFT)[:, None, None],
    ),
    (ops.layer_norm(X, ROW, B, eps=0.1), lambda x: F.layer_norm(x, [6], t(ROW), t(B), 0.1)),
    (ops.rms_norm(X, ROW, eps=0.1), lambda x: F.rms_norm(x, [6], t(ROW), 0.1)),
    *(
        (
            ops.group_norm(X, SCALE, SHIFT, groups=groups, eps=0.1),
            lambda x, groups=groups: F.group_norm(x, groups, t(SCALE), t(SHIFT), 0.1),
        )
        for groups in (2, 4)
    ),
    (ops.softmax(X * 50, axis=2), lambda x: (x * 50).softmax(2)),
    (ops.log_softmax(X * 50, axis=1), lambda x: (x * 50).log_softmax(1)),
    (ops.mean(X, axes=(0, 2)), lambda x: x.mean((0, 2), True)),
    (ops.reduce_min(X, axes=(3,)), lambda x: x.amin(3, True)),
    (ops.argmax(X, axis=2), lambda x: x.argmax(2, True)),
    (ops.cumsum(X, axis=3), lambda x: x.cumsum(3)),
    (
        ops.reshaped(ops.transpose(X, axes=(0, 2, 3, 1)), (-1, 4)),
        lambda x: x.movedim(1, 3).reshape(-1, 4),
    ),
    *(
        (ops.sliced(X, 2, *bounds), lambda x, bounds=bounds: x[:, :, slice(*bounds)])
        for bounds in ((1, -1, 2), (-3, None), (-99, 99), (5, 2))
    ),
    (ops.take(X, np.array([[3, 0]]), axis=1), lambda x: x[:, torch.tensor([[3, 0]])]),
]


@pytest.mark.parametrize(("node", "expected"), CASES, ids=[node.op.name for node, _ in CASES])
def test_an_op_means_what_torch_does_and_has_the_type_that_it_says(node, expected):
    (found,) = reference.run(graph_of(node), [VALUES])
    assert (found.dtype, found.shape) == (node.dtype, resolve(node.shape, dict(SIZES)))
    torch.testing.assert_close(t(found.copy()), expected(t(VALUES)), rtol=1e-4, atol=2e-5)


def test_quantizing_rounds_ties_to_even_and_saturates():
    x, parameters = given(5), (np.float32(0.5), np.uint8(10))
    q = ops.quantize(x, *parameters)
    values = np.float32([0.25, 0.75, -99, 999, -1])
    whole, back = reference.run(graph_of(q, ops.dequantize(q, *parameters)), [values])
    assert (whole.dtype, whole.tolist()) == (UINT8, [10, 12, 0, 255, 8])
    assert back.tolist() == [0, 1, -5, 122.5, -1]


def test_a_rows_scale_is_never_zero():
    (scales,) = reference.run(
        graph_of(ops.row_scale(given(2, 2))), [np.float32([[1, -254], [0, 0]])]
    )
    assert scales[0] == 2
    assert scales[1] > 0


def test_a_query_with_no_key_left_gives_zeros():
    q = given(2, 3)
    node = ops.attention(q, q, q, np.float32([[0, -np.inf], [-np.inf, -np.inf]]), scale=1.0)
    (result,) = reference.run(graph_of(node), [values := normal(2, 3)])
    np.testing.assert_allclose(result, [values[0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: X + normal(3, 1, 1), "sizes must agree"),
        (lambda: X + ops.cast(X, dtype=INT64), "cast first"),
        (lambda: ops.exp(ops.cast(X, dtype=BOOL)), "cast first"),
        (lambda: ops.exp(X, X), "wrong operands"),
        (lambda: ops.where(X, X, X), "must be boolean"),
        (lambda: ops.transpose(X, axes=(0, 1, 1, 2)), "not distinct axes"),
        (lambda: ops.softmax(X, axis=-1), "not distinct axes"),
        (lambda: ops.reshape(const(normal(6)), shape=(4,)), "number of values"),
        (lambda: ops.expand(X, shape=(1, 5, 1, 1)), "size 1 can stretch"),
        (lambda: ops.slice_(X, axis=1, start=2, stop=5), "inside its axis"),
        (lambda: ops.concat(X, const(normal(4)), axis=0), "is unlike"),
        (lambda: ops.conv(X, W, B, dilation=(1, 1), **WINDOW), "channels must match"),
        (lambda: ops.linear(given(2, 5), MATRIX, ROW), "features must match"),
        (lambda: ops.group_norm(X, SCALE, SHIFT, groups=3, eps=1.0), "must divide"),
        (lambda: ops.resize(X, size=(2, 2), mode="area"), "unknown mode"),
    ],
)
def test_an_op_that_can_never_run_is_refused_when_it_is_built(build, message):
    with pytest.raises(GraphqError, match=message):
        build()


def test_an_index_out_of_range_is_an_error():
    graph = graph_of(ops.take(const(normal(3, 2)), given(1, dtype=INT64), axis=0))
    for index in (-1, 3):
        with pytest.raises(GraphqError, match="out of range"):
            reference.run(graph, [np.array([index])])


def test_sixteen_bits_round_to_even_and_clip():
    x = given(5)
    levels = [ops.quantize(x, np.float32(1), zero) for zero in (np.uint16(32768), np.int16(0))]
    values = np.float32([-1e9, -0.5, 1.5, 300, 1e9])
    unsigned, signed = reference.run(Graph((x,), tuple(levels)), [values])
    np.testing.assert_array_equal(unsigned, np.uint16([0, 32768, 32770, 33068, 65535]), strict=True)
    np.testing.assert_array_equal(signed, np.int16([-32768, 0, 2, 300, 32767]), strict=True)


def test_a_row_scale_reaches_as_far_as_its_bits():
    [scale] = reference.run(graph_of(ops.row_scale(given(2), bits=16)), [np.float32([1, -65534])])
    assert scale.tolist() == [2]
    with pytest.raises(GraphqError, match="8 or 16"):
        ops.row_scale(given(2), bits=12)
