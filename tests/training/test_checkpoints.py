"""Checkpoints that commit 75f5c0e saved. Run as a script on that commit, the file writes them."""

from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import graphq
from tests.support import paddle_models
from tests.support.paddle_models import randn, sqnr
from tests.support.torch_models import Net

FOLDER = Path(__file__).with_name("checkpoints")


def feature_maps():
    """Its norm is fresh, and so passes a tensor on all but unchanged."""

    def forward(m, x):
        x = m.norm(m.a(x))
        return m.c(F.relu(x + m.b(x)))

    model = Net(forward, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 1), c=nn.Conv2d(4, 2, 1))
    model.norm = nn.BatchNorm2d(4)
    return model


def shared_weights():
    def forward(m, x):
        x = m.alias(m.tied(m.fc(m.fc(x).tanh()).tanh()).tanh()).tanh()
        return F.linear(m.other(x).tanh(), m.fc.weight)

    model = Net(forward, fc=nn.Linear(6, 6), tied=nn.Linear(6, 6), other=nn.Linear(6, 6))
    model.tied.weight, model.alias = model.fc.weight, model.other
    return model


def computed_weights():
    def forward(m, x):
        x = F.linear(m.normed(x).tanh(), m.first * m.gain).tanh()
        x = F.linear(x, m.second * m.gain)
        return m.attention(x, x.tanh(), x.sin())[0]

    tensors = {name: nn.Parameter(torch.randn(6, 6) / 2) for name in ("first", "second", "gain")}
    attention = nn.MultiheadAttention(6, 2, batch_first=True)
    return Net(forward, normed=weight_norm(nn.Linear(6, 6)), attention=attention, **tensors)


def merged_projections():
    return paddle_models.settle(paddle.nn.TransformerEncoderLayer(6, 2, 8, dropout=0))


TOKENS = (4, 5, 6)
SHAPES = {
    feature_maps: (4, 3, 6, 6),
    shared_weights: TOKENS,
    computed_weights: TOKENS,
    merged_projections: TOKENS,
}


def prepared(build):
    model = build()
    tensor = torch.tensor if isinstance(model, nn.Module) else paddle.to_tensor
    x = tensor(randn(*SHAPES[build]))
    return graphq.prepare_qat(model, x, learn_scales=True), x, tensor


@pytest.mark.parametrize("build", SHAPES)
def test_a_released_checkpoint_loads_whole_and_converts(build):
    saved = dict(np.load(FOLDER / f"{build.__name__}.npz"))
    expected = saved.pop("converted")
    model, x, tensor = prepared(build)
    assert model.state_dict().keys() == saved.keys()
    load = model.load_state_dict if isinstance(model, nn.Module) else model.set_state_dict
    load({name: tensor(values) for name, values in saved.items()})
    converted = graphq.convert(model)
    assert graphq.report(converted).int8_fraction == 1
    assert sqnr(converted(x).numpy(), expected) > 60


def write(build):
    model, x, _ = prepared(build)
    if isinstance(model, nn.Module):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    else:
        optimizer = paddle.optimizer.Adam(1e-2, parameters=model.parameters())
    model.train()
    for _ in range(3):
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    state = {name: value.numpy() for name, value in model.state_dict().items()}
    np.savez(FOLDER / build.__name__, converted=graphq.convert(model)(x).numpy(), **state)


if __name__ == "__main__":
    for each in SHAPES:
        write(each)
