"""Sorting, suppression and sampling, against the reference on every target."""

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import FLOAT, INT32, TensorType, ops, reference, symbol
from graphq.ir.ops.boxes import MEASURES
from graphq.ir.suppression import spelled_nms
from graphq.lowering import Program
from graphq.lowering.jit.targets import chosen
from tests.support.kernels import Draft


def awkward(draft, dtype, *shape):
    """With many ties, and for floats both zeros, both infinities and NaN of either sign."""
    x = np.rint(draft.normal(*shape) * 20).astype(dtype)
    if x.dtype.kind == "f":
        odd = np.array([0, -0.0, np.inf, -np.inf, np.nan, -np.nan], dtype)
    else:
        odd = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.where(draft.rng.random(shape) < 0.05, draft.rng.choice(odd, shape), x)


def boxes_for(draft, *shape):
    """Crowded ones on a grid, some of them empty, inverted or NaN."""
    low = draft.rng.integers(0, 12, (*shape, 2))
    boxes = np.concatenate([low, low + draft.rng.integers(-1, 8, low.shape)], -1).astype(FLOAT)
    return np.where(draft.rng.random(boxes.shape) < 0.01, np.float32("nan"), boxes)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_sort_is_stable_and_puts_nan_last(dtype, target):
    draft = Draft(1)
    x = draft.given(awkward(draft, dtype, 3, 333), free=(0, 1))
    ways = [(1, False, x.shape[1]), (1, True, 7), (0, True, 2)]
    orders = [ops.argsort(x, axis=a, descending=d, count=n) for a, d, n in ways]
    graph = draft.check(target, *orders).graph
    program = Program(graph, target)
    for shape in ((2, 7), (5, 56), (2, 57), (3, 4097)):
        arrays = [awkward(draft, dtype, *shape)]
        np.testing.assert_equal(program(arrays), reference.run(graph, arrays))


def test_nothing_is_sorted_or_suppressed_in_an_empty_list(target):
    draft = Draft(2)
    boxes = draft.floats(0, 4, free=(0,))
    order = ops.argsort(boxes, axis=0, descending=True, count=boxes.shape[0])
    draft.check(target, order, ops.nms(boxes, threshold=0.5))


@pytest.mark.parametrize("measure", MEASURES)
def test_suppression_is_greedy(measure, target):
    draft = Draft(3)
    boxes = draft.given(boxes_for(draft, 2, 3, 90), free=(0, 2))
    counts = draft.given(np.array([[90, 0, 1], [-4, 200, 47]]), free=(0,))
    kept = ops.nms(boxes, counts, threshold=0.25, measure=measure)
    draft.check(target, kept)
    direct, spelled = reference.run(draft.graph(kept, spelled_nms(kept)), draft.arrays)
    assert 20 < direct.sum() < 200
    np.testing.assert_array_equal(spelled, direct)


@pytest.mark.parametrize("marks_none", [False, True])
def test_each_class_is_suppressed_by_itself(marks_none):
    draft, target = Draft(4), chosen()
    boxes = draft.given(boxes_for(draft, 2, 60), free=(0, 1))
    scores = draft.given(awkward(draft, FLOAT, 2, 4, 60), free=(0, 2))
    found = symbol("found")
    results = [TensorType(FLOAT, (found, symbol("columns") if marks_none else 6))]
    results += [TensorType(INT32, (found, 1)), TensorType(INT32, boxes.shape[:1])] * (
        not marks_none
    )
    limits = {"least_score": 3.0, "most_tried": 15, "most_kept": 20, "background": 1}
    node = ops.multiclass_nms(
        boxes,
        scores,
        threshold=0.3,
        measure="pixels",
        marks_none=marks_none,
        results=results,
        **limits,
    )
    program = draft.check(target, *ops.items(node))
    arrays = [draft.arrays[0], np.zeros_like(draft.arrays[1])]
    assert program(arrays)[0].shape == ((1, 1) if marks_none else (0, 6))
    np.testing.assert_equal(program(arrays), reference.run(program.graph, arrays))


def regions(draft, samples, aligned, channels=19):
    x = draft.floats(2, channels, 9, 7, free=(0, 2, 3))
    boxes = draft.given(draft.normal(11, 4) * 6 + np.float32([3, 3, 12, 12]), free=(0,))
    images = draft.given(draft.rng.integers(0, 2, 11), free=(0,))
    return ops.roi_align(x, boxes, images, size=(3, 2), scale=0.5, samples=samples, aligned=aligned)


@pytest.mark.parametrize(("samples", "aligned"), [(0, False), (0, True), (2, True)])
def test_regions_are_sampled_inside_and_over_the_edge(samples, aligned, target):
    draft = Draft(5)
    draft.check(target, ops.relu(regions(draft, samples, aligned)))


@pytest.mark.parametrize(
    ("operand", "value", "why"),
    [(1, np.nan, "region"), (1, 1e30, "region"), (2, 2, "index"), (2, -1, "index")],
)
def test_a_wild_region_is_refused(operand, value, why):
    draft = Draft(6)
    graph = draft.graph(regions(draft, 0, True))
    draft.arrays[operand].flat[2] = value
    for run in (Program(graph), lambda arrays: reference.run(graph, arrays)):
        with pytest.raises(GraphqError, match=why):
            run(draft.arrays)


def test_a_grid_reads_nothing_outside_its_image():
    draft, target = Draft(7), chosen()
    x, grid = (
        draft.floats(2, 5, 6, 7, free=(0, 2)),
        draft.given(awkward(draft, FLOAT, 2, 9, 4, 2) / 16, (0,)),
    )
    ways = (("linear", "zeros"), ("nearest", "reflection"))
    draft.check(
        target, *(ops.grid_sample(x, grid, mode=m, padding=p, align_corners=False) for m, p in ways)
    )
