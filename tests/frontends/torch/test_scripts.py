"""TorchScript modules, and models that remember their last input's size."""

import io

import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError
from tests.quant.helpers import int8_layers
from tests.support.torch_models import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(4, 4)

    def forward(self, x, gain: float = 2.0):
        pooled = self.body(x).mean((2, 3))
        return self.head(pooled.view(x.size(0) * 2, -1)).to(x.dtype) * gain


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def with_scripted_child(model):
    model.body = torch.jit.script(model.body)
    return model


X = torch.randn(16, 3, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "make", [torch.jit.script, lambda m: reloaded(torch.jit.trace(m, X)), with_scripted_child]
)
def test_torchscript_is_quantized_with_its_layers_names_and_free_sizes(make, tmp_path):
    model = make(Small().eval())
    quantized = graphq.quantize(model, X[:1], calibration=[X])
    assert int8_layers(quantized) == ["body.0", "head"]
    assert_near(model, quantized, X[:3, :, 1:, 2:])
    graphq.save(quantized, tmp_path / "m.graphq")
    assert torch.equal(graphq.load(tmp_path / "m.graphq", into=model)(X), quantized(X))


class Branching(nn.Module):
    def forward(self, x):
        parts = [x[:, i] * i for i in range(3)]
        return torch.stack(parts) if x.size(2) > 8 else -torch.stack(parts)


def test_a_scripts_branch_on_a_size_is_guarded():
    model = torch.jit.script(Branching())
    fused = graphq.fuse(model, X)
    assert_near(model, fused, X[:2, :, :10])
    with pytest.raises(GraphqError, match="TorchScript"):
        fused(X[:, :, :4])


class Anchored(nn.Conv2d):
    shape = None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, step = x.shape, torch.tensor([8.0, 16.0])[1]
            self.grid = torch.arange(x.shape[3]) / x.new_full((x.shape[3],), step)
        return super().forward(x) + self.grid


@pytest.mark.parametrize("earlier", [X[:1], X[:2, :, :5, :5]], ids=["same", "other"])
def test_a_size_that_an_earlier_call_left_behind_does_not_fix_the_graphs(earlier):
    model = Anchored(3, 4, 1)
    model(earlier)
    quantized = graphq.quantize(model, X[:1], calibration=[X])
    assert model.shape == earlier.shape
    assert_near(model, quantized, X[:2, :, :5, :5])
    assert_near(model, quantized, X[:3, :, :7])
