"""Sorting, masks, boxes, grids and slices at values are graphq's ops, with Paddle's results."""

import itertools

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import graphq
from tests.support.legacy_programs import op, plain_predictor, write
from tests.support.paddle_models import Net, answers, assert_same, predict, predictor, randn


def assert_native(function, *inputs):
    model = Net(lambda m, *tensors: function(*tensors))
    fused = graphq.fuse(model, inputs[0])
    program = fused._compiled.program
    assert not program.host_ops
    for arrays, run in itertools.product(inputs, (program, fused._runner)):
        assert_same(run(arrays), answers(model, *arrays))


def test_sorts_and_masks():
    def function(x, y):
        ties = paddle.argsort(x, 1, descending=True, stable=True)
        chosen = paddle.masked_select(y, y > 0.5), paddle.nonzero(y > 0.5)
        return ties, paddle.sort(x, 0), *paddle.topk(y, 2), *paddle.topk(y, 1, 0, False), *chosen

    x = randn(3, 9).round()
    x[0, 1] = np.nan
    assert_native(function, (x, randn(4, 5)), (randn(2, 30).round(), -abs(randn(2, 7))))


def test_slices_are_read_and_written_at_a_tensors_value():
    def function(x, at):
        y, z = x + 1, x * 2
        y[:, at] = x[:, 0]
        z[:, 1:-1] = x[:, 2:]
        z[0] = 3.0
        return x[:, at], x[:, :at], y, z

    assert_native(
        function, *((randn(2, n, 3), np.array(at)) for n, at in ((5, 2), (4, -2), (6, 0)))
    )


def boxes(*shape):
    low = (randn(*shape, 2) * 3).round()
    return np.concatenate([low, low + (randn(*shape, 2, seed=1) * 2 + 3).round()], -1)


def test_boxes_are_suppressed_and_sampled():
    def function(corners, x):
        images, total = paddle.arange(x.shape[0]), corners.shape[0]
        first, last = ((images == at).cast("int64") for at in (0, x.shape[0] - 1))
        counts = (first + last * (total - 1)).cast("int32")
        sides = paddle.abs(corners[:, 2:]) + 1  # Paddle hangs on an inverted box
        regions = paddle.concat([corners[:, :2], corners[:, :2] + sides], 1)
        ways = ((-1, True), (2, False))
        aligned = [
            paddle.vision.ops.roi_align(x, regions, counts, (2, 3), 0.5, *way) for way in ways
        ]
        return paddle.vision.ops.nms(corners, 0.2), *aligned

    assert_native(function, (boxes(40), randn(3, 5, 8, 9)), (boxes(200), randn(3, 5, 6, 6)))


@pytest.mark.parametrize("normalized", [False, True])
def test_classes_are_suppressed(normalized):
    def function(corners, scores):
        return paddle._C_ops.multiclass_nms3(
            corners, scores, None, 0.5, 30, 25, 0.3, normalized, 1.0, 1
        )

    scores = (randn(2, 4, 80) * 4).round() / 4
    assert_native(
        function, (boxes(2, 80), scores), (boxes(3, 9), randn(3, 4, 9)), (boxes(2, 80), scores * 0)
    )


def test_the_first_multiclass_nms_keeps_its_mark_for_no_boxes_and_its_offsets(tmp_path):
    limits = {"score_threshold": 0.5, "nms_top_k": 9, "keep_top_k": 5, "nms_threshold": 0.3}
    x, steps = randn(2, 3, 12), [op("multiclass_nms", BBoxes="corners", Scores="x", **limits)]
    path = write(tmp_path / "m.pdmodel", x, steps, {"y": x[0]}, corners=boxes(2, 12))
    fused, stock = graphq.fuse(path, x), plain_predictor(path)
    assert not graphq.report(fused).host_ops
    copies = []
    for name in ("pir.json", "legacy.pdmodel"):
        graphq.export(fused, tmp_path / name)
        copies.append(predictor(tmp_path / name))
    for scores in (x * 0, x):
        for found in ([fused(scores)], *(predict(copy, scores) for copy in copies)):
            assert_same(found, predict(stock, scores))
    offsets = [y.get_output_handle(y.get_output_names()[0]).lod() for y in (stock, copies[1])]
    assert offsets[0] == offsets[1] != []


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grids_are_sampled_in_every_way(mode):
    def function(x, grid):
        ways = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
        return [F.grid_sample(x, grid, mode, *way) for way in ways]

    halves = np.float32([-1, -0.75, -0.5, 0, 0.25, 0.5, 0.75, 1]).reshape(1, 2, 2, 2)
    assert_native(function, (randn(2, 3, 5, 6), randn(2, 4, 7, 2) * 2), (randn(1, 3, 5, 6), halves))


@pytest.mark.parametrize("other_way", [False, True])
def test_predictions_are_decoded_against_prior_boxes(other_way):
    def function(image, x):
        options = {"flip": other_way, "clip": other_way, "min_max_aspect_ratios_order": other_way}
        steps = [4.0, 3.0] if other_way else [0.0, 0.0]
        found = paddle.vision.ops.prior_box(
            x, image, [4.0, 6.0], [8.0, 9.0], [1.0, 2.0], steps=steps, **options
        )
        priors, variances = (y.reshape([-1, 4]) for y in found)
        shifts = paddle.sin(priors * x.mean()).unsqueeze(int(other_way))
        spread = [0.1, 0.2, 0.3, 0.4] if other_way else variances
        way = "decode_center_size", not other_way, int(other_way)
        return priors, paddle.vision.ops.box_coder(priors, spread, shifts, *way)

    assert_native(
        function, (randn(1, 3, 12, 20), randn(1, 2, 3, 5)), (randn(1, 3, 9, 8), randn(1, 2, 4, 2))
    )
