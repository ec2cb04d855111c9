"""Which examples take the slow path, and that they and their batch mates get the right answers."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphq
from graphq import QConfig
from graphq.lowering import Program
from tests.quant.helpers import sqnr
from tests.support.torch_models import Net


def cnn(bias=True):
    first, last = nn.Conv2d(3, 16, 3, padding=1, bias=bias), nn.Conv2d(16, 8, 3, bias=bias)
    return nn.Sequential(first, nn.ReLU(), last).eval()


def mlp(bias=True):
    return nn.Sequential(nn.Linear(12, 32, bias), nn.ReLU(), nn.Linear(32, 8, bias)).eval()


def calibrated(model, data, **options):
    return graphq.quantize(model, data[:2], calibration=[data], **options)


def fast(quantized, *inputs):
    """The answer with no guard."""
    return torch.from_numpy(Program(quantized._compiled.graph)([x.numpy() for x in inputs])[0])


SETTINGS = {
    "default": None,
    "portable": QConfig.portable(),
    "16 bits": QConfig(activation_bits=16),
    "rows": QConfig(activation_granularity="row"),
}


@pytest.mark.parametrize("qconfig", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize(("make", "shape"), [(cnn, (3, 12, 12)), (mlp, (12,))], ids=["cnn", "mlp"])
def test_far_examples_are_right_and_their_mates_keep_their_bits(make, shape, qconfig, warnings):
    model = make(bias=False)
    quantized = calibrated(model, torch.rand(64, *shape), qconfig=qconfig)
    x = torch.rand(6, *shape)
    x[5] = 0
    usual = quantized(x)
    assert torch.equal(usual, fast(quantized, x))
    assert not warnings()
    x[1] *= 255
    x[3] /= 1e4
    found = quantized(x)
    assert torch.equal(found[[0, 2, 4, 5]], usual[[0, 2, 4, 5]])
    for row in (1, 3):
        assert torch.equal(found[row], quantized(x[row : row + 1])[0])
        assert sqnr(model, quantized, x[row : row + 1]) > 33
    assert quantized(x[:0]).shape == usual[:0].shape
    assert len(warnings()) == 1


@pytest.mark.parametrize(
    "change",
    [lambda x: 3 * x, lambda x: 4 * x - 2, torch.neg],
    ids=["thrice", "centred", "negated"],
)
def test_other_preprocessing_is_noticed(change, warnings):
    model, data = cnn(), torch.rand(32, 3, 12, 12)
    assert sqnr(model, calibrated(model, data), change(data)) > 35
    assert "layer '0' values far outside" in warnings()[0]


def pictures(count):
    """Each reaches both 0 and 255."""
    return (128 + 80 * torch.randn(count, 3, 16, 16)).round().clamp(0, 255)


def test_pictures_a_little_past_their_limits_are_not_clipped(warnings):
    model, data = cnn(), pictures(64) / 127.5 - 1
    quantized = calibrated(model, data[:32])
    assert torch.equal(quantized(data), fast(quantized, data))
    assert not warnings()
    assert sqnr(model, quantized, 1.2 * data) > 40
    assert len(warnings()) == 1


@pytest.mark.parametrize("is_bare", [False, True], ids=["calibrated", "bare"])
def test_an_input_that_is_small_before_the_model_normalizes_it(is_bare, warnings, tmp_path):
    mean, spread = torch.tensor([[124, 116, 104], [58.4, 57.1, 57.4]])[..., None, None]
    rest = nn.Sequential(nn.Conv2d(3, 16, 3), nn.InstanceNorm2d(16), nn.Conv2d(16, 8, 3))
    model, x = Net(lambda m, x: m.rest((x - mean) / spread), rest=rest), pictures(32)
    quantized = graphq.quantize(model, x[:1]) if is_bare else calibrated(model, x)
    x[0] = 0
    usual = quantized(x)
    assert torch.equal(usual, fast(quantized, x))
    x[1] /= 255
    assert sqnr(model, quantized, x[1:2]) > 30
    assert torch.equal(quantized(x)[2:], usual[2:])
    assert len(warnings()) == 1
    graphq.save(quantized, path := tmp_path / "m.graphq")
    assert torch.equal(graphq.load(path)(x), quantized(x))


def test_an_example_of_noise_is_not_too_small_for_the_model_made_from_it(warnings):
    model, x = Net(lambda m, x: m.rest(x / 127.5 - 1), rest=cnn()), torch.rand(1, 3, 16, 16)
    quantized = graphq.quantize(model, x)
    assert torch.equal(quantized(x), fast(quantized, x))
    assert not warnings()


def test_a_larger_example_is_called_unsure_even_after_a_smaller_one(warnings):
    quantized = calibrated(cnn(), x := torch.rand(32, 3, 12, 12))
    for factor in (1e-4, 255, 255, 1e-4):
        quantized(factor * x)
    assert ["Do not rely" in message for message in warnings()] == [False, True]


def test_a_small_example_gets_biases_that_suit_it():
    model, data = cnn(), torch.rand(32, 3, 12, 12)
    assert sqnr(model, calibrated(model, data), data / 1e4) > 70


def test_rows_a_few_times_too_large_are_noticed():
    model, data = mlp(), torch.randn(2000, 12)
    assert sqnr(model, calibrated(model, data), 5 * data) > 20


@pytest.mark.parametrize("qconfig", [None, QConfig.portable()], ids=["default", "portable"])
@pytest.mark.parametrize("rows", [200, 2000])
@pytest.mark.parametrize(
    ("seen", "weight", "later"), [(0, 1, 50), (5, 1, 9), (1e-3, 1e-3, 3000), (0, 1e-4, 1e5)]
)
def test_a_column_that_was_constant_may_vary(seen, weight, later, rows, qconfig):
    model, data = mlp(), torch.randn(rows, 12)
    model[0].weight.data[:, 4] *= weight
    data[:, 4] = seen
    x = torch.randn(16, 12)
    x[:, 4] = later
    assert sqnr(model, calibrated(model, data, qconfig=qconfig), x) > 28


def test_a_channel_that_was_constant_may_vary(warnings):
    model, data = cnn(), torch.randn(32, 3, 12, 12) * 100
    data[:, 2] = 0.1
    quantized = calibrated(model, data)
    data[:, 2] = 500 * torch.rand(12, 12)
    assert sqnr(model, quantized, data) > 35
    assert len(warnings()) == 1


def test_a_column_is_judged_as_the_model_standardises_it(warnings):
    model = Net(lambda m, x: m.rest((x - 2000) / 3), rest=mlp())
    data = 2000 + 3 * torch.randn(2000, 12)
    quantized = calibrated(model, data)
    assert sqnr(model, quantized, torch.zeros(1, 12)) > 35
    assert not warnings()  # a row of padding is no reason to recalibrate
    data[:, 0] = 2200
    assert sqnr(model, quantized, data[:8]) > 35
    assert warnings()


def test_bytes_are_guarded_and_token_ids_are_not(warnings):
    model = Net(lambda m, x: m.rest(x.float() / 255), rest=cnn())
    pixels = torch.randint(256, (16, 3, 12, 12), dtype=torch.uint8)
    assert sqnr(model, calibrated(model, pixels // 16), pixels) > 35
    assert warnings()
    text = nn.Sequential(nn.Embedding(1000, 12), mlp())
    assert calibrated(text, torch.randint(10, (16, 5)))._compiled.range_guard is None


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("rows", [100, 2000])
def test_ordinary_rows_stay_on_the_fast_path(rows, width, warnings):
    model = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 4))
    data = torch.randn(rows + 5000, width)
    data[:, 1::2] = (torch.rand(len(data), width // 2) < 0.2).float()
    quantized = calibrated(model, data[:rows])
    assert torch.equal(quantized(data), fast(quantized, data))
    assert not warnings()


def test_masks_and_padding_stay_on_the_fast_path(warnings):
    def forward(m, x, mask):
        q = m.query(x)[:, None]
        return m.out(F.scaled_dot_product_attention(q, q, q, mask)[:, 0])

    model = Net(forward, query=nn.Linear(12, 16), out=nn.Linear(16, 4))
    x, mask = torch.randn(40, 30, 12), torch.zeros(40, 1, 1, 30)
    quantized = graphq.quantize(model, (x, mask), calibration=[(x, mask)])
    x[:, 1:], mask[..., 1:] = 0, -1e9
    assert torch.equal(quantized(x, mask), fast(quantized, x, mask))
    assert not warnings()


@pytest.mark.parametrize("example", [torch.randn, torch.rand, torch.zeros])
def test_the_bare_call_is_right_at_any_size(example, warnings):
    model = cnn(bias=False)
    quantized = graphq.quantize(model, example(1, 3, 32, 32))
    x = torch.rand(4, 3, 32, 32)
    assert torch.equal(quantized(x), fast(quantized, x))
    assert not warnings()
    for other in (255 * x, x / 20, x / 1000, 4 * x - 2):
        assert sqnr(model, quantized, other) > 22


def test_scales_that_are_all_taken_at_run_time_need_no_guard():
    model, x = mlp(), torch.randn(8, 12)
    quantized = graphq.quantize(model, x[:1])
    assert quantized._compiled.range_guard is None
    assert sqnr(model, quantized, 1000 * x) > 33


def test_each_input_is_guarded(warnings):
    def forward(m, x, extra):
        return m.head(torch.cat([m.body(x).mean((2, 3)), extra], 1))

    model = Net(forward, body=cnn(), head=mlp())
    x, extra = torch.rand(64, 3, 8, 8), torch.rand(64, 4)
    quantized = graphq.quantize(
        model, (x, extra), calibration=[(x, extra)], qconfig=QConfig.portable()
    )
    assert sqnr(model, quantized, x, 100 * extra) > 33
    assert sqnr(model, quantized, 100 * x, extra) > 33
    assert len(warnings()) == 1


def frames(x):
    return torch.stack([x, x.flip(2)], 1)


FORMS = {
    "rows interact": (lambda m, x: m.rest(x).softmax(0) + m.rest(x).mean(0), False),
    "one result": (lambda m, x: m.rest(x).sum(0), False),
    "frames": (lambda m, x: m.rest(frames(x).flatten(0, 1)).unflatten(0, (-1, 2)), True),
    "a host op": (lambda m, x: m.rest(x).cummax(-1)[0], True),
}


@pytest.mark.parametrize("name", FORMS)
def test_mates_keep_their_bits_unless_they_depend_on_the_far_example(name):
    forward, are_apart = FORMS[name]
    model, x = Net(forward, rest=cnn()), torch.rand(32, 3, 12, 12)
    quantized = graphq.quantize(model, x[:4], calibration=x.split(4))
    usual = quantized(x := x[:4])
    x[2] *= 100
    assert sqnr(model, quantized, x) > 30
    assert torch.equal(quantized(x)[[0, 1, 3]], usual[[0, 1, 3]]) == are_apart


TIME_FIRST = {
    "lstm": lambda m, x: m.lstm(x)[0],
    "its last step": lambda m, x: m.lstm(x)[0][-1:],
    "attention": lambda m, x: m.attention(m.rest(x)),
}


@pytest.mark.parametrize("name", TIME_FIRST)
def test_mates_keep_their_bits_where_time_comes_first(name):
    layers = {"lstm": nn.LSTM(12, 16), "attention": nn.TransformerEncoderLayer(8, 2, 16)}
    model, data = Net(TIME_FIRST[name], rest=mlp(), **layers), torch.randn(8, 7, 5, 12)
    quantized = graphq.quantize(model, data[0], calibration=list(data))
    usual = quantized(x := data[0])
    x[:, 2] *= 100
    assert sqnr(model, quantized, x) > 28
    assert torch.equal(quantized(x)[:, [0, 1, 3, 4]], usual[:, [0, 1, 3, 4]])


@pytest.mark.parametrize(("make", "shape"), [(cnn, (3, 12, 12)), (mlp, (12,))], ids=["cnn", "mlp"])
def test_an_input_needs_no_batch_axis(make, shape, warnings):
    model, data = make(bias=False), list(torch.rand(40, *shape))
    quantized = graphq.quantize(model, data[0], calibration=data, qconfig=QConfig.portable())
    assert sqnr(model, quantized, data[1]) > 30
    assert not warnings()
    assert min(sqnr(model, quantized, factor * data[1]) for factor in (1e3, 1e-6)) > 33


def test_a_trained_model_is_guarded(warnings):
    model, x = cnn(), torch.rand(16, 3, 12, 12)
    training = graphq.prepare_qat(model, 50 * x).train()
    training(x)
    quantized = graphq.convert(training)
    assert sqnr(training.eval(), quantized, x) > 45
    assert not warnings()
    assert sqnr(model, quantized, 255 * x) > 35


def test_imported_scales_clip_as_in_the_users_model():
    def forward(m, x):
        return m.rest(torch.fake_quantize_per_tensor_affine(x, 1 / 255, 0, 0, 255))

    model, x = Net(forward, rest=cnn()), torch.rand(16, 3, 12, 12)
    assert sqnr(model, graphq.quantize(model, x, calibration=[x]), 255 * x) > 30
