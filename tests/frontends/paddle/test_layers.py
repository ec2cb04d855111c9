"""A Layer's call, its sizes and its state survive, and the Layer itself is left alone."""

import collections
import copy
import pickle
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import graphq
from graphq.ir import reference
from tests.support.paddle_models import (
    Net,
    answers,
    assert_same,
    precisions,
    predict,
    predictor,
    randn,
    saved,
    settle,
    small_cnn,
    sqnr,
)

X = randn(2, 3, 12, 12)
Scores = collections.namedtuple("Scores", ["logits", "extra"])


class Keywords(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.classes = 8

    def forward(self, x, offsets=None, gain=1.0):
        y = self.fc(x) * gain + offsets["first"]
        return Scores(y, {"kind": "scores", "halves": [y / 2]})


@pytest.fixture(scope="module")
def quantized():
    return graphq.quantize(small_cnn(), X)


def test_the_call_and_the_result_keep_their_structure():
    model, x, first = settle(Keywords()), *map(paddle.to_tensor, (randn(4, 8), randn(4, 8, seed=1)))
    result = graphq.quantize(model, {"x": x, "offsets": {"first": first}, "gain": 2.0})
    y = result(x, {"first": first}, gain=2.0)

    assert isinstance(result, nn.Layer)
    assert result.classes == 8
    assert isinstance(y, Scores)
    assert y.extra["kind"] == "scores"
    assert sqnr(y.extra["halves"][0], model(x, {"first": first}, 2.0).logits / 2) > 30
    with pytest.raises(graphq.GraphqError, match="gain"):
        result(x, {"first": first}, 3.0)
    with pytest.raises(graphq.GraphqError, match=r"gain was 2\.0 in the example"):
        result(x, {"first": first})


def test_a_data_loader_with_labels_calibrates():
    data = paddle.io.TensorDataset([paddle.to_tensor(X), paddle.arange(2)])
    model = small_cnn()
    loaded = graphq.quantize(model, X, calibration=paddle.io.DataLoader(data, batch_size=2))
    assert_same(answers(loaded, X), answers(graphq.quantize(model, X, calibration=[X]), X), 0)


def test_the_model_and_paddles_mode_are_left_as_found():
    model = small_cnn()
    expected = graphq.trace(model, X)
    model.train()
    before = {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    paddle.enable_static()
    try:
        graph = graphq.trace(model, X)
        assert not paddle.in_dynamic_mode()
    finally:
        paddle.disable_static()

    assert str(graph) == str(expected)
    assert all(layer.training for layer in model.sublayers())
    assert_same([tensor.numpy() for tensor in model.state_dict().values()], [*before.values()], 0)


def test_a_layer_under_to_static_or_from_jit_load_is_traced(tmp_path):
    model = small_cnn()
    loaded = paddle.jit.load(str(saved(model, tmp_path / "m", [None, 3, 12, 12]).with_suffix("")))
    expected = answers(model, X)
    for form in (loaded, paddle.jit.to_static(model, full_graph=True)):
        assert_same(answers(graphq.fuse(form, X), X), expected)


@pytest.mark.parametrize(
    ("function", "holds", "fails"),
    [
        (lambda x: x * 2 if x.shape[0] > 2 else x, (1, 3, 5, 5), (3, 3, 12, 12)),
        (lambda x: x * 2 if x.shape[2] <= x.shape[3] else x, (1, 3, 5, 6), (1, 3, 6, 5)),
        (lambda x: x * 2 if x.shape[3] != 7 else x, (1, 3, 5, 6), (1, 3, 6, 7)),
        (lambda x: sum(x[i] for i in range(x.shape[0])), (2, 3, 5, 6), (3, 3, 12, 12)),
        (lambda x: x * float(x.shape[2]) ** 0.5, (1, 3, 12, 6), (2, 3, 11, 12)),
        (lambda x: x[..., : int(x.shape[3] * 0.5)], (1, 3, 5, 12), (2, 3, 12, 14)),
        (lambda x: F.avg_pool2d(x, x.shape[2:]), (5, 3, 12, 12), (2, 3, 24, 24)),
        (lambda x: x * {7: 2.0}.get(x.shape[2], 1.0), (5, 3, 12, 12), (2, 3, 7, 12)),
        (lambda x: x.unbind(2)[-1], (5, 3, 12, 4), (2, 3, 13, 12)),
    ],
)
def test_what_python_decides_from_a_size_is_guarded(function, holds, fails):
    model = Net(lambda m, x: function(x))
    graph = graphq.trace(model, X)

    assert_same(reference.run(graph, [randn(*holds)]), answers(model, randn(*holds)))
    with pytest.raises(graphq.GraphqError):
        reference.run(graph, [randn(*fails)])


def test_an_input_that_the_example_broadcasts_still_does():
    model = Net(lambda m, x, mask: x * mask)
    graph = graphq.trace(model, (X, randn(1, 1, 12, 12)))
    other = [randn(5, 3, 4, 6), randn(1, 1, 4, 6)]
    assert_same(reference.run(graph, other), answers(model, *other))


def test_unknown_ops_run_in_paddle_and_are_named():
    def forward(m, x):
        y = m.first(x)
        y[:, 0] = 1.0
        values, indices = paddle.topk(m.second(paddle.atan(y)), 2, axis=1)
        return values, indices.shape[1] * values

    model = Net(forward, first=nn.Conv2D(3, 8, 3), second=nn.Conv2D(8, 8, 1))
    result, other = graphq.quantize(model, X), randn(3, 3, 9, 10)

    assert sorted(graphq.report(result).host_ops) == ["atan"]
    assert precisions(result) == {"first": "int8", "second": "int8"}
    assert sqnr(answers(result, other)[1], answers(model, other)[1]) > 25
    assert_same(answers(pickle.loads(pickle.dumps(result)), other), answers(result, other), 0)


def change_through_a_view(m, x):
    y = m.head(x)
    y.reshape([-1]).scale_(2.0)
    return m.body(y)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.body(m.head(x) if x.mean() > 0 else -m.head(x)),
        lambda m, x: m.body(paddle.to_tensor(np.tanh(m.head(x).numpy()))),
        change_through_a_view,
    ],
    ids=["a branch on values", "numpy", "a change through a view"],
)
def test_a_layer_that_is_no_graph_is_quantized_in_parts(forward):
    model = Net(forward, head=nn.Conv2D(3, 3, 1), body=small_cnn())
    result = graphq.quantize(model, X, calibration=[X + 1, X - 1])

    assert precisions(result) == dict.fromkeys(["head", "body.0", "body.3", "body.6"], "int8")
    for x in (X + 1, X - 1):
        assert sqnr(answers(result, x)[0], answers(model, x)[0]) > 25


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (randn(2, 5, 12, 12), "itself fails on the example"),
        ((X, X), "cannot be called"),
        (3, "no tensor"),
    ],
)
def test_a_wrong_example_is_blamed(example, message):
    with pytest.raises(graphq.GraphqError, match=message):
        graphq.quantize(small_cnn(), example)


