import itertools

import numpy as np
import pytest

from graphq.errors import GraphqError
from graphq.ir import FLOAT, INT32, INT64, ops, reference
from tests.support.kernels import run_guarded

WIDTHS = (1, 2, 3, 7, 16, 17, 63, 64, 65, 130)
SPECIAL = np.array(
    [0, -0.0, 1, -1, 1e-30, 20, -20, 80, -80, 1e4, -1e4, np.inf, -np.inf, np.nan], FLOAT
)
UNARY = [
    *(ops.neg, ops.absolute, ops.floor, ops.rint, ops.ceil, ops.sqrt, ops.rsqrt, ops.exp, ops.log),
    *(ops.sin, ops.cos, ops.tanh, ops.erf, ops.relu, ops.leaky_relu, ops.elu, ops.hardsigmoid),
    *(ops.hardswish, ops.sigmoid, ops.silu, ops.softplus, ops.mish, ops.gelu, ops.gelu_tanh),
]


def test_functions_match_numpy_over_their_whole_range(draft, target):
    values = np.concatenate([SPECIAL, np.linspace(-12, 12, 997, dtype=FLOAT)])
    x = draft.given(values)
    graph = draft.graph(*(op(x) for op in UNARY))
    results = run_guarded(graph, draft.arrays, target)
    for op, result, expected in zip(UNARY, results, reference.run(graph, [values]), strict=True):
        np.testing.assert_allclose(result, expected, 3e-6, 2e-6, err_msg=op.name)


@pytest.mark.parametrize("dtype", [INT32, INT64])
def test_integer_and_boolean_ops(draft, target, dtype):
    width = draft.choose(*WIDTHS)
    a, b = (
        draft.given(draft.rng.integers(-4, 5, s, dtype), (0, 1)) for s in ((5, width), (width,))
    )
    chosen = ops.logical_or(ops.less(a, b), ops.logical_and(ops.equal(a, 2), ops.less_equal(b, 0)))
    draft.check(
        target,
        ops.floor_div(a, b),
        ops.where(chosen, ops.maximum(a, b), ops.absolute(a * b - 3)),
        ops.logical_not(chosen),
        ops.cast(ops.cast(a, dtype=FLOAT) * 1.5, dtype=INT64) + ops.cast(chosen, dtype=INT64),
        ops.cumsum(a, axis=draft.choose(0, 1)),
    )


@pytest.mark.parametrize("case", range(3))
def test_norms_and_softmax(draft, target, case):
    width, free = draft.choose(*WIDTHS[2:]), draft.choose((0, 1), (0, 1, 2))
    x = draft.floats(2, 5, width, free=free)
    normed = ops.layer_norm(x, draft.normal(width), draft.normal(width), eps=1e-5)
    scale = ops.row_scale(normed)
    draft.check(
        target,
        normed,
        scale,
        ops.quantize(normed, scale, np.uint8(128)),
        ops.softmax(x, axis=draft.choose(1, 2)),
        ops.log_softmax(x * 3, axis=2),
    )


@pytest.mark.parametrize("groups", [2, 6])
def test_group_norm(draft, target, groups):
    x = draft.floats(2, 6, 5, 19, free=(0, 2, 3))
    draft.check(
        target, ops.group_norm(x, draft.normal(6), draft.normal(6), groups=groups, eps=1e-5)
    )


