"""Where Paddle's arithmetic on sizes and positions is not the obvious one."""

import paddle
import pytest
from paddle.nn import functional as F

from graphq.frontend import trace
from graphq.ir import reference
from tests.support.paddle_models import Net, answers, assert_same, randn

MODES = [("nearest", 2), ("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)]


def check(function, example, *others):
    model = Net(lambda m, x: function(x))
    traced = trace(model, example)
    for x in (example, *others):
        assert_same(reference.run(traced.graph, [x]), answers(model, x))
        assert_same(answers(traced.emit(traced.graph), x), answers(model, x))


@pytest.mark.parametrize(("size", "factor"), [(90, 0.7), (10, 0.7), (50, 2.3)])
def test_a_scaled_size_is_a_product_of_doubles(size, factor):
    shape = (1, 1, size, size)
    check(lambda x: F.interpolate(x.reshape(shape), scale_factor=factor), randn(*shape))


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_a_resize_to_one(mode, rank):
    check(lambda x: F.interpolate(x, [4, 3, 1][-rank:], mode=mode), randn(2, 3, *[7] * rank))


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_a_resize_that_keeps_every_size_is_a_copy(mode, rank):
    large, small = (randn(2, 3, *[size] * rank) for size in (9, 5))
    check(lambda x: F.interpolate(x, scale_factor=1.125, mode=mode), large, small)


@pytest.mark.parametrize("bounds", [(1, 1.3, 0.1), (0, 2.7, 0.9), (3, 0.3, -0.9), (0, 1e3, 0.1)])
def test_a_float_range_is_counted_and_summed_in_float32(bounds):
    check(lambda x: x + paddle.arange(*bounds), randn(2, 1))


@pytest.mark.parametrize("function", [F.hardshrink, lambda x: F.celu(x, -1.0)])
def test_activations_at_their_edges(function):
    check(function, (randn(2, 40) * 2).round() / 2)
