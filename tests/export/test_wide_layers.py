"""Layers with 16 bits, in every runtime at its default settings."""

import numpy as np
import onnxruntime
import openvino
import paddle
import pytest
import torch
from torch import nn

import graphq
from graphq import QConfig
from graphq.ir import Graph, ops, reference
from tests.store.samples import N, given, model_of
from tests.support.paddle_models import predict, predictor, sqnr

WIDE = QConfig(activation_bits=16, weight_bits=16)


def in_onnxruntime(path, x):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})


def in_openvino(path, x):
    """By default it computes in bfloat16 where the CPU has that, which would hide any fault."""
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(model([x]).values())


def in_paddle(path, x):
    return predict(predictor(path), x)


def in_paddle_int8(path, x):
    return predict(predictor(path, int8=True), x)


RUNTIMES = pytest.mark.parametrize(
    ("name", "run"),
    [
        ("m.onnx", in_onnxruntime),
        ("m.onnx", in_openvino),
        ("m.json", in_paddle),
        ("m.pdmodel", in_paddle),
        ("m.pdmodel", in_paddle_int8),
    ],
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.up, self.norm = nn.ConvTranspose2d(8, 4, 2, 2, groups=2), nn.LayerNorm(16)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(self.norm(self.up(x + self.branch(x))))


def agreement(model, x, qconfig, path, run):
    quantized = graphq.quantize(model.eval(), x, calibration=[x], qconfig=qconfig)
    graphq.export(quantized, path)
    return sqnr(run(path, x.numpy()), reference.run(quantized._compiled.graph, [x.numpy()]))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(16, 3, 10, 10) * torch.tensor([0.1, 1, 3]).reshape(3, 1, 1)


@RUNTIMES
@pytest.mark.parametrize(
    ("qconfig", "least_db"),
    [
        (QConfig(activation_bits=16, weight_bits=8), 60),
        (QConfig.portable(activation_bits=16, weight_bits=16), 60),
        (QConfig.portable(activation_bits=8, weight_bits=16), 30),  # its input is not rounded
        ({"": QConfig.portable(), "branch": WIDE}, 28),
    ],
)
def test_wide_layers_keep_their_answers(images, tmp_path, name, run, qconfig, least_db):
    assert agreement(Net(), images, qconfig, tmp_path / name, run) > least_db


@RUNTIMES
def test_a_range_that_clips_still_does(images, tmp_path, name, run):
    qconfig = QConfig(activation_bits=16, activation_observer=graphq.observers.Percentile(90))
    assert agreement(nn.Conv2d(3, 4, 1), images, qconfig, tmp_path / name, run) > 60


@RUNTIMES
def test_a_wide_table_keeps_its_answers(tmp_path, name, run):
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16))
    assert agreement(model, torch.randint(32, (16, 6)), WIDE, tmp_path / name, run) > 60


def test_a_convolution_before_a_wide_layer_is_not_rounded(images, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 1)).eval()
    qconfig = {"0": QConfig.portable(), "2": WIDE}
    quantized = graphq.quantize(model, images, calibration=[images], qconfig=qconfig)
    graphq.export(quantized, tmp_path / "m.onnx", weight_bits=8)
    expected = reference.run(quantized._compiled.graph, [images.numpy()])
    assert sqnr(in_onnxruntime(tmp_path / "m.onnx", images.numpy()), expected) > 60


@pytest.mark.parametrize("name", ["m.onnx", "m.json"])
def test_bare_wide_levels_are_refused(tmp_path, name):
    x = given("x", N, 4)
    graph = Graph((x,), (ops.quantize(x, np.float32(0.1), np.uint16(5)),))
    with pytest.raises(graphq.GraphqError, match="16-bit levels"):
        graphq.export(model_of(graph), tmp_path / name)


@pytest.mark.parametrize("framework", [torch, paddle])
def test_a_float_module_computes_wide_levels(framework):
    def words(x):
        scale, zero = np.float32(5e-5), np.uint16(20000)
        return ops.dequantize(ops.quantize(x, scale, zero), scale, zero)

    example = np.linspace(-3, 3, 64, dtype=np.float32).reshape(16, 4)
    x = torch.tensor(example) if framework is torch else paddle.to_tensor(example)
    model = framework.nn.ReLU()
    traced = graphq.frontend.named(framework.__name__).trace(model, x)
    graph = Graph(traced.graph.inputs, (words(traced.graph.inputs[0]),))
    [expected] = reference.run(graph, [example])
    np.testing.assert_allclose(traced.emit(graph)(x).numpy(), expected, atol=6e-5)
