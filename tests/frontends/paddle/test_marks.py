"""Models marked up for Paddle's quantizers, or trained by them."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import quant
from paddle.quantization import QAT, ImperativeQuantAware, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import graphq
from tests.support.paddle_models import (
    Net,
    answers,
    precisions,
    predict,
    predictor,
    randn,
    saved,
    settle,
    sqnr,
)

X = randn(8, 4, 6, 6)


def network():
    layers = nn.Conv2D(4, 8, 3), nn.ReLU(), nn.Conv2DTranspose(8, 4, 2), nn.Flatten()
    return settle(nn.Sequential(*layers, nn.Linear(100, 16)))


def trained(model):
    """With ranges from data so small that X is clipped: calibrating on X would show."""
    model.train()
    for _ in range(3):
        model(paddle.to_tensor(X / 3))
    model.eval()
    return model


def aware(weights):
    model = network()
    ImperativeQuantAware(weight_quantize_type=weights).quantize(model)
    return trained(model)


def assert_keeps_its_scales(quantized, simulated, layers):
    assert list(precisions(quantized).values()).count("int8") == layers
    assert sqnr(answers(quantized, X)[0], simulated) > 50
    assert sqnr(answers(network(), X)[0], simulated) < 15


@pytest.mark.parametrize("weights", ["abs_max", "channel_wise_abs_max"])
def test_imperative_quant_aware_scales_are_kept(weights, tmp_path):
    model = aware(weights)
    (simulated,) = answers(model, X)
    path = saved(model, tmp_path / "m", [None, 4, 6, 6], legacy=True)

    for form in (model, path):
        assert_keeps_its_scales(graphq.quantize(form, X), simulated, 3)


def test_a_program_with_quantize_linear_keeps_its_scales(tmp_path):
    model = network()
    trainer = ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max", onnx_format=True)
    trainer.quantize(model)
    trained(model)
    with paddle.pir_utils.OldIrGuard():
        paddle.disable_static()
        spec = paddle.static.InputSpec([None, 4, 6, 6])
        trainer.save_quantized_model(model, str(tmp_path / "m"), [spec])
    quantized = graphq.quantize(tmp_path / "m", X)

    assert b"dequantize_linear" in (tmp_path / "m.pdmodel").read_bytes()
    assert list(precisions(quantized).values()) == ["int8"] * 3
    assert sqnr(quantized(X), predict(predictor(tmp_path / "m.pdmodel"), X)[0]) > 30
    assert sqnr(quantized(X), answers(network(), X)[0]) < 15


def test_qat_scales_are_kept():
    quanter = FakeQuanterWithAbsMaxObserver()
    model = network()
    model.train()
    model = trained(QAT(QuantConfig(activation=quanter, weight=quanter)).quantize(model))

    assert_keeps_its_scales(graphq.quantize(model, X), answers(model, X)[0], 2)


def levels(y):
    """The most distinct values that any channel holds."""
    return max(len(np.unique(channel)) for channel in np.moveaxis(y, 1, 0))


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "matmul"])
def test_the_output_of_marked_arithmetic_is_quantized(name):
    def model(op):
        return Net(lambda m, x: m.op(m.conv(x), x.exp()), conv=nn.Conv2D(4, 4, 1), op=op)

    x, marked = randn(16, 4, 8, 8), model(getattr(quant, name)())
    (y,) = answers(graphq.quantize(marked, x), x)

    assert (
        levels(y) <= 256 < levels(answers(graphq.quantize(model(getattr(paddle, name)), x), x)[0])
    )
    assert sqnr(y, answers(marked, x)[0]) > 20


@pytest.mark.parametrize("stub", [quant.Stub, quant.quant_layers.QuantStub])
@pytest.mark.parametrize("before", [nn.Tanh(), paddle.tanh], ids=["a layer", "a function"])
def test_what_passes_a_stub_is_quantized(stub, before):
    model = Net(
        lambda m, x: (m.stub(m.before(m.conv(x))), x.sin()),
        conv=nn.Conv2D(4, 4, 1),
        before=before,
        stub=stub(),
    )
    x = randn(16, 4, 8, 8)
    stubbed, other = answers(graphq.quantize(model, x), x)

    assert levels(stubbed) <= 256 < levels(other)


def test_skip_quant_leaves_a_layer_in_float():
    model = network()
    model[2].skip_quant = True
    assert precisions(graphq.quantize(model, X)) == {"0": "int8", "2": "float", "4": "int8"}
