"""A quiet moment or a dark corner is as accurate as the loudest."""

import pytest
import torch
from torch import nn

import graphq
from graphq import QConfig
from tests.quant.helpers import scales

LAYERS = {
    "strided": lambda: nn.Conv1d(32, 16, 3, 2, bias=False),
    "padded": lambda: nn.Conv1d(32, 16, 3, padding=2, dilation=2, bias=False),
    "two taps": lambda: nn.Conv1d(32, 16, 2, 2, padding=1, bias=False),
    "pointwise": lambda: nn.Conv2d(32, 16, 1, bias=False),
}


def bursts(layer, count, length=60):
    x = torch.randn(count, 32, length) * torch.where(torch.arange(length) < 6, 1, 0.01)
    return x if isinstance(layer, nn.Conv1d) else x[..., None].repeat(1, 1, 1, 2)


def typical_sqnr(exact, near):
    ratios = exact.norm(dim=1) / (exact - near).norm(dim=1)
    return 20 * ratios.nanmedian().log10()


@pytest.mark.parametrize("name", LAYERS)
def test_quiet_positions_keep_their_precision_on_integer_kernels(name):
    torch.manual_seed(0)
    layer = LAYERS[name]()
    data, x = bursts(layer, 40), bursts(layer, 3, 47)
    fixed, quantized = (
        graphq.quantize(layer, data[:1], calibration=[data], qconfig=qconfig, min_sqnr=0)
        for qconfig in (QConfig(activation_granularity="channel"), None)
    )
    assert scales(quantized) == {"": "per row"}
    assert typical_sqnr(layer(x), fixed(x)) < 20 < 35 < typical_sqnr(layer(x), quantized(x))
    assert torch.equal(quantized(x)[1:2], quantized(x[1:2]))

    assert [layer.kernel for layer in graphq.report(quantized).layers] == ["conv_int8"]
