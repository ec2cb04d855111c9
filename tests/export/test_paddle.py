"""Programs that stock Paddle runs."""

import os

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import graphq
from graphq.export.paddle import onednn
from graphq.frontends.paddle.emitting.functions import FUNCTIONS
from graphq.ir import Graph, ops, reference
from tests.store import samples
from tests.store.samples import H, N, W
from tests.support.paddle_models import (
    Net,
    answers,
    assert_same,
    int8_ops,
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
FORMATS = pytest.mark.parametrize("name", ["out.json", "out.pdmodel"])


def size(path):
    return path.stat().st_size + path.with_suffix(".pdiparams").stat().st_size


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = nn.Sequential(
        *(nn.Conv2D(3, 96, 3), nn.BatchNorm2D(96), nn.ReLU(), nn.Conv2D(96, 96, 3), nn.Hardswish()),
        *(
            nn.Conv2D(96, 96, 3, padding=1, groups=96),
            nn.Conv2DTranspose(96, 8, 2, 2),
            nn.Linear(16, 5),
        ),
    )
    return saved(settle(model), tmp_path_factory.mktemp("source") / "m", [None, 3, None, 12])


@pytest.fixture(scope="module")
def portable(source):
    return graphq.quantize(source, X, qconfig=graphq.QConfig.portable())


@FORMATS
def test_a_fused_program_keeps_its_names_and_answers(source, tmp_path, name):
    graphq.export(graphq.fuse(source, X), tmp_path / name)
    before, after, other = predictor(source), predictor(tmp_path / name), randn(3, 3, 9, 12)

    assert after.get_input_names() == before.get_input_names() == ["image"]
    assert after.get_output_names() == before.get_output_names()
    assert_same(predict(after, other), predict(before, other))


@FORMATS
def test_int8_is_a_quarter_of_the_size(source, portable, tmp_path, name):
    graphq.export(portable, tmp_path / name)

    assert size(source) / size(tmp_path / name) > 3.2
    near, exact = (predict(predictor(path), X)[0] for path in (tmp_path / name, source))
    assert sqnr(near, exact) > sqnr(portable(X), exact) - 0.5 > 24
    # The legacy format leaves the inputs of the last two layers unrounded, so it is not the same.
    assert sqnr(near, portable(X)) > (60 if name == "out.json" else 26)


def test_the_legacy_format_rounds_to_graphqs_levels_without_the_int8_kernels_too(tmp_path):
    model = graphq.quantize(small_cnn(), X, calibration=[X], qconfig=graphq.QConfig.portable())
    graphq.export(model, path := tmp_path / "out.pdmodel")
    assert sqnr(predict(predictor(path), X)[0], model(X)) > 50


def test_the_legacy_export_reaches_paddles_int8_convolutions(source, portable, tmp_path):
    graphq.export(portable, path := tmp_path / "out.pdmodel")
    runner = predictor(path, int8=True)
    kernels = int8_ops(path)

    assert kernels.count("fused_conv2d") == 3
    (exact,) = predict(predictor(source), X)
    assert sqnr(predict(runner, X)[0], exact) > sqnr(portable(X), exact) - 2 > 20
    assert list(precisions(graphq.quantize(path, X)).values()).count("int8") == 3


@pytest.mark.parametrize("shape", [(6, 32), (2, 5, 32)])
def test_linear_layers_reach_paddles_int8_kernels_too(tmp_path, shape):
    model = settle(nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 8, bias_attr=False)))
    quantized = graphq.quantize(
        model, x := randn(*shape), calibration=[x], qconfig=graphq.QConfig.portable()
    )
    graphq.export(quantized, path := tmp_path / "out.pdmodel")
    (found,), (exact,) = predict(predictor(path, int8=True), x), answers(model, x)

    assert int8_ops(path).count("fused_conv2d") == 2
    # Without VNNI, oneDNN drops a bit of the weights that meet signed data.
    assert sqnr(found, exact) > sqnr(quantized(x), exact) - 6 > 25


