import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (it defines PT2E's operators)

import graphq
from graphq.ir import ops
from tests.support.qat import precisions
from tests.support.torch_models import Net, assert_near, settled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def input_scales(model):
    """As the graph has them: where the scales are per tensor, none is folded into a weight."""
    layers = [node for node in model._compiled.graph.nodes if node.op in ops.WEIGHT_OPS]
    return [float(layer.inputs[0].inputs[1].value) for layer in layers]


def trained_by_torch(qconfig, x):
    body = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 16)),
    )
    ao.fuse_modules_qat(settled(body).train(), ["0", "1", "2"], inplace=True)
    model = ao.QuantWrapper(body)
    model.qconfig = qconfig
    model = ao.prepare_qat(model.train())
    model(x)
    return model.eval()


@pytest.mark.parametrize(("backend", "version"), [("x86", 1), ("qnnpack", 0)])
def test_fake_quantize_modules_keep_their_scales(backend, version):
    torch.manual_seed(0)
    x = torch.randn(16, 3, 10, 10)
    model = trained_by_torch(ao.get_default_qat_qconfig(backend, version), x)
    scale = model.quant.activation_post_process.scale.item()
    converted = graphq.quantize(model, 9 * x[:1])
    assert model.quant.activation_post_process.scale.item() == scale
    assert input_scales(converted)[0] == scale
    assert list(precisions(converted).values()) == ["int8"] * 4
    # An int8 layer needs the pooled mean rounded again, which torch's simulation leaves out.
    # It is a mean of nine values here, so that no rounding is a tie.
    body = model.apply(ao.disable_observer).module
    body[-1].register_forward_pre_hook(lambda _, x: body[6].activation_post_process(*x))
    assert_near(model, converted, x[:5, :, :8, :8], decibels=50)


def test_fake_quantizers_that_are_off_or_blank_leave_a_float_model_to_calibrate():
    model, x = ao.QuantWrapper(nn.Linear(8, 8)), torch.randn(16, 8)
    model.qconfig = ao.get_default_qat_qconfig("qnnpack", 0)
    blank = ao.prepare_qat(model)
    assert_near(model, graphq.quantize(blank, x), x, decibels=35)
    blank(x / 9)
    assert_near(model, graphq.quantize(blank.apply(ao.disable_fake_quant), x), x, decibels=35)


@pytest.mark.parametrize("exported", [False, True])
def test_a_pt2e_graph_keeps_its_scales(exported):
    q = torch.ops.quantized_decomposed

    def pair(x, scale, zero):
        grid = scale, zero, -128, 127, torch.int8
        return q.dequantize_per_tensor(q.quantize_per_tensor(x, *grid), *grid)

    def forward(m, x):
        grid = m.scales, None, 0, -127, 127, torch.int8
        y = torch.conv2d(pair(x, 0.02, 5), q.dequantize_per_channel(m.levels, *grid))
        grid = 0.01, 0, -127, 127, torch.int8
        weight = q.dequantize_per_tensor(q.quantize_per_tensor(m.fc.weight, *grid), *grid)
        return nn.functional.linear(pair(y.relu(), 0.03, -128).flatten(1), weight, m.fc.bias)

    torch.manual_seed(0)
    model, x = Net(forward, fc=nn.Linear(16, 5)), torch.randn(4, 3, 4, 4)
    model.register_buffer("levels", torch.randint(-127, 128, (4, 3, 3, 3), dtype=torch.int8))
    model.register_buffer("scales", torch.tensor([1.0, 2, 3, 4]) / 1000)
    converted = graphq.quantize(torch.export.export(model, (x,)) if exported else model, x)
    assert input_scales(converted) == [np.float32(0.02), np.float32(0.03)]
    assert graphq.report(converted).int8_fraction == 1
    assert_near(model, converted, x, decibels=55)