def test_copies_give_the_same_bits(quantized):
    for other in (copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))):
        assert_same(answers(other, X), answers(quantized, X), 0)


def test_a_state_dict_loads_also_inside_a_parent(quantized, tmp_path):
    other = nn.Sequential(graphq.quantize(small_cnn(), X * 9, skip=["0"]))
    paddle.save(nn.Sequential(quantized).state_dict(), str(tmp_path / "m.pdparams"))
    assert not np.array_equal(answers(other, X), answers(quantized, X))

    assert other.set_state_dict(paddle.load(str(tmp_path / "m.pdparams"))) == ([], [])
    assert_same(answers(other, X), answers(quantized, X), 0)


def test_a_new_process_gives_the_same_bits(quantized, tmp_path):
    (tmp_path / "m").write_bytes(pickle.dumps((quantized, X, answers(quantized, X)[0])))
    code = "import pickle; m, x, y = pickle.load(open('m', 'rb')); assert (y == m(x).numpy()).all()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_fused_layer_trains_copies_and_saves_like_any_other(tmp_path):
    fused = copy.deepcopy(graphq.fuse(small_cnn(), X))
    before = answers(fused, X)
    fused(paddle.to_tensor(X)).square().mean().backward()
    paddle.optimizer.SGD(0.1, parameters=fused.parameters()).step()
    after = answers(fused, X)

    assert (after[0] ** 2).mean() < (before[0] ** 2).mean()
    assert sqnr(answers(graphq.quantize(fused, X), X)[0], after[0]) > 28
    assert_same(answers(pickle.loads(pickle.dumps(fused)), X), after, 0)
    path = saved(fused, tmp_path / "m", [None, 3, None, None])
    assert_same(predict(predictor(path), X), after)
