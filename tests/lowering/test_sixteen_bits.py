"""Layers and feature maps in which the data, the weights or both have 16 bits."""

from unittest import mock

import numpy as np
import pytest

from graphq.errors import GraphqError
from graphq.ir import Encoding, ops, reference
from graphq.lowering import Program, microkernels
from graphq.lowering.jit.targets import TARGETS, chosen
from graphq.lowering.kernels.products import winograd
from graphq.lowering.microkernels import microkernel_for
from graphq.lowering.microkernels.portable import PortableBytes
from tests.lowering.test_products import CHANNELS, geometry
from tests.support.kernels import ARM, run_guarded

ONE = np.float32(1)
WINDOW = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}
SAME = {**WINDOW, "groups": 1}
widths = pytest.mark.parametrize("bits", [(16, 8), (8, 16), (16, 16)], ids=str)


class LikeNeon(PortableBytes):
    """A quick dot of bytes that sees them as signed, and no quick one of words."""

    rate = 4
    data_offset = 128

    def dot(self, sums, data, weights):
        middles = super().dot(sums.like(0), data.like(-0x7F7F7F80), weights)
        return super().dot(sums, data, weights) - middles


def levels(draft, dtype, shape):
    """A third are the least or the greatest."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = draft.rng.integers(low, high + 1, shape)
    extremes = draft.rng.choice([low, high], shape)
    return np.where(draft.rng.random(shape) < 1 / 3, extremes, values).astype(dtype)


def assert_exact(draft, target, op, data, weight, zero, outputs, **attrs):
    """The result is the true sum, rounded once."""
    free = draft.choose((), (0, *range(2, data.ndim)))
    x = ops.dequantize(draft.given(data, free), ONE, zero)
    bias = np.zeros(outputs, np.float32)
    graph = draft.graph(op(x, ops.dequantize(weight, ONE, weight.dtype.type(0)), bias, **attrs))
    [y] = run_guarded(graph, draft.arrays, target, draft.choose(True, True, False))
    doubles = data.astype(float) - zero, weight.astype(float), bias.astype(float)
    np.testing.assert_array_equal(y, op.compute(*doubles, **attrs).astype(np.float32))


def check_random(draft, target, bits, op, shape, weight_shape, outputs, **attrs):
    data = levels(draft, f"uint{bits[0]}", shape)
    zero = levels(draft, data.dtype, (shape[1], *[1] * (len(shape) - 2)))
    weight = levels(draft, f"int{bits[1]}", weight_shape)
    assert_exact(draft, target, op, data, weight, zero, outputs, **attrs)


def check_convolution(draft, target, bits):
    window, sizes, attrs = geometry(draft, draft.choose(1, 2, 2, 3))
    groups = draft.choose(1, 1, 2, 6)
    inputs, outputs = (draft.choose(*CHANNELS[: 14 if groups == 1 else 9]) for _ in "io")
    shapes = (2, inputs * groups, *sizes), (outputs * groups, inputs, *window)
    check_random(draft, target, bits, ops.conv, *shapes, outputs * groups, groups=groups, **attrs)


@widths
def test_a_convolution_is_exact(draft, target, bits):
    check_convolution(draft, target, bits)


@widths
def test_a_convolution_is_exact_in_passes_over_bytes(draft, monkeypatch, bits):
    monkeypatch.setattr(microkernels, "MICROKERNELS", [LikeNeon, *microkernels.MICROKERNELS])
    encodings = Encoding(bits[0]), Encoding(bits[1], signed=True)
    assert isinstance(microkernel_for(TARGETS["generic"], encodings).inner, LikeNeon)
    check_convolution(draft, TARGETS["generic"], bits)


@widths
def test_three_by_three_sums_are_exact_with_fewer_multiplications(draft, target, bits):
    inputs, outputs = draft.choose(48, 65, 96), draft.choose(17, 24, 70)
    shapes = (2, inputs, draft.choose(3, 9), draft.choose(4, 13)), (outputs, inputs, 3, 3)
    with mock.patch.object(winograd, "winograd", wraps=winograd.winograd) as kernel:
        check_random(draft, target, bits, ops.conv, *shapes, outputs, **SAME)
    assert kernel.called == (target.name not in ARM)


@pytest.mark.parametrize("name", TARGETS)
def test_only_a_quick_dot_of_bytes_cuts_words_into_bytes(name):
    of_data, of_weights = (
        type(microkernel_for(TARGETS[name], (Encoding(a), Encoding(b, signed=True))).inner).__name__
        for a, b in ((16, 8), (8, 16))
    )
    assert of_data.endswith("Bytes" if name in ARM or "vnni" in name else "Words")
    assert of_weights.endswith("Bytes" if name in ARM else "Words")


@pytest.mark.parametrize("groups", [1, 2])
def test_a_deep_convolution_of_wide_data_is_exact(draft, target, groups):
    window, sizes, attrs = geometry(draft, draft.choose(1, 2))
    inputs, outputs = draft.choose(128, 131, 200), draft.choose(7, 48, 80, 150) * groups
    shapes = (2, inputs * groups, *sizes), (outputs, inputs, *window)
    check_random(draft, target, (16, 8), ops.conv, *shapes, outputs, groups=groups, **attrs)


@widths
def test_a_depthwise_convolution_is_exact(draft, target, bits):
    window, sizes, attrs = geometry(draft, draft.choose(1, 2, 2, 2))
    channels = draft.choose(*CHANNELS[1:])
    outputs = channels * draft.choose(1, 1, 2)
    shapes = (2, channels, *sizes), (outputs, 1, *window)
    check_random(draft, target, bits, ops.conv, *shapes, outputs, groups=channels, **attrs)


@widths
def test_a_transposed_convolution_is_exact(draft, target, bits):
    window, sizes, attrs = geometry(draft, draft.choose(1, 2))
    groups, inputs, outputs = draft.choose(1, 1, 5), draft.choose(1, 3, 70), draft.choose(1, 3, 8)
    shapes = (1, inputs * groups, *(n + 3 for n in sizes)), (inputs * groups, outputs, *window)
    attrs |= {"groups": groups, "output_padding": (0,) * len(window)}
    check_random(draft, target, bits, ops.conv_transpose, *shapes, outputs * groups, **attrs)


def extremes(bits, shape, weight_shape):
    """The first example is all the least level, the last all the greatest, and so the weights."""
    data, weight = np.zeros(shape, f"uint{bits[0]}"), np.zeros(weight_shape, f"int{bits[1]}")
    data[1:] = np.iinfo(data.dtype).max
    weight[::2], weight[1::2] = np.iinfo(weight.dtype).min, np.iinfo(weight.dtype).max
    return data, weight


@widths
@pytest.mark.parametrize("depth", [256, 257, 32_000, 66_000])
def test_the_largest_sums_are_exact(draft, target, bits, depth):
    data, weight = extremes(bits, (4, depth), (9, depth))
    assert_exact(draft, target, ops.linear, data, weight, draft.choose(*data[:2, 0]), 9)


@widths
@pytest.mark.parametrize("inputs", [114, 115])
def test_the_largest_three_by_three_sums_are_exact(draft, bits, inputs):
    """With one more input, they would be too large for Winograd's transform."""
    data, weight = extremes(bits, (2, inputs, 5, 5), (17, inputs, 3, 3))
    zero = draft.choose(*data[:, 0, 0, 0])
    assert_exact(draft, chosen(), ops.conv, data, weight, zero, 17, **SAME)


