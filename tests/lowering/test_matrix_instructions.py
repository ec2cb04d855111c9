"""The layouts and tiles of the i8mm target on any CPU, with its instructions spelled out."""

from dataclasses import replace

import numpy as np
import pytest

from graphq.ir import INT32, ops
from graphq.lowering import Program
from graphq.lowering.jit.targets import TARGETS
from graphq.lowering.microkernels.dot_instructions import MixedSignBytes
from graphq.lowering.microkernels.matrix_instructions import MatrixBytes
from graphq.lowering.microkernels.portable import PortableBytes
from tests.lowering.test_nibbles import bare_sums, nibbles
from tests.lowering.test_sixteen_bits import SAME, check_random
from tests.support.kernels import run_guarded


def usdot(self, sums, data, weights):
    return PortableBytes(self.target).dot(sums, data, weights)


def usmmla(self, sums, data, weights):
    """Lane ``2 * row + output`` gains the products of the row's two words and the output's."""
    rows, outputs = data.view(INT32), weights.view(INT32)
    for word in (0, 1):
        x = rows.pick(2 * row + word for row in (0, 0, 1, 1))
        sums = usdot(self, sums, x, outputs.pick(2 * output + word for output in (0, 1, 0, 1)))
    return sums


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setattr(MatrixBytes, "multiply", usmmla)
    monkeypatch.setattr(MixedSignBytes, "dot", usdot)
    return replace(TARGETS["i8mm"], rounding=TARGETS["generic"].rounding)


@pytest.mark.parametrize(
    ("outputs", "inputs", "bits"), [(3, 5, 8), (20, 33, 8), (268, 260, 8), (23, 97, 4)]
)
def test_sums_are_exact_for_any_number_of_rows(draft, target, outputs, inputs, bits):
    weight = levels = draft.rng.integers(-128, 128, (outputs, inputs), np.int8)
    if bits == 4:
        weight, levels = nibbles(draft, outputs, inputs)
    zero = draft.rng.integers(0, 256, inputs, np.uint8)
    graph = draft.graph(bare_sums(draft.bytes(17, inputs, free=(0,)), zero, levels))
    [x], program = draft.arrays, Program(graph, target)
    exact = (x.astype(int) - zero) @ weight.T
    np.testing.assert_array_equal(run_guarded(graph, [x], target)[0], exact)
    for rows in range(1, len(x)):
        np.testing.assert_array_equal(program([x[:rows]])[0], exact[:rows])


@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (11, 2)])
def test_a_convolution_is_exact(draft, target, inputs, groups):
    shapes = (2, inputs * groups, 5, 7), (7 * groups, inputs, 3, 3)
    attrs = {**SAME, "groups": groups}
    check_random(draft, target, (8, 8), ops.conv, *shapes, 7 * groups, **attrs)


def test_a_tile_may_have_an_odd_number_of_rows(draft, target, monkeypatch):
    monkeypatch.setattr(MatrixBytes, "height", lambda self, vectors: 3)
    weight = draft.rng.integers(-128, 128, (8, 20), np.int8)
    draft.check(target, bare_sums(draft.bytes(7, 20), np.uint8(9), weight), tolerance=0)
