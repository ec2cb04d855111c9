import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError, QConfig
from graphq.ir import reference
from graphq.quant.config_file import read_qconfig
from graphq.quant.feedback import Inputs
from graphq.quant.weights import rounded
from tests.export.test_onnx import decibels, run, session
from tests.quant.helpers import batches, in_one_step, sqnr
from tests.support.paddle_models import predict, predictor

FOUR = QConfig(weight_bits=4)


def stack(*widths):
    torch.manual_seed(0)
    layers = (x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU()))
    return nn.Sequential(*list(layers)[:-1]).eval()


def bits(quantized):
    return [layer.weight_bits for layer in graphq.report(quantized).layers]


def error_of(weight, result):
    return (result.values * result.scale - weight)[0, :, :, 0]


@pytest.fixture(scope="module")
def case():
    model, data = stack(200, 512, 512), batches(32, 200)
    return model, data, in_one_step(model, data, qconfig=FOUR)


def test_each_group_has_its_own_scale():
    weight = np.random.default_rng(0).standard_normal((1, 64, 96, 1), np.float32)
    weight[:, :, 32:64] /= 4
    error = error_of(weight, rounded(weight, FOUR))
    for group in np.split(np.arange(96), 3):
        assert np.square(error[:, group]).sum() < np.square(weight[:, :, group]).sum() / 100


def test_weights_of_zero_stay_zero():
    result = rounded(np.zeros((1, 3, 40, 1), np.float32), FOUR, Inputs(rows=np.zeros((200, 40))))
    assert not result.values.any()
    assert result.multipliers.all()


@pytest.mark.parametrize("most", [2048, 40])
def test_errors_cancel_on_inputs_that_are_alike(most, monkeypatch):
    monkeypatch.setattr("graphq.quant.feedback._MOST_COARSE_CHANNELS", most)
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((1, 64, 100, 1), np.float32)
    rows = rng.standard_normal((2000, 8)) @ rng.standard_normal((8, 100))
    seen, new = np.split(rows + 0.1 * rng.standard_normal(rows.shape), 2)
    results = rounded(weight, FOUR), rounded(weight, FOUR, Inputs(rows=seen))
    nearest, fed_back = (np.square(new @ error_of(weight, x).T).sum() for x in results)
    assert fed_back < nearest / 2
    levels = results[1].values[0, :, :, 0] / results[1].multipliers.repeat(32, 1)[:, :100]
    assert set(np.unique(levels)) <= set(range(-8, 8))


def test_the_model_is_near_float_and_agrees_with_the_reference(case):
    model, _, quantized = case
    [x] = batches(16, 200, count=1, seed=1)
    assert sqnr(model, quantized, x) > 17
    assert bits(quantized) == [4, 4]
    assert "W4A8" in str(graphq.report(quantized))
    [expected] = reference.run(quantized._runner.graph, [x.numpy()])
    assert decibels(expected, quantized(x).numpy()) > 50
    assert torch.equal(quantized(x[:1]), quantized(x)[:1])


def test_it_is_kept_two_to_a_byte(case, tmp_path):
    model, [x, *_], quantized = case
    graphq.save(quantized, path := tmp_path / "m.graphq")
    weights = sum(p.numel() for p in model.parameters())
    assert path.stat().st_size < 0.66 * weights
    assert graphq.report(quantized).weight_bytes < 0.6 * weights
    other = graphq.quantize(model, x, qconfig=FOUR)
    other.load_state_dict(quantized.state_dict())
    for copy in (graphq.load(path), pickle.loads(pickle.dumps(quantized)), other):
        np.testing.assert_array_equal(copy(x), quantized(x))


def test_an_input_far_outside_the_data_is_still_near_float(case):
    model, [x, *_], quantized = case
    assert min(sqnr(model, quantized, x * gain) for gain in (1e3, 1e-3)) > 15


