"""A model whose state is all tensors is one graph, and keeps that state where its own code does."""

import copy
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError
from graphq.check.fidelity import decibels
from graphq.model import compiled_of
from tests.support.torch_models import Net


class CausalConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 8, 3)
        self.register_buffer("tail", torch.zeros(1, 4, 2))

    def reset(self, batch=1):
        self.tail = torch.zeros(batch, 4, 2)

    def forward(self, x):
        x = torch.cat([self.tail, x], 2)
        self.tail.copy_(x[..., -2:])
        return self.conv(x)


class Denoiser(nn.Module):
    """A buffer written in place, a pair that starts as None, and an attribute that broadcasts."""

    def __init__(self):
        super().__init__()
        self.front, self.lstm, self.head = CausalConv(), nn.LSTM(8, 8), nn.Linear(8, 4)
        self.reset()

    def reset(self, batch=1):
        self.front.reset(batch)
        self.memory, self._level = None, torch.zeros(1, 4)

    def forward(self, x):
        y, self.memory = self.lstm(self.front(x).permute(2, 0, 1), self.memory)
        self._level = 0.8 * self._level + self.head(y).mean(0)
        return self._level + x.mean(2)


def chunks(count, batch=1, length=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, batch, 4, length, generator=generator).unbind()


@torch.no_grad()
def answers(model, inputs):
    return torch.cat([model(x).clone() for x in inputs])


def assert_follows(model, quantized, inputs, least=28):
    exact, near = (answers(each, inputs).numpy() for each in (model, quantized))
    assert decibels([exact], [near]) > least
    assert decibels([exact[-4:]], [near[-4:]]) > least - 5


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model = Denoiser().eval()
    return model, graphq.quantize(model, chunks(1)[0], calibration=chunks(40))


@pytest.fixture
def pair(made):
    return copy.deepcopy(made)


def test_the_users_model_is_left_as_it_was(made):
    model, _ = made
    assert model.memory is None
    assert not model.front.tail.any()
    assert not model._level.any()
    assert list(model.front._buffers) == ["tail"]


def test_a_long_run_is_one_graph_that_follows_the_model(pair):
    model, quantized = pair
    assert len(compiled_of(quantized).signature.state) == 4
    assert graphq.report(quantized).int8_fraction == 1
    tail = quantized.front.tail
    assert_follows(model, quantized, chunks(300, seed=1))
    assert quantized.front.tail is tail
    assert torch.equal(tail, model.front.tail)
    torch.testing.assert_close(quantized.memory, model.memory, atol=0.05, rtol=0)
    torch.testing.assert_close(quantized._level, model._level, atol=0.05, rtol=0)


def test_reset_starts_again_with_any_batch_and_length(pair):
    model, quantized = pair
    first = answers(quantized, chunks(5))
    quantized.reset()
    assert torch.equal(answers(quantized, chunks(5)), first)
    level = quantized._level
    with pytest.raises(GraphqError, match="reset"):
        quantized(chunks(1, batch=3)[0])
    assert quantized._level is level
    for batch, length in ((3, 1), (2, 9)):
        for each in pair:
            each.reset(batch)
        assert_follows(model, quantized, chunks(10, batch, length))


@pytest.mark.parametrize(
    "clear",
    [
        lambda m: [x.reset() for x in m.modules() if isinstance(x, CausalConv)],
        lambda m: [x.reset() for x in m.children() if isinstance(x, CausalConv)],
        lambda m: m.apply(lambda x: isinstance(x, CausalConv) and x.reset()),
        lambda m: [x.zero_() for x in nn.Sequential(m).train().float().buffers()],
    ],
)
def test_code_that_walks_the_model_reaches_the_state(pair, clear):
    _, quantized = pair
    first = answers(quantized, chunks(3))
    clear(quantized)
    quantized.memory, quantized._level = None, torch.zeros(1, 4)
    assert torch.equal(answers(quantized, chunks(3)), first)


@pytest.mark.parametrize("value", [None, 0, torch.zeros(4), torch.zeros(1, 4, 2, dtype=torch.long)])
def test_state_that_the_graph_cannot_take_is_refused(pair, value):
    _, quantized = pair
    quantized.front._buffers["tail"] = value
    with pytest.raises(GraphqError, match="tail"):
        quantized(chunks(1)[0])


@pytest.mark.parametrize("calls", [0, 3])
@pytest.mark.parametrize("way", ["deepcopy", "pickle", "state_dict", "file"])
def test_a_copy_goes_on_from_the_same_state_and_has_its_own(pair, tmp_path, way, calls):
    model, quantized = pair
    other = copy.deepcopy(quantized)
    for each in (model, other):
        answers(each, chunks(2, seed=5))
    quantized.reset(2)
    for x in chunks(calls, batch=2):
        quantized(x)
    if way == "state_dict":
        other.load_state_dict(quantized.state_dict())
    elif way == "file":
        graphq.save(quantized, tmp_path / "m.graphq")
        other = graphq.load(tmp_path / "m.graphq", into=model)
        assert model.front.tail.shape[0] == 1
    else:
        other = (
            copy.deepcopy(quantized) if way == "deepcopy" else pickle.loads(pickle.dumps(quantized))
        )
    later = chunks(4, batch=2, seed=1)
    assert torch.equal(answers(other, later), answers(quantized, later))


