"""Which layers run in int8, and that the numbers agree, by both routes to a quantized model."""

from collections import OrderedDict

import numpy as np
import paddle
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import graphq
from graphq import GraphqError, QConfig
from graphq.quant.selection import Layers, choose
from tests.quant.helpers import batches, in_one_step, in_two_steps, int8_layers, scales, sqnr

ON = QConfig()
PLAIN = QConfig.portable(activation_observer="minmax", bias_correction=False)
ALL = ["sub1.fc", "sub2.fc1", "sub2.fc2", "fc3"]

both_routes = pytest.mark.parametrize("route", [in_one_step, in_two_steps])


def named(**layers):
    return nn.Sequential(OrderedDict(layers)).eval()


def nested():
    return named(
        sub1=named(fc=nn.Linear(8, 8), relu=nn.ReLU()),
        sub2=named(fc1=nn.Linear(8, 8), tanh=nn.Tanh(), fc2=nn.Linear(8, 8)),
        relu=nn.ReLU(),
        fc3=nn.Linear(8, 8),
    )


def by_hand(model, names, data):
    """``model`` with PLAIN's rounding written out in torch for the layers ``names``."""
    seen = {name: [] for name in names}
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen[name].append(args[0])
        )
        for name in names
    ]
    with torch.no_grad():
        model(torch.cat(data))
    for hook, name in zip(hooks, names, strict=True):
        hook.remove()
        layer, low, high = model.get_submodule(name), *seen[name][0].aminmax()
        step = float(high.clamp(min=0) - low.clamp(max=0)) / 255
        zero = round(-float(low.clamp(max=0)) / step)
        layer.register_forward_pre_hook(
            lambda _, args, step=step, zero=zero: (
                (args[0] / step).round().clamp(-zero, 255 - zero) * step
            )
        )
        scale = layer.weight.data.abs().amax(1, keepdim=True) / 127
        layer.weight.data = (layer.weight.data / scale).round() * scale
    return model


def check(route, model, expected, **options):
    data = batches(32, 8)
    quantized = route(model, data, **options)
    assert int8_layers(quantized) == expected
    assert 30 < sqnr(model, quantized, data[0]) < 70
    assert sqnr(by_hand(model, expected, data), quantized, data[0]) > 75


@both_routes
def test_one_layer(route):
    check(route, named(fc=nn.Linear(8, 8)), ["fc"], qconfig=PLAIN)


@both_routes
def test_the_second_of_two(route):
    check(route, named(fc1=nn.Linear(8, 8), fc2=nn.Linear(8, 8)), ["fc2"], qconfig={"fc2": PLAIN})


@both_routes
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"qconfig": {"sub2.fc1": PLAIN, "fc3": PLAIN}}, ["sub2.fc1", "fc3"]),
        ({"qconfig": {"sub2": PLAIN}}, ["sub2.fc1", "sub2.fc2"]),
        ({"qconfig": {"sub2": PLAIN, "sub2.fc1": None}}, ["sub2.fc2"]),
        ({"qconfig": PLAIN, "skip": ["sub2"]}, ["sub1.fc", "fc3"]),
    ],
    ids=["nested names", "a subtree", "a child in float", "skip"],
)
def test_a_mapping_quantizes_what_it_names(route, options, expected):
    check(route, nested(), expected, **options)


@both_routes
def test_a_child_overrides_its_parents_settings(route):
    model, data = nested(), batches(32, 8)
    by_row = QConfig(activation_granularity="row")
    quantized = route(model, data, qconfig={"sub2": PLAIN, "sub2.fc1": by_row})
    assert list(scales(quantized).values()) == ["", "per row", "per tensor", ""]
    assert 30 < sqnr(model, quantized, data[0]) < 70


@both_routes
def test_a_wrapper_marks_its_module(route):
    model = named(fc1=ao.QuantWrapper(nn.Linear(8, 8)), fc2=nn.Linear(8, 8))
    model.fc1.qconfig = ao.default_qconfig
    check(route, model, ["fc1.module"], qconfig=PLAIN)


