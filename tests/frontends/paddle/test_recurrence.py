"""Recurrent Layers, and saved programs that hold them."""

import numpy as np
import paddle
import pytest
from paddle import nn

import graphq
from tests.support.paddle_models import (
    Net,
    answers,
    assert_same,
    predict,
    predictor,
    randn,
    saved,
    settle,
    sqnr,
)

LAYERS = {
    "LSTM": lambda: nn.LSTM(6, 8, 2, "bidirect"),
    "GRU": lambda: nn.GRU(6, 8, dropout=0.5),
    "ReLU": lambda: nn.SimpleRNN(6, 8, direction="bidirect", activation="relu"),
    "projected LSTM": lambda: nn.LSTM(6, 8, 2, "bidirect", proj_size=3),
    "cell in reverse": lambda: nn.RNN(nn.GRUCell(6, 8), is_reverse=True),
}


def sequences(batch, length):
    return randn(batch, length, 6), np.arange(batch) * 3 % length + 1


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_a_layer_runs_in_int8_at_any_size_and_lengths(build):
    model = Net(lambda m, x, lengths: m.rnn(x, m.rnn(x)[1], lengths), rnn=build())
    example, other = tuple(map(paddle.to_tensor, sequences(2, 5))), sequences(5, 7)
    expected = answers(model, *other)
    assert_same(answers(graphq.fuse(model, example), *other), expected)
    quantized = graphq.quantize(model, example, calibration=[sequences(16, 9)])
    report = graphq.report(quantized)
    assert (report.host_ops, report.int8_fraction) == ((), 1)
    assert "recurrent_int8" in {layer.kernel for layer in report.layers}
    assert min(map(sqnr, answers(quantized, *other), expected)) > 28


class Encoder(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_saved_layer_is_quantized_and_written_back(legacy, tmp_path):
    model = settle(Encoder(6, 8, 2, "bidirect"))
    path, x = saved(model, tmp_path / "float", [None, None, 6]), randn(3, 7, 6)
    if legacy:  # Paddle itself can no longer write one
        graphq.export(graphq.fuse(path, x), path := tmp_path / "legacy.pdmodel")
    [expected], calibration = answers(model, x), [randn(16, 9, 6, seed=1)]
    quantized = graphq.quantize(path, x, calibration=calibration, qconfig=graphq.QConfig.portable())
    report = graphq.report(quantized)
    assert (report.host_ops, report.int8_fraction) == ((), 1)
    assert sqnr(quantized(x), expected) > 28
    graphq.export(quantized, written := path.with_stem("int8"))
    assert sqnr(predict(predictor(written), x)[0], expected) > 28


def test_a_fused_layer_trains_as_its_original_does():
    model, x = settle(Encoder(6, 8, direction="bidirect")), paddle.to_tensor(randn(3, 7, 6))
    fused = graphq.fuse(model, x)
    model.train()
    for each in (model, fused):
        each(x).square().sum().backward()
    expected = np.concatenate([model.weight_hh_l0.grad, model.weight_hh_l0_reverse.grad])
    [found] = [weight.grad.numpy() for weight in fused.parameters() if weight.shape == [64, 8]]
    assert_same([found], [expected])


def test_training_leaves_a_layer_in_float():
    model = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(6, 8), fc=nn.Linear(8, 4))
    trained = graphq.prepare_qat(model, x := paddle.to_tensor(randn(4, 5, 6)))
    trained.train()
    trained(x).sum().backward()
    layers = graphq.report(graphq.convert(trained)).layers
    assert [layer.precision for layer in layers] == ["float", "float", "int8"]
