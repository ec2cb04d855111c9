"""``while`` and ``if`` are read from either format, run in int8, and are written to either."""

import numpy as np
import paddle
import pytest
from paddle import nn

import graphq
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from tests.store.samples import model_of
from tests.support.flows import FLOWS, assert_computes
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
    sqnr,
)

FORMATS = pytest.mark.parametrize("legacy", [False, True], ids=["pir", "legacy"])


@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_runs_in_paddles_ops(name):
    graph, expected = FLOWS[name]
    assert_computes(lambda x: Interpreter(graph, list(map(paddle.to_tensor, x))).run({}), expected)


@pytest.mark.parametrize("suffix", [".json", ".pdmodel"])
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_runs_in_stock_paddle(name, suffix, tmp_path):
    graph, expected = FLOWS[name]
    graphq.export(model_of(graph), path := tmp_path / f"m{suffix}")
    runner = predictor(path)
    assert_computes(lambda arrays: predict(runner, *arrays), expected)


class Decoder(nn.Layer):
    """Reads one step of its input in each pass, and writes to a buffer and to a list."""

    def __init__(self):
        super().__init__()
        self.cell, self.high, self.low = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        h, every, buffer = x[:, 0], [], paddle.zeros_like(x)
        for step in range(paddle.shape(x)[1]):
            h = nn.functional.softsign(self.cell(h) + x[:, step])
            every.append(h)
            buffer[:, step] = 2 * h
        h = self.high(h) if x.mean() > 0 else self.low(h)
        return buffer + paddle.stack(every, 1) + h.unsqueeze(1)


@FORMATS
def test_layers_in_bodies_run_in_int8(legacy, tmp_path):
    model, data = settle(Decoder()), [randn(2, 5, 16, seed=n) + (-1) ** n / 4 for n in range(12)]
    path = saved(model, tmp_path / "m", [None, None, 16])
    if legacy:  # Paddle itself can no longer write an `if` in this format
        graphq.export(graphq.fuse(path, data[0], rules=[]), path := tmp_path / "old.pdmodel")
    graphq.export(graphq.fuse(path, data[0]), again := path.with_stem("again"))
    quantized = graphq.quantize(path, data[0], calibration=data, qconfig=graphq.QConfig.portable())
    graphq.export(quantized, small := path.with_stem("small"))

    assert list(precisions(quantized).values()) == ["int8"] * 3
    assert not graphq.report(quantized).host_ops
    for x in (randn(3, 7, 16) + 0.25, randn(1, 2, 16) - 0.25):
        [expected] = answers(model, x)
        assert_same(predict(predictor(again), x), [expected])
        assert sqnr(quantized(x), expected) > 25
        assert sqnr(predict(predictor(small), x)[0], expected) > 25


def test_a_layers_own_control_flow_keeps_its_names_and_host_ops():
    def forward(m, x):
        def body(count, h):
            return count + 1, paddle.atan(m.cell(h)) + x

        start = [paddle.zeros([], "int64"), x * 2]
        _, h = paddle.static.nn.while_loop(lambda count, h: count < 3, body, start)
        return paddle.static.nn.cond(x.mean() > 0, lambda: m.seen(h), lambda: m.unseen(h))

    model = Net(forward, **{name: nn.Linear(16, 16) for name in ("cell", "seen", "unseen")})
    data = [randn(4, 16, seed=n) + 1 for n in range(8)]
    quantized = graphq.quantize(model, data[0], calibration=data)
    report = graphq.report(quantized)

    assert precisions(quantized) == {"cell": "int8", "seen": "int8", "unseen": "float"}
    assert report.layers[-1].reason == "no calibration data reached it"
    assert report.host_ops == ("atan",)
    assert sqnr(answers(quantized, data[1])[0], answers(model, data[1])[0]) > 25


class LooksBack(nn.Layer):
    """Written with a Python list, it leaves ``jit.save`` a freed value, which may crash Paddle."""

    def forward(self, x):
        rows, first = paddle.tensor.create_array("float32"), paddle.zeros([1], "int64")
        paddle.tensor.array_write(x[0], first, rows)

        def one_pass(step):
            row = paddle.tensor.array_read(rows, step) * 0.5 + paddle.gather(x, step)[0]
            paddle.tensor.array_write(row, step + 1, rows)
            return [step + 1]

        paddle.static.nn.while_loop(lambda step: step < paddle.shape(x)[0], one_pass, [first])
        return paddle.stack(rows)


def test_a_loop_that_reads_its_own_list_stays_in_paddle(tmp_path):
    path, x = saved(LooksBack(), tmp_path / "m", [None, 4]), randn(3, 4)
    fused = graphq.fuse(path, x)
    assert graphq.report(fused).host_ops
    np.testing.assert_allclose(fused(x), answers(LooksBack(), x)[0], 1e-5)
