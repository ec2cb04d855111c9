import collections
import copy
import dataclasses
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphq
from graphq import GraphqError, frontend
from tests.support.torch_models import assert_near, conv_bn, settled

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    pair: Pair
    extras: dict


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 6)
        self.classes = 6

    def forward(self, x, others, gain=1, *, flip=False):
        y = self.fc(x + others["shift"][0]) * gain
        return Result(Pair(y, -y if flip else y + 1), {"all": [y], "none": None, "count": 2})


@pytest.fixture(scope="module")
def cnn():
    torch.manual_seed(0)
    model, x = settled(nn.Sequential(*conv_bn().values(), nn.ReLU())), torch.randn(4, 3, 8, 8)
    return model, graphq.quantize(model, x, calibration=[x]), x


@pytest.fixture(scope="module")
def nested():
    torch.manual_seed(0)
    model, example = Nested(), (torch.randn(8, 4), {"shift": [torch.randn(8, 4)]}, 2)
    return model, graphq.quantize(model, example, calibration=[example]), example


def test_the_signature_the_result_and_plain_attributes_are_the_models(nested):
    model, quantized, (x, others, gain) = nested
    assert inspect.signature(quantized.forward) == inspect.signature(model.forward)
    assert quantized.classes == 6
    result = quantized(others=others, gain=gain, x=x, flip=False)
    assert (type(result), type(result.pair)) == (Result, Pair)
    assert {**result.extras, "all": len(result.extras["all"])} == {
        "all": 1,
        "none": None,
        "count": 2,
    }
    assert_near(lambda *a: model(*a).pair, lambda *a: quantized(*a).pair, x, others, gain)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, x, others: q(x, others, 3), "gain was 2 in the example"),
        (lambda q, x, others: q(x, others), "gain was 2 in the example"),
        (lambda q, x, others: q(x, others, 2, flip=True), "'flip'"),
        (lambda q, x, others: q(x, {"shift": [x, x]}, 2), r"others\['shift'\] must hold"),
        (lambda q, x, others: q(x, gain=2), "'others' is missing"),
        (lambda q, x, others: q(x.tolist(), others, 2), "'x' is a list"),
        (lambda q, x, others: q(x.long(), others, 2), "dtype int64"),
        (lambda q, x, others: q(x[None], others, 2), "rank 3"),
        (lambda q, x, others: q(x[:, :3], others, 2), "axis 1 must be 4"),
    ],
)
def test_a_call_unlike_the_example_is_refused(nested, call, message):
    _, quantized, (x, others, _) = nested
    with pytest.raises(GraphqError, match=message):
        call(quantized, x, others)


def test_every_form_of_the_same_input_gives_the_same_bits(cnn):
    _, quantized, x = cnn
    expected = quantized(x)
    strided = x.repeat_interleave(2, 3)[..., ::2]
    last = x.contiguous(memory_format=torch.channels_last)
    for form in (x.double(), strided, last, x.clone().requires_grad_(), nn.Parameter(x)):
        assert torch.equal(quantized(form), expected)
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    for form in (frozen, frozen.astype(np.float64)):
        result = quantized(form)
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, expected)
    assert quantized(x[:0]).shape == (0, 4, 6, 6)


def test_inputs_and_results_are_not_copied(cnn):
    model, _, x = cnn
    assert frontend.trace(model, x).wrap(list)(x).data_ptr() == x.data_ptr()


def test_a_data_loaders_labels_are_dropped(cnn):
    model, _, x = cnn
    loaded = next(iter(DataLoader(TensorDataset(x, torch.arange(4)), 4)))
    (array,) = frontend.trace(model, x).arrays(loaded)
    np.testing.assert_array_equal(array, x)


def test_copies_give_the_same_bits(cnn, nested):
    model, quantized, x = cnn
    for original in (quantized, graphq.fuse(model, x)):
        for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            assert torch.equal(twin(x), original(x))
    _, quantized, example = nested
    assert type(pickle.loads(pickle.dumps(quantized))(*example)) is Result


def test_a_state_dict_carries_the_whole_model(cnn, tmp_path):
    model, quantized, x = cnn
    other = nn.Sequential(graphq.quantize(model, x, calibration=[x * 9]))
    untouched = copy.deepcopy(other)
    torch.save(nn.Sequential(quantized).state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(other(x), quantized(x))
    assert not torch.equal(untouched(x), quantized(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        other[0].load_state_dict(model.state_dict())


def test_a_new_process_gives_the_same_bits(cnn, tmp_path):
    _, quantized, x = cnn
    torch.save((quantized, pickle.dumps(quantized), x, quantized(x)), tmp_path / "all.pt")
    script = (
        "import pickle, sys, torch\n"
        "saved, pickled, x, y = torch.load(sys.argv[1], weights_only=False)\n"
        "assert torch.equal(saved(x), y) and torch.equal(pickle.loads(pickled)(x), y)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "all.pt"], check=True)


def test_a_dropped_model_is_freed_without_the_collector(cnn):
    twin = pickle.loads(pickle.dumps(cnn[1]))
    engine = weakref.ref(twin._compiled)
    gc.disable()
    try:
        del twin
        assert engine() is None
    finally:
        gc.enable()


def test_a_quantized_model_is_not_quantized_again(cnn):
    with pytest.raises(GraphqError, match="give the float model"):
        graphq.quantize(*cnn[1:])
