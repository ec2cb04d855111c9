import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import intrinsic

import graphq
from tests.quant.helpers import in_one_step, in_two_steps, int8_layers
from tests.support.torch_models import Net, assert_near, conv_bn, settled

ON = ao.default_per_channel_qconfig


def two():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def manual_stubs():
    def forward(m, x):
        y = m.before(x)
        return m.after(m.dequant(m.inside(m.quant(y)).relu())) + m.beside(y)

    layers = {name: nn.Linear(8, 8) for name in ("before", "inside", "after", "beside")}
    return Net(forward, quant=ao.QuantStub(), dequant=ao.DeQuantStub(), **layers), ["inside"]


def wrapper():
    model = two()
    model[1] = ao.QuantWrapper(model[1])
    model[1].qconfig = ON
    return model, ["1.module"]


def qconfig_on_a_subtree():
    model = nn.Sequential(two(), two())
    model[1].qconfig = ON
    return model, ["1.0", "1.1"]


def none_overrides_the_parent_inside_stubs():
    model = ao.QuantWrapper(two())
    model.qconfig, model.module[0].qconfig = ON, None
    return model, ["module.1"]


def none_alone():
    model = two()
    model[1].qconfig = None
    return model, ["0"]


@pytest.mark.parametrize("way", [in_one_step, in_two_steps])
@pytest.mark.parametrize(
    "case",
    [
        manual_stubs,
        wrapper,
        qconfig_on_a_subtree,
        none_overrides_the_parent_inside_stubs,
        none_alone,
    ],
)
def test_marks_choose_the_layers(case, way):
    (model, expected), x = case(), torch.randn(64, 8)
    quantized = way(model, [x])
    assert int8_layers(quantized) == expected
    assert_near(model, quantized, x)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_qconfig_sets_the_weights_granularity():
    model, x = two(), torch.randn(64, 8)
    model.qconfig, model[1].qconfig = ON, ao.default_qconfig
    nodes = in_one_step(model, [x])._compiled.graph.nodes
    scales = [node.inputs[1].inputs[1] for node in nodes if node.op.name == "linear"]
    assert [scale.value.size for scale in scales] == [8, 1]


def test_fused_containers_are_quantized_like_their_contents():
    first = intrinsic.ConvBnReLU2d(*conv_bn().values(), nn.ReLU())
    second = intrinsic.BNReLU3d(nn.BatchNorm3d(4), nn.ReLU())
    model = settled(nn.Sequential(first, nn.Unflatten(2, (2, 3)), second))
    model.qconfig, x = ao.get_default_qconfig("x86"), torch.randn(8, 3, 8, 8)
    quantized = graphq.quantize(model, x, calibration=[x])
    assert "0.0" in int8_layers(quantized)
    assert_near(model, quantized, x)
