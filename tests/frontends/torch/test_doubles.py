"""float64 keeps its digits up to the first product with weights, and where it joins again."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphq
from graphq import frontend
from graphq.ir import DOUBLE, FLOAT, ops
from graphq.lowering import Program
from tests.frontends.torch.test_operators import FAMILIES
from tests.support.torch_models import Net, assert_near, conv_bn

EPOCH = 1_700_000_000.25


def stamps(rows=32, length=9):
    return EPOCH + torch.rand(rows, length, dtype=torch.float64).cumsum(1)


def assert_keeps_digits(model, other, *inputs):
    """Within a fiftieth of the result's spread, however far from zero that lies."""
    with torch.no_grad():
        wanted, found = model(*inputs), other(*inputs)
    assert found.dtype == wanted.dtype
    assert (found - wanted).norm() < 0.02 * (wanted - wanted.mean()).norm()


def offset_buffer(m, t):
    return m.fc(t[:, 1:] - m.origin) * 3 + m.origin


def iterated(m, t):
    late, early = t[:, 1:], t[:, :-1]
    for _ in range(2):
        late = late + m.fc(late - early)
    return late


def distances(m, t):
    points = (t - (EPOCH - 1e4)).view(-1, 3, 3)
    squares = points.square().sum(2)
    return m.fc((squares[:, None] + squares[..., None] - 2 * points @ points.mT).flatten(1)[:, 1:])


ON_STAMPS = {
    "gaps": lambda m, t: m.fc(t.diff()),
    "centred": lambda m, t: m.fc((t - t.mean(1, keepdim=True))[:, 1:]),
    "normalized": lambda m, t: m.fc(F.layer_norm(t[:, 1:], (8,))),
    "phase": lambda m, t: m.fc((t[:, 1:] * 0.7).sin()),
    "remainder": lambda m, t: m.fc(t[:, 1:] % 3),
    "compared": lambda m, t: m.fc((t[:, 1:] > t[:, :1] + 2).double()),
    "sorted": lambda m, t: m.fc((-t).sort(1).values.diff()),
    "pooled": lambda m, t: m.fc(F.avg_pool1d(t[:, None], 2, 1)[:, 0] - EPOCH),
    "resized": lambda m, t: m.fc(F.interpolate(t[:, None], 8, mode="linear")[:, 0] - EPOCH),
    "tiny": lambda m, t: m.fc((t.diff() * 1e-200).log() / 100 + 4.6 + t.diff()),
    "forecast": lambda m, t: m.fc(t.diff()) + t[:, -1:],
    "offset buffer": offset_buffer,
    "iterated": iterated,
    "distances": distances,
}


@pytest.mark.parametrize("case", ON_STAMPS)
def test_timestamps_keep_their_digits_when_fused_quantized_and_loaded(case, tmp_path):
    origin = nn.Buffer(torch.tensor(EPOCH, dtype=torch.float64))
    model = Net(ON_STAMPS[case], fc=nn.Linear(8, 8).double(), origin=origin)
    t = stamps(64)
    quantized = graphq.quantize(model, t, calibration=[t])
    assert graphq.report(quantized).int8_fraction > 0.5
    graphq.save(quantized, path := tmp_path / "m.graphq")
    for other in (graphq.fuse(model, t), quantized, graphq.load(path)):
        assert_keeps_digits(model, other, t[:20])


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_float32_model_keeps_the_float64_inputs_that_it_takes(kind):
    model = Net(lambda m, x, t: m.fc(x + 0) + m.fc(t.diff().float()), fc=nn.Linear(8, 4))
    x, t = torch.randn(32, 8), stamps()
    example = (kind(x.double()), kind(t))
    assert_keeps_digits(model, graphq.quantize(model, example, calibration=[example]), x, t)


def test_what_a_float32_model_casts_to_float64_keeps_its_digits():
    def forward(m, x, seconds):
        days = (seconds.double() / 86400).frac().float()
        phase = (m.fc(x).sigmoid().double().detach() + 1e9) - 1e9
        return days + phase.float() + (seconds.double() - 1_700_000_000).float()

    model = Net(forward, fc=nn.Linear(4, 4))
    inputs = torch.randn(16, 4), 1_700_000_000 + torch.randint(3, (16, 4))
    assert_keeps_digits(model, graphq.quantize(model, inputs, calibration=[inputs]), *inputs)


def test_a_plain_float64_network_is_the_float32_one():
    def forward(m, x, ids):
        y = m.bn(m.conv(F.pad(x, [1] * 4))).relu()
        y = F.max_pool2d(y + m.next(y).sigmoid() * 2, 2).mean((2, 3))
        return m.fc(F.gelu(m.norm(y + m.table(ids)))).softmax(1)

    layers = {"next": nn.Conv2d(16, 16, 1), "table": nn.Embedding(20, 16), "fc": nn.Linear(16, 3)}
    model = Net(forward, **conv_bn(3, 16), **layers, norm=nn.LayerNorm(16))
    x, ids = torch.randn(2, 3, 8, 8), torch.tensor([3, 7])
    single = graphq.quantize(model, (x, ids))(x, ids)
    quantized = graphq.quantize(model.double(), (x.double(), ids))
    doubles = [node.op.name for node in quantized._compiled.graph.nodes if node.dtype == DOUBLE]
    assert doubles == ["input", "cast"]
    assert graphq.report(quantized).int8_fraction == 1
    torch.testing.assert_close(quantized(x.double(), ids), single.double(), rtol=0, atol=0)


