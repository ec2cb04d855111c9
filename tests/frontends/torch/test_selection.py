"""Sorting, masks, boxes and grids are graphq's own ops, and give what torch does."""

import itertools

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import graphq


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_native(function, inputs, folder=None):
    """On generated kernels and in torch's ops, and with a ``folder`` in ONNX too."""
    fused = graphq.fuse(Function(function), inputs[0])
    program = fused._compiled.program
    assert not program.host_ops
    forms = [program, fused._runner]
    if folder:
        graphq.export(fused, folder / "m.onnx")
        session = onnxruntime.InferenceSession(folder / "m.onnx")
        forms.append(lambda arrays: session.run(None, dict(zip("xy", arrays, strict=True))))
    for tensors, run in itertools.product(inputs, forms):
        for found, wanted in zip(
            run([x.numpy() for x in tensors]), function(*tensors), strict=True
        ):
            np.testing.assert_allclose(found, wanted.numpy(), 1e-4, 1e-5, strict=True)


def test_sorts_keep_ties_in_order(tmp_path):
    def function(x, y):
        ties = x.sort(dim=1, descending=True, stable=True)
        return *ties, x.argsort(dim=0, stable=True), *y.topk(3), *y.topk(2, 0, largest=False)

    def pair(*shape):
        x = randn(*shape).round()
        x[0, 1] = torch.nan
        return x, randn(*shape)

    assert_native(function, [pair(4, 9), pair(2, 40)], tmp_path)


def test_masks_select_any_number_of_values(tmp_path):
    def function(x, y):
        high = x > 0.5
        return (
            x[high] * 2,
            y[:, high[0]],
            high.nonzero(),
            x.masked_select(high[:1]),
            *torch.where(high),
        )

    assert_native(
        function, [(randn(3, 5), randn(4, 5)), (-randn(2, 7).abs(), randn(3, 7))], tmp_path
    )


@pytest.fixture
def vision():
    return pytest.importorskip("torchvision").ops


def boxes(count):
    low = (randn(count, 2) * 3).round()
    return torch.cat([low, low + (randn(count, 3)[:, :2] * 2 + 4).round()], 1), randn(count).round()


def test_nms_keeps_what_torchvision_does(vision, tmp_path):
    """Whole corners give overlaps of exactly a fifth, which is more than 0.2 in float32."""

    def function(x, y):
        best = y > -1
        return vision.nms(x, y, 0.2), x[best][vision.nms(x[best], y[best], 0.5)]

    assert_native(function, [boxes(30), boxes(300), (boxes(5)[0], -torch.ones(5))], tmp_path)


def test_batched_nms_keeps_classes_apart(vision):
    def function(x, y):
        return [vision.batched_nms(x, y, (x[:, 0] > 0).long(), 0.3)]

    assert_native(function, [boxes(30), boxes(100)])


def test_roi_align_samples_as_torchvision_does(vision, tmp_path):
    def function(x, y):
        ways = ((-1, False), (-1, True), (2, False))
        return [vision.roi_align(x, y, (3, 2), 0.5, *way) for way in ways]

    def pair(count, *shape):
        low = randn(count, 2) * 6 + 4
        images = torch.arange(count)[:, None] % shape[0]
        return randn(*shape), torch.cat([images, low, low + randn(count, 3)[:, 1:].abs() * 9], 1)

    assert_native(function, [pair(7, 2, 5, 8, 9), pair(12, 3, 5, 6, 4)], tmp_path)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grids_are_sampled_in_every_way(mode, tmp_path):
    def function(x, y):
        ways = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
        return [
            F.grid_sample(x, y, mode, *way)
            for way in ways[mode == "nearest" :: 1 if mode == "bilinear" else 2]
        ]

    inputs = [(randn(2, 3, 5, 6), randn(2, 4, 7, 2)), (randn(3, 3, 8, 4), randn(3, 2, 3, 2) * 3)]
    assert_native(function, inputs, tmp_path)


def test_a_volume_is_sampled_too():
    inputs = [(randn(2, 3, 4, 5, 6), randn(2, 3, 4, 2, 3))]
    assert_native(lambda x, y: [F.grid_sample(x, y, align_corners=False)], inputs)
