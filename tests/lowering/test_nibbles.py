from dataclasses import replace

import numpy as np
import pytest

from graphq.ir import ACTIVATION, Graph, const, expanded, ops, reference
from graphq.ir.encoding import GROUP, NIBBLE
from graphq.lowering import Program, microkernels
from graphq.lowering.jit.targets import TARGETS
from graphq.lowering.microkernels import microkernel_for
from graphq.lowering.microkernels.portable import PortableBytes
from tests.lowering.test_sixteen_bits import LikeNeon
from tests.support.kernels import run_guarded


def nibbles(draft, outputs, inputs, levels=range(-8, 8), sizes=range(1, 16)):
    groups = -(-inputs // GROUP)
    multipliers = draft.rng.choice([*sizes, *(-n for n in sizes)], (outputs, groups))
    weight = draft.rng.choice(levels, (outputs, inputs)) * multipliers.repeat(GROUP, 1)[:, :inputs]
    return weight, ops.from_nibbles(weight.astype(np.int8), multipliers.astype(np.int8))


def bare_sums(x, zero, levels):
    weight = ops.dequantize(levels, np.float32(1), np.int8(0))
    bias = np.zeros(levels.shape[0], np.float32)
    return ops.linear(ops.dequantize(x, np.float32(1), zero), weight, bias)


def test_packed_levels_unpack_to_themselves_by_either_definition(draft):
    weight, node = nibbles(draft, 5, 70)
    assert node.inputs[0].value.nbytes == 5 * 96 // 2
    for value in reference.values_of([node, expanded(node)], {}, {}):
        np.testing.assert_array_equal(value, weight.astype(np.int8), strict=True)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 5), (23, 97), (300, 520)])
def test_sums_are_exact_for_any_number_of_rows(draft, target, outputs, inputs):
    weight, levels = nibbles(draft, outputs, inputs)
    zero = draft.rng.integers(0, 256, inputs, np.uint8)
    graph = draft.graph(bare_sums(draft.bytes(13, inputs, free=(0,)), zero, levels))
    [x], program = draft.arrays, Program(graph, target)
    exact = (x.astype(int) - zero) @ weight.T
    np.testing.assert_array_equal(run_guarded(graph, [x], target)[0], exact)
    for rows in range(1, 13):
        np.testing.assert_array_equal(program([x[:rows]])[0], exact[:rows])


@pytest.mark.parametrize(("lanes", "dot"), [(4, LikeNeon), (16, PortableBytes)])
def test_sums_are_exact_on_the_vectors_of_other_cpus(draft, monkeypatch, lanes, dot):
    monkeypatch.setattr(microkernels, "MICROKERNELS", [dot])
    target = replace(TARGETS["generic"], lanes=lanes, registers=32 if lanes == 4 else 16)
    weight, levels = nibbles(draft, 260, 500)
    graph = draft.graph(bare_sums(draft.bytes(7, 500, free=(0,)), np.uint8(99), levels))
    [x], program = draft.arrays, Program(graph, target)
    for rows in (x[:1], x):
        np.testing.assert_array_equal(program([rows])[0], (rows.astype(int) - 99) @ weight.T)


@pytest.mark.parametrize("level", [-8, 7])
def test_the_largest_sums_of_a_group_do_not_overflow(draft, target, level):
    weight, levels = nibbles(draft, 16, 128, [level], [15])
    x = draft.given(np.full((9, 128), 255, np.uint8))
    [y] = Program(draft.graph(bare_sums(x, np.uint8(0), levels)), target)(draft.arrays)
    np.testing.assert_array_equal(y, np.tile(255 * weight.sum(1), (9, 1)))


def test_the_kernel_holds_half_the_bytes(draft, target):
    weight, levels = nibbles(draft, 256, 256)
    program = Program(draft.graph(bare_sums(draft.bytes(1, 256), np.uint8(3), levels)), target)
    assert program.executable.stages[0].constants.nbytes < 0.58 * weight.size


def test_wide_data_and_a_weights_zero_point_are_served_too(draft):
    _, levels = nibbles(draft, 20, 40)
    shifted = ops.dequantize(levels, draft.parameters((20, 1), 1e-3)[0], np.int8(3))
    wide = draft.given(draft.rng.integers(0, 2**16, (5, 40), np.uint16))
    inputs = (wide, *draft.parameters(bits=16)), (draft.bytes(5, 40), *draft.parameters())
    layers = (ops.linear(ops.dequantize(*x), shifted, draft.normal(20)) for x in inputs)
    draft.check(TARGETS["generic"], *layers)


@pytest.mark.parametrize("multiplier", [0, 16, -128])
def test_multipliers_that_graphq_never_writes_mean_what_the_reference_says(draft, multiplier):
    pairs = draft.rng.integers(0, 256, (8, 1, 16), np.uint8)
    levels = ops.unpack_nibbles(pairs, const(np.full((8, 1), multiplier, np.int8)), columns=32)
    y = bare_sums(draft.bytes(3, 32), np.uint8(9), levels)
    graph = Graph(tuple(draft.inputs), (y,))
    np.testing.assert_array_equal(Program(graph)(draft.arrays), reference.run(graph, draft.arrays))


def test_only_x86_without_vnni_sums_a_group_in_sixteen_bits():
    kinds = {x.name: type(microkernel_for(x, (ACTIVATION, NIBBLE))) for x in TARGETS.values()}
    paired = [name for name, kind in kinds.items() if kind.__name__ == "PairedNibbles"]
    assert paired == ["avx512", "avx2"]