@both_routes
def test_manual_stubs_mark_the_region_between_them(route):
    model = named(
        fc1=nn.Linear(8, 8),
        quant=ao.QuantStub(),
        fc2=nn.Linear(8, 8),
        dequant=ao.DeQuantStub(),
        fc3=nn.Linear(8, 8),
    )
    check(route, model, ["fc2"], qconfig=PLAIN)


@both_routes
def test_paddle_layers_are_named_the_same_way(route):
    paddle.seed(0)
    inner = paddle.nn.Sequential(("fc1", paddle.nn.Linear(8, 8)), ("fc2", paddle.nn.Linear(8, 8)))
    model = paddle.nn.Sequential(("fc", paddle.nn.Linear(8, 8)), ("sub", inner))
    data = [paddle.to_tensor(batch.numpy()) for batch in batches(32, 8)]
    quantized = route(model, data, qconfig={"sub": ON, "sub.fc1": None})
    assert int8_layers(quantized) == ["sub.fc2"]
    assert 1e-4 < np.abs((model(data[0]) - quantized(data[0])).numpy()).max() < 0.1


def test_projections_with_different_settings_are_not_merged():
    class Projections(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            return torch.stack([self.q(x), self.k(x), self.v(x)])

    model, data = Projections(), batches(4, 5, 16)
    with torch.no_grad():
        errors = (in_one_step(model, data, skip=["k"])(data[0]) - model(data[0])).abs()
    assert [bool(error.max() > 1e-4) for error in errors] == [True, False, True]


def chosen(qconfig=None, skip=(), marks=None):
    types = {path: type(module) for path, module in nested().named_modules()}
    choices = choose(Layers.of(ALL, types), qconfig, skip, marks or {})
    return {path: choices[path] for path in ALL if isinstance(choices[path], QConfig)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"qconfig": {"*.fc?": ON}}, ["sub2.fc1", "sub2.fc2"]),
        ({"qconfig": {"sub*": ON, "sub2": None}}, ["sub1.fc"]),
        ({"qconfig": {"sub2.fc*": None, "*fc*": ON}}, ["sub1.fc", "fc3"]),
        ({"qconfig": {"fc3": None, nn.Linear: ON}}, ALL[:3]),
        ({"qconfig": {nn.Linear: None, nn.Module: ON}}, []),
        ({"qconfig": {"Linear": ON}, "skip": "sub2"}, ["sub1.fc", "fc3"]),
        ({"qconfig": {"": None, "fc3": ON}}, ["fc3"]),
        ({"qconfig": {}}, []),
        ({"skip": [nn.Linear]}, []),
        ({"marks": {"": None, "sub2": {}}}, ["sub2.fc1", "sub2.fc2"]),
        ({"marks": {"sub2": None}, "qconfig": {"": ON, "sub2.fc2": ON}}, [ALL[0], *ALL[2:]]),
    ],
)
def test_the_most_specific_key_wins(options, expected):
    assert list(chosen(**options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qconfig": {"sub2.fc_1": ON}}, "Did you mean 'sub2.fc1'"),
        ({"skip": ["fc2"]}, "skip names 'fc2'.*Did you mean 'sub2.fc2'"),
        ({"skip": ["head.*"]}, "matches no layer"),
        ({"skip": [nn.Bilinear]}, "Did you mean 'Linear'"),
        ({"skip": [nn.Linear(1, 1)]}, "by path"),
        ({"qconfig": {"fc3": ao.default_qconfig}}, r"takes a graphq\.QConfig"),
    ],
)
def test_a_key_that_names_nothing_is_an_error(options, message):
    with pytest.raises(GraphqError, match=message):
        chosen(**options)


def test_the_report_says_why_a_layer_is_float():
    qconfig = {"sub2": ON, "sub2.fc1": None}
    report = graphq.report(in_one_step(nested(), batches(32, 8), qconfig=qconfig, skip=["fc3"]))
    assert [layer.reason for layer in report.layers if layer.precision == "float"] == [
        "qconfig does not name it",
        "qconfig maps 'sub2.fc1' to None",
        "skip names 'fc3'",
    ]
