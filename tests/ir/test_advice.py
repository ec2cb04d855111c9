"""A size that is refused is answered with the nearest ones that work."""

import numpy as np
import paddle
import pytest
import torch

import graphq
from graphq import GraphqError
from graphq.ir import FLOAT, Graph, Guard, TensorType, ops, symbol
from graphq.ir.binding import admit

H, W = symbol("height"), symbol("width")
X = ops.input_(name="x", type=TensorType(FLOAT, (symbol("batch"), H, W)))


def refusal(conditions, height, width=64):
    graph = Graph((X,), (X,), tuple(Guard(*condition, "No") for condition in conditions))
    with pytest.raises(GraphqError) as caught:
        admit(graph, [np.broadcast_to(np.float32(0), (2, height, width))])
    return str(caught.value).partition(" No (")[0]


@pytest.mark.parametrize(
    ("conditions", "height", "rule"),
    [
        ([(H % 32, "==", 0)], 930, "must be a multiple of 32: try 928 or 960"),
        ([(H % 4, "==", 0), (H % 14, "==", 0)], 30, "must be a multiple of 28: try 28 or 56"),
        ([(H % 32, "==", 0)], 20, "must be a multiple of 32: try 32"),
        ([(H % 8, "==", 0), (H, ">=", 64)], 3, "must be a multiple of 8, and at least 64: try 64"),
        (
            [((H + 1) // 2 % 16, "==", 0)],
            70,
            "must be a multiple of 32: try 64 or 96 (95 would do too)",
        ),
        ([(H % 8, "==", 1)], 20, "must be 1 more than a multiple of 8: try 17 or 25"),
        ([(H, ">=", 7)], 3, "must be at least 7: try 7"),
        ([(600, ">=", H)], 70_000, "must be at most 600: try 600"),
        ([(H // 2, ">=", 3000)], 5, "must be at least 6000: try 6000"),
        ([(H, "==", W)], 5, "must be 64"),
        ([(H, "!=", 5)], 5, "cannot be that: try 4 or 6"),
    ],
)
def test_the_rule_and_the_nearest_sizes_are_named(conditions, height, rule):
    start = f"The height (axis 1 of input 'x') is {height}, but height"
    assert refusal(conditions, height) == f"{start} {rule}."


def test_only_the_sizes_at_fault_are_named_though_one_guard_holds_both():
    patches = [(H * W, "==", 256 * (H // 16) * (W // 16))]
    assert "width" not in refusal(patches, 50, 64)
    both = refusal(patches, 50, 70)
    assert "height must be a multiple of 16: try 48 or 64." in both
    assert "width must be a multiple of 16: try 64 or 80." in both


def test_with_no_size_that_works_the_guard_alone_is_shown():
    assert refusal([(H * H, "==", 2)], 5).startswith("No (needs")


class TorchPyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv2d(3, 3, 8, 8)

    def forward(self, x):
        return x + torch.nn.functional.interpolate(self.down(x), scale_factor=8.0)


class PaddlePyramid(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.down = paddle.nn.Conv2D(3, 3, 8, 8)

    def forward(self, x):
        return x + paddle.nn.functional.interpolate(self.down(x), scale_factor=8.0)


@pytest.mark.parametrize(
    ("kind", "tensor"), [(TorchPyramid, torch.tensor), (PaddlePyramid, paddle.to_tensor)]
)
def test_every_form_of_a_model_gives_the_advice(kind, tensor, tmp_path):
    def picture(height):
        return tensor(np.random.default_rng(0).random((1, 3, height, 32), FLOAT))

    model, example = kind(), picture(32)
    model.eval()
    graphq.save(quantized := graphq.quantize(model, example), path := tmp_path / "m.graphq")
    fused, prepared = graphq.fuse(model, example), graphq.prepare(model, example)
    for form in (quantized, fused, prepared, graphq.load(path), graphq.load(path)):
        with pytest.raises(GraphqError, match="height must be a multiple of 8: try 40 or 48"):
            form(picture(43))
