"""Attention written out by hand, its masks, and its projections."""

import numpy as np
import pytest

from graphq.ir import BOOL, FLOAT, const, ops, symbol
from graphq.patterns import PASSES
from tests.support.graphs import given, linear, normal, op_names, ops_after, rewritten

N, T = symbol("n"), symbol("t")
Q, K, V = (given("n", 2, "t", 4, name=name) for name in "qkv")
KEEP = given("n", 1, 1, "t", name="keep", dtype=BOOL)
BIAS = given(1, 2, "t", "t", name="bias")
LOWEST = float(np.finfo(FLOAT).min)
COLUMN = ops.arange(count=T)
ROW = ops.reshape(COLUMN, shape=(T, 1))


def scores(q=Q, k=K):
    return ops.matmul(q, ops.transpose(k, axes=(*range(k.rank - 2), k.rank - 1, k.rank - 2)))


def attend(logits, v=V):
    return ops.matmul(ops.softmax(logits, axis=logits.rank - 1), v)


def attention_of(output, **sizes):
    graph = rewritten(output, rules=PASSES["find_attention"], **sizes)
    assert not {"softmax", "matmul"} & set(op_names(graph))
    (node,) = [node for node in graph.nodes if node.op is ops.attention]
    return node


@pytest.mark.parametrize(
    "logits",
    [scores() / 2, scores() * 0.25 * 2, scores(Q * 0.5), scores(Q * 0.25, K * 2)],
)
def test_the_scale_is_found_wherever_it_is_applied(logits):
    node = attention_of(attend(logits))
    assert (node.inputs, node.attrs["scale"]) == ((Q, K, V), 0.5)


@pytest.mark.parametrize(
    "logits",
    [
        scores() / 2 + ops.where(KEEP, 0.0, LOWEST),
        (1 - ops.cast(ops.expand(KEEP, shape=(N, 1, T, T)), dtype=FLOAT)) * -1e4 + scores(),
        ops.where(KEEP, scores() / 2, -1e9),
        ops.where(KEEP, scores() / 2, -1e4),
        ops.where(ops.expand(ops.logical_not(KEEP), shape=(N, 2, T, T)), LOWEST, scores()),
        ops.where(KEEP, scores(), -1e20) / 2,
    ],
)
def test_a_padding_mask_stays_one_row_and_a_row_of_padding_keeps_its_answer(logits):
    # With two keys and forty sentences, some sentence has no key left.
    assert attention_of(attend(logits), n=40, t=2).inputs[3].shape == (N, 1, 1, T)


@pytest.mark.parametrize(
    "logits",
    [
        scores() + BIAS + ops.where(KEEP, 0.0, -1e9),
        ops.where(KEEP, scores() / 2 + BIAS, LOWEST),
        ops.where(ops.less_equal(COLUMN, ROW), scores(), -np.inf) + BIAS,
        (scores() + BIAS) / 2,
    ],
)
def test_two_masks_or_a_scaled_one_become_one(logits):
    assert len(attention_of(attend(logits)).inputs) == 4


def test_a_fill_that_does_not_hide_a_score_is_left_alone():
    assert "softmax" in ops_after(attend(ops.where(KEEP, scores(), -5.0)))


TABLE = const(np.tri(16, dtype=FLOAT)[None, None])
CORNER = ops.sliced(ops.sliced(TABLE, 2, 0, T), 3, 0, T)


@pytest.mark.parametrize(
    "logits",
    [
        ops.where(ops.less_equal(COLUMN, ROW), scores(), -np.inf),
        ops.where(ops.less(ROW, COLUMN), LOWEST, scores()),
        scores() + ops.where(ops.less_equal(1, COLUMN - ROW), -1e9, 0.0),
        ops.where(ops.equal(CORNER, 0), -np.inf, scores()),
    ],
)
def test_a_causal_mask_becomes_the_attribute(logits):
    node = attention_of(attend(logits))
    assert (len(node.inputs), node.attrs["causal"]) == (3, True)


