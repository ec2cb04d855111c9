"""Constants, identities, views and arithmetic."""

import random

import numpy as np
import pytest

from graphq.ir import BOOL, FLOAT, INT32, INT64, const, ops, symbol
from graphq.patterns import PASSES
from tests.support.graphs import (
    FakeHost,
    batch_norm,
    conv,
    given,
    linear,
    normal,
    ops_after,
    reseed,
    rewritten,
)

N, T = symbol("n"), symbol("t")
X = given("n", "t", 4)
FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def test_ops_on_constants_fold_and_those_on_sizes_stay():
    fixed = ops.cast(ops.arange(count=4), dtype=FLOAT) * ops.exp(const(normal(4)))
    assert ops_after(X - fixed, rules=PASSES["fold_constants"]) == ["sub"]
    assert ops_after(X * T) == ["size", "cast", "mul"]


def test_a_host_op_on_constants_is_not_folded():
    operand = const(normal(4))
    (noise,) = ops.host_results(FakeHost("lib.noise", np.copy), [operand], [operand.type])
    assert ops_after(X + noise) == ["host", "item", "add"]


def test_a_huge_broadcast_of_a_constant_is_not_stored():
    assert ops_after(ops.expand(const(normal(1024)), shape=(1024, 1024)), X * 1) == ["expand"]


@pytest.mark.parametrize(
    "same",
    [
        (X + 0) * np.ones(4, FLOAT) / 1 - 0,
        ops.neg(-(X**1)),
        ops.clip(ops.cast(X, dtype=FLOAT)),
        ops.concat(ops.reshape(ops.expand(X, shape=X.shape), shape=X.shape), axis=0),
        ops.pad(ops.transpose(X, axes=(0, 1, 2)), padding=((0, 0),) * 3),
        ops.slice_(ops.resize(X, size=(4,), mode="linear"), axis=1, start=0, stop=T),
        ops.where(np.ones(4, BOOL), X, ops.exp(X)),
    ],
)
def test_identities_go(same):
    assert ops_after(same, rules=PASSES["drop_identities"]) == []


def test_a_neutral_constant_that_broadcasts_leaves_a_broadcast():
    assert ops_after(given(1, 4) + np.zeros((3, 4), FLOAT)) == ["expand"]


def test_only_a_lossless_cast_is_skipped():
    flag = given(3, dtype=BOOL)
    assert ops_after(ops.cast(ops.cast(flag, dtype=INT64), dtype=FLOAT)) == ["cast"]
    assert ops_after(ops.cast(ops.cast(X * 9, dtype=INT32), dtype=FLOAT)) == ["mul", "cast", "cast"]


def test_views_merge():
    passes = {"rules": PASSES["merge_reshapes"]}
    flat = ops.reshape(ops.reshape(X, shape=(N * T, 4)), shape=(N, 4 * T))
    turned = ops.transpose(ops.transpose(X, axes=(1, 2, 0)), axes=(0, 2, 1))
    cut = ops.sliced(ops.sliced(given(9, 2), 0, 2, 8), 0, 1, 5, 2)
    assert [ops_after(y, **passes) for y in (flat, turned, cut)] == [
        ["reshape"], ["transpose"], ["slice"]
    ]  # fmt: skip


def test_a_part_of_a_concatenation_is_read_directly():
    whole = ops.concat(ops.exp(X), ops.sin(X), axis=2)
    assert ops_after(ops.sliced(whole, 2, 4, 8)) == ["sin"]
    assert "concat" in ops_after(ops.sliced(whole, 2, 2, 6))


def test_taking_one_index_is_a_view():
    assert ops_after(ops.take(X, const(2), axis=2)) == ["slice", "reshape"]


def test_work_on_a_broadcast_is_done_before_it():
    wide = ops.reshape(ops.expand(given("n", 1, "t"), shape=(N, T, T)), shape=(N, 1, T, T))
    graph = rewritten(ops.sliced(ops.exp(1 - wide), 2, 1, 3))
    assert {node.shape[-2] for node in graph.nodes[:-1] if node.rank} == {1}


def test_the_transposes_of_a_channels_last_network_cancel():
    def last(layer, x):
        return ops.transpose(layer(ops.transpose(x, axes=FIRST)), axes=LAST)

    stem = ops.relu(last(batch_norm, last(conv, given("n", "h", "w", 4)) + normal(4)))
    gate = ops.sigmoid(last(lambda x: conv(x, window=1, padding=0), ops.mean(stem, axes=(1, 2))))
    y = ops.concat(last(conv, stem * gate) + stem, stem, axis=3)
    y = last(conv, ops.pad(y, padding=((0, 0), (1, 0), (0, 2), (0, 0))))
    assert ops_after(y) == [
        *("transpose", "conv", "relu", "mean", "conv", "sigmoid", "mul", "conv", "add", "concat"),
        *("conv", "transpose"),
    ]


