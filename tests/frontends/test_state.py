"""A model that changes something between calls keeps doing so."""

import collections
import types

import numpy as np
import onnxruntime
import paddle
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError
from tests.support import paddle_models
from tests.support.paddle_models import randn, sqnr
from tests.support.torch_models import Net


def attribute(m, y):
    m.past = y + 0.5 * getattr(m, "past", 0)
    return m.past


def in_place(m, y):
    m.past[:] = y + 0.5 * m.past
    return m.past + 0


def counter(m, y):
    m.calls += 1
    return y * m.calls


def late_counter(m, y):
    m.calls += 1
    return y if m.calls < 5 else -y


def history(m, y):
    m.history.append(y)
    return m.history[0] + y


def helper_object(m, y):
    m.cache.past = y + 0.5 * m.cache.past
    return m.cache.past


def stateful(framework, step):
    if framework is torch:
        torch.manual_seed(0)
        model = Net(lambda m, x: step(m, m.fc(x)), fc=nn.Linear(8, 8))
    else:
        model = paddle_models.Net(lambda m, x: step(m, m.fc(x)), fc=paddle.nn.Linear(8, 8))
    model.calls, model.history = 0, collections.deque(maxlen=3)
    model.cache = types.SimpleNamespace(past=0)
    if step is in_place:
        model.register_buffer("past", framework.zeros([4, 8]))
    return model


def tensor(framework, array):
    return torch.tensor(array) if framework is torch else paddle.to_tensor(array)


FRAMEWORKS = pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])


@FRAMEWORKS
@pytest.mark.parametrize(
    ("step", "name"),
    [
        (attribute, "past"),
        (in_place, "past"),
        (counter, "calls"),
        (late_counter, "calls"),
        (history, "history"),
        (helper_object, "cache.past"),
    ],
)
def test_state_moves_on_from_where_the_models_was(framework, step, name):
    model, x = stateful(framework, step), tensor(framework, randn(4, 8))
    with pytest.raises(GraphqError, match=name):
        graphq.fuse(model, x)
    quantized = graphq.quantize(model, x)
    assert graphq.report(quantized).int8_fraction == 1
    with framework.no_grad():
        for seed in range(7):
            x = tensor(framework, randn(4, 8, seed=seed))
            assert sqnr(quantized(x).numpy(), model(x).numpy()) > 25


@FRAMEWORKS
def test_what_is_written_and_never_read_does_not_split_the_model(framework, tmp_path):
    def remember(m, y):
        m.last = y
        return y + 1

    model = stateful(framework, remember)
    graphq.save(graphq.quantize(model, tensor(framework, randn(4, 8))), tmp_path / "m.graphq")
    assert not hasattr(model, "last")


@FRAMEWORKS
def test_an_input_that_carries_state_is_written_back(framework, tmp_path):
    def forward(m, x, state):
        state.add_(m.fc(x))
        return state * 2

    model = stateful(framework, attribute)
    model.function = forward
    x, example = (tensor(framework, randn(4, 8, seed=seed)) for seed in range(2))
    quantized = graphq.quantize(model, (x, example))
    assert np.array_equal(example.numpy(), randn(4, 8, seed=1))
    graphq.save(quantized, tmp_path / "m.graphq")
    served = graphq.load(tmp_path / "m.graphq")
    exact, near, plain = framework.zeros([4, 8]), framework.zeros([4, 8]), np.zeros((4, 8), "f")
    with framework.no_grad():
        for _ in range(3):
            expected = model(x, exact).numpy()
            assert sqnr(quantized(x, near).numpy(), expected) > 30
            assert sqnr(served(x.numpy(), plain), expected) > 30
    assert sqnr(near.numpy(), exact.numpy()) > 30
    assert np.array_equal(plain, near.numpy())


@pytest.mark.parametrize("make", [graphq.fuse, graphq.quantize])
def test_an_overwritten_input_may_not_share_memory(make):
    model = Net(lambda m, a, b: m.fc(a.mul_(3)) + b, fc=nn.Linear(8, 8))
    result, x = make(model, (torch.randn(4, 8), torch.randn(4, 8))), torch.randn(8, 8)
    before = x.clone()
    for pair in ((x, x), (x[:4], x[2:6]), (x[:1].expand(4, 8), x[4:]), (x.numpy(), x.numpy())):
        with pytest.raises(graphq.GraphqError, match="shares memory"):
            result(*pair)
    assert torch.equal(x, before)
    result(x[::2], x[1::2])
    assert torch.equal(x[::2], 3 * before[::2])


def test_an_overwritten_paddle_input_may_not_share_memory():
    model = paddle_models.Net(lambda m, a, b: m.fc(a.scale_(3)) + b, fc=paddle.nn.Linear(8, 8))
    result, x = graphq.quantize(model, (randn(4, 8), randn(4, 8))), paddle.randn([4, 8])
    with pytest.raises(graphq.GraphqError, match="shares memory"):
        result(x, x.detach())


def test_an_export_gives_an_overwritten_input_as_one_more_output(tmp_path):
    model = Net(lambda m, x: m.fc(x.mul_(2)), fc=nn.Linear(8, 8))
    graphq.export(graphq.fuse(model, torch.randn(4, 8)), tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    name, x = session.get_inputs()[0].name, randn(4, 8)
    assert np.array_equal(session.run([f"{name}_updated"], {name: x})[0], 2 * x)
