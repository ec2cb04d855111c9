"""Activations and norms that a model spells out."""

import math

import pytest

from graphq.ir import expanded, ops
from graphq.patterns import PASSES
from tests.support.graphs import conv, given, linear, normal, ops_after

X = given("n", "t", 4)
ROOT = math.sqrt(2 / math.pi)


def relu6(x):
    return ops.clip(x, low=0.0, high=6.0)


ACTIVATIONS = [
    ("relu", lambda x: ops.maximum(0, x)),
    ("relu", lambda x: ops.clip(x, low=0.0)),
    ("clip", lambda x: ops.minimum(ops.maximum(x, -1), 2)),
    ("clip", lambda x: ops.minimum(ops.relu(x), 0.5)),
    ("clip", lambda x: ops.clip(ops.relu(x), high=0.5)),
    ("sigmoid", lambda x: 1 / (ops.exp(-x) + 1)),
    ("sigmoid", lambda x: 1 / (ops.exp(x * -1) + 1)),
    ("silu", lambda x: ops.sigmoid(x) * x),
    ("silu", lambda x: x / (1 + ops.exp(-x))),
    ("hardswish", lambda x: x * relu6(x + 3) / 6),
    ("hardswish", lambda x: x * (relu6(x + 3) / 6)),
    ("hardswish", lambda x: x * 0.166667 * relu6(3 + x)),
    ("hardswish", lambda x: ops.hardsigmoid(x) * x),
    ("hardsigmoid", lambda x: relu6(x + 3) / 6),
    ("gelu", lambda x: x * 0.5 * (1 + ops.erf(x / math.sqrt(2)))),
    ("gelu", lambda x: x * (ops.erf(x * 0.70710678) + 1) / 2),
    ("gelu", lambda x: expanded(ops.gelu(x))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + ops.tanh(ROOT * (x + 0.044715 * x**3)))),
    ("gelu_tanh", lambda x: x * (0.5 * (1 + ops.tanh(ROOT * (x + 0.044715 * x * x * x))))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + ops.tanh(x * ROOT * (1 + 0.044715 * x * x)))),
    ("mish", lambda x: x * ops.tanh(ops.softplus(x))),
]


@pytest.mark.parametrize(("name", "spelled"), ACTIVATIONS)
def test_a_spelled_out_activation_becomes_one_op(name, spelled):
    assert ops_after(spelled(X), rules=PASSES["find_activations"]) == [name]


@pytest.mark.parametrize(("name", "spelled"), [pair for pair in ACTIVATIONS if "gelu" in pair[0]])
def test_an_activation_is_found_before_its_factors_fold_into_the_layers(name, spelled):
    assert ops_after(linear(spelled(linear(X)))) == ["linear", name, "linear"]


def test_a_hardswish_between_convolutions_is_found():
    y = conv(given("n", 4, 5, 5))
    assert ops_after(conv(y * relu6(y + 3) / 6)) == ["conv", "hardswish", "conv"]


@pytest.mark.parametrize(
    "other",
    [
        X * ops.hardsigmoid(X, slope=0.2),
        X * ops.sigmoid(X * 1.702),
        X * 0.5 * (1 + ops.erf(X / 1.4)),
    ],
)
def test_a_similar_activation_is_left_alone(other):
    assert len(ops_after(other)) > 1


def mean(x, axis=2):
    return ops.mean(x, axes=(axis,))


SCALINGS = [
    lambda x: x / ops.sqrt(mean(x**2) + 1e-3),
    lambda x: ops.rsqrt(mean(x * x) + 1e-3) * x,
    lambda x: x * (mean(x**2) + 1e-3) ** -0.5,
    lambda x: x * (1 / ops.sqrt(1e-3 + mean(x**2))),
]


@pytest.mark.parametrize("scaled", SCALINGS)
def test_spelled_out_norms_become_one_op_with_their_weights(scaled):
    options = {"rules": PASSES["find_norms"]}
    assert ops_after(normal(4) * scaled(X), **options) == ["rms_norm"]
    assert ops_after(scaled(X - mean(X)) * normal(4) + normal(4), **options) == ["layer_norm"]


def test_a_layer_norm_that_takes_the_mean_twice_is_found():
    y = (X - mean(X)) / ops.sqrt(mean((X - mean(X)) ** 2) + 1e-5)
    assert ops_after(y) == ["layer_norm"]


def test_a_norm_along_another_axis_is_left_alone():
    assert "rms_norm" not in ops_after(X * ops.rsqrt(mean(X**2, axis=1) + 1e-3))


def test_a_spelled_out_softmax_becomes_one_op():
    weights = ops.exp(X - ops.reduce_max(X, axes=(1,)))
    assert ops_after(weights / ops.reduce_sum(weights, axes=(1,))) == ["softmax"]
    assert "softmax" not in ops_after(weights / ops.reduce_sum(weights, axes=(2,)))
