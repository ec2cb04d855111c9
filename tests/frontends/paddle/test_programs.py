"""Static Programs and the three saved forms."""

import codecs
import json
import shutil

import numpy as np
import paddle
import pytest
from paddle import nn

import graphq
from graphq.frontends.paddle import load_host
from graphq.frontends.paddle.saved import parameters
from graphq.frontends.paddle.saved.source import read_saved
from graphq.ir import reference
from tests.support.paddle_models import (
    answers,
    assert_same,
    predict,
    predictor,
    randn,
    saved,
    settle,
    small_cnn,
    sqnr,
)

X, OTHER = randn(1, 3, 12, 12), randn(3, 3, 9, 16)
FREE = [None, 3, None, None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One model in each form, each in a folder of its own."""
    root = tmp_path_factory.mktemp("saved")
    saved(small_cnn(), root / "pir" / "m", FREE)
    (root / "pir" / "config.json").write_text("{}")
    legacy = saved(small_cnn(), root / "legacy" / "m", FREE, legacy=True)
    (root / "split").mkdir()
    shutil.copy(legacy, root / "split" / "__model__")
    for name, array in read_saved(legacy).parameters.items():
        tensor = paddle.base.core.DenseTensor()
        tensor.set(array, paddle.CPUPlace())
        paddle.base.core.save_dense_tensor(tensor, str(root / "split" / name))
    return root


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    "path", ["pir", "pir/m", "pir/m.json", "legacy", "legacy/m", "legacy/m.pdiparams", "split"]
)
def test_a_saved_program_is_named_by_file_prefix_or_folder(folder, path):
    graph = graphq.trace(folder / path, X)

    assert_same(reference.run(graph, [OTHER]), answers(small_cnn(), OTHER))
    assert paddle.in_dynamic_mode()
    assert paddle.base.framework.use_pir_api()


def test_the_result_answers_in_the_kind_it_is_given(folder):
    quantized = graphq.quantize(str(folder / "legacy"), X)
    y = quantized(OTHER)

    assert isinstance(y, np.ndarray)
    assert sqnr(y, answers(small_cnn(), OTHER)[0]) > 25
    assert graphq.report(quantized).int8_fraction == 1
    assert np.array_equal(quantized(image=paddle.to_tensor(OTHER)).numpy(), y)


def test_layers_are_named_after_their_parameters(folder):
    first = graphq.report(graphq.quantize(folder / "pir", X)).layers[0].name
    report = graphq.report(graphq.quantize(folder / "pir", X, skip=[first]))

    assert first.startswith("conv2d_")
    assert [layer.precision for layer in report.layers] == ["float", "int8", "int8"]


def test_a_static_program_takes_its_parameters_from_the_scope():
    main, startup, x = paddle.static.Program(), paddle.static.Program(), randn(5, 6)
    with paddle.pir_utils.IrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        with paddle.static.program_guard(main, startup):
            y = nn.Linear(6, 4)(paddle.static.data("x", [None, 6])).tanh()
        with pytest.raises(graphq.GraphqError, match="run the startup program"):
            graphq.trace(main, x)
        executor = paddle.static.Executor()
        executor.run(startup)
        text = str(main)
        quantized = graphq.quantize(main, x)
        assert str(main) == text
        assert not paddle.in_dynamic_mode()
        (expected,) = executor.run(main, {"x": x}, [y])

    assert sqnr(quantized(x), expected) > 30


class Flow(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        y = self.first(x)
        if x.mean() > 0:
            y = self.inner(y)
        rows, step = [], paddle.zeros([], "int64")
        while step < paddle.shape(x)[0]:
            y = y * 0.9
            rows.append(y)
            step += 1
        return self.last(paddle.concat(rows)) + y.sum()


def test_sub_blocks_are_read_and_written(tmp_path):
    model, x = settle(Flow()), randn(3, 4)
    path = saved(model, tmp_path / "m", [None, 4])
    fused = graphq.fuse(path, x)
    graphq.export(fused, tmp_path / "again.json")

    graphq.export(fused, tmp_path / "old.pdmodel")

    assert not graphq.report(graphq.quantize(path, x)).host_ops
    for other in (randn(2, 4) + 3, randn(5, 4) - 3):
        assert_same([fused(other)], answers(model, other))
        assert_same(predict(predictor(tmp_path / "again.json"), other), answers(model, other))
        assert_same(predict(predictor(tmp_path / "old.pdmodel"), other), answers(model, other))


def test_a_stored_host_op_may_only_compute():
    graph = graphq.trace(nn.Sequential(nn.ThresholdedReLU()), X)
    data = graph.outputs[0].inputs[0].attrs["call"].dump()

    assert load_host(data).attrs["threshold"] == 1
    assert_same(load_host(data)([X]), [np.where(X > 1, X, 0)])
    for damaged in (data[:-20], b"", data.replace(b"1.thresholded_relu", b"1.save_combine")):
        with pytest.raises(graphq.GraphqError):
            load_host(damaged)


OTHER_WEIGHTS = b"".join(parameters.parameter_bytes({f"{i:02}": X for i in range(14)}))
DAMAGE = {
    "missing": None,
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "last byte lost": lambda data: data[:-1],
    "text": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "of another model": lambda data: OTHER_WEIGHTS,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(
    "name",
    ["pir/m.json", "pir/m.pdiparams", "legacy/m.pdmodel", "legacy/m.pdiparams", "split/*.w_0"],
)
def test_a_bad_file_is_named(copy, name, damage):
    file = min(copy.glob(name))
    program = file if file.suffix in (".json", ".pdmodel") else file.parent
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()

    with pytest.raises(graphq.GraphqError) as error:
        graphq.trace(program, X)
    assert str(file) in str(error.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"I":[{"%":', '"I":[{"%":99'), ('"groups"', '"group"'), ('"1.relu"', '"1.mine"')],
)
def test_valid_json_that_is_no_valid_program_is_named(copy, old, new):
    file = copy / "pir" / "m.json"
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(graphq.GraphqError, match=r"m\.json"):
        graphq.trace(file, X)


def test_extra_parameters_are_a_mismatch(copy):
    file = copy / "pir" / "m.pdiparams"
    file.write_bytes(file.read_bytes() * 2)
    with pytest.raises(graphq.GraphqError, match="holds more than"):
        graphq.trace(copy / "pir", X)


def test_a_program_saved_by_an_editor_is_the_same(copy):
    file = copy / "pir" / "m.json"
    expected = str(graphq.trace(file, X))
    text = json.dumps(json.loads(file.read_text()), indent=1).replace("\n", "\r\n")
    file.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert str(graphq.trace(copy / "pir", X)) == expected


def test_a_folder_with_two_programs_asks_which(copy):
    shutil.copy(copy / "legacy" / "m.pdmodel", copy / "legacy" / "n.pdmodel")
    with pytest.raises(graphq.GraphqError, match=r"m\.pdmodel, n\.pdmodel"):
        graphq.trace(copy / "legacy", X)
