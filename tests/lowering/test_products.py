from unittest import mock

import numpy as np
import pytest

from graphq.ir import const, ops
from graphq.lowering import Program
from graphq.lowering.kernels.products import winograd
from tests.support.kernels import ARM, guard_pages, run_guarded

CHANNELS = (1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 64, 65, 96, 130)


def geometry(draft, rank):
    window = tuple(draft.choose(1, 2, 3, 3, 5) for _ in range(rank))
    padded = draft.choose(True, True, False)
    attrs = {
        "stride": tuple(draft.choose(1, 1, 2, 3) for _ in window),
        "dilation": tuple(draft.choose(1, 1, 2) for _ in window),
        "padding": tuple(
            (draft.choose(0, 1, 2) * padded, draft.choose(0, 1) * padded) for _ in window
        ),
    }
    extra = (0, 1, 2, 4, 7, 12, 37)[: 9 - 2 * rank]
    sizes = [
        (k - 1) * d + 1 + draft.choose(*extra)
        for k, d in zip(window, attrs["dilation"], strict=True)
    ]
    return window, sizes, attrs


def operands(draft, int8, shape, weight_shape, axis=0, scale_by_channel=False):
    free = draft.choose((), (0, *range(2, len(shape))))
    if not int8:
        weight = draft.normal(*weight_shape) / np.sqrt(np.prod(weight_shape) / weight_shape[axis])
        return draft.floats(*shape, free=free), weight
    scale, zero = draft.parameters((shape[1], *[1] * (len(shape) - 2)), 0.01)
    x = ops.dequantize(
        draft.bytes(*shape, free=free), scale if scale_by_channel else scale.max(), zero
    )
    return x, draft.int8_weight(weight_shape, axis)


def check_with_epilogue(draft, target, y, int8):
    activation = draft.choose(ops.relu, ops.hardswish, ops.silu, lambda x: x)
    parameters = draft.parameters(draft.choose((), (y.shape[1], *[1] * (y.rank - 2))))
    quantized = ops.quantize(activation(y), *parameters)
    program = draft.check(target, *draft.choose([quantized], [quantized], [y], [y, quantized]))
    weighted = [k for k in program.kernels if any(node.op in ops.WEIGHT_OPS for node in k.nodes)]
    assert any(kernel.int8 for kernel in weighted) == int8


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(draft, target, rank, int8):
    window, sizes, attrs = geometry(draft, rank)
    groups = draft.choose(1, 1, 1, 2, 6)
    inputs, outputs = (draft.choose(*CHANNELS[: 14 if groups == 1 else 9]) for _ in "io")
    shape = (draft.choose(1, 2), inputs * groups, *sizes)
    x, weight = operands(draft, int8, shape, (outputs * groups, inputs, *window))
    y = ops.conv(x, weight, draft.normal(outputs * groups), groups=groups, **attrs)
    check_with_epilogue(draft, target, y, int8)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_depthwise_convolution(draft, target, rank, int8):
    window, sizes, attrs = geometry(draft, rank)
    channels, repeats = draft.choose(*CHANNELS[1:]), draft.choose(1, 1, 1, 2)
    shape, outputs = (draft.choose(1, 2), channels, *sizes), channels * repeats
    x, weight = operands(draft, int8, shape, (outputs, 1, *window), scale_by_channel=True)
    y = ops.conv(x, weight, draft.normal(outputs), groups=channels, **attrs)
    check_with_epilogue(draft, target, y, int8)


