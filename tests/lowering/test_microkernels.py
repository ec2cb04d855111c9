import numpy as np
import pytest

from graphq.errors import GraphqError
from graphq.ir import ACTIVATION, INT8, INT32, UINT8, WEIGHT, Encoding, ops
from graphq.lowering import microkernels
from graphq.lowering.jit.targets import TARGETS
from graphq.lowering.microkernels import bundles, lanewise_for, microkernel_for
from graphq.lowering.microkernels.interface import Microkernel, Packed, Sums
from graphq.lowering.plan.filters import WORDS

BYTES = ACTIVATION, WEIGHT


@pytest.mark.parametrize(
    ("name", "for_bytes", "for_words"),
    [
        ("avx512vnni", "VnniBytes", "VnniWords"),
        ("avxvnni", "VnniBytes", "VnniWords"),
        ("avx512", "PairedBytes", "PairedWords"),
        ("avx2", "PairedBytes", "PairedWords"),
        ("i8mm", "MatrixBytes", "PortableWords"),
        ("neon", "NeonBytes", "PortableWords"),
        ("generic", "PortableBytes", "PortableWords"),
    ],
)
def test_each_target_has_its_fastest_microkernel(name, for_bytes, for_words):
    chosen = [microkernel_for(TARGETS[name], operands) for operands in (BYTES, WORDS, None)]
    assert [type(each).__name__ for each in chosen] == [for_bytes, for_words, "Floats"]


def test_sums_that_need_a_repair_are_not_offered_for_unpacked_weights():
    assert type(lanewise_for(TARGETS["avx2"], BYTES)).__name__ == "PortableBytes"


def test_operands_that_nothing_multiplies_are_named():
    with pytest.raises(GraphqError, match=r"generic target cannot multiply .*bits=32"):
        microkernel_for(TARGETS["generic"], (Encoding(32), WEIGHT))


class InScratch(Sums):
    def __init__(self, lines, lanes):
        self.lines, self.lanes = lines, lanes

    def rows(self):
        return [line.load(self.lanes) for line in self.lines]


class OneByOne(Microkernel):
    """Shares nothing with the others: a weight to a word, tall tiles, and sums in memory."""

    dtypes = UINT8, INT8
    rate = 100

    def height(self, vectors):
        return 11

    def pack(self, filter, taps):
        runs, lanes = filter.runs(taps).astype(INT32), self.target.lanes
        groups, outputs, _, steps = runs.shape
        runs = np.pad(runs, ((0, 0), (0, -outputs % lanes), (0, 0), (0, 0)))
        weights = runs.reshape(groups, -1, lanes, taps * steps).swapaxes(2, 3)
        by_input = runs.reshape(groups, runs.shape[1], -1, filter.weight.shape[1]).sum(2)
        first = -np.einsum("goi,gi->go", by_input, filter.zero.reshape(groups, -1)).astype(INT32)
        return Packed(self, weights, first, outputs, runs.shape[1], lanes, taps, steps)

    def accumulate(self, panel, rows, ahead):
        k, packed, memory, lanes = panel.k, panel.packed, panel.memory, self.target.lanes
        lines = [memory.scratch(INT32, lanes) for _ in rows]
        for line in lines:
            line.store((memory.first + panel.column).load(lanes))
        with k.loop(0, packed.taps) as tap, k.loop(0, packed.steps) as step:
            at = panel.column * packed.depth + (tap * packed.steps + step) * lanes
            weights = (memory.weights + at).load(lanes)
            for line, row in zip(lines, rows, strict=True):
                level = row[panel.tap_offset(tap) + step].cast(INT32)
                line.store(line.load(lanes) + weights * level)
        return InScratch(lines, lanes)


@pytest.mark.parametrize("groups", [1, 2, 48])
def test_a_microkernel_of_another_build_needs_only_to_be_listed(draft, monkeypatch, groups):
    packed, pack = [], OneByOne.pack
    monkeypatch.setattr(OneByOne, "pack", lambda *args: packed.append(args) or pack(*args))
    monkeypatch.setattr(microkernels, "MICROKERNELS", [OneByOne, *microkernels.MICROKERNELS])
    x = ops.dequantize(draft.bytes(2, 48, 7, 9, free=(0, 2, 3)), *draft.parameters())
    weight = draft.int8_weight((48, 48 // groups, 3, 3))
    attrs = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 0)), "groups": groups}
    draft.check(TARGETS["generic"], ops.conv(x, weight, draft.normal(48), **attrs))
    assert bool(packed) == (groups < 48)  # a depthwise layer lays out its own operands


@pytest.mark.parametrize(("steps", "length"), [(1, 12), (1, 84), (2, 24), (2, 96)])
def test_arranging_keeps_each_product_and_leaves_few_overflows(steps, length):
    rng = np.random.default_rng(length)
    weights = (rng.standard_normal((2, 40, 3, length)) * 50 / steps).clip(-128, 127).astype(INT8)
    weights[0, 0, 0] = -128
    moved, orders, flipped = bundles.arranged(weights, 16, steps)
    of_output = orders.reshape(2, 3, 3, length).repeat(16, 1)[:, :40].astype(int)
    sources = np.arange(length) // 16 * 16 + of_output % 16
    assert (np.sort(sources) == np.arange(length)).all()
    signs = np.where(of_output >= bundles.FLIPPED, -1, 1)
    np.testing.assert_array_equal(moved * signs, np.take_along_axis(weights, sources, 3))
    np.testing.assert_array_equal(2 * flipped, weights.sum((2, 3)) - moved.sum((2, 3)))
    before, after = (bundles.overflows(x[1], steps).mean() for x in (weights, moved))
    assert after < before / 4