@widths
@pytest.mark.parametrize("inputs", [64, 65])
def test_the_largest_sums_of_a_small_window_are_exact(draft, target, bits, inputs):
    """With one more input, they would be too large for one pass."""
    data, weight = extremes(bits, (2, inputs, 4, 5), (9, inputs, 2, 2))
    assert_exact(draft, target, ops.conv, data, weight, draft.choose(*data[:, 0, 0, 0]), 9, **SAME)


@widths
@pytest.mark.parametrize("width", [16, 17])
def test_the_largest_depthwise_sums_are_exact(draft, bits, width):
    data, weight = extremes(bits, (2, 2, 16, width), (2, 1, 16, width))
    attrs = {**SAME, "groups": 2}
    zero = draft.choose(*data[:, 0, 0, 0])
    assert_exact(draft, chosen(), ops.conv, data, weight, zero, 2, **attrs)


def rounded(draft, x, bits, shape=()):
    parameters = draft.parameters(shape, bits=bits)
    return ops.dequantize(ops.quantize(x, *parameters), *parameters)


def weight_of(draft, bits, *shape):
    scale = draft.parameters((shape[0], *[1] * (len(shape) - 1)), 0.01, bits)[0]
    scale = scale / np.float32(np.sqrt(np.prod(shape[1:])))
    whole = levels(draft, f"int{bits}", shape)
    return ops.dequantize(whole, scale, whole.dtype.type(0))


