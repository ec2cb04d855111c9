import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from graphq.errors import GraphqError
from graphq.ir import FLOAT, Graph, TensorType, ops, reference, symbol
from graphq.lowering import Program, set_num_threads
from graphq.lowering.jit import compiler
from tests.support.kernels import threads

VALID = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}


def small_network(draft):
    x = draft.floats(2, 3, 30, 31, free=(0, 2, 3))
    y = ops.relu(ops.conv(x, draft.normal(32, 3, 3, 3), draft.normal(32), **VALID))
    y = ops.conv(y, draft.normal(32, 32, 3, 3), draft.normal(32), **VALID)
    return draft.graph(ops.mean(y, axes=(2, 3)))


def test_a_new_size_compiles_nothing(draft):
    program = Program(small_network(draft))
    x = draft.normal(3, 3, 9, 17)
    with mock.patch.object(compiler, "linked", side_effect=AssertionError):
        [y] = program([x])
    np.testing.assert_allclose(y, reference.run(program.graph, [x])[0], 1e-4, 1e-3)


def test_an_empty_batch_gives_an_empty_result(draft):
    [y] = Program(small_network(draft))([draft.normal(0, 3, 9, 9)])
    assert y.shape == (0, 32, 1, 1)


def test_an_input_smaller_than_the_window_is_refused(draft):
    with pytest.raises(GraphqError, match="smaller than the window"):
        Program(small_network(draft))([draft.normal(1, 3, 4, 9)])


def test_a_tensor_past_the_limit_is_refused(draft):
    x = draft.floats(3, 1, free=(0,))
    program = Program(draft.graph(ops.relu(ops.expand(x, shape=(x.shape[0], 2**30)))))
    with pytest.raises(GraphqError, match="the limit is"):
        program(draft.arrays)


def test_schedules_for_old_sizes_are_dropped(draft):
    program = Program(draft.graph(ops.relu(draft.floats(4, free=(0,)))))
    for size in range(400):
        program([np.zeros(size, FLOAT)])
    assert len(program._schedules) + len(program._inputs) <= 256


def test_results_are_never_the_input_or_a_constant(draft):
    x = draft.floats(4)
    program = Program(draft.graph(x, ops.relu(draft.normal(4))))
    first = program(draft.arrays)
    kept = [array.copy() for array in first]
    for array in first:
        array += 1
    np.testing.assert_array_equal(program(draft.arrays), kept)


@dataclass
class Positives:
    name, framework = "positives", "torch"

    def __call__(self, arrays):
        return [arrays[0][arrays[0] > 0]]


def test_a_host_op_splits_the_graph_and_may_fix_a_size(draft):
    x, count = draft.floats(5, 9, free=(0,)), symbol("count")
    [kept] = ops.host_results(Positives(), [x * 2], [TensorType(FLOAT, (count,))])
    steps = ops.cast(ops.arange(count=count), dtype=FLOAT)
    graph = Graph((x,), (steps + ops.mean(kept, axes=(0,)), ops.exp(kept), x + 1))
    program = Program(graph)
    assert program.host_ops == ("positives",)
    for arrays in (draft.arrays, [-draft.arrays[0]]):
        for result, expected in zip(program(arrays), reference.run(graph, arrays), strict=True):
            np.testing.assert_allclose(result, expected, 1e-5)


def test_a_long_chain_hits_no_recursion_limit(draft):
    y = draft.floats(20)
    for _ in range(1500):
        y = ops.absolute(y - 0.25)
    program = Program(draft.graph(y))
    np.testing.assert_array_equal(program(draft.arrays), reference.run(program.graph, draft.arrays))


def test_many_threads_may_call_one_program(draft):
    program = Program(small_network(draft))
    inputs = [[draft.normal(1 + i % 3, 3, 12 + i, 20)] for i in range(8)]
    with threads(2):
        expected = [program(arrays)[0] for arrays in inputs] * 10
        with ThreadPoolExecutor(6) as callers:
            results = list(callers.map(program, inputs * 10))
    assert all(np.array_equal(y, e) for [y], e in zip(results, expected, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(draft):
    program, context = Program(small_network(draft)), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    with threads(2):
        expected = program(draft.arrays)
        child = context.Process(target=lambda: answers.put(program(draft.arrays)))
        child.start()
        child.join(60)
    assert child.exitcode == 0
    np.testing.assert_array_equal(answers.get(), expected)


def test_a_dropped_program_frees_its_memory(draft):
    program = Program(small_network(draft))
    program(draft.arrays)
    region = weakref.ref(program.executable)
    del program
    gc.collect()
    assert region() is None


@pytest.mark.parametrize("count", [0, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(GraphqError, match="whole number"):
        set_num_threads(count)


def test_an_unknown_target_is_refused(draft, monkeypatch):
    monkeypatch.setenv("GRAPHQ_TARGET", "amx")
    with pytest.raises(GraphqError, match=r"no such target.*generic"):
        Program(small_network(draft))