def test_an_example_that_the_model_only_rounds_stands_for_float32():
    model, x = Net(lambda m, x: m.fc(x.float()), fc=nn.Linear(4, 4)), np.eye(4)
    traced = frontend.trace(model, x)
    assert {node.dtype for node in traced.graph.nodes} == {FLOAT}
    assert traced.original.retrace(lambda op, layer: True).inputs[0].dtype == FLOAT
    assert_near(model, graphq.quantize(model, x), torch.from_numpy(x))


def differencing():
    conv = nn.Conv1d(1, 1, 2, bias=False)
    conv.weight.data = torch.tensor([[[-1.0, 1.0]]])
    return Net(lambda m, t: m.fc(m.conv(t[:, None])[:, 0]), conv=conv, fc=nn.Linear(8, 8)).double()


def slope(m, x):
    return m.fc((m.first(x + 1e-7).tanh() - m.first(x).tanh()) * 1e7)


def beyond_float32(m, x):
    return m.fc((m.first(x) * 200).exp().cumsum(1).log() / 200)


@pytest.mark.mends
@pytest.mark.parametrize("forward", [None, slope, beyond_float32])
def test_a_layer_that_needs_float64_stays_in_torch_and_in_a_file(forward, tmp_path):
    model, x = differencing(), stamps(64)
    if forward:
        model = Net(forward, first=nn.Linear(9, 8), fc=nn.Linear(8, 8)).double()
        x = torch.randn_like(x)
    quantized = graphq.quantize(model, x, calibration=[x])
    assert 0.3 < graphq.report(quantized).int8_fraction < 1
    graphq.save(quantized, path := tmp_path / "m.graphq")
    for other in (graphq.fuse(model, x), quantized, graphq.load(path)):
        assert_keeps_digits(model, other, x[:20])


def test_the_report_sees_digits_that_only_the_calibration_data_has():
    quantized = graphq.quantize(differencing(), stamps() - EPOCH, calibration=[stamps(64)])
    assert graphq.report(quantized).sqnr_db < 10


@pytest.mark.parametrize(
    "layer", [nn.Linear(8, 8), nn.Conv1d(4, 6, 3), nn.ConvTranspose1d(4, 6, 3)]
)
def test_a_large_bias_is_added_in_float64(layer):
    model, x = layer.double(), torch.randn(16, 4, 8, dtype=torch.float64)
    model.bias.data += EPOCH
    quantized = graphq.quantize(model, x, calibration=[x])
    assert graphq.report(quantized).int8_fraction == 1
    assert_keeps_digits(model, quantized, x)


def test_normalizing_in_float64_needs_no_host_op():
    model = Net(lambda m, x: m.conv((x - m.mean) / 0.3), conv=nn.Conv2d(3, 4, 3))
    model.mean = nn.Buffer(torch.rand(3, 1, 1))
    x = torch.rand(4, 3, 9, 9, dtype=torch.float64)
    quantized = graphq.quantize(model.double(), x, calibration=[x])
    assert list(graphq.report(quantized).host_ops) == []
    assert_near(model, quantized, x)


LOWEST = torch.finfo(torch.float64).min
MASKINGS = {
    "computed": lambda scores, mask: scores + (1 - mask) * LOWEST,
    "filled": lambda scores, mask: scores.masked_fill(mask == 0, LOWEST),
    "clamped": lambda scores, mask: (scores + mask.log()).clamp(min=LOWEST),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_of_the_lowest_float64_stays_finite(masking):
    def forward(m, x, mask):
        q, k, v = m.qkv(x).chunk(3, -1)
        return MASKINGS[masking](q @ k.mT, mask[:, None]).softmax(-1) @ v

    model = Net(forward, qkv=nn.Linear(4, 12)).double()
    inputs = torch.randn(3, 4, 4).double(), torch.ones(3, 4).tril(-1).double()
    fused = graphq.fuse(model, inputs)
    assert not any(x.op is ops.softmax and x.dtype == DOUBLE for x in fused._compiled.graph.nodes)
    assert_near(model, fused, *inputs, decibels=100)
    assert_near(model, graphq.quantize(model, inputs, calibration=[inputs]), *inputs)


def test_the_lowest_float64_stays_finite_in_an_input():
    model = Net(lambda m, x, mask: (m.fc(x) + mask).softmax(1), fc=nn.Linear(4, 4)).double()
    inputs = torch.randn(3, 4).double(), torch.full((3, 4), LOWEST, dtype=torch.float64).triu()
    assert_near(model, graphq.fuse(model, inputs), *inputs)
    assert_near(model, graphq.quantize(model, inputs), *inputs)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_operators_match_torch_in_float64(family):
    model = Net(family, **FAMILIES[family]()).double()
    x = torch.randn(2, 4, 8, 9, dtype=torch.float64)
    with torch.no_grad():
        traced = frontend.trace(torch.export.export(model, (x,)), x)
        assert [node.attrs["call"].name for node in traced.graph.nodes if node.op is ops.host] == []
        found = traced.wrap(Program(traced.graph))(x)
        torch.testing.assert_close(found, model(x), rtol=1e-4, atol=2e-5, equal_nan=True)
