"""The default call gives more bits to the operands that need them, and to no others."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError, QConfig
from graphq.check.continuous import continuous_outputs
from graphq.ir import ops
from graphq.pipeline.climb import ladder
from tests.quant import helpers
from tests.quant.helpers import batches, sqnr
from tests.support.torch_models import Net

# With a scale for each example, the clips below would need no more bits.
FIXED = QConfig(activation_granularity="channel")
in_one_step = partial(helpers.in_one_step, qconfig=FIXED)


def convs():
    torch.manual_seed(0)
    layers = (nn.Conv1d(8, 8, 3, bias=False), nn.GroupNorm(8, 8), nn.Conv1d(8, 8, 3))
    return nn.Sequential(*layers).eval()


def clips():
    """One loud clip sets the first layer's range, and leaves the others a level or two."""
    loud, *quiet = batches(2, 8, 64, count=32)
    return [100 * loud, *quiet]


def reasons(quantized):
    return {layer.name: layer.reason for layer in graphq.report(quantized).layers}


def climbed(quantized):
    found = reasons(quantized).items()
    return [name for name, why in found if "16 bits" in why or "needed in float" in why]


def test_only_the_harmful_input_climbs_and_the_figure_is_that_of_new_data():
    model, x = convs(), torch.randn(16, 8, 64)
    quantized = in_one_step(model, clips())
    assert sqnr(model, in_one_step(model, clips(), min_sqnr=0), x) < 15
    assert graphq.report(quantized).sqnr_db == pytest.approx(sqnr(model, quantized, x), abs=2)
    assert sqnr(model, quantized, x) > 30
    assert climbed(quantized) == ["0"]
    assert reasons(quantized)["0"].endswith("its input has 16 bits to reach 20 dB")


def test_a_weight_climbs_by_itself():
    """The large weights cancel, and leave no levels for the others."""
    torch.manual_seed(0)
    model = Net(lambda m, x: m.conv(torch.cat([x[:, :1], x], 1)), conv=nn.Conv1d(9, 8, 1))
    model.conv.weight.data[:, 0], model.conv.weight.data[:, 1] = 50, -50
    quantized = in_one_step(model, batches(8, 8, 32))
    assert "its weight has 16 bits" in reasons(quantized)["conv"]
    assert sqnr(model, quantized, torch.randn(8, 8, 32)) > 20


def test_a_good_model_is_not_ranked(monkeypatch):
    monkeypatch.delattr(ladder, "harms")
    assert not climbed(in_one_step(convs(), batches(8, 8, 64)))


def test_a_higher_floor_is_reached():
    model = convs()
    quantized = in_one_step(model, batches(8, 8, 64), min_sqnr=55)
    assert sqnr(model, quantized, torch.randn(8, 8, 64)) > 55


@pytest.mark.parametrize(("channels", "expected"), [(256, ["0"]), (8, [])])
def test_above_the_floor_only_a_cheap_step_is_taken(channels, expected):
    model = nn.Sequential(*convs()[:2], nn.Conv1d(8, channels, 9)).eval()
    loud, *quiet = batches(2, 8, 64, count=32)
    data = [8 * loud, *quiet]
    assert 20 < graphq.report(in_one_step(model, data, min_sqnr=0)).sqnr_db < 30
    assert climbed(in_one_step(model, data)) == expected


def test_widths_set_by_hand_stay_and_nothing_else_climbs_in_vain():
    qconfig = {"": FIXED, "0": replace(FIXED, activation_bits=8)}
    quantized = in_one_step(convs(), clips(), qconfig=qconfig)
    assert not climbed(quantized)
    assert any("short of min_sqnr=20" in line for line in quantized._compiled.notes.messages)


def test_portable_layers_go_straight_to_float():
    quantized = in_one_step(convs(), clips(), qconfig=QConfig.portable())
    assert reasons(quantized)["0"] == "needed in float to reach 20 dB"
    assert climbed(quantized) == ["0"]


