"""The range guard in each wrapper, and in each copy of a model."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import graphq
from graphq.store import container
from graphq.store.states import state_of
from tests.guard.test_verdicts import calibrated, cnn, fast
from tests.quant.helpers import sqnr
from tests.support import paddle_models
from tests.support.processes import run_script
from tests.support.torch_models import Net


@pytest.fixture(scope="module")
def guarded():
    """With weights so small that they need repair, and a batch with both verdicts."""
    torch.manual_seed(0)
    model, data = cnn(bias=False), torch.rand(32, 3, 12, 12)
    model[0].weight.data[:, 1] *= 1e-3
    x = data[:4] * torch.tensor([1, 300, 1e-4, 1]).view(4, 1, 1, 1)
    quantized = calibrated(model, data)
    assert quantized._compiled.range_guard.repairs[0].columns is not None
    return quantized, x, quantized(x)


def loaded(quantized, folder):
    graphq.save(quantized, folder / "m.graphq")
    graphq.load(folder / "m.graphq")
    return graphq.load(folder / "m.graphq")


def restored(quantized, folder):
    other = graphq.quantize(cnn(), torch.randn(2, 3, 12, 12) * 1000)
    other.load_state_dict(quantized.state_dict())
    return other


COPIES = {
    "file": loaded,
    "state dict": restored,
    "pickle": lambda quantized, _: pickle.loads(pickle.dumps(quantized)),
    "pickled file": lambda quantized, folder: pickle.loads(pickle.dumps(loaded(quantized, folder))),
}


@pytest.mark.parametrize("how", COPIES.values(), ids=COPIES)
def test_a_copy_gives_the_same_bits_and_one_warning_from_many_threads(
    how, guarded, tmp_path, warnings
):
    quantized, x, wanted = guarded
    other = how(quantized, tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, wanted) for y in pool.map(other, [x] * 12))
    assert len(warnings()) == 1


def test_a_warm_load_compiles_nothing_until_an_example_is_far(guarded, tmp_path):
    quantized, x, wanted = guarded
    loaded(quantized, tmp_path)
    np.savez(tmp_path / "data.npz", x=x, y=wanted)
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys(["torch", "graphq.quant", "graphq.patterns"]))
        import graphq, numpy
        data = numpy.load({str(tmp_path / "data.npz")!r})
        model = graphq.load({str(tmp_path / "m.graphq")!r})
        model(data["x"][:1])
        print("graphq.store.document" in sys.modules, (model(data["x"]) == data["y"]).all())
    """
    assert run_script(script, prelude="") == "False True"


def test_the_parts_of_a_model_warn_once_between_them(warnings):
    def forward(m, x):
        return m.last(torch.from_numpy(m.first(x).detach().numpy()))

    model = Net(forward, first=cnn(), last=nn.Conv2d(8, 4, 1))
    x = torch.rand(32, 3, 12, 12)
    quantized = calibrated(model, x)
    assert type(quantized) is Net
    quantized(torch.rand(32, 3, 12, 12))
    assert not warnings()
    assert sqnr(model, quantized, 255 * x) > 33
    assert len(warnings()) == 1


def test_a_paddle_layer_and_its_state_dict_are_guarded(warnings):
    layers = paddle.nn.Conv2D(3, 8, 3), paddle.nn.ReLU(), paddle.nn.Conv2D(8, 4, 1)
    model, x = paddle_models.settle(paddle.nn.Sequential(*layers)), paddle_models.randn(16, 3, 8, 8)
    quantized = graphq.quantize(model, x, calibration=[x])
    other = graphq.quantize(model, 1e4 * x)
    other.set_state_dict(quantized.state_dict())
    for each in (quantized, other):
        found, wanted = (paddle_models.answers(m, 100 * x)[0] for m in (each, model))
        assert paddle_models.sqnr(found, wanted) > 35
    assert len(warnings()) == 2


def edited(quantized, folder, change):
    text, tensors = container.read(state_of(quantized._compiled))
    change(data := json.loads(text))
    (folder / "m.graphq").write_bytes(b"".join(container.pieces(json.dumps(data), tensors)))
    return graphq.load(folder / "m.graphq")


def test_a_file_with_no_guard_clips(guarded, tmp_path, warnings):
    quantized, x, _ = guarded
    older = edited(quantized, tmp_path, lambda data: data.pop("range_guard"))
    assert torch.equal(older(x), fast(quantized, x))
    assert not warnings()


def bounds(guard):
    return guard["bounds"][0]


def repair(guard):
    return guard["repairs"][0]


DAMAGE = {
    "no bounds": lambda g: g.update(bounds=[]),
    "no such layer": lambda g: bounds(g).update(layer=["0", 7]),
    "past the input": lambda g: bounds(g).update(hops=5),
    "levels": lambda g: bounds(g).update(hops=2),
    "floor": lambda g: bounds(g).update(floor="nan"),
    "channels": lambda g: bounds(g).update(
        dict.fromkeys(["low", "high", "gain"], repair(g)["smaller"])
    ),
    "bias": lambda g: repair(g).update(larger=bounds(g)["low"]),
    "indices": lambda g: repair(g)["columns"].update(indices=repair(g)["columns"]["scales"]),
    "another layer's": lambda g: repair(g).update(layer=["2", 0], larger=None, smaller=None),
    "missing": lambda g: bounds(g).pop("gain"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_guard_is_refused(damage, guarded, tmp_path):
    with pytest.raises(graphq.GraphqError, match="Cannot load"):
        edited(guarded[0], tmp_path, lambda data: damage(data["range_guard"]))


@pytest.mark.parametrize("copies", [1, 40])
def test_the_bounds_do_not_give_a_row_away(copies):
    def stored(row):
        torch.manual_seed(0)
        rows = row.repeat(copies, 1)
        quantized = calibrated(nn.Linear(6, 16), rows, qconfig=graphq.QConfig.portable())
        return vars(quantized._compiled.range_guard.bounds[0])

    row = torch.tensor([[0.31, -0.93, 0.74, 0.12, -0.55, 0.86]])
    np.testing.assert_equal(stored(row), stored(row.flip(1) * 0.97))


def test_the_report_shows_the_guards_kernels(guarded):
    assert ("range guard",) in [kernel.layers for kernel in graphq.report(guarded[0]).other_kernels]
