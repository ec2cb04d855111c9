"""Patterns and replacements from examples, written in one framework and used on both."""

import numpy as np
import paddle
import pytest
import torch

import graphq
from graphq import GraphqError
from graphq.patterns import Example, check, find, per_output_channel, rule
from tests.support.graphs import given, graph_of, op_names
from tests.support.paddle_models import Net, randn

IMAGE = randn(2, 3, 6, 6)


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def models(function):
    """``function(framework, x)`` after a convolution, in each framework, with its input."""
    layers = torch.nn.Conv2d(3, 4, 3), Lambda(lambda x: function(torch, x))
    yield torch.nn.Sequential(*layers), torch.from_numpy(IMAGE)
    net = Net(lambda m, x: function(paddle, m.conv(x)), conv=paddle.nn.Conv2D(3, 4, 3))
    yield net, paddle.to_tensor(IMAGE)


@pytest.mark.parametrize("author", [torch, paddle])
def test_a_rule_made_of_two_examples_serves_both_frameworks(author):
    tensor = author.ones([2, 5])
    slow = Example(lambda x: (author.exp(2 * x) - 1) / (author.exp(2 * x) + 1), tensor)
    fast = Example(lambda x: author.tanh(x), tensor)
    use_tanh = rule(slow.pattern, name="use_tanh")(lambda x: fast(x))
    for model, image in models(lambda f, x: (f.exp(2 * x) - 1) / (f.exp(2 * x) + 1)):
        assert op_names(check(use_tanh, model, image).graph) == ["conv", "tanh"]


def test_a_modules_parameters_are_captured_by_name_at_any_width():
    block = torch.nn.Sequential()
    block.conv, block.bn = torch.nn.Conv2d(2, 2, 3), torch.nn.BatchNorm2d(2)
    before = block.conv.weight.clone()
    pattern = Example(block, torch.ones(2, 2, 5, 5)).pattern
    assert torch.equal(block.conv.weight, before)

    @rule(pattern.named("norm"))
    def fold(input, norm, conv_weight, conv_bias, bn_scale, bn_shift):
        conv = norm.inputs[0]
        weight = conv_weight * per_output_channel(bn_scale, conv)
        return conv.with_inputs(input, weight, conv_bias * bn_scale + bn_shift)

    layers = {"conv": paddle.nn.Conv2D(3, 4, 3), "bn": paddle.nn.BatchNorm2D(4)}
    net = Net(lambda m, x: m.bn(m.conv(x)), **layers)
    assert op_names(check(fold, net, paddle.to_tensor(IMAGE)).graph) == ["conv"]


def test_an_examples_sizes_are_read_as_those_of_its_operands():
    pooled = Example(lambda x: x.flatten(2).mean(2, keepdim=True), torch.ones(2, 5, 3, 4)).pattern

    def matches(function):
        return len(find(pooled, graphq.trace(Lambda(function), torch.from_numpy(IMAGE))))

    assert matches(lambda x: x[:, :, 1:].flatten(2).mean(2, keepdim=True)) == 1
    assert matches(lambda x: x.flatten(1, 2).mean(2, keepdim=True)) == 0


def test_a_fixed_tensor_in_an_example_must_be_equal():
    pattern = Example(lambda x: x * torch.tensor([1.0, 2.0]), torch.ones(3, 2)).pattern
    graphs = [graph_of(given("n", 2) * np.float32(pair)) for pair in ([1, 2], [2, 1])]
    assert [len(find(pattern, graph)) for graph in graphs] == [1, 0]


def test_a_replacement_takes_its_operands_sizes_and_declines_another_rank():
    centred = Example(lambda x: x - x.sum(-1, keepdim=True) / x.shape[-1], torch.ones(2, 5))
    x = given("rows", 7)
    (result,) = graphq.ir.reference.run(graph_of(centred(x)), [values := randn(3, 7)])
    np.testing.assert_allclose(result, values - values.mean(-1, keepdims=True), atol=1e-6)
    with pytest.raises(GraphqError, match="does not cover"):
        centred(given(2, 3, 7))


def test_a_branch_that_a_replacement_took_stays_a_condition():
    halves = Example(lambda x: x + 1 if x.shape[1] % 2 else x - 1, torch.ones(2, 5))
    graph = graph_of(halves(given(2, "m")))
    with pytest.raises(GraphqError, match="size"):
        graphq.ir.reference.run(graph, [randn(2, 4)])
    with pytest.raises(GraphqError, match="traced for"):
        halves(given(2, 4))


def test_an_example_with_several_results_is_several_patterns():
    both = Example(lambda x: (torch.sin(x), torch.cos(x)), torch.ones(2, 5))
    x = given("n", 3)
    assert len(find(rule(*both.patterns)(lambda x: (x, x)), graph_of(*both(x)))) == 1
    with pytest.raises(GraphqError, match="several results"):
        _ = both.pattern


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ((), "torch or Paddle tensor"),
        ((IMAGE,), "torch or Paddle tensor"),
        ((torch.ones(2),), "'y'"),
    ],
)
def test_an_example_needs_a_tensor_for_each_input(tensors, message):
    with pytest.raises(GraphqError, match=message):
        Example(lambda x, y: x + y, *tensors)
