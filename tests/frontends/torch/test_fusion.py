import copy

import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError
from tests.support.torch_models import Net, assert_same, conv_bn, settled


def chain(m, x):
    return m.bn(m.conv(x))


def test_only_the_named_groups_are_fused_in_a_copy_of_the_users_class():
    layers = [
        *conv_bn(bias=False).values(),
        *(nn.ConvTranspose2d(4, 4, 2, groups=2), nn.BatchNorm2d(4, affine=False)),
        *conv_bn(4).values(),
        *(nn.Flatten(), nn.Linear(36, 5), nn.BatchNorm1d(5)),
    ]
    model, x = settled(nn.Sequential(*layers)), torch.randn(2, 3, 6, 6)
    before = copy.deepcopy(model.state_dict())
    fused = graphq.fuse(model, x, layers=[["0", "1"], ["2", "3"], ["7", "8"]])
    assert type(fused) is nn.Sequential
    assert [i for i, layer in enumerate(fused) if type(layer) is nn.Identity] == [1, 3, 8]
    assert_same(model, fused, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_float64_model_keeps_its_digits():
    model, x = Net(chain, **conv_bn()).double(), torch.randn(2, 3, 6, 6).double()
    fused = graphq.fuse(model, x, layers=["conv", "bn"])
    torch.testing.assert_close(fused.eval()(x), model.eval()(x), rtol=1e-12, atol=1e-12)


def test_a_reused_relu_keeps_its_second_call():
    model = Net(lambda m, x: m.relu(m.relu(chain(m, x)) - 0.5), **conv_bn(), relu=nn.ReLU())
    x = torch.randn(2, 3, 6, 6)
    fused = graphq.fuse(model, x, layers=[["conv", "bn", "relu"]])
    assert type(fused.bn) is nn.Identity
    assert_same(model, fused, x)


def test_in_place_keeps_the_outer_hooks_and_a_shared_weight():
    model = Net(lambda m, x: chain(m, x) + m.twin(x), **conv_bn(), twin=nn.Conv2d(3, 4, 3))
    model.twin.weight = model.conv.weight
    model.conv.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    model.bn.register_forward_hook(lambda module, inputs, y: y * 2)
    original, x = copy.deepcopy(model), torch.randn(2, 3, 6, 6)
    assert graphq.fuse(model, x, layers=["conv", "bn"], inplace=True) is model
    assert type(model.bn) is nn.Identity
    assert_same(original, model, x)


def hooked():
    model = Net(chain, **conv_bn())
    model.conv.register_forward_hook(lambda module, inputs, y: None)
    return model


REFUSED = {
    "not adjacent": lambda: Net(lambda m, x: m.bn(m.conv(x).relu()), **conv_bn()),
    "also used without bn": lambda: Net(lambda m, x: m.bn(y := m.conv(x)) + y, **conv_bn()),
    "also called on something": lambda: Net(lambda m, x: m.bn(chain(m, x)), **conv_bn()),
    "along axis 1": lambda: Net(chain, conv=nn.Linear(3, 3), bn=nn.BatchNorm2d(3)),
    "a hook runs between": hooked,
    "reads their parameters": lambda: Net(lambda m, x: chain(m, x) * m.conv.bias[0], **conv_bn()),
    "reparametrised": lambda: Net(
        chain, conv=nn.utils.spectral_norm(nn.Conv2d(3, 4, 1)), bn=nn.BatchNorm2d(4)
    ),
    "in that order": lambda: Net(chain, conv=nn.BatchNorm2d(3), bn=nn.Conv2d(3, 3, 1)),
    "did you mean 'conv1'": lambda: Net(chain, conv1=nn.Identity()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_unsafe_group_is_refused_with_the_reason_and_nothing_changes(reason):
    model = REFUSED[reason]()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(GraphqError, match=reason):
        graphq.fuse(model, torch.randn(2, 3, 3, 3), layers=[["conv", "bn"]], inplace=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
