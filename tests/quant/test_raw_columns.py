"""A model that standardises raw values quantizes as well as one that is given them standardised."""

import copy

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import graphq
from tests.quant.helpers import sqnr
from tests.support import paddle_models

MEAN = torch.tensor([52000, -33.9, 1998, 0.004])
STD = torch.tensor([21000, 0.08, 6, 0.001])
SLACK_DB = 2


class Standardise(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, x):
        return (x - self.mean) / self.std


def batch_norm(kind):
    norm = kind(4, eps=1e-12)
    norm.running_mean, norm.running_var = MEAN.clone(), STD**2
    return norm


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))


def cnn():
    return nn.Sequential(nn.Conv2d(4, 16, 2), nn.ReLU(), nn.Conv2d(16, 8, 1))


def trained(model, x):
    training = graphq.prepare_qat(model, x[:2]).train()
    graphq.freeze(training, ranges=False)
    training(x)
    return graphq.convert(training)


WAYS = {
    "calibrated": lambda model, x: graphq.quantize(model, x[:1], calibration=[x]),
    "portable": lambda model, x: graphq.quantize(
        model, x[:1], calibration=[x], qconfig=graphq.QConfig.portable()
    ),
    "bare": lambda model, x: graphq.quantize(model, x[:1]),
    "fused first": lambda model, x: graphq.quantize(graphq.fuse(model, x), x, calibration=[x]),
    "trained": trained,
}
MAP_MEAN, MAP_STD = MEAN.view(4, 1, 1), STD.view(4, 1, 1)
MODELS = {
    "columns": (Standardise(MEAN, STD), mlp, MEAN, STD),
    "batch norm": (batch_norm(nn.BatchNorm1d), mlp, MEAN, STD),
    "years": (Standardise(2015, 3), mlp, 2015, 3),
    "bands": (Standardise(MAP_MEAN, MAP_STD), cnn, MAP_MEAN, MAP_STD),
    "bands, batch norm": (batch_norm(nn.BatchNorm2d), cnn, MAP_MEAN, MAP_STD),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_raw_inputs_do_as_well_as_standardised_ones(name, way):
    first, rest, mean, std = MODELS[name]
    seen, new = torch.randn(2, 128, 4) if rest is mlp else torch.randn(2, 8, 4, 24, 24)
    plain = rest().eval()
    model = nn.Sequential(copy.deepcopy(first), plain).eval()
    raw = sqnr(model, way(model, seen * std + mean), new * std + mean)
    assert raw > sqnr(plain, way(plain, seen), new) - SLACK_DB


@pytest.mark.parametrize("way", ["calibrated", "portable", "bare"])
def test_standardising_in_the_middle_of_a_model_is_kept(way):
    first = nn.Linear(4, 4)
    first.weight.data, first.bias.data = torch.diag(STD), MEAN.abs()
    model = nn.Sequential(first, nn.ReLU(), Standardise(MEAN.abs(), STD), mlp()).eval()
    seen, new = torch.randn(2, 128, 4)
    assert sqnr(model, WAYS[way](model, seen), new) > 25


def test_fusing_loses_no_digits_to_a_large_mean():
    model = nn.Sequential(Standardise(1.6e6, 2), mlp())
    x = 1.6e6 + 2 * torch.randn(16, 4)
    assert sqnr(model, graphq.fuse(model, x), x) > 110


@pytest.mark.parametrize("form", ["layer", "optimized"])
def test_paddle_keeps_standardising_and_centring(form, tmp_path):
    mean, std = MAP_MEAN.numpy(), MAP_STD.numpy()

    def forward(m, x):
        return m.last(m.first((x - paddle.assign(mean)) / paddle.assign(std) + 3))

    model = net = paddle_models.Net(
        forward, first=paddle.nn.Conv2D(4, 8, 1), last=paddle.nn.Conv2D(8, 8, 3)
    )
    # Only its bias centres the first layer's result.
    net.first.bias.set_value(-3 * net.first.weight.numpy().sum((1, 2, 3)))
    seen, new = (paddle_models.randn(8, 4, 8, 8, seed=seed) * std + mean for seed in range(2))
    if form == "optimized":
        graphq.export(graphq.fuse(net, seen), model := tmp_path / "m.json")
        first = next(node for node in graphq.trace(model, seen).nodes if node.op.name == "conv")
        assert np.any(first.inputs[2].value)
    quantized = graphq.quantize(model, seen, calibration=[seen], qconfig=graphq.QConfig.portable())
    assert paddle_models.sqnr(quantized(new), paddle_models.answers(net, new)[0]) > 30