@pytest.mark.parametrize(("rows", "stride"), [(3, 1), (5, 1), (7, 3)])
def test_depthwise_rows_that_share_their_lines_are_exact(draft, target, rows, stride):
    x, one = draft.bytes(1, 40, 23, 6, free=(2, 3)), np.float32(1)
    whole = draft.rng.integers(-128, 128, (40, 1, rows, 3), np.int8)
    x, weight = ops.dequantize(x, one, np.uint8(77)), ops.dequantize(whole, one, np.int8(0))
    attrs = {"stride": (stride, 1), "dilation": (1, 1), "padding": ((rows // 2,) * 2, (1, 1))}
    y = ops.conv(x, weight, np.zeros(40, np.float32), groups=40, **attrs)
    draft.check(target, y, tolerance=0)


@pytest.mark.parametrize("int8", [True, False])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolution(draft, target, rank, int8):
    window, sizes, attrs = geometry(draft, rank)
    groups, inputs, outputs = draft.choose(1, 1, 2, 5), draft.choose(1, 3, 8), draft.choose(1, 3, 8)
    shape = (draft.choose(1, 2), inputs * groups, *(size + 3 for size in sizes))
    x, weight = operands(draft, int8, shape, (inputs * groups, outputs, *window), axis=1)
    extra = tuple(int(draft.rng.integers(stride)) for stride in attrs["stride"])
    bias = draft.normal(outputs * groups)
    y = ops.conv_transpose(x, weight, bias, groups=groups, output_padding=extra, **attrs)
    check_with_epilogue(draft, target, y, int8)


@pytest.mark.parametrize(("outputs", "stride"), [(1, (2, 2)), (2, (2, 1)), (1, (1, 3))])
def test_few_upsampled_channels_are_finished_before_their_one_copy(draft, target, outputs, stride):
    x, weight = operands(draft, True, (2, 8, 5, 11), (8, outputs, 2, 3), axis=1)
    attrs = {"stride": stride, "dilation": (1, 1), "padding": ((0, 1), (1, 0)), "groups": 1}
    y = ops.conv_transpose(x, weight, draft.normal(outputs), output_padding=(0, 0), **attrs)
    kernels = draft.check(target, ops.sigmoid(y)).kernels
    [product] = [kernel for kernel in kernels if kernel.name == "conv_int8"]
    assert ops.sigmoid in [node.op for node in product.nodes]


def test_three_by_three_sums_are_exact_with_fewer_multiplications(draft, target):
    inputs, outputs = draft.choose(48, 65, 96), draft.choose(17, 24, 64, 70)
    x = draft.bytes(2, inputs, draft.choose(3, 8, 21), draft.choose(3, 6, 13), free=(0, 2, 3))
    draft.arrays[0][0] = 255 * draft.rng.integers(0, 2, draft.arrays[0].shape[2:])
    whole = draft.rng.integers(-128, 128, (outputs, inputs, 3, 3), np.int8)
    whole[0], whole[1, ::2] = draft.choose(-128, 127), 0
    one, zero = np.float32(1), draft.parameters((inputs, 1, 1))[1]
    x, weight = ops.dequantize(x, one, zero), ops.dequantize(whole, one, np.int8(0))
    padding = draft.choose(((1, 1), (1, 1)), ((0, 0), (0, 0)), ((2, 0), (0, 1)))
    attrs = {"stride": (1, 1), "dilation": (1, 1), "padding": padding}
    with mock.patch.object(winograd, "winograd", wraps=winograd.winograd) as kernel:
        draft.check(
            target, ops.conv(x, weight, np.zeros(outputs, np.float32), **attrs), tolerance=0
        )
    assert kernel.called == (target.name not in ARM)


@pytest.mark.parametrize("spread", [12, 24, 45, 200])
@pytest.mark.parametrize("window", [(1, 1), (2, 3)])
def test_sums_are_exact_however_often_16_bits_would_overflow(draft, target, window, spread):
    groups, inputs = draft.choose(1, 2), draft.choose(100, 129, 208)
    shape = (draft.choose(20, 70, 130) * groups, inputs, *window)
    whole = (draft.normal(*shape) * spread).clip(-128, 127).astype(np.int8)
    whole[3, :8], whole[-1, -8:] = 127, -128
    x = draft.bytes(1, inputs * groups, 4, 9, free=(2, 3))
    draft.arrays[0][:, :, 1:3] = 255
    one = np.float32(1)
    x, weight = ops.dequantize(x, one, np.uint8(128)), ops.dequantize(whole, one, np.int8(0))
    padding = draft.choose(((0, 0), (0, 0)), ((1, 0), (0, 1)))
    attrs = {"stride": (1, 1), "dilation": (1, 1), "padding": padding, "groups": groups}
    draft.check(target, ops.conv(x, weight, np.zeros(len(whole), np.float32), **attrs), tolerance=0)


def test_a_wide_dilation_is_padded_once(draft, target):
    x, weight = operands(draft, True, (1, 8, 11, 12), (16, 8, 3, 3))
    attrs = {"stride": (1, 1), "dilation": (10, 10), "padding": ((10, 10), (10, 10))}
    check_with_epilogue(draft, target, ops.conv(x, weight, draft.normal(16), **attrs), True)


@pytest.mark.parametrize("scales", ["float", "tensor", "row", "row and zero"])
def test_linear(draft, target, scales):
    inputs, outputs = draft.choose(*CHANNELS, 700), draft.choose(*CHANNELS, 257)
    x = draft.floats(draft.choose(1, 3), draft.choose(1, 2, 7, 20), inputs, free=(0, 1))
    weight = (
        draft.normal(outputs, inputs) if scales == "float" else draft.int8_weight((outputs, inputs))
    )
    if scales != "float":
        scale, zero = draft.parameters((), 0.01)
        if scales != "tensor":
            scale = ops.row_scale(x)
        if scales == "row and zero":
            zero = draft.bytes(*draft.arrays[0].shape[:2], 1, free=(0, 1))
        x = ops.dequantize(draft.bytes(*draft.arrays[0].shape, free=(0, 1)), scale, zero)
    program = draft.check(target, ops.gelu(ops.linear(x, weight, draft.normal(outputs))))
    names = [kernel.name for kernel in program.kernels]
    assert ("linear_float" in names, "linear_int8" in names) == (
        scales == "float",
        scales != "float",
    )


@pytest.mark.parametrize(("bits", "is_picture"), [(8, False), (8, True), (16, False)])
def test_a_large_layer_covers_any_number_of_rows(draft, target, bits, is_picture):
    weight = draft.rng.integers(-127, 128, (200, 400), np.int8)
    data = draft.rng.integers(0, 2**bits, (60, 400), f"uint{bits}")
    sums = (data.astype(float) @ weight.T).astype(np.float32)
    op, attrs, axis = ops.linear, {}, 0
    if is_picture:
        data, sums, weight = data.T[None, :, None], sums.T[None, :, None], weight[..., None, None]
        op, axis = ops.conv, 3
        attrs = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0)), "groups": 1}
    x = ops.dequantize(draft.given(data, (axis,)), np.float32(1), data.dtype.type(0))
    weights = ops.dequantize(weight, np.float32(1), np.int8(0))
    program = Program(draft.graph(op(x, weights, np.zeros(200, np.float32), **attrs)), target)
    with guard_pages(at_end=True):
        for rows in range(60):
            last = range(rows, 60)
            np.testing.assert_array_equal(*program([data.take(last, axis)]), sums.take(last, axis))


