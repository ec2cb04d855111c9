"""The kernels of recurrent layers and of segments, against the reference."""

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import const, ops, reference
from graphq.ir.ops.recurrence import GATES, REVERSED
from graphq.lowering import Program
from tests.support.kernels import TARGETS, Draft

# Cell, direction, units, projected width, batch and the bits of the state and of the weights.
LAYERS = [
    ("lstm", "both", 37, None, 19, 8, 8),
    ("lstm", "reverse", 20, 7, 5, 16, 8),
    ("gru", "forward", 130, None, 3, 8, 16),
    ("gru_reset_first", "both", 17, None, 6, 8, 8),
    ("relu", "both", 1, None, 1, 16, 16),
    ("tanh", "reverse", 33, None, 7, 0, 0),
    ("lstm", "both", 9, 4, 2, 0, 0),
]


def layer(draft, cell, direction, units, projected, batch, bits, weight_bits, time=4):
    def weight(*shape):
        values = draft.normal(*shape) / np.float32(np.sqrt(shape[1]))
        if not weight_bits:
            return const(values)
        scale = abs(values).max(1, keepdims=True) / (2 ** (weight_bits - 1) - 1)
        levels = np.rint(values / scale).astype(f"int{weight_bits}")
        return ops.dequantize(levels, scale, np.zeros((), levels.dtype))

    count, width = len(REVERSED[direction]), projected or units
    rows = count * GATES[cell] * units
    inputs = draft.floats(time, batch, rows, free=(0, 1))
    state = draft.given(5 * draft.normal(count, batch, width + units * (cell == "lstm")), (1,))
    lengths = draft.given(np.append(draft.rng.integers(0, time + 1, batch - 1), time), (0,))
    operands = inputs, weight(rows, width), draft.normal(rows), state, lengths
    projection = [weight(count * width, units)] if projected else []
    return ops.recurrent(*operands, *projection, cell=cell, direction=direction, state_bits=bits)


@pytest.mark.parametrize("form", LAYERS, ids=lambda form: "-".join(map(str, form)))
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_recurrent_kernel_gives_what_the_reference_does(target, form):
    draft = Draft(0)
    program = draft.check(target, layer(draft, *form) * 2, tolerance=1e-3 if form[-1] else 2e-5)
    numbers = f"int{max(form[-2:])}" if form[-1] else "float"
    assert [kernel.name for kernel in program.kernels] == [f"recurrent_{numbers}"]


def test_a_row_of_a_recurrent_layer_knows_nothing_of_the_others():
    draft = Draft(1)
    program = Program(draft.graph(layer(draft, *LAYERS[0])))
    inputs, state, lengths = draft.arrays
    [alone] = program([inputs[:, -1:].copy(), state[:, -1:].copy(), lengths[-1:]])
    inputs[:, 0], state[:, 1] = np.nan, np.inf
    np.testing.assert_array_equal(program(draft.arrays)[0][:, -1:], alone)


@pytest.mark.parametrize("length", [-1, 5, 2**40])
def test_a_length_outside_the_input_is_refused(length):
    draft = Draft(2)
    graph = draft.graph(layer(draft, *LAYERS[-1]))
    draft.arrays[2][0] = length
    for run in (Program(graph), lambda arrays: reference.run(graph, arrays)):
        with pytest.raises(GraphqError, match="length"):
            run(draft.arrays)


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_segments_of_looked_up_rows_are_reduced_in_one_kernel(target, reduction):
    draft = Draft(3)
    ids = draft.given(draft.rng.integers(0, 30, 700), (0,))
    bounds = draft.given(np.int64([2, 3, 3, 40, 690]), (0,))
    table, scales, zero = draft.int8_weight((30, 70)).inputs
    rows = ops.dequantize(ops.take(table, ids, axis=0), ops.take(scales, ids, axis=0), zero)
    result = ops.relu(ops.reduce_segments(rows * 3, bounds, reduction=reduction))
    assert len(draft.check(target, result).kernels) == 1


@pytest.mark.parametrize("bounds", [[-1, 2], [0, 7], [3, 2, 4], [0, 2**63 - 1]])
def test_bounds_that_fall_or_lie_outside_are_refused(bounds):
    draft = Draft(4)
    x, bounds = draft.floats(6, 3, free=(0,)), draft.given(np.int64(bounds))
    graph = draft.graph(ops.reduce_segments(x, bounds, reduction="sum"))
    for run in (Program(graph), lambda arrays: reference.run(graph, arrays)):
        with pytest.raises(GraphqError, match="offset"):
            run(draft.arrays)
