"""Examples that differ widely in size are each as accurate as the loudest."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import graphq
from graphq import QConfig
from tests.quant.helpers import scales, sqnr
from tests.support.torch_models import Net


def residual():
    def forward(m, x):
        y = m.first(x).relu()
        y = nn.functional.max_pool2d(y + m.point(m.depth(y).relu()), 2)
        return m.up(y)

    return Net(
        forward,
        first=nn.Conv2d(3, 16, 3, padding=1, bias=False),
        depth=nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
        point=nn.Conv2d(16, 16, 1, bias=False),
        up=nn.ConvTranspose2d(16, 3, 2, 2, bias=False),
    )


def audio():
    layers = nn.Conv1d(1, 16, 10, 5, bias=False), nn.ReLU(), nn.Conv1d(16, 16, 3, 2, bias=False)
    return nn.Sequential(*layers, nn.GroupNorm(16, 16, eps=1e-12), nn.Conv1d(16, 8, 1))


def frames():
    return nn.Sequential(nn.Linear(16, 32, False), nn.ReLU(), nn.Linear(32, 8, False))


def with_quiet(data, count):
    data[:count] /= 300
    return data


MODELS = {
    "residual": (residual, (3, 12, 12), ["per example"] * 4),
    "audio": (audio, (1, 600), ["per example", "per example", "per channel"]),
    "frames": (frames, (40, 16), ["per row"] * 2),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_quiet_minority_is_served_on_integer_kernels(name, tmp_path, caplog):
    make, shape, wanted = MODELS[name]
    model, data = make().eval(), with_quiet(torch.rand(64, *shape) - 0.3, 4)
    quantized = graphq.quantize(model, data[:2], calibration=[data])
    assert list(scales(quantized).values()) == wanted
    assert all(layer.kernel.endswith("int8") for layer in graphq.report(quantized).layers)
    x = (torch.rand(4, *shape) - 0.3) * torch.tensor([1, 0.1, 0.003, 0]).view(4, *[1] * len(shape))
    assert min(sqnr(model, quantized, x[row : row + 1]) for row in range(3)) > 30
    assert torch.equal(quantized(x), torch.cat([quantized(row[None]) for row in x]))
    graphq.save(quantized, tmp_path / "m.graphq")
    assert torch.equal(graphq.load(tmp_path / "m.graphq")(x), quantized(x))
    assert "recalibrate" not in caplog.text


def test_dark_frames_with_an_offset_get_16_bits_before_a_norm():
    layers = nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, eps=1e-10), nn.ReLU(), nn.Conv2d(8, 3, 3)
    model, data = nn.Sequential(*layers).eval(), with_quiet(torch.rand(64, 3, 16, 16), 4) - 0.45
    quantized = graphq.quantize(model, data[:2], calibration=[data], min_sqnr=0)
    first, last = graphq.report(quantized).layers
    assert (first.activation_bits, last.activation_bits) == (16, 8)
    assert first.reason.endswith("for the examples of low contrast")
    assert sqnr(model, quantized, data[:4]) > 25


def test_examples_of_much_the_same_size_keep_fixed_scales():
    data = torch.rand(64, 3, 12, 12) * torch.linspace(0.25, 1, 64).view(-1, 1, 1, 1)
    quantized = graphq.quantize(residual(), data[:2], calibration=[data])
    assert set(scales(quantized).values()) == {"per channel"}


@pytest.mark.parametrize("symmetric", [False, True])
def test_set_by_hand_it_needs_no_range(symmetric, caplog):
    model, x = residual(), torch.rand(8, 3, 12, 12)
    qconfig = QConfig(activation_granularity="example", activation_symmetric=symmetric)
    quantized = graphq.quantize(model, x, calibration=[x], qconfig=qconfig)
    assert set(scales(quantized).values()) == {"per example"}
    assert min(sqnr(model, quantized, factor * x) for factor in (1e-6, 1, 1e6)) > 30
    assert "recalibrate" not in caplog.text


def test_it_climbs_to_16_bits():
    model, data = residual(), with_quiet(torch.rand(64, 3, 12, 12), 20)
    quantized = graphq.quantize(model, data[:2], calibration=[data], min_sqnr=48)
    assert 16 in [layer.activation_bits for layer in graphq.report(quantized).layers]
    assert sqnr(model, quantized, data[:4]) > 45


def test_exports_refuse_8_bits_and_write_16_in_float(tmp_path):
    model, data = residual(), with_quiet(torch.rand(32, 3, 12, 12), 8)
    with pytest.raises(graphq.GraphqError, match=r"example.*portable"):
        graphq.export(graphq.quantize(model, data, calibration=[data]), tmp_path / "m.onnx")
    wide = graphq.quantize(model, data, calibration=[data], qconfig=QConfig(activation_bits=16))
    graphq.export(wide, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    [found] = session.run(None, {session.get_inputs()[0].name: data[:2].numpy()})
    np.testing.assert_allclose(found, wide(data[:2]), atol=1e-3 * abs(found).max())


def test_portable_scales_say_that_they_serve_quiet_examples_poorly(caplog):
    data = with_quiet(torch.rand(64, 3, 12, 12), 4)
    graphq.quantize(residual(), data[:2], calibration=[data], qconfig=QConfig.portable())
    assert "over ten times smaller" in caplog.text


def test_training_refuses_it():
    qconfig = QConfig(activation_granularity="example")
    with pytest.raises(graphq.GraphqError, match="no scale for each example"):
        graphq.prepare_qat(residual(), torch.rand(2, 3, 12, 12), qconfig=qconfig)
