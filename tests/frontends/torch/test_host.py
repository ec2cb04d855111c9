import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphq
from graphq import GraphqError
from graphq.frontends.torch import load_host
from tests.support.torch_models import Net, assert_near, assert_same


@torch.library.custom_op("graphq_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))


def test_unknown_ops_run_in_torch_between_int8_layers_and_survive_a_file(tmp_path):
    def forward(m, x):
        y = scaled(torch.fft.rfft(m.first(x).atan(), 2 * x.shape[1], 1).abs(), 0.5)
        return m.last(torch.cdist(y.cummax(1).values, m.centres))

    layers = {"first": nn.Linear(4, 6), "last": nn.Linear(5, 8)}
    model = Net(forward, **layers, centres=nn.Parameter(torch.randn(5, 6)))
    x = torch.randn(4, 5, 4)
    quantized = graphq.quantize(model, x[:1, :3], calibration=[x])
    report = graphq.report(quantized)
    assert {"aten.atan", "aten.cummax", "aten.cdist", "graphq_tests.scaled"} <= set(report.host_ops)
    in_int8, in_torch = 3 * 24 + 4 * 40, 4 * 30  # the transform makes four rows of three
    assert report.int8_fraction == pytest.approx(in_int8 / (in_int8 + in_torch))
    assert_near(model, quantized, x)
    graphq.save(quantized, tmp_path / "m.graphq")
    assert torch.equal(graphq.load(tmp_path / "m.graphq")(x), quantized(x))


def test_a_host_op_may_decide_a_size():
    model = Net(lambda m, x: m.fc(x[x[:, 0] > 0]).view(-1) * 2, fc=nn.Linear(3, 8))
    x = torch.randn(20, 3)
    assert_same(model, graphq.fuse(model, x), x[:9])
    assert_near(model, graphq.quantize(model, x, calibration=[x]), x[:9])


def test_a_known_op_goes_to_torch_when_a_result_it_lacks_is_used():
    model = Net(lambda m, x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2))
    assert_same(model, graphq.fuse(model, torch.randn(2, 3, 4, 4)), torch.randn(1, 3, 6, 8))


def test_bitwise_ops_on_integers_are_not_taken_for_logical_ones():
    model, x = Net(lambda m, x: (x & 1, x | 2)), torch.arange(6)
    assert_same(model, graphq.fuse(model, x), x)


def test_random_ops_stay_random():
    fused = graphq.fuse(Net(lambda m, x: x + torch.randn(3)), torch.zeros(3))
    assert not torch.equal(fused(torch.zeros(3)), fused(torch.zeros(3)))


def test_an_lstm_that_a_file_holds_as_a_host_op_refuses_weights_that_do_not_fit():
    x, state, weight = {"tensor": 0}, {"tensor": 1}, {"tensor": 2}
    options = (False, 1, 0, False, False, False)
    call = load_host(stored("aten.lstm.input", x, [state] * 2, [weight] * 2, *options))
    with pytest.raises(GraphqError, match="do not fit"):
        call([np.zeros(shape, np.float32) for shape in ((5, 1, 3), (1, 1, 4), (16, 4))])


def stored(target, *args):
    return json.dumps([target, json.dumps([args, {}])]).encode()


@pytest.mark.parametrize(
    "target",
    [
        "aten.from_file.default",
        "aten.save.default",
        "aten.add_.Tensor",
        "aten.add.out",
        "aten.add.str",
        "aten._unsafe_index.Tensor",
        "aten.as_strided.default",
        "aten.empty.memory_format",
        "prims.abs.default",
        "aten.sort.__class__",
        "os.path.exists",
    ],
)
def test_a_file_may_name_only_ops_known_to_be_safe(target):
    with pytest.raises(GraphqError, match=r"not known to be safe|not registered"):
        load_host(stored(target))


@pytest.mark.parametrize(
    "data", [b"", b"\xff", b"[1, 2]", b'["aten.sort", "[[], {}]"]', b"[" * 9999]
)
def test_damaged_data_is_refused(data):
    with pytest.raises(GraphqError, match="damaged"):
        load_host(data)


@pytest.mark.parametrize("argument", [{"tensor": 3}, {"enum": "cuda"}, {"call": "x"}, {}, "text"])
def test_damaged_arguments_are_an_error_when_the_op_runs(argument):
    with pytest.raises(GraphqError, match=r"could not run aten\.sort"):
        load_host(stored("aten.sort.default", argument))([])