@pytest.mark.parametrize("axes", [(0,), (2,), (1, 2), (0, 2, 3), (0, 1, 2, 3)])
def test_reductions(draft, target, axes):
    x = draft.floats(2, draft.choose(*WIDTHS), 4, 9, free=draft.choose((), (0, 1, 2, 3)))
    x = draft.choose(x, ops.transpose(x, axes=(0, 3, 2, 1)))
    reduce = draft.choose(ops.reduce_max, ops.reduce_min)
    draft.check(
        target, ops.mean(x + 1, axes=axes), reduce(x, axes=axes), ops.argmax(x, axis=axes[-1])
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling(draft, target, rank):
    shape, free = (2, draft.choose(*WIDTHS), *(9, 6, 7)[:rank]), (0, *range(2, 2 + rank))
    x = draft.choose(
        ops.dequantize(draft.bytes(*shape, free=free), *draft.parameters()),
        draft.floats(*shape, free=free),
    )
    window = {
        "window": tuple(draft.choose(2, 3) for _ in range(rank)),
        "stride": tuple(draft.choose(1, 2) for _ in range(rank)),
        "padding": tuple((draft.choose(0, 1), draft.choose(0, 1)) for _ in range(rank)),
        "ceil_mode": draft.choose(True, False),
    }
    largest = ops.max_pool(x, dilation=(draft.choose(1, 2),) * rank, **window)
    draft.check(
        target,
        ops.quantize(largest, *draft.parameters()),
        ops.avg_pool(x, count_padding=draft.choose(True, False), **window),
        ops.adaptive_avg_pool(x, size=(4, 1, 9)[:rank]),
        ops.adaptive_max_pool(x, size=(2, 4, 1)[:rank]),
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "circular"])
def test_padding_slices_and_joins(draft, target, mode):
    x = draft.floats(2, draft.choose(*WIDTHS), 5, 6, free=(0, 2, 3))
    padded = ops.pad(ops.relu(x), padding=((0, 0), (0, 0), (1, 2), (2, 0)), mode=mode, value=1.5)
    part = ops.sliced(ops.sliced(padded, 2, 1, -2), 3, 2, None)
    both = ops.concat(part, x * 2, x, axis=1)
    draft.check(
        target, padded, ops.reshaped(ops.concat(both, ops.exp(x), axis=1), (x.shape[0], -1))
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(draft, target, mode):
    x = ops.dequantize(draft.bytes(2, 5, 4, 7, free=(0, 2, 3)), *draft.parameters((5, 1, 1)))
    size = (x.shape[2] * 2, 11)
    draft.check(target, ops.resize(x, size=size, mode=mode, coordinates="half_pixel"))


@pytest.mark.parametrize("channels", [1, 3, 4, 20])
def test_an_image_is_quantized_straight_into_channels_last(draft, target, channels):
    x = draft.floats(2, channels, 7, draft.choose(5, 16, 37), free=draft.choose((), (0, 2, 3)))
    q = ops.quantize(x, *draft.parameters((channels, 1, 1)))
    program = draft.check(target, ops.transpose(q, axes=(0, 2, 3, 1)))
    assert len(program.kernels) <= 2


@pytest.mark.parametrize("bad", [-1, 9])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_is_refused(draft, target, axis, bad):
    index = draft.given(np.array([[0, 8, 3], [2, 2, 5]]), free=(0, 1))
    graph = draft.graph(ops.take(draft.normal(9, 9), index, axis=axis))
    draft.check(target, *graph.outputs)
    with pytest.raises(GraphqError, match="out of range"):
        run_guarded(graph, [np.array([[0, 8, bad]])], target)


def test_quantize_saturates_huge_values(draft, target):
    x = draft.given(np.array([3e38, -3e38, 1e30, -1e30, 0.125, 0.375] * 11, FLOAT), free=(0,))
    graph = draft.graph(ops.quantize(x, np.float32(0.25), np.uint8(0)))
    assert run_guarded(graph, draft.arrays, target)[0].tolist() == [255, 0, 255, 0, 0, 2] * 11


@pytest.mark.parametrize("by_row", [False, True])
def test_quantize_refuses_nan_and_infinity(draft, target, by_row):
    x = draft.floats(2, 70, free=(0, 1)) * 0.3 + 0.1
    scale = ops.row_scale(x) if by_row else np.float32(0.1)
    graph = draft.graph(ops.quantize(x, scale, np.uint8(128)))
    for bad, at in itertools.product((np.nan, np.inf, -np.inf), (0, 69)):
        values = np.ones((2, 70), FLOAT)
        values[1, at] = bad
        with pytest.raises(GraphqError, match="NaN or an infinity"):
            run_guarded(graph, [values], target)


def test_minus_infinity_that_never_reaches_a_quantize_is_allowed(draft, target):
    x = draft.given(np.array([-np.inf, 3] * 20, FLOAT).reshape(1, 2, 20))
    pooled = ops.max_pool(x, window=(2,), stride=(2,), padding=((0, 0),), dilation=(1,))
    results = [ops.quantize(y, np.float32(1), np.uint8(0)) for y in (pooled, ops.relu(x))]
    found = run_guarded(draft.graph(*results), draft.arrays, target)
    assert [y.ravel().tolist() for y in found] == [[3] * 20, [0, 3] * 20]


@pytest.mark.parametrize("free", [(), (0, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_does_not_drift(draft, target, axis, free):
    values = np.full((300_001, 3) if axis == 0 else (3, 300_001), 0.1, FLOAT)
    x = draft.given(values, free=free)
    graph = draft.graph(ops.reduce_sum(x, axes=(axis,)), ops.cumsum(x, axis=axis))
    total, running = run_guarded(graph, draft.arrays, target)
    exact = values.cumsum(axis, float)
    np.testing.assert_allclose(total, exact.max(), rtol=5e-6)
    np.testing.assert_allclose(running, exact, rtol=1e-7)


@pytest.mark.parametrize("result", ["floats", "bytes", "flags"])
def test_a_change_of_layout(draft, target, result):
    shape = (2, draft.choose(*WIDTHS[3:]), 3, draft.choose(*WIDTHS[3:]))
    x = draft.floats(*shape, free=draft.choose((), (0, 1, 2, 3))) * 2
    y = {"floats": x, "bytes": ops.quantize(x, *draft.parameters()), "flags": ops.less(x, 0)}[
        result
    ]
    draft.check(target, ops.transpose(y, axes=(0, 2, 3, 1)))


def test_scalars(draft, target):
    scalar = ops.reshape(ops.mean(draft.floats(3, 4, free=(0,)), axes=(0, 1)), shape=())
    draft.check(target, scalar + 1, ops.less(0, scalar), draft.floats() * scalar)


@pytest.mark.parametrize("free", [(), (0, 1, 2)])
def test_float64_keeps_its_digits_in_kernels(draft, target, free):
    x = draft.given(1.7e9 + np.random.default_rng(0).random((2, 19, 37)), free=free)
    centred = x - ops.mean(x, axes=(2,))
    graph = draft.graph(
        ops.cast(ops.transpose(centred, axes=(0, 2, 1)), dtype=FLOAT),
        ops.sqrt(ops.absolute(x - ops.reduce_max(x, axes=(1,))) + 1) / 0.7,
        ops.cumsum(ops.where(ops.less(centred, 0), ops.floor(x), -x), axis=1),
        ops.max_pool(x, window=(2,), stride=(2,), padding=((1, 0),), dilation=(1,)),
        ops.argmax(x, axis=2),
        ops.cast(x * 1000, dtype=INT64),
    )
    found = run_guarded(graph, draft.arrays, target)
    for y, wanted in zip(found, reference.run(graph, draft.arrays), strict=True):
        np.testing.assert_allclose(y, wanted, rtol=0, atol=2e-5, strict=True)