def test_a_small_output_is_not_hidden_by_a_large_one():
    model = Net(lambda m, x: (1e4 * x.cumsum(2), m.net(x)), net=convs())
    assert climbed(in_one_step(model, clips())) == ["net.0"]


def test_labels_are_judged_by_their_scores():
    model, x = Net(lambda m, x: m.net(x).argmax(1), net=convs()), torch.randn(16, 8, 64)
    quantized = in_one_step(model, clips())
    assert climbed(quantized) == ["net.0"]
    assert (quantized(x) == model(x)).float().mean() > 0.95


def test_rows_in_another_order_are_not_called_inaccurate():
    def forward(m, x):
        rows = m.fc(x)
        return rows.gather(1, rows[..., :1].argsort(1).expand_as(rows))

    x = torch.randn(2, 2000, 8)
    report = graphq.report(graphq.quantize(Net(forward, fc=nn.Linear(8, 8)), x, calibration=[x]))
    assert report.sqnr_db < 12
    assert "or their order" in str(report)
    assert "% off" not in str(report)


def test_chosen_rows_are_judged_by_all_the_rows():
    def forward(m, x):
        boxes, scores = m.boxes(x), m.scores(x)
        return boxes[scores[:, 0].topk(2).indices]

    model = Net(forward, boxes=nn.Linear(8, 4), scores=nn.Linear(8, 1))
    judged = continuous_outputs(graphq.trace(model, torch.randn(6, 8)))
    assert sorted(node.rank for node in judged) == [1, 2]
    assert any(node.op is ops.linear and node.layer == "boxes" for node in judged)


def test_a_model_in_parts_climbs():
    def forward(m, x):
        y = m.net(x)
        return y if y.sum().item() != 0 else -y

    model = Net(forward, net=convs())
    quiet = batches(2, 8, 64, count=4)
    quantized = in_one_step(model, [*quiet, 100 * quiet[0]])
    assert sqnr(model, quantized, torch.randn(2, 8, 64)) > 30


def test_convert_climbs_as_quantize_does():
    model, x = convs(), torch.randn(2, 8, 64)
    prepared = graphq.prepare(model, x, qconfig=FIXED)
    for batch in clips():
        prepared(batch)
    np.testing.assert_array_equal(graphq.convert(prepared)(x), in_one_step(model, clips())(x))
    assert not climbed(graphq.convert(prepared, min_sqnr=0))


def test_max_drop_takes_the_same_steps():
    model, x = convs(), torch.randn(8, 8, 64)
    options = {"evaluate": lambda m: min(sqnr(model, m, x), 30), "max_drop": 1, "min_sqnr": 0}
    quantized = in_one_step(model, clips(), **options)
    assert reasons(quantized)["0"].endswith("its input has 16 bits to meet max_drop=1")


@pytest.mark.parametrize("value", [-1, [20], "20", float("nan")])
def test_a_floor_that_makes_no_sense_is_refused(value):
    with pytest.raises(GraphqError, match="min_sqnr must be a number"):
        in_one_step(convs(), clips(), min_sqnr=value)


def test_spare_time_does_not_buy_a_float_table():
    model, ids = (
        nn.Sequential(nn.Embedding(5000, 64), nn.Linear(64, 512)),
        torch.randint(5000, (64, 9)),
    )
    with torch.no_grad():  # one tall value coarsens each row, and the layer does not read it
        model[0].weight[:, 0] = 25 * (-1) ** torch.arange(5000)
        model[1].weight[:, 0] = 0
    report = graphq.report(graphq.quantize(model, ids[:2], calibration=[ids]))
    assert 20 < report.sqnr_db < 28
    assert report.layers[0].precision == "int8"
    wider = graphq.quantize(model, ids[:2], calibration=[ids], min_sqnr=30)
    assert graphq.report(wider).layers[0].precision == "float"
