from unittest import mock

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import ops, reference
from graphq.lowering import Program
from graphq.lowering.kernels.products import word_attention
from graphq.lowering.plan.simplify.roughening import may_be_rough
from tests.support.kernels import Draft

BYTES = np.float32(0.02), np.uint8(128)
WORDS = np.float32(2e-4), np.uint16(5000)


def rough_ops(graph):
    return [graph.nodes[at].op.name for at in sorted(may_be_rough(graph))]


@pytest.mark.parametrize(
    ("op", "finish", "is_rough"),
    [
        (ops.gelu, lambda y: [ops.quantize(y * 2 - 1, *BYTES)], True),
        (ops.gelu, lambda y: [ops.quantize(y, ops.maximum(ops.absolute(y), 1), BYTES[1])], True),
        (ops.silu, lambda y: [ops.quantize(y, *WORDS)], True),
        (ops.gelu, lambda y: [ops.quantize(y, *WORDS)], False),
        (ops.silu, lambda y: [y * 2], False),
        (ops.silu, lambda y: [ops.quantize(y, *BYTES), y], False),
        (ops.silu, lambda y: [ops.quantize(y - y.inputs[0], *BYTES)], False),
        (ops.sigmoid, lambda y: [ops.quantize(ops.floor(y * 4), *BYTES)], False),
    ],
)
def test_only_what_is_soon_rounded_is_rough(op, finish, is_rough):
    draft = Draft(0)
    graph = draft.graph(*finish(op(draft.floats(3, 8))))
    assert rough_ops(graph) == ([op.name] if is_rough else [])


@pytest.mark.parametrize(
    ("op", "levels"),
    [(ops.sigmoid, WORDS), (ops.silu, WORDS), (ops.gelu, BYTES), (ops.gelu_tanh, BYTES)],
)
def test_a_rough_activation_rounds_as_the_exact_one(draft, target, op, levels):
    far = np.geomspace(1e-30, 1e30, 200)
    x = draft.given(np.concatenate([np.linspace(-12, 12, 4001), far, -far]).astype(np.float32))
    y = ops.quantize(op(x), *levels)
    assert rough_ops(draft.graph(y)) == [op.name]
    program = draft.check(target, y)
    draft.arrays[0][-3] = np.nan
    with pytest.raises(GraphqError, match="NaN"):
        program(draft.arrays)


@pytest.mark.parametrize("op", [ops.sigmoid, ops.silu])
def test_a_rough_gate_keeps_its_tail_to_within_a_step(draft, target, op):
    x = np.linspace(-60, -1, 300, dtype=np.float32)
    exact = reference.run(draft.graph(y := op(draft.given(x))), [x])[0]
    draft.check(target, ops.quantize(y, abs(exact) / 30000, np.uint16(32768)))


def heads(draft, length, size, factor=1):
    x = draft.normal(2, length, 3, size) * factor
    return ops.transpose(draft.given(x.astype(np.float32), free=(0, 1)), axes=(0, 2, 1, 3))


def check_in_words(draft, target, y, levels=BYTES):
    with mock.patch.object(word_attention, "suits", lambda x, _: x.kind == "attention"):
        program = draft.check(target, ops.quantize(ops.transpose(y, axes=(0, 2, 1, 3)), *levels))
    assert "attention_int16" in [kernel.name for kernel in program.kernels]
    return program


@pytest.mark.parametrize("mask", ["none", "causal", "keys", "pairs", "queries"])
def test_attention_in_words(draft, target, mask):
    queries, keys = draft.choose(1, 5, 20, 70, 100), draft.choose(1, 6, 33, 97, 401)
    features, out = draft.choose(1, 15, 32, 40, 64), draft.choose(1, 15, 64, 80)
    given = [heads(draft, *x) for x in ((queries, features), (keys, features), (keys, out))]
    if mask in ("keys", "pairs"):
        values = draft.normal(2, 1, queries if mask == "pairs" else 1, keys)
        values[0, ..., keys // 2 :] = draft.choose(-np.inf, np.finfo(np.float32).min)
        given.append(draft.given(values, free=(0, 2, 3) if mask == "pairs" else (0, 3)))
    if mask == "queries":
        given.append(draft.floats(queries, 1, free=(0,)))
    check_in_words(draft, target, ops.attention(*given, scale=0.3, causal=mask == "causal"))


@pytest.mark.parametrize("causal", [False, True])
def test_scores_too_large_for_words_are_done_in_float(draft, target, causal):
    q, k, v = (heads(draft, 21, 16) for _ in range(3))
    draft.arrays[0][:, ::2, :, 0], draft.arrays[0][:, 1::2, :, 0] = 0, 1e-3
    draft.arrays[1][..., 0] = 3e4
    check_in_words(draft, target, ops.attention(q, k, v, scale=0.5, causal=causal))


def test_neither_a_hidden_value_nor_an_unheeded_one_blurs_the_others(draft, target):
    q, k, v = (heads(draft, 40, 16) for _ in range(3))
    mask = np.zeros(40, np.float32)
    mask[[3, 7]] = -np.inf, -14
    draft.arrays[2][:, [3, 7]] *= np.array([1e12, 1e5], np.float32)[:, None, None]
    check_in_words(draft, target, ops.attention(q, k, v, mask, scale=0.25))


def test_the_largest_sums_of_attention_fit(draft, target):
    q, k, v = (heads(draft, 401, 64, 0) for _ in range(3))
    for array in draft.arrays:
        array[:] = -2
    check_in_words(draft, target, ops.attention(q, k, v, scale=0.1))


@pytest.mark.parametrize("operand", range(3))
def test_attention_in_words_refuses_a_nan(draft, target, operand):
    program = check_in_words(
        draft, target, ops.attention(*(heads(draft, 9, 8) for _ in range(3)), scale=1.0)
    )
    draft.arrays[operand][1, 4, 2, 5] = np.nan
    with pytest.raises(GraphqError, match="NaN"):
        program(draft.arrays)


def test_a_query_in_words_has_one_answer_whatever_is_beside_it(draft, target):
    given = [heads(draft, length, 8) for length in (70, 700, 700)]
    fine = np.float32(2e-3), BYTES[1]
    program = check_in_words(draft, target, ops.attention(*given, scale=0.3), fine)
    [all_queries], (q, k, v) = program(draft.arrays), draft.arrays
    np.testing.assert_array_equal(program([q[:, :3], k, v])[0], all_queries[:, :3])


@pytest.mark.parametrize(
    ("queries", "levels", "is_quick"), [(5, BYTES, True), (1, BYTES, False), (5, WORDS, False)]
)
def test_attention_is_in_words_where_that_is_quicker_and_unseen(target, queries, levels, is_quick):
    draft = Draft(0)
    q, k = draft.floats(2, queries, 8), draft.floats(2, 5, 8)
    y = ops.quantize(ops.attention(-q, k, k, scale=1.0), *levels)
    [_, kernel] = Program(draft.graph(y), target).kernels
    assert (kernel.bits == 16) == (is_quick and target.name.startswith("avx"))


@pytest.mark.parametrize("op", [ops.gelu, ops.gelu_tanh])
def test_a_rough_gelu_is_as_near_as_it_claims(draft, target, op):
    x = np.linspace(-8, 8, 999, dtype=np.float32)
    exact = reference.run(draft.graph(y := op(draft.given(x))), [x])[0]
    graph = draft.graph(ops.quantize(y - exact, np.float32(1e-6), np.uint8(128)))
    assert rough_ops(graph) == [op.name]
    assert abs(Program(graph, target)([x])[0] - 128.0).max() <= 25
