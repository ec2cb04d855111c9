"""The report's figures are those that a user would measure."""

import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq.check.fidelity import Powers, typical_and_worst
from graphq.quant.calibration import watching
from graphq.quant.calibration.holdout import key_of
from tests.quant.helpers import batches, fixed_scales, in_one_step, sqnr
from tests.support.torch_models import Net


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()


def test_the_figure_is_that_of_new_data_and_survives_a_file(model, tmp_path):
    quantized = in_one_step(model, batches(8, 3, 12, 12))
    report = graphq.report(quantized)
    assert report.sqnr_db == pytest.approx(
        sqnr(model, quantized, torch.randn(32, 3, 12, 12)), abs=2
    )
    assert report.worst_sqnr_db < report.sqnr_db
    assert "held-out calibration examples" in report.measured_on
    graphq.save(quantized, tmp_path / "m.graphq")
    loaded = graphq.report(graphq.load(tmp_path / "m.graphq"))
    assert loaded.worst_sqnr_db == pytest.approx(report.worst_sqnr_db, abs=0.1)
    assert loaded.speed_up is None


def test_a_loud_first_example_does_not_speak_for_the_quiet_ones(model):
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    data = batches(1, 3, 12, 12, count=64)
    quantized = in_one_step(model, [100 * data[0], *data])
    truth = sqnr(model, quantized, torch.randn(32, 3, 12, 12))
    assert graphq.report(quantized).sqnr_db == pytest.approx(truth, abs=3)


def test_rare_hard_inputs_are_looked_for_where_the_figures_differ_widely(model):
    assert "variation" not in graphq.report(in_one_step(model, batches(8, 3, 12, 12))).measured_on
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)
    sharp = Net(lambda m, x: (20 * m.net(x)).softmax(1), net=nn.Sequential(*layers))
    quantized = in_one_step(sharp, batches(16, 16))
    report, truth = graphq.report(quantized), sqnr(sharp, quantized, torch.randn(4096, 16))
    assert "64 made-up variations" in report.measured_on
    assert report.worst_sqnr_db < report.sqnr_db < truth + 3


def test_variations_of_raw_columns_stay_likely():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    model, data = Net(lambda m, x: m.net(x - 2000), net=layers), [2000 + x for x in batches(64, 8)]
    quantized = in_one_step(model, data, qconfig=graphq.QConfig.portable())
    report, truth = graphq.report(quantized), sqnr(model, quantized, 2000 + torch.randn(512, 8))
    assert ("variations" in report.measured_on, report.int8_fraction) == (True, 1)
    assert report.sqnr_db == pytest.approx(truth, abs=6)


def test_few_examples_all_set_the_ranges(model):
    report = graphq.report(in_one_step(model, batches(1, 3, 12, 12, count=8)))
    assert report.measured_on == "4 made-up variations"


def test_which_examples_are_held_out_does_not_depend_on_their_batches(model):
    data = torch.cat(batches(8, 3, 12, 12))
    ways = data.split(8), data.flip(0).split(5)
    one, other = (in_one_step(model, way)._compiled.notes for way in ways)
    assert one.measured_on == other.measured_on


def test_an_example_far_beyond_the_others_is_never_held_out(model):
    loud = next(x for x in batches(1, 3, 12, 12, count=99) if key_of([(9 * x).numpy()]) % 8 == 0)
    quantized = in_one_step(model, [*batches(8, 3, 12, 12, seed=1), 9 * loud])
    assert sqnr(model, quantized, 9 * loud) > 25


def test_masked_logits_do_not_drown_the_error():
    def forward(m, x):
        return m.fc(x).masked_fill(torch.arange(8) > 5, -1e9)

    model = Net(forward, fc=nn.Linear(8, 8))
    quantized, x = in_one_step(model, batches(16, 8)), torch.randn(256, 8)
    truth = sqnr(lambda x: model(x)[:, :6], lambda x: quantized(x)[:, :6], x)
    assert graphq.report(quantized).sqnr_db == pytest.approx(truth, abs=3)


def test_the_worst_output_gives_the_figure():
    examples = [[Powers(1e6, 1e2), Powers(1, noise)] for noise in (0.01, 0.01, 0.1)]
    assert typical_and_worst(examples) == pytest.approx((10 * np.log10(3 / 0.12), 10))


def test_layers_outside_the_traced_parts_count_as_float_work():
    def forward(m, x):
        y = m.head(x)
        return y @ m.rest.weight.T if y.sum().item() != 0 else y

    model = Net(forward, head=nn.Linear(8, 16), rest=nn.Linear(16, 24))
    report = graphq.report(graphq.quantize(model, torch.randn(5, 8)))
    assert report.int8_fraction == pytest.approx(8 / (8 + 24))


def test_the_speed_up_is_against_the_float_model(model):
    report = graphq.report(graphq.quantize(model, torch.randn(1, 3, 12, 12)))
    assert report.speed_up == report.float_seconds / report.speed.seconds
    assert f"{report.speed_up:.2f}" in str(report)


def test_a_large_input_is_watched_one_tensor_at_a_time_with_the_same_scales(model, monkeypatch):
    data = batches(1, 3, 12, 12)
    at_once = in_one_step(model, data)
    monkeypatch.setattr(watching, "_MOST_HELD", 10)
    monkeypatch.delattr(watching.Watch, "at_once")
    in_turn = in_one_step(model, data)
    for one, other in zip(fixed_scales(at_once), fixed_scales(in_turn), strict=True):
        np.testing.assert_allclose(one[0], other[0], rtol=1e-4)