def test_an_activation_joins_the_layer_before_a_reshape():
    y = ops.relu(ops.reshape(linear(X), shape=(N, T, 2, 2)) * 2)
    assert ops_after(y) == ["linear", "relu", "reshape"]


def test_only_the_token_that_is_read_is_computed():
    def heads(x):
        return ops.transpose(ops.reshape(linear(x), shape=(N, T, 2, 2)), axes=(0, 2, 1, 3))

    mask = given("n", 1, "t", "t", name="mask")
    y = ops.attention(heads(X), heads(X), heads(X), mask, scale=0.5)
    y = X + linear(ops.reshape(ops.transpose(y, axes=(0, 2, 1, 3)), shape=X.shape))
    y = ops.layer_norm(y, normal(4), normal(4), eps=1e-5)
    graph = rewritten(ops.take(y + linear(ops.gelu(linear(y))), const(2), axis=1))
    rows = [node.shape[1] for node in graph.nodes if node.op is ops.linear]
    assert sorted(map(str, rows)) == ["1", "1", "1", "1", "t"]


def test_a_row_is_not_cut_out_before_an_op_that_mixes_rows():
    causal = ops.attention(X, X, X, scale=1.0, causal=True)
    for y, axis in ((causal, 1), (ops.softmax(X, axis=1), 1), (linear(X), 2)):
        assert ops_after(ops.slice_(y, axis=axis, start=2, stop=3)) == [y.op.name, "slice"]


def test_constant_factors_and_shifts_merge_after_a_layer():
    y = ops.relu(linear(X))
    assert ops_after(y * 2 / 3 * normal(4) + 1 + normal(4)) == ["linear", "relu", "mul", "add"]


def test_arithmetic_on_positions_is_left_as_written():
    positions = ops.cast(ops.arange(count=T), dtype=FLOAT)
    assert ops_after(ops.floor(positions / 49 * 7), X)[2:] == ["div", "mul", "floor"]


def test_a_residual_gate_adds_one_to_the_gate():
    y = conv(given("n", 4, "h", "w"))
    gate = ops.hardsigmoid(conv(ops.mean(y, axes=(2, 3))) / 9, slope=0.2)
    assert ops_after(y + y * gate) == ["conv", "mean", "conv", "clip", "mul"]
    graph = rewritten(y + y * ops.sigmoid(ops.mean(y, axes=(2, 3))))
    assert [node.shape for node in graph.nodes if node.op is ops.add] == [(N, 4, 1, 1)]


def _random_step(rng, x, earlier):
    axis = rng.randrange(x.rank)
    vector = normal(*[size if rng.random() < 0.3 else 1 for size in x.shape])
    twins = [y for y in earlier if y.shape == x.shape]
    is_image = x.rank in (3, 4) and min(x.shape) > 1
    steps = [
        lambda: x * vector,
        lambda: x + vector,
        lambda: (x - 0.5) / 3,
        lambda: ops.tanh(x),
        lambda: x + rng.choice(twins),
        lambda: x * ops.sigmoid(rng.choice(twins)),
        lambda: ops.transpose(x, axes=rng.sample(range(x.rank), x.rank)),
        lambda: ops.reshape(x, shape=rng.sample(x.shape, x.rank)),
        lambda: ops.sliced(x, axis, (at := rng.randrange(x.shape[axis])), at + rng.randint(1, 2)),
        lambda: ops.expand(x, shape=[3 if size == 1 else size for size in x.shape]),
        lambda: ops.concat(x, rng.choice(twins), axis=axis),
        lambda: ops.pad(x, padding=[(int(i == axis), 0) for i in range(x.rank)]),
        lambda: ops.mean(x, axes=(axis,)),
        lambda: ops.softmax(x, axis=axis),
        lambda: linear(x, 3),
        lambda: ops.matmul(x, normal(x.shape[-1], 2)),
        lambda: batch_norm(x),
        lambda: conv(x, 2, window=2, padding=rng.randint(0, 1)) if is_image else x,
    ]
    return rng.choice(steps)()


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_keep_their_answers(seed):
    rng = random.Random(seed)
    reseed(seed)
    for _ in range(40):
        nodes = [given(*rng.choices([1, 2, 3, 3], k=rng.randint(2, 4)))]
        for _ in range(10):
            nodes.append(_random_step(rng, nodes[-rng.choice([1, 1, 1, len(nodes)])], nodes))
        rewritten(nodes[-1], *rng.sample(nodes, rng.randint(0, 1)))