def test_feature_maps_are_stored_in_sixteen_bits(draft, target):
    channels = draft.choose(5, 16, 40)
    x = rounded(draft, draft.floats(2, channels, 7, 9, free=(0, 2, 3)), 16)
    y = ops.conv(x, weight_of(draft, 8, channels, channels, 3, 3), draft.normal(channels), **SAME)
    y = rounded(draft, ops.relu(y + x), 16, (channels, 1, 1))
    both = ops.concat(ops.max_pool(y, window=(3, 3), **WINDOW), x, axis=1)
    padded = ops.pad(both, padding=((0, 0), (0, 0), (1, 0), (0, 2)), mode="reflect")
    pooled = ops.avg_pool(padded, window=(2, 2), stride=(2, 2), padding=((0, 0), (0, 0)))
    signed = ops.quantize(both, np.float32(4e-4), np.int16(-5))
    program = draft.check(target, signed, pooled, tolerance=1e-4)
    assert {"conv_int16", "pool_int16"} <= {kernel.name for kernel in program.kernels}


@widths
def test_a_linear_with_a_scale_for_each_row_is_an_integer_kernel(draft, target, bits):
    x = draft.floats(3, 7, 300, free=(0, 1))
    whole = draft.given(levels(draft, f"uint{bits[0]}", (3, 7, 300)), (0, 1))
    middle = whole.dtype.type(Encoding(bits[0]).middle)
    data = ops.dequantize(whole, ops.row_scale(x, bits=bits[0]), middle)
    y = ops.gelu(ops.linear(data, weight_of(draft, bits[1], 33, 300), draft.normal(33)))
    program = draft.check(target, ops.quantize(y, *draft.parameters(bits=draft.choose(8, 16))))
    [kernel] = [each for each in program.kernels if each.name.startswith("linear")]
    assert (kernel.name, kernel.bits, kernel.int8) == ("linear_int16", 16, True)


def test_signed_data_and_asymmetric_weights_run_in_integers(draft, target):
    x = ops.dequantize(draft.given(levels(draft, "int16", (5, 37))), ONE, np.int16(-300))
    weight = ops.dequantize(levels(draft, "uint16", (19, 37)), *draft.parameters((19, 1), bits=16))
    program = draft.check(target, ops.linear(x, weight, draft.normal(19)))
    assert "linear_float" not in [kernel.name for kernel in program.kernels]


@pytest.mark.parametrize("bits", [8, 16])
def test_sums_far_beyond_the_levels_are_clipped(draft, target, bits):
    data, weight = extremes((16, 16), (2, 64), (8, 64))
    x = ops.dequantize(draft.given(data), ONE, np.uint16(0))
    y = ops.linear(x, ops.dequantize(weight, ONE, np.int16(0)), np.zeros(8, np.float32))
    draft.check(target, ops.quantize(y, np.float32(2), np.dtype(f"uint{bits}").type(100)))


def test_nan_and_infinity_are_refused_and_large_numbers_clipped(draft, target):
    graph = draft.graph(ops.quantize(draft.floats(37), np.float32(1e-3), np.uint16(32768)))
    program, [x] = Program(graph, target), draft.arrays
    x[:2] = 3e38, -3e38
    np.testing.assert_array_equal(program([x])[0][:2], reference.run(graph, [x])[0][:2])
    for value in (np.nan, np.inf, -np.inf):
        x[-1] = value
        with pytest.raises(GraphqError, match="NaN or an infinity"):
            program([x])


@pytest.mark.parametrize(("outputs", "inputs"), [(603, 222), (151, 901)])
def test_a_large_layer_with_wide_data_keeps_its_weights_in_bytes(draft, target, outputs, inputs):
    data, weight = levels(draft, "uint16", (9, inputs)), levels(draft, "int8", (outputs, inputs))
    x = ops.dequantize(draft.given(data, (0,)), ONE, np.uint16(5))
    y = ops.linear(x, ops.dequantize(weight, ONE, np.int8(0)), np.zeros(outputs, np.float32))
    program = Program(draft.graph(y), target)
    assert program.executable.stages[0].constants.nbytes < 1.5 * weight.size
    exact = ((data.astype(float) - 5) @ weight.T).astype(np.float32)
    np.testing.assert_array_equal(run_guarded(program.graph, [data], target)[0], exact)
    for rows in (1, 2, 3):
        np.testing.assert_array_equal(program([data[:rows]])[0], exact[:rows])
