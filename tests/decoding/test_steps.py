import numpy as np
import pytest

from graphq import GraphqError
from graphq.decoding.decoder import Decoder
from graphq.decoding.steps import Roles, step_of
from graphq.decoding.texts import Text, Tokens
from graphq.ir import FLOAT, INT64, Graph, TensorType, const, ops, reference, symbol
from graphq.model import Compiled

BATCH, LENGTH, LIMIT = symbol("batch"), symbol("length"), 300


def language_model(change=lambda x: x, causal=True):
    random = np.random.default_rng(0)
    ids = ops.input_(name="ids", type=TensorType(INT64, (BATCH, LENGTH)))
    words, places = (const(random.normal(size=(n, 8))) for n in (20, LIMIT))
    x = change(ops.take(words, ids, axis=0) + ops.slice_(places, axis=0, start=0, stop=LENGTH))
    x += ops.attention(x, x * 0.5, x + 1, scale=0.3, causal=causal)
    return Graph((ids,), (ops.linear(x, words, np.zeros(20, FLOAT)),))


def test_steps_give_what_the_whole_text_does_and_plan_only_when_the_cache_grows():
    graph, ids = language_model(), np.random.default_rng(1).integers(20, size=(2, LIMIT))
    decoder, text = Decoder(Compiled(graph), Roles((0,))), Text()
    found = [decoder(text, Tokens([ids[:, :200]], 1))]
    found += [decoder(text, Tokens([ids[:, [at]]], 1)) for at in range(200, LIMIT)]
    expected = reference.run(graph, [ids])[0][:, 199:]
    np.testing.assert_allclose(np.hstack(found), expected, atol=1e-4)
    assert len(decoder._run.executable.stages) == 1
    assert len(decoder._run._schedules) == 3  # the prompt, and a token at each of two capacities
    with pytest.raises(GraphqError, match="300"):
        decoder(text, Tokens([ids[:, :1]], 1))
    assert text.length == LIMIT


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x - ops.mean(x, axes=(1,)),
        lambda x: ops.cumsum(x, axis=1),
        lambda x: ops.softmax(x, axis=1),
        lambda x: x * LENGTH,
        lambda x: x * ops.cast(ops.reduce_max(ops.arange(count=LENGTH), axes=(0,)), dtype=FLOAT),
        lambda x: ops.take(x, LENGTH - 1 - ops.arange(count=LENGTH), axis=1),
        lambda x: ops.swapped(ops.reshape(x, shape=(BATCH, 8, LENGTH)), 1, 2),
    ],
    ids=["mean", "cumsum", "softmax", "length", "last", "flip", "reshape"],
)
def test_an_op_that_mixes_positions_has_no_step(change):
    with pytest.raises(GraphqError, match="one token at a time"):
        step_of(language_model(change), Roles((0,)))


def test_a_running_count_of_tokens_is_carried_on():
    def by_count(x):
        is_counted = ops.less(0, ops.reshape(ops.mean(x, axes=(2,)), shape=(BATCH, LENGTH)))
        counts = ops.cumsum(ops.cast(is_counted, dtype=INT64), axis=1)
        return x + ops.reshape(ops.cast(counts, dtype=FLOAT), shape=(BATCH, LENGTH, 1))

    graph, ids = language_model(by_count), np.random.default_rng(1).integers(20, size=(2, 9))
    decoder, text = Decoder(Compiled(graph), Roles((0,))), Text()
    found = [decoder(text, Tokens([x], x.shape[1])) for x in np.split(ids, [4, 5], 1)]
    np.testing.assert_allclose(np.hstack(found), reference.run(graph, [ids])[0], atol=1e-3)


def test_attention_to_later_tokens_has_no_step():
    with pytest.raises(GraphqError, match="not causal"):
        step_of(language_model(causal=False), Roles((0,)))
