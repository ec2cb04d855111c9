"""Sizes that the model works out, at other sizes than the example's."""

import itertools
import math

import onnxruntime
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import graphq
from graphq import frontend
from graphq.ir import reference, symbol
from graphq.ir.size import in_doubles, substituted
from graphq.model import Compiled
from tests.support import paddle_models
from tests.support.torch_models import Net

WIDTHS = {
    "ceil": lambda h, w: math.ceil(w * (48 / h)),
    "trunc": lambda h, w: math.trunc(w / (h / 48)),
    "floor": lambda h, w: math.floor(w / h * 49),
    "negative": lambda h, w: 500 + math.trunc((40 - w) / h * 49),
    "once": lambda h, w: w * 48 // h + math.trunc(w * 1.5 / 7),
}


def widened(width):
    return Net(lambda m, x: x.sum(1, keepdim=True)[..., :1] + torch.arange(width(*x.shape[1:])))


@pytest.mark.parametrize("width", WIDTHS.values(), ids=WIDTHS)
def test_a_size_rounds_as_pythons_floats_do(width):
    graph = frontend.trace(widened(width), torch.ones(2, 32, 48)).graph
    for h, w in itertools.product((7, 34, 49, 98), range(20, 100)):
        [y] = reference.run(graph, [torch.ones(1, h, w).numpy()])
        assert y.shape[2] == width(h, w)


def test_a_size_in_floats_is_saved_and_exported(tmp_path):
    model, x = widened(WIDTHS["ceil"]), torch.ones(1, 34, 85)
    quantized, expected = graphq.quantize(model, torch.ones(2, 32, 48)), model(x)
    assert expected.shape[2] == 85 * 48 // 34 + 1
    graphq.save(quantized, tmp_path / "m.graphq")
    assert_close(torch.as_tensor(graphq.load(tmp_path / "m.graphq")(x)), expected)
    graphq.export(quantized, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    results = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    for path in (tmp_path / "pir.json", tmp_path / "legacy.pdmodel"):
        graphq.export(quantized, path)
        results += paddle_models.predict(paddle_models.predictor(path), x.numpy())
    paddle_models.assert_same(results, [expected.numpy()] * 3)


def test_a_formula_is_checked_and_worked_out_once_its_sizes_are_known():
    size = in_doubles("n n n / * ceil", [symbol("w"), 48, symbol("h")])
    assert str(size) == "ceil(w*(48/h))"
    assert substituted(size, {"w": 85, "h": 34}) == 121
    for formula in ("n n / ceil", "n n n * ceil", "n * n n / ceil", "n n n / *", "n n n - * ceil"):
        with pytest.raises(graphq.GraphqError, match="not a formula"):
            in_doubles(formula, [symbol("w"), 48, 2])


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_a_pool_that_rounds_up_takes_every_remainder(kind, rank):
    pool = getattr(F, f"{kind}_pool{rank}d")
    model = Net(lambda m, x: pool(x, 2, 3, padding=1, ceil_mode=True).flatten(1))
    graph = frontend.trace(model, torch.randn(2, 3, *[9] * rank)).graph
    for side in (6, 7, 8):
        x = torch.randn(1, 3, *[side] * rank)
        assert_close(torch.from_numpy(reference.run(graph, [x.numpy()])[0]), model(x))


def test_an_example_with_no_rows_is_pooled():
    model, x = Net(lambda m, x: F.avg_pool3d(x, (1, 2, 3), (1, 2, 3))), torch.ones(0, 1, 4, 5, 4)
    traced = frontend.trace(model, x)
    assert traced.wrap(Compiled(traced.graph))(x).shape == model(x).shape
