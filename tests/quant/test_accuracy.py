import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError, QConfig
from graphq.ir import INT8, ops
from tests.quant import helpers
from tests.quant.helpers import (
    batches,
    fixed_scales,
    int8_layers,
    nodes,
    scales,
    sqnr,
)

# These are tests of what 8 bits can do, whose failures a climb would hide.
in_one_step = functools.partial(helpers.in_one_step, min_sqnr=0)

PLAIN = QConfig.portable(activation_observer="minmax", bias_correction=False)


class Block(nn.Module):
    """A transformer block whose residual stream has one channel 100 times the rest."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True)
        self.head = nn.Linear(32, 16)
        for weight in (self.layer.self_attn.in_proj_weight, self.layer.linear1.weight):
            weight.data[:, 5] /= 100
        self.head.weight.data[:, 5] /= 100
        self.head.bias.data[:] = 0

    def forward(self, x):
        return self.head(self.layer(x * torch.where(torch.arange(32) == 5, 100, 1)))


def test_an_outlier_channel_does_not_drown_the_others():
    model, data = Block().eval(), batches(4, 16, 32)
    quantized, unseen = in_one_step(model, data), torch.randn(4, 16, 32)
    assert graphq.report(quantized).int8_fraction == 1
    assert sqnr(model, quantized, unseen) > 33
    assert sqnr(model, in_one_step(model, data, qconfig=PLAIN), unseen) < 23


def uneven(first, second):
    """Two layers, between which the channels differ a hundredfold."""
    gains = torch.logspace(-2, 0, 8)
    transposed = isinstance(second, nn.ConvTranspose2d)
    first.weight.data *= gains.reshape(-1, 1, 1, 1)
    first.bias.data *= gains
    by_input = gains.reshape(second.groups, 1, -1).expand(-1, 8 // second.groups, -1)
    second.weight.data /= (
        gains.reshape(-1, 1, 1, 1) if transposed else by_input.reshape(8, -1, 1, 1)
    )
    return nn.Sequential(first, nn.ReLU(), second).eval()


@pytest.mark.parametrize("qconfig", [QConfig(), QConfig.portable()], ids=["default", "portable"])
@pytest.mark.parametrize(
    "second",
    [
        lambda: nn.Conv2d(8, 8, 3, padding=1, bias=False),
        lambda: nn.Conv2d(8, 8, 3, padding=1, groups=2, bias=False),
        lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
        lambda: nn.ConvTranspose2d(8, 6, 2, 2, groups=2, bias=False),
    ],
    ids=["dense", "grouped", "depthwise", "transposed"],
)
def test_uneven_channels_are_evened_out(second, qconfig):
    model, data = uneven(nn.Conv2d(3, 8, 3), second()), batches(4, 3, 12, 12)
    plain = sqnr(model, in_one_step(model, data, qconfig=PLAIN), data[0])
    assert sqnr(model, in_one_step(model, data, qconfig=qconfig), data[0]) > max(plain + 10, 30)


def test_portable_scales_are_single_numbers_and_add_no_op():
    model, data = uneven(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)), batches(4, 3, 12, 12)
    quantized = in_one_step(model, data, qconfig=QConfig.portable())
    assert [(step.shape, zero.shape) for step, zero in fixed_scales(quantized)] == [((), ())] * 2
    assert not nodes(quantized, ops.mul)


def test_rows_of_very_different_size_get_their_own_scales():
    model = nn.Sequential(nn.Linear(32, 32, bias=False))
    data = [x * torch.randn(64, 1).mul(1.5).exp() for x in batches(64, 32, count=20)]
    assert scales(in_one_step(model, data)) == {"0": "per row"}
    assert scales(in_one_step(model, [x.clamp(-1, 1) for x in data])) == {"0": "per channel"}


def test_a_value_that_fills_a_region_is_represented_exactly():
    model, data = nn.Sequential(nn.Conv2d(3, 4, 3)), batches(4, 3, 12, 12)
    padding = torch.tensor([0.4137, -1.1, 0.77])
    for batch in data:
        batch[..., 8:] = padding[:, None, None]
    ((step, _),) = fixed_scales(in_one_step(model, data))
    levels = padding.numpy() / step.ravel()
    assert levels == pytest.approx(levels.round(), abs=1e-3)


def test_ranges_get_room_only_where_examples_keep_outdoing_each_other():
    def room(data):
        ((step, _),) = fixed_scales(in_one_step(model, data, qconfig=QConfig.portable()))
        return step * 255 / float(torch.cat(data).max())

    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    bounded = [torch.rand(1, 3, 12, 12) for _ in range(12)]
    assert room(bounded) == pytest.approx(1, abs=0.01)
    assert room([x * 1.4**i for i, x in enumerate(bounded)]) > 1.4


def test_bias_correction_removes_the_mean_error():
    model, data = nn.Sequential(nn.Linear(64, 16)), [x / 4 + 3 for x in batches(256, 64)]

    def mean_error(on):
        quantized = in_one_step(model, data, qconfig=QConfig.portable(bias_correction=on))
        return (quantized(torch.cat(data)) - model(torch.cat(data))).mean(0).abs().mean()

    assert mean_error(True) < mean_error(False) / 5


class PaddedCosine(nn.Linear):
    def forward(self, x):
        windows = nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 8)).roll(2, 1)
        return nn.functional.normalize(super().forward(windows), dim=-1)


@pytest.mark.parametrize("qconfig", [QConfig(), QConfig.portable()])
def test_rows_of_padding_stay_zero_though_calibration_saw_none(qconfig):
    model, data = PaddedCosine(32, 16, bias=False), [x + 3 for x in batches(4, 16, 32)]
    quantized = in_one_step(model, data, qconfig=qconfig)
    assert sqnr(model, quantized, torch.randn(4, 11, 32) + 3) > 30


@pytest.mark.parametrize(
    "qconfig", [QConfig(), QConfig.portable(), QConfig(activation_observer="kl")]
)
@pytest.mark.parametrize("dead", [slice(0, 2), slice(None)], ids=["some", "all"])
def test_dead_channels_leave_no_nan(qconfig, dead):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    model, data = nn.Sequential(*layers).eval(), batches(4, 3, 9, 9)
    model[0].weight.data[2] = 0
    model[1].weight.data[3], model[1].bias.data[3] = 1e-9, 1
    model[1].bias.data[dead] = -100
    quantized = in_one_step(model, data, qconfig=qconfig)
    assert sqnr(model, quantized, data[0]) > 30
    assert quantized(data[0] * 1000).isfinite().all()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 1)

    def forward(self, x, mask):
        y = self.first(x)
        return self.second((y + mask).softmax(2) * y + (y + mask).relu())


@pytest.mark.parametrize("value", [-np.inf, torch.finfo().min, -1e4])
def test_a_mask_never_enters_a_range(value):
    model, mask = Masked(), torch.tensor([0, 0, 0, 0, value, value]).expand(4, 1, 6)
    data = [(x, mask) for x in batches(4, 4, 6)]
    quantized = in_one_step(model, data)
    assert int8_layers(quantized) == ["first", "second"]
    assert sqnr(model, quantized, *data[0]) > 33


def test_a_layer_that_reads_mask_values_stays_in_float():
    model, data = nn.Sequential(nn.Linear(8, 8)), batches(16, 8)
    data[3][5] = -1e9
    (layer,) = graphq.report(in_one_step(model, data)).layers
    assert (layer.precision, "mask" in layer.reason) == ("float", True)


def test_a_bare_call_on_linear_layers_suits_inputs_of_any_size():
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))
    quantized = graphq.quantize(model, torch.randn(1, 32))
    assert sqnr(model, quantized, torch.randn(64, 32) * 50) > 33


def test_a_bare_call_on_noise_leaves_room_for_real_pictures():
    blur = nn.Conv2d(3, 4, 11, bias=False)
    blur.weight.data.uniform_(0, 1)
    model = nn.Sequential(blur, nn.ReLU(), nn.Conv2d(4, 4, 1))
    quantized = graphq.quantize(model, torch.randn(1, 3, 32, 32))
    assert sqnr(model, quantized, torch.linspace(-1.5, 1.5, 32).expand(1, 3, 32, 32)) > 25


def test_an_embedding_is_stored_in_int8():
    model, ids = nn.Sequential(nn.Embedding(64, 32)), torch.arange(64).reshape(4, 16)
    model[0].weight.data *= torch.logspace(-3, 0, 64)[:, None]
    quantized = graphq.quantize(model, ids)
    assert nodes(quantized, ops.take)[0].dtype == INT8
    assert min(sqnr(model, quantized, row) for row in ids.split(1)) > 40


@pytest.mark.parametrize("width", [16, 256])
def test_a_token_with_one_huge_value_keeps_its_others(width):
    model, ids = nn.Sequential(nn.Embedding(64, width, padding_idx=0)), torch.arange(64)[None]
    model[0].weight.data[7, 3] = 500
    quantized = graphq.quantize(model, ids)
    torch.testing.assert_close(quantized(ids)[0, [0, 7]], model(ids)[0, [0, 7]])
    assert [layer.precision for layer in graphq.report(quantized).layers] == ["int8"]


def test_a_result_far_from_float_is_not_passed_over_in_silence(caplog):
    model, data = nn.Sequential(nn.Linear(2, 1, bias=False)), batches(64, 1)
    model[0].weight.data[:] = torch.tensor([1.0, -1.0])
    in_one_step(model, [torch.cat([x, -x], 1) for x in data])
    assert "off the float one" not in caplog.text
    in_one_step(model, [torch.cat([x, x + torch.randn_like(x) / 1000], 1) for x in data])
    assert "off the float one" in caplog.text


def test_weights_and_activations_are_set_apart():
    model, data = nn.Sequential(nn.Linear(8, 8)), [x + 1 for x in batches(32, 8)]
    model[0].weight.data += 0.2

    def parameters(**settings):
        quantized = in_one_step(model, data, qconfig=QConfig.portable(**settings))
        assert sqnr(model, quantized, data[0]) > 35
        _, scale, zero = nodes(quantized, ops.linear)[0].inputs[1].inputs
        return fixed_scales(quantized)[0][1] == 128, scale.value.size, zero.value.any()

    assert parameters() == (False, 8, False)
    assert parameters(activation_symmetric=True) == (True, 8, False)
    assert parameters(weight_granularity="tensor") == (False, 1, False)
    assert parameters(weight_symmetric=False, weight_observer="mse") == (False, 8, True)


class Fixed:
    def observe(self, values):
        pass

    def merge(self, other):
        pass

    def range(self):
        return -1.0, 1.55


def test_a_users_observer_sets_the_range_and_the_report_shows_the_clipping():
    qconfig = QConfig.portable(activation_observer=Fixed())
    quantized = in_one_step(nn.Sequential(nn.Linear(8, 8)), batches(256, 8), qconfig=qconfig)
    assert fixed_scales(quantized) == [(pytest.approx(0.01), 100)]
    assert graphq.report(quantized).layers[0].clipped == pytest.approx(0.218, abs=0.01)


@pytest.mark.parametrize(
    "settings",
    [{"activation_observer": "entropy"}, {"weight_observer": Fixed}, {"weight_symmetric": 1}],
)
def test_an_unknown_setting_lists_the_known_ones(settings):
    with pytest.raises(GraphqError, match="use one of"):
        QConfig(**settings)


def test_the_reported_errors_are_the_real_ones():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    data = batches(1, 64, 16)
    report = graphq.report(quantized := in_one_step(model, data))
    last, only_last = report.layers[1], in_one_step(model, data, skip=["0"])
    assert last.accumulated_db == pytest.approx(sqnr(model, quantized, data[0]), abs=0.3)
    assert last.alone_db == pytest.approx(sqnr(model, only_last, data[0]), abs=0.3)
    assert last.accumulated_db < last.alone_db
    assert report.sqnr_db == pytest.approx(sqnr(model, quantized, torch.randn(4, 64, 16)), abs=3)


def test_the_result_does_not_keep_the_float_weights_alive():
    prepared = graphq.prepare(nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64))
    prepared(torch.randn(4, 64))
    weight = weakref.ref(prepared._runner.graph.outputs[0].inputs[1].value)
    quantized = graphq.convert(prepared)
    del prepared
    gc.collect()
    assert weight() is None
    assert int8_layers(quantized) == ["0"]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU()])
def test_rows_after_an_activation_use_the_levels_below_zero_too(activation):
    torch.manual_seed(0)
    model, data = nn.Sequential(activation, nn.Linear(64, 64)), [5 * x for x in batches(32, 64)]
    settings = {"activation_granularity": "row", "weight_bits": 16}
    even, shifted = (
        in_one_step(model, data, qconfig=QConfig(activation_symmetric=symmetric, **settings))
        for symmetric in (True, False)
    )
    assert sqnr(model, shifted, data[0]) > sqnr(model, even, data[0]) + 2
    assert sqnr(model, shifted, data[0] / 50) > 25
