"""Padding costs no work where it can reach no output, and the answers stay as they were."""

import numpy as np
import pytest

from graphq.ir import FLOAT, INT64, Graph, TensorType, const, ops, reference
from graphq.ir.ops.movement import reshaped
from graphq.ir.size import symbol
from graphq.lowering import Program
from graphq.lowering.plan.live_rows import LIVE
from graphq.lowering.plan.packing import packed
from graphq.lowering.plan.simplify import simplified

B, T, WIDTH, HEADS = symbol("batch"), symbol("length"), 24, 2
IDS = ops.input_(name="ids", type=TensorType(INT64, (B, T)))
MASK = ops.input_(name="mask", type=TensorType(FLOAT, (B, T)))
WEIGHT = ops.input_(name="weight", type=TensorType(FLOAT, (B, T)))
PADDING = ops.where(ops.less(0, reshaped(MASK, (B, 1, 1, T))), const(0, FLOAT), const(-3e38, FLOAT))


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, FLOAT) / 3


def linear(x, outputs=WIDTH):
    return ops.linear(x, noise(outputs, x.shape[-1]), noise(outputs))


def heads(x):
    return ops.transpose(reshaped(x, (*x.shape[:2], HEADS, WIDTH // HEADS)), axes=(0, 2, 1, 3))


def layer(x, *mask, queries=None, causal=False):
    both = linear(x, 2 * WIDTH)
    k, v = (heads(ops.slice_(both, axis=2, start=at, stop=at + WIDTH)) for at in (0, WIDTH))
    x = queries or x
    y = ops.attention(heads(linear(x)), k, v, *mask, scale=0.3, causal=causal)
    x = x + linear(reshaped(ops.transpose(y, axes=(0, 2, 1, 3)), x.shape))
    return ops.softmax(ops.tanh(linear(ops.concat(x, x * x, axis=2))), axis=2) * 9


def embedded():
    """With a table for the tokens, a wave along the positions and a row for each example."""
    wave = ops.sin(reshaped(ops.cast(ops.arange(count=T), dtype=FLOAT), (T, 1)) * noise(WIDTH))
    own = reshaped(ops.mean(MASK, axes=(1,)), (B, 1, 1)) * noise(WIDTH)
    return ops.take(const(noise(50, WIDTH)), IDS, axis=0) + wave + own


def first(x, at=0):
    return ops.slice_(x, axis=1, start=at, stop=at + 1)


def mean(x, weight=WEIGHT):
    return ops.reduce_sum(x * ops.expand(reshaped(weight, (B, T, 1)), shape=x.shape), axes=(1,))


def largest(x):
    is_padding = reshaped(ops.equal(WEIGHT, const(0, FLOAT)), (B, T, 1))
    return ops.reduce_max(ops.where(is_padding, const(-9, FLOAT), x), axes=(1,))


def relative():
    at = ops.cast(ops.arange(count=T), dtype=FLOAT)
    return ops.absolute(reshaped(at, (T, 1)) - at) * noise(HEADS, 1, 1) + PADDING


X = layer(embedded(), PADDING)
SKIPPING = {
    "mean": mean(layer(X, PADDING)),
    "largest": largest(X),
    "first token": layer(X, PADDING, queries=first(X)),
    "second token": first(X, 1),
    "relative positions": mean(layer(embedded(), relative())),
    "causal": mean(layer(embedded(), causal=True)),
    "causal and masked": mean(layer(embedded(), PADDING, causal=True)),
}
WHOLE = {
    "every token": X,
    "plain mean": ops.mean(X, axes=(1,)),
    "weights of its own": mean(X, reshaped(linear(X, 1), (B, T))),
    "a mean and every token": mean(X) + X,
    "no mask": first(layer(embedded())),
}


def batches():
    """Masks of any kind: short, padded on the left, with holes, empty, or unlike the weights."""
    random = np.random.default_rng(0)
    for batch, length in [(1, 2), (3, 9), (7, 75), (40, 13), (0, 4)]:
        ids = random.integers(50, size=(batch, length))
        short = (np.arange(length) < random.integers(length + 1, size=(batch, 1))).astype(FLOAT)
        holes = short * (random.random(ids.shape) < 0.7)
        for mask, weight in [(short, short), (short[:, ::-1], holes), (holes, short * 0 + 1)]:
            yield [ids, mask.copy(), weight]


@pytest.mark.parametrize("name", SKIPPING)
def test_padding_is_skipped_and_any_mask_gives_the_reference_answer(name):
    graph = Graph((IDS, MASK, WEIGHT), (SKIPPING[name],))
    rows = {x.shape[:2] for x in packed(simplified(graph)).graph.nodes if x.op.name == "sums"}
    assert (1, LIVE) in rows
    assert (B, T) not in rows
    program = Program(graph)
    for arrays in batches():
        np.testing.assert_allclose(*program(arrays), *reference.run(graph, arrays), 2e-4, 2e-4)


@pytest.mark.parametrize("name", WHOLE)
def test_positions_that_reach_an_output_are_not_skipped(name):
    assert packed(simplified(Graph((IDS, MASK, WEIGHT), (WHOLE[name],)))).count is None


def test_an_example_has_the_same_bits_alone_and_in_a_padded_batch():
    program = Program(Graph((IDS, MASK, WEIGHT), (SKIPPING["first token"],)))
    arrays = list(batches())[6]
    (together,) = program(arrays)
    for row in range(len(together)):
        assert (program([x[row : row + 1] for x in arrays])[0] == together[row]).all()
