"""Layers inside ``torch.cond`` and ``while_loop`` run in int8."""

import pytest
import torch
from torch import nn

import graphq
from tests.quant.helpers import batches, sqnr


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.high, self.low = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        def body(count, h):
            return count + 1, torch.tanh(self.step(h)) * (1 + count) + x

        _, h = torch.while_loop(lambda count, h: count < 4, body, (torch.tensor(0), x))
        return torch.cond(x.mean() > 0, lambda h: self.high(h), lambda h: self.low(h), (h,))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Flow().eval()


def test_layers_in_bodies_are_quantized_reported_and_saved(model, tmp_path):
    data = [x + 0.5 * (-1) ** at for at, x in enumerate(batches(4, 16, count=16))]
    quantized = graphq.quantize(model, data[0], calibration=data, skip=["low"])
    report = graphq.report(quantized)
    rows = {layer.name: (layer.precision, layer.multiply_adds // 1024) for layer in report.layers}
    assert rows == {"step": ("int8", 4), "high": ("int8", 1), "low": ("float", 1)}
    assert not report.host_ops
    graphq.save(quantized, tmp_path / "m.graphq")
    for x in (batches(7, 16, seed=1)[0] + shift for shift in (0.5, -0.5)):
        assert sqnr(model, quantized, x) > 28
        assert torch.equal(graphq.load(tmp_path / "m.graphq")(x), quantized(x))


def test_a_fused_model_has_gradients_through_its_loop(model):
    x = batches(4, 16)[0].requires_grad_()
    fused = graphq.fuse(model, x.detach())
    found, wanted = (torch.autograd.grad(each(x).sum(), x)[0] for each in (fused, model))
    torch.testing.assert_close(found, wanted)