def test_exports_compute_the_same_weights(tmp_path):
    model, data = stack(70, 64, 16), batches(32, 70)
    quantized = in_one_step(model, data, qconfig=QConfig.portable(weight_bits=4))
    assert bits(quantized) == [4, 4]
    x, own = data[0].numpy(), quantized(data[0]).numpy()
    for name in ("m.onnx", "m.json"):
        graphq.export(quantized, tmp_path / name)
    assert decibels(own, run(session(tmp_path / "m.onnx"), [x])[0]) > 30
    assert decibels(own, predict(predictor(tmp_path / "m.json"), x)[0]) > 30


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(50, 32), nn.Conv1d(32, 32, 3)
        self.gru, self.narrow = nn.GRU(32, 16, batch_first=True), nn.Linear(16, 32)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.conv(self.table(ids).transpose(1, 2)).transpose(1, 2)
        return self.head(self.narrow(self.gru(x)[0]))


def test_layers_that_cannot_take_four_bits_keep_eight_and_say_why():
    torch.manual_seed(0)
    model, ids = Mixed().eval(), torch.randint(50, (32, 12))
    quantized = in_one_step(model, [ids], qconfig=FOUR, min_sqnr=0)
    assert bits(quantized) == [8, 8, 4, 8, 8, 8]
    reasons = [layer.reason for layer in graphq.report(quantized).layers]
    assert "only linear" in reasons[1]
    assert "32 inputs" in reasons[4]
    assert "tied" in reasons[5]
    assert sqnr(model, quantized, ids) > 20


def test_a_floor_that_is_given_keeps_layers_at_eight(case):
    model, data, _ = case
    quantized = in_one_step(model, data, qconfig=FOUR, min_sqnr=30)
    assert bits(quantized) == [8, 8]
    assert sqnr(model, quantized, data[0]) > 30
    assert "stays at 8 bits to reach 30 dB" in graphq.report(quantized).layers[0].reason


class Cancelling(nn.Module):
    """Its answer is the small difference of two layers' results."""

    def __init__(self, width, gap):
        super().__init__()
        torch.manual_seed(0)
        self.robust = nn.Linear(64, 16)
        self.a, self.b = nn.Linear(width, 16), nn.Linear(width, 16)
        self.b.load_state_dict(self.a.state_dict())
        self.b.weight.data += gap * self.a.weight.std() * torch.randn(16, width)
        self.gap, self.width = gap, width

    def forward(self, x):
        part = x[:, : self.width]
        return (self.a(part) - self.b(part)) / self.gap + self.robust(x) / 4


def test_layers_that_suffer_too_much_stay_at_eight_by_default():
    model, data = Cancelling(64, 0.1).eval(), batches(32, 64)
    quantized = in_one_step(model, data, qconfig=FOUR)
    assert bits(quantized) == [8, 8, 4]
    assert sqnr(model, quantized, data[0]) > 20


def test_the_other_layers_are_held_to_the_usual_floor():
    model, data = Cancelling(16, 0.02).eval(), batches(32, 64)
    assert 12 < sqnr(model, in_one_step(model, data, qconfig=FOUR, min_sqnr=0), data[0]) < 19
    quantized = in_one_step(model, data, qconfig=FOUR)
    assert sqnr(model, quantized, data[0]) > 20
    assert bits(quantized)[-1] == 4


def test_a_toml_file_takes_four_bits(tmp_path):
    (path := tmp_path / "q.toml").write_text("[body]\nweight_bits = 4")
    assert read_qconfig(path) == {"body": FOUR}


@pytest.mark.parametrize(
    "setting",
    [{"weight_granularity": "tensor"}, {"weight_symmetric": False}, {"weight_observer": "mse"}],
)
def test_settings_that_four_bits_cannot_follow_are_refused(setting):
    with pytest.raises(GraphqError, match=f"leave {next(iter(setting))} out"):
        QConfig(weight_bits=4, **setting)


def test_training_refuses_four_bits():
    with pytest.raises(GraphqError, match="no 4-bit weights"):
        graphq.prepare_qat(stack(32, 8), torch.randn(4, 32), qconfig=FOUR)