def test_a_linear_after_a_flatten_of_run_time_sizes_runs_in_int8(draft, target):
    image = draft.bytes(2, 6, 3, 5, free=(0, 2, 3))
    x = ops.dequantize(ops.reshaped(image, (image.shape[0], -1)), *draft.parameters())
    program = draft.check(target, ops.linear(x, draft.int8_weight((7, 90)), draft.normal(7)))
    assert program.kernels[-1].name == "linear_int8"


def test_signed_data_and_asymmetric_weights_run_in_int8(draft, target):
    data = draft.given(draft.rng.integers(-128, 128, (5, 37), np.int8))
    whole = const(draft.rng.integers(0, 256, (19, 37), np.uint8))
    weight = ops.dequantize(whole, *draft.parameters((19, 1)))
    y = ops.linear(ops.dequantize(data, np.float32(0.1), np.int8(-3)), weight, draft.normal(19))
    program = draft.check(target, ops.quantize(y, np.float32(1.7), np.int8(5)))
    assert "linear_float" not in [kernel.name for kernel in program.kernels]


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("weight", [127, -128])
def test_sums_at_the_top_of_both_ranges_are_exact(draft, target, rows, weight):
    x = ops.dequantize(
        draft.given(np.full((rows, 4096), 255, np.uint8)), 1.0 * np.float32(1), np.uint8(0)
    )
    weights = ops.dequantize(np.full((40, 4096), weight, np.int8), np.float32(1), np.int8(0))
    graph = draft.graph(ops.linear(x, weights, np.zeros(40, np.float32)))
    [y] = run_guarded(graph, draft.arrays, target)
    assert (y == 4096 * 255 * weight).all()


