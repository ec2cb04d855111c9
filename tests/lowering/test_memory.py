import gc
import tracemalloc
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from graphq.ir import FLOAT, Graph, TensorType, ops, symbol
from graphq.lowering import Program
from graphq.lowering.runtime import arena, expiry, lending
from tests.support.processes import run_script

MB = 1 << 20
WIDE = 1024
SMALL, LARGE = 8, 16 * 1024
"""Rows, of which each takes 4 kB of the arena."""


def widened(x):
    wide = ops.linear(x, np.ones((WIDE, 4), FLOAT), np.zeros(WIDE, FLOAT))
    return ops.linear(wide, np.full((4, WIDE), 1 / 4 / WIDE, FLOAT), np.zeros(4, FLOAT))


@dataclass
class Copy:
    name, framework = "copy", "torch"

    def __call__(self, arrays):
        return [arrays[0].copy()]


def chain(region, count=1, width=4):
    x = y = ops.input_(name="x", type=TensorType(FLOAT, (symbol("rows"), width)))
    for _ in range(count):
        [y] = ops.host_results(Copy(), [region(y)], [x.type])
    return Program(Graph((x,), (y,)))


def call(program, rows):
    assert (program([np.ones((rows, 4), FLOAT)])[0] == 1).all()


@pytest.fixture
def held(monkeypatch):
    """The megabytes allocated since the test began: now, and at most."""
    monkeypatch.setattr(expiry, "_IDLE_SECONDS", 3600)
    gc.collect()
    lending.drop_idle()
    tracemalloc.start()
    yield lambda: [size / MB for size in tracemalloc.get_traced_memory()]
    tracemalloc.stop()


def test_small_calls_give_a_large_arena_back(held):
    program = chain(widened)
    call(program, LARGE)
    assert held()[0] > 64
    for _ in range(20):
        call(program, SMALL)
    assert held()[0] < 8


def test_calls_of_a_third_the_size_give_it_back_too(held):
    program = chain(widened)
    call(program, 2 * LARGE)
    for _ in range(20):
        call(program, 2 * LARGE // 3)
    assert held()[0] < 64


@pytest.mark.parametrize(("small_calls", "most_arenas"), [(1, 2), (50, 4)])
def test_sizes_that_alternate_keep_their_arenas(held, small_calls, most_arenas):
    program = chain(widened)
    call(program, SMALL)
    with mock.patch.object(lending, "Block", wraps=lending.Block) as made:
        for _ in range(10):
            call(program, LARGE)
            for _ in range(small_calls):
                call(program, SMALL)
    assert 1 <= made.call_count <= most_arenas


def test_regions_and_programs_share_one_arena(held):
    programs = [chain(widened, 3), chain(widened, 2)]
    for program in programs:
        call(program, LARGE)
    assert 64 < held()[1] < 80


def test_a_value_between_regions_goes_after_its_last_use(held):
    program, x = chain(ops.relu, 5), np.ones((MB, 4), FLOAT)
    program([x])
    assert held()[1] < 3.5 * x.nbytes / MB  # the input, and one stage's operand and result


def test_dropping_a_program_frees_the_arena(held):
    program = chain(widened)
    call(program, LARGE)
    del program
    assert held()[0] < 8


def test_small_calls_give_a_large_table_of_a_schedule_back(held):
    def with_distances(x):
        steps = ops.cast(ops.arange(count=x.shape[0]), dtype=FLOAT)
        table = ops.absolute(ops.reshape(steps, shape=(x.shape[0], 1)) - steps)
        return ops.matmul(table, x)

    program = chain(with_distances)
    program([np.ones((4096, 4), FLOAT)])
    assert held()[0] > 64
    for _ in range(20):
        program([np.ones((SMALL, 4), FLOAT)])
    assert held()[0] < 8


def test_an_idle_process_gives_a_large_arena_back():
    script = """
        import time, tracemalloc
        from graphq.lowering.runtime import expiry
        expiry._IDLE_SECONDS = 0.01
        program = Program(linear(depth=2))
        tracemalloc.start()
        program(ones(1 << 18))
        assert tracemalloc.get_traced_memory()[1] > 3 << 26
        while tracemalloc.get_traced_memory()[0] > 1 << 20:
            time.sleep(0.01)
    """
    run_script(script)


@pytest.mark.parametrize(
    "array", [np.zeros(0), np.zeros(9)[3:], np.frombuffer(b"abc", np.uint8), np.zeros(())]
)
def test_an_arrays_address_is_numpys(array):
    assert arena.address(array) == array.ctypes.data
