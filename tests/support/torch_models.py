"""Helpers for tests that build and run torch models."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class Net(nn.Module):
    """``Net(lambda m, x: m.conv(x), conv=...)``: a forward function and the layers it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        settled(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@torch.no_grad()
def settled(model):
    """``model`` in eval mode, with norms that are far from the identity."""
    for module in model.modules():
        if "Norm" in type(module).__name__:
            for name, tensor in module.state_dict().items():
                if tensor.is_floating_point():
                    is_scale = name in ("weight", "running_var")
                    tensor.uniform_(*((0.5, 1.5) if is_scale else (-0.5, 0.5)))
    return model.eval()


def conv_bn(inputs=3, outputs=4, **options):
    return {"conv": nn.Conv2d(inputs, outputs, 3, **options), "bn": nn.BatchNorm2d(outputs)}


@torch.no_grad()
def assert_same(model, other, /, *inputs, **keywords):
    """The same structure, dtypes and values, to rounding."""
    expected, got = (each(*inputs, **keywords) for each in (model, other))
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-5, equal_nan=True)


@torch.no_grad()
def assert_near(model, other, /, *inputs, decibels=22, **keywords):
    results = (tree_leaves(each(*inputs, **keywords)) for each in (model, other))
    for expected, got in zip(*results, strict=True):
        assert got.shape == expected.shape
        assert (got - expected).double().norm() <= expected.double().norm() * 10 ** (-decibels / 20)