@pytest.mark.parametrize(
    "keep",
    [
        ops.less_equal(ROW, COLUMN),
        ops.less_equal(COLUMN, ROW + 1),
        ops.logical_and(ops.less_equal(COLUMN, ROW), ops.less(ROW - COLUMN, 100)),
        ops.cast(ops.sliced(ops.sliced(TABLE, 2, 1, T + 1), 3, 0, T), dtype=BOOL),
        ops.cast(ops.sliced(ops.slice_(TABLE, axis=2, start=0, stop=1), 3, 0, T), dtype=BOOL),
    ],
)
def test_a_mask_that_is_only_nearly_causal_stays(keep):
    assert not attention_of(attend(ops.where(keep, scores(), -np.inf))).attrs["causal"]


def test_a_constant_mask_shrinks_or_goes():
    q = given(2, 3, 4)
    masks = [np.tile(normal(3), (2, 3, 1)), np.zeros((3, 3)), np.triu(np.full((3, 3), -np.inf), 1)]
    found = [attention_of(ops.attention(q, q, q, mask, scale=1.0)) for mask in masks]
    assert [[x.shape for x in node.inputs[3:]] for node in found] == [[(1, 1, 3)], [], []]
    assert [node.attrs["causal"] for node in found] == [False, False, True]


def test_heads_folded_into_the_batch_and_unfolded_for_the_mask_are_found():
    q, k, v = (ops.reshape(x, shape=(2 * N, T, 4)) for x in (Q, K, V))
    masked = ops.reshape(scores(q, k), shape=(N, 2, T, T)) + ops.where(KEEP, 0.0, LOWEST)
    node = attention_of(attend(ops.reshape(masked, shape=(2 * N, T, T)), v))
    assert node.inputs[:3] == (Q, K, V)


def test_windows_with_a_bias_and_a_mask_of_their_own_are_found():
    q, k, v = (ops.reshape(given("n", 120, name=name), shape=(3 * N, 2, 4, 5)) for name in "qkv")
    grouped = ops.reshape(scores(q, k) / 2 + normal(1, 2, 4, 4), shape=(N, 3, 2, 4, 4))
    logits = ops.reshape(grouped + normal(1, 3, 1, 4, 4), shape=(3 * N, 2, 4, 4))
    assert attention_of(attend(logits, v)).rank == 5


def test_keys_that_all_heads_share_are_found():
    shared = given("n", 1, "s", 4, name="shared")
    assert attention_of(attend(scores(Q, shared), shared)).shape == Q.shape


def test_weights_that_are_also_returned_keep_the_softmax():
    weights = ops.softmax(scores(), axis=3)
    assert "attention" not in ops_after(ops.matmul(weights, V), weights)


def test_a_softmax_over_the_queries_is_not_attention():
    assert "attention" not in ops_after(ops.matmul(ops.softmax(scores(), axis=2), V))


def heads(x, count, layer):
    return ops.reshape(linear(x, 2 * count, layer), shape=(N, T, count, 2))


@pytest.mark.parametrize("counts", [(2, 2, 2), (4, 1, 1), (2, 2)])
def test_projections_of_one_input_merge_and_keep_their_names(counts):
    x, names = given("n", "t", 4), "qkv"[: len(counts)]
    outputs = [heads(x, count, name) for count, name in zip(counts, names, strict=True)]
    graph = rewritten(*outputs, rules=PASSES["merge_projections"])
    (merged,) = [node for node in graph.nodes if node.op is ops.linear]
    assert sorted([merged.layer, *merged.origin.fused]) == sorted(names)


def test_a_gated_feed_forward_keeps_its_two_layers_and_their_epilogues():
    x = given("n", "t", 4)
    assert ops_after(ops.silu(linear(x)) * linear(x)) == ["linear", "silu", "linear", "mul"]
