"""What moves into a weight op, and what must not."""

import numpy as np
import pytest

from graphq.ir import const, ops, symbol
from graphq.patterns import PASSES
from tests.support.graphs import (
    batch_norm,
    conv,
    conv_transpose,
    given,
    linear,
    normal,
    ops_after,
    rewritten,
)

IMAGE, ROWS = given("n", 4, "h", "w"), given("n", "t", 4)
N, T = symbol("n"), symbol("t")
LAYERS = {
    "conv": lambda x: conv(x, 6),
    "grouped": lambda x: conv(x, 6, groups=2),
    "depthwise": lambda x: conv(x, 8, groups=4),
    "transposed": lambda x: conv_transpose(x, 6),
    "transposed, 4 to 6 in 2 groups": lambda x: conv_transpose(x, 6, groups=2),
    "transposed, 4 to 4": lambda x: conv_transpose(x, 4),
    "transposed, 4 to 4 in 2 groups": lambda x: conv_transpose(x, 4, groups=2),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


@each_layer
def test_a_batch_norm_folds_into_any_convolution(layer):
    assert len(ops_after(batch_norm(layer(IMAGE)), rules=PASSES["fold_batch_norm"])) == 1


@pytest.mark.parametrize("sizes", [(5,), (3, 4, 5)])
def test_a_batch_norm_folds_in_one_and_three_dimensions(sizes):
    assert ops_after(batch_norm(conv(given(2, 4, *sizes)))) == ["conv"]


def test_a_batch_norm_folds_into_a_linear_op_only_along_its_features():
    assert ops_after(batch_norm(linear(given("n", 3), 5))) == ["linear"]
    assert ops_after(batch_norm(linear(given(2, 5, 3), 5))) == ["linear", "batch_norm"]


def test_a_second_consumer_keeps_the_batch_norm():
    y = conv(IMAGE)
    assert ops_after(ops.relu(batch_norm(y)) + y) == ["conv", "batch_norm", "relu", "add"]


def test_a_shared_weight_is_changed_for_only_the_call_with_the_batch_norm():
    first = conv(IMAGE)
    second = first.with_inputs(ops.relu(batch_norm(first)), *first.inputs[1:])
    assert ops_after(second) == ["conv", "relu", "conv"]


@each_layer
def test_factors_and_shifts_after_a_layer_fold(layer):
    y = layer(IMAGE)
    channels = (y.shape[1], 1, 1)
    y = ((y + normal(1, *channels)) * normal(*channels) - 3) / (3 + abs(normal(*channels))) * 2
    assert len(ops_after(y, rules=PASSES["fold_scales"])) == 1


@each_layer
def test_an_even_factor_before_a_layer_folds_whatever_the_padding(layer):
    nearly_even = np.float32([0.229, 0.224, 0.225, 0.226]).reshape(4, 1, 1)
    assert len(ops_after(layer(IMAGE * -3 / nearly_even))) == 1


@pytest.mark.parametrize("factors", [[1, 1, 1, 2], [1, 1, 1, -1], [1, 1, 1, 0], [1e30] * 4])
def test_a_factor_that_may_help_quantization_stays(factors):
    assert ops_after(linear(ROWS * np.float32(factors))) == ["mul", "linear"]


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_shift_that_cannot_centre_an_unpadded_convolutions_input_folds(groups):
    raised = abs(normal(4))
    for x in (
        ops.relu(IMAGE) * 2 + raised.reshape(4, 1, 1),
        ops.hardswish(IMAGE) * 0.5 - 0.01,
        ops.batch_norm(ops.relu(IMAGE), np.full(4, 2, np.float32), raised),
    ):
        assert ops_after(conv(x, 8, padding=0, groups=groups))[1:] == ["conv"]


def test_a_shift_that_may_centre_a_layers_input_stays():
    assert ops_after(linear((ROWS - 2015) / 3)) == ["sub", "linear"]
    assert ops_after(linear(ROWS + 0.01)) == ["add", "linear"]
    assert ops_after(linear(ops.relu(ROWS) - 0.01)) == ["relu", "sub", "linear"]
    assert ops_after(linear(ops.gelu(ROWS) - 1)) == ["gelu", "sub", "linear"]
    assert ops_after(conv(batch_norm(IMAGE), padding=0)) == ["batch_norm", "conv"]


@each_layer
def test_a_shift_stays_before_padding(layer):
    assert ops_after(layer(IMAGE * 1.5 + 2))[:-1] == ["add"]
    assert ops_after(layer(IMAGE * 1e-9 + 2))[:-1] == ["mul", "add"]
    assert ops_after(layer(batch_norm(IMAGE)))[:-1] == ["batch_norm"]


def test_a_constant_that_varies_along_another_axis_stays():
    square = given(1, 4, 4, 4)
    for shape in [(4,), (4, 1), (4, 1, 1, 1), (1, 1, 4, 1, 1)]:
        assert ops_after(conv(square) * normal(*shape)) == ["conv", "mul"]
    assert ops_after(linear(given(4, 4)) + normal(4, 1)) == ["linear", "add"]


def test_a_constant_that_widens_a_single_channel_stays():
    assert ops_after(conv(IMAGE, 1) + normal(3, 1, 1)) == ["conv", "add"]
    assert ops_after(conv(given(1, 1, 5, 5) * normal(4, 1, 1))) == ["mul", "conv"]


def test_an_infinite_shift_stays_out_of_the_bias():
    assert ops_after(linear(ROWS) + np.float32([0, -np.inf, 0, 0])) == ["linear", "add"]


def test_pointwise_convolutions_merge_unless_they_are_a_low_rank_factorisation():
    def pair(x, middle, outputs, **options):
        return conv(conv(x, middle, 1, 0), outputs, 1, **{"padding": 0, **options})

    assert ops_after(pair(IMAGE, 8, 3)) == ["conv"]
    assert ops_after(pair(given(1, 32, 2, 2), 2, 32)) == ["conv", "conv"]
    for options in ({"padding": 1}, {"stride": 2}, {"groups": 2}):
        assert ops_after(pair(IMAGE, 8, 4, **options)) == ["conv", "conv"]


def test_a_product_with_a_constant_matrix_is_a_linear_op():
    for shape in [(4, 3), (1, 4, 3)]:
        assert ops_after(ops.matmul(ROWS * 2, normal(*shape)) + normal(3)) == ["linear"]
    assert ops_after(ops.matmul(given(2, 3, 4), normal(2, 4, 3))) == ["matmul"]


def test_an_outer_product_is_not_left_to_be_quantized():
    assert ops_after(ops.matmul(given("n", 1), normal(1, 8))) == ["mul"]


def test_rows_are_not_flattened_around_a_linear_op():
    y = linear(ops.reshape(ROWS, shape=(N * T, 4)), 6)
    assert ops_after(ops.reshape(y, shape=(N, T, 6))) == ["linear"]
    assert ops_after(ops.reshape(y, shape=(N, T, 2, 3))) == ["linear", "reshape"]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, []),
        ({"value": 1.0}, ["pad"]),
        ({"mode": "reflect"}, ["pad"]),
        ({"padding": ((0, 0), (1, 1), (0, 0), (0, 0))}, ["pad"]),
    ],
)
def test_only_zeros_around_the_image_become_a_convolutions_padding(options, left):
    x = ops.pad(IMAGE, **{"padding": ((0, 0), (0, 0), (0, 1), (2, 1)), **options})
    assert ops_after(conv(x, stride=2), rules=PASSES["fold_padding"]) == [*left, "conv"]


def test_the_weight_op_that_can_take_a_residual_add_comes_second():
    stem = conv(IMAGE, layer="stem")
    for total in (conv(stem, layer="last") + stem, stem + conv(stem, layer="last")):
        assert [x.layer for x in rewritten(total).outputs[0].inputs] == ["stem", "last"]
    both = conv(IMAGE, layer="a") + conv(IMAGE, layer="b")
    assert [x.layer for x in rewritten(both).outputs[0].inputs] == ["a", "b"]


def test_nothing_folds_into_or_across_imported_scales():
    scale, zero = np.float32(0.05), np.int8(0)
    weight = ops.dequantize(ops.quantize(normal(4, 4), scale, zero), scale, zero)
    x = ops.dequantize(ops.quantize(ROWS * 2, scale, zero), scale, zero)
    assert ops_after(ops.linear(x, weight, const(normal(4))) * 3) == [
        *("mul", "quantize", "dequantize", "dequantize", "linear", "mul")
    ]