def test_a_file_needs_the_class_but_not_its_weights(pair, tmp_path):
    _, quantized = pair
    graphq.save(quantized, tmp_path / "m.graphq")
    with pytest.raises(GraphqError, match="into=model"):
        graphq.load(tmp_path / "m.graphq")
    with torch.device("meta"):
        blank = Denoiser()
    served = graphq.load(tmp_path / "m.graphq", into=blank)
    assert torch.equal(answers(served, chunks(4)), answers(quantized, chunks(4)))


def test_it_can_be_a_layer_of_a_float_model(pair, tmp_path):
    model, quantized = pair
    parent = nn.Sequential(quantized, last := nn.Linear(4, 2))
    assert len(list(parent.parameters())) == 2
    answers(parent, chunks(2))
    graphq.save(parent, tmp_path / "m.graphq")
    served = graphq.load(tmp_path / "m.graphq", into=nn.Sequential(model, last))
    assert torch.equal(answers(served, chunks(4)), answers(parent, chunks(4)))


def test_the_state_dict_of_a_model_in_parts_loads(pair):
    """As 0.1 saved it: a graph for each part, and the other layers' weights in float."""
    quantized, x = pair[1], torch.randn(64, 4, 5)
    other = Denoiser()
    parts = copy.deepcopy(other)
    parts.front.conv = graphq.quantize(other.front.conv, x[:1], calibration=[x])
    quantized.reset()
    with pytest.raises(GraphqError, match="Cannot load"):
        quantized.load_state_dict({"head.graphq": torch.zeros(8, dtype=torch.uint8)})
    nn.Sequential(quantized).load_state_dict(nn.Sequential(parts).state_dict())
    assert torch.equal(answers(quantized, chunks(5)), answers(parts, chunks(5)))
    assert quantized.state_dict().keys() == parts.state_dict().keys()


def test_an_export_takes_and_gives_the_state(tmp_path):
    model, config = CausalConv(), graphq.QConfig.portable()
    prepared = graphq.prepare(model, chunks(1)[0], qconfig=config)
    assert_follows(copy.deepcopy(model), prepared, chunks(20), least=90)
    graphq.export(graphq.convert(prepared), tmp_path / "m.onnx")
    session, tail = onnxruntime.InferenceSession(tmp_path / "m.onnx"), np.zeros((1, 4, 2), "f")
    for x in chunks(3):
        y, tail = session.run(["output", "self.tail_updated"], {"x": x.numpy(), "self.tail": tail})
        assert decibels([answers(model, [x]).numpy()], [y]) > 25


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_tensor_that_calls_only_write_is_not_carried():
    model = CausalConv()
    nn.utils.weight_norm(model.conv)
    quantized = graphq.quantize(model, chunks(1)[0], calibration=chunks(20))
    assert [x.name for x in compiled_of(quantized).signature.state] == ["tail"]
    assert_follows(model, quantized, chunks(10, seed=1))


def leaky(m, y):
    m.h = y + 0.5 * m.h
    return m.h


def growing(m, y):
    m.h = torch.cat([m.h, y])
    return y + m.h.mean(0)


def primed(m, y):
    m.h = y if m.h is None else 0.5 * (y + m.h)
    return m.h


def adapting(m, y):
    m.h = y + 0.5 * (m.h if len(m.h) == len(y) else torch.zeros_like(y))
    return m.h


def aliased(m, y):
    m.h.add_(y)
    return m.view + y


def counting(m, y):
    m.calls = getattr(m, "calls", 0) + 1
    return leaky(m, y) * min(m.calls, 9)


class ResetToNumber(Net):
    def reset(self):
        self.h = 0


class ResetToWeight(Net):
    def reset(self):
        self.h = self.first.detach()


@pytest.mark.parametrize(
    ("kind", "step", "why"),
    [
        (Net, growing, "changes from call to call"),
        (Net, primed, "other than zeros"),
        (Net, adapting, "adapts"),
        (Net, aliased, "shares memory"),
        (Net, counting, "'calls'"),
        (ResetToNumber, leaky, "to a number"),
        (ResetToWeight, leaky, "float weights"),
    ],
)
def test_state_that_a_graph_cannot_carry_stays_with_the_models_code(kind, step, why, caplog):
    torch.manual_seed(0)
    model = kind(lambda m, x: step(m, m.fc(x)), fc=nn.Linear(8, 8), h=torch.zeros(1, 8))
    model.first = nn.Parameter(torch.ones(1, 8))
    if step is aliased:
        model.view = model.h[:1]
    inputs = torch.randn(12, 1, 8).unbind()
    quantized = graphq.quantize(model, inputs[0], calibration=inputs)
    assert compiled_of(quantized) is None
    assert why in caplog.text
    assert_follows(model, quantized, inputs)