@FORMATS
@pytest.mark.parametrize(
    ("wrong", "words"),
    [(paddle.tanh, r"is [\d.]+% off"), (lambda x: paddle.reshape(x, [7, 11]), "InvalidArgument")],
)
def test_a_program_that_paddle_does_not_agree_with_is_not_written(
    source, tmp_path, monkeypatch, name, wrong, words
):
    fused = graphq.fuse(source, X)
    monkeypatch.setitem(FUNCTIONS, "hardswish", wrong)
    with pytest.raises(graphq.GraphqError, match=f"was not written.*{words}"):
        graphq.export(fused, tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_a_convolution_padded_at_run_time_reaches_an_int8_kernel_too(tmp_path):
    x, same = samples.given("x", N, 8, H, W), ((H % 2, 1), (W % 2, 1))
    data, weight = samples.rounded(ops.relu(x), 0.03, 0), samples.weight(8, 8, 3, 3)
    y = ops.conv(data, weight, samples.floats(8), stride=(2, 2), padding=same, dilation=(1, 1))
    graph = Graph((x,), (y,))
    graphq.export(samples.model_of(graph), path := tmp_path / "out.pdmodel")
    runner, arrays = predictor(path, int8=True), samples.inputs_for(graph)

    assert int8_ops(path) == ["fused_conv2d"]
    assert sqnr(predict(runner, *arrays)[0], reference.run(graph, arrays)[0]) > 35


def test_paddle_itself_saves_a_fused_layer_that_pads_at_run_time(tmp_path):
    model = nn.Sequential(nn.Conv2D(3, 4, 3, 2, "SAME"), nn.MaxPool2D(3, 2, "SAME"))
    path = saved(graphq.fuse(settle(model), X), tmp_path / "m", [None, 3, None, None])
    other = randn(1, 3, 9, 14)
    assert_same(predict(predictor(path), other), answers(model, other))


class Shared(nn.Layer):
    """What oneDNN gets wrong when sizes are fixed: products of pictures, and values read twice."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(3, 8, 1)

    def forward(self, x):
        y = F.relu(self.conv(x))
        ones = paddle.ones_like(y)
        return y @ x[0, 0], y.sin(), paddle.log1p(y), y.floor(), y / y.mean(), ones / (y + 1)


@FORMATS
def test_the_default_predictor_is_right_where_onednn_would_not_be(tmp_path, name):
    model = settle(Shared())
    graphq.export(graphq.fuse(saved(model, tmp_path / "m", list(X.shape)), X), tmp_path / name)
    assert_same(predict(predictor(tmp_path / name), X), answers(model, X))


def test_a_fault_of_the_predictors_passes_is_met_by_keeping_ops_apart(
    tmp_path, monkeypatch, caplog
):
    model = Net(lambda m, x: (y := x.reshape([0, -1, 4])) @ y.mT)
    monkeypatch.setattr(onednn, "plain_products", lambda block: None)
    graphq.export(graphq.fuse(model, X), path := tmp_path / "out.pdmodel")

    assert "a copy between each two ops" in caplog.text
    assert_same(predict(predictor(path), X), answers(model, X))


def test_a_reshape_between_transposes_needs_no_such_help(tmp_path, caplog):
    x = samples.given("x", 2, 4, 6, 8)
    y = ops.reshape(ops.transpose(x, axes=(0, 2, 3, 1)), shape=(2, 2, 3, 2, 4, 4))
    graph = Graph((x,), (ops.transpose(y, axes=(0, 1, 4, 2, 5, 3)),))
    graphq.export(samples.model_of(graph), path := tmp_path / "out.json")

    assert not caplog.text
    assert_same(predict(predictor(path), x := randn(2, 4, 6, 8)), reference.run(graph, [x]))


def test_finer_scales_point_to_the_portable_ones(source, tmp_path):
    with pytest.raises(graphq.GraphqError, match=r"QConfig\.portable"):
        graphq.export(graphq.quantize(source, X), tmp_path / "out.pdmodel")
    assert os.listdir(tmp_path) == []


def test_the_source_is_replaced_only_when_asked(tmp_path):
    path = saved(small_cnn(), tmp_path / "m", [None, 3, 12, 12])
    before, fused = path.with_suffix(".pdiparams").read_bytes(), graphq.fuse(path, X)

    for target in (path, path.with_suffix(".pdmodel")):
        with pytest.raises(graphq.GraphqError, match="overwrite=True"):
            graphq.export(fused, target)
    with pytest.raises(graphq.GraphqError, match="would replace the parameters"):
        graphq.export(graphq.fuse(small_cnn(), X), path.with_suffix(".pdmodel"))
    assert path.with_suffix(".pdiparams").read_bytes() == before

    graphq.export(fused, path, overwrite=True)
    assert path.with_suffix(".pdiparams").read_bytes() != before
    assert_same(predict(predictor(path), X), answers(small_cnn(), X))


@FORMATS
def test_an_exported_branch_on_a_size_fails_on_the_other_side(tmp_path, name):
    model = Net(lambda m, x: m.conv(F.relu(x) if x.shape[2] % 2 else x), conv=nn.Conv2D(3, 4, 1))
    graphq.export(graphq.fuse(model, X), tmp_path / name)
    runner, even = predictor(tmp_path / name), randn(1, 3, 4, 5)

    assert_same(predict(runner, even), answers(model, even))
    with pytest.raises(ValueError, match="shape"):
        predict(runner, np.ones((1, 3, 5, 5), np.float32))
