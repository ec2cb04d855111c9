import copy
import pickle

import torch
from torch import nn

import graphq
from tests.quant.helpers import int8_layers
from tests.support.torch_models import Net, assert_near


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def test_the_largest_traceable_submodules_are_quantized_and_both_branches_still_run():
    def choose(m, x):
        return m.usual(x) if x.mean() < 3 else m.rare(x)

    inner = Net(choose, usual=block(), rare=nn.Linear(8, 8))
    model = Net(lambda m, x: m.head(m.inner(x)), inner=inner, head=nn.Linear(8, 8))
    x = torch.randn(32, 8)
    quantized = graphq.quantize(model, x[:1], calibration=[(x, torch.zeros(32))])
    assert type(quantized) is Net
    assert type(model.head) is nn.Linear
    assert set(int8_layers(quantized)) == {"inner.usual.0", "inner.usual.2", "head"}
    text = " ".join(str(graphq.report(quantized)).split())
    assert "one by one: inner.usual, head" in text
    assert "stay in float: inner.rare" in text
    assert_near(model, quantized, x)
    assert torch.equal(quantized.inner(x + 9), model.inner(x + 9))
    assert torch.equal(copy.deepcopy(quantized)(x), quantized(x))


def test_a_submodule_that_the_rest_depends_on_for_more_than_its_result_is_opened():
    def overwrite(m, x):
        return m.fc(x.mul_(2))

    def forward(m, x):
        y = torch.from_numpy(x.numpy() + 1)
        return m.writer(y) + y + m.read(x) * m.read[0].weight.sum()

    model = Net(forward, writer=Net(overwrite, fc=nn.Linear(8, 8)), read=block())
    x = torch.randn(32, 8)
    quantized = graphq.quantize(model, x, calibration=[x])
    assert set(int8_layers(quantized)) == {"writer.fc", "read.2"}
    assert_near(model, quantized, x)


def leaves_torch(m, x):
    return m.body(torch.from_numpy(x.numpy() + 1))


def test_a_model_prepared_in_parts_survives_a_pickle():
    model, x = Net(leaves_torch, body=block()), torch.randn(32, 8)
    prepared = graphq.prepare(model, x)
    prepared(x)
    assert_near(model, graphq.convert(pickle.loads(pickle.dumps(prepared))), x)