@pytest.mark.parametrize("free", [(), (0, 1, 2, 3)])
def test_matmul(draft, target, free):
    rows, depth, columns = (draft.choose(1, 4, 7, 17, 70) for _ in range(3))
    a = draft.floats(2, 3, depth, rows, free=free)
    b = draft.floats(3, depth, columns, free=[axis - 1 for axis in free])
    draft.check(target, ops.relu(ops.matmul(ops.transpose(a, axes=(0, 1, 3, 2)), b)))


@pytest.mark.parametrize("mask", ["none", "causal", "keys", "pairs", "queries"])
def test_attention(draft, target, mask):
    queries, keys = draft.choose(1, 5, 20, 70, 100), draft.choose(1, 6, 33, 97, 200)
    features, out = draft.choose(1, 15, 32, 64), draft.choose(1, 15, 64, 80)

    def heads(length, size):
        return ops.transpose(draft.floats(2, length, 3, size, free=(0, 1)), axes=(0, 2, 1, 3))

    given = [heads(queries, features), heads(keys, features), heads(keys, out)]
    if mask in ("keys", "pairs"):
        values = draft.normal(2, 1, queries if mask == "pairs" else 1, keys)
        values[0, ..., keys // 2 :] = draft.choose(-np.inf, np.finfo(np.float32).min)
        given.append(draft.given(values, free=(0, 2, 3) if mask == "pairs" else (0, 3)))
    if mask == "queries":
        given.append(draft.floats(queries, 1, free=(0,)))
    y = ops.attention(*given, scale=0.3, causal=mask == "causal")
    draft.check(target, ops.transpose(y, axes=(0, 2, 1, 3)))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_channels_of_a_run_time_length_has_kernels(draft, target, causal):
    x = draft.floats(2, 3, 8, draft.choose(5, 49), free=(0, 3))
    assert draft.check(target, ops.attention(x, -x, x, scale=0.1, causal=causal)).host_ops == ()


@pytest.mark.parametrize("spread", [0, 25, 128], ids=["floats", "reordered", "overflowing"])
def test_a_large_linear_layer_gives_a_row_the_same_answer_in_any_batch(draft, target, spread):
    weight, bias = draft.normal(draft.choose(301, 312, 320), 260), draft.normal(1)
    x = draft.floats(11, 260, free=(0,))
    if spread:
        levels = (weight * spread).clip(-128, 127).astype(np.int8)
        weight, parameters = (
            ops.dequantize(levels, np.float32(0.01), np.int8(0)),
            draft.parameters(),
        )
        x = ops.dequantize(ops.quantize(x, *parameters), *parameters)
    y = ops.linear(x, weight, bias.repeat(weight.shape[0]))
    program, [rows] = draft.check(target, y, tolerance=1e-4), draft.arrays
    for count in (1, 2, 4):
        np.testing.assert_array_equal(program([rows[:count]])[0], program([rows])[0][:count])
