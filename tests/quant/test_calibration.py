import copy
import gc
import logging
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphq
from graphq import GraphqError, QConfig
from graphq.ir import FLOAT, Graph, TensorType, ops, symbol
from graphq.ir.batches import is_separable
from graphq.quant.calibration import calibrator
from tests.quant.helpers import batches, fixed_scales, in_one_step, in_two_steps, sqnr

MINMAX = QConfig.portable(activation_observer="minmax")


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).eval()


@pytest.fixture
def data():
    return batches(4, 3, 9, 9)


def steps(quantized):
    return np.concatenate([step.ravel() for step, _ in fixed_scales(quantized)])


def test_prepare_and_convert_give_the_same_bits_as_quantize(model, data):
    one, two = in_one_step(model, data), in_two_steps(model, data)
    assert torch.equal(one(data[0]), two(data[0]))


def test_a_prepared_model_answers_as_the_float_one(model, data):
    assert sqnr(model, graphq.prepare(model, data[0]), data[1]) > 100


def test_converting_with_no_data_seen_is_an_error(model, data):
    with pytest.raises(GraphqError, match="seen no data"):
        graphq.convert(graphq.prepare(model, data[0]))


def test_converting_what_was_not_prepared_is_an_error(model):
    with pytest.raises(GraphqError, match="result of prepare"):
        graphq.convert(model)


def test_loaders_generators_and_one_tensor_give_the_same_ranges(model, data):
    every = torch.cat(data)
    sources = [
        DataLoader(TensorDataset(every, torch.arange(len(every))), batch_size=5),
        (batch for batch in every.split([4, 4, 0, 3, 21])),
        every,
    ]
    expected = steps(in_one_step(model, data, qconfig=MINMAX))
    for source in sources:
        quantized = graphq.quantize(model, every[:1], calibration=source, qconfig=MINMAX)
        assert steps(quantized) == pytest.approx(expected, rel=1e-5)


def test_the_example_is_no_part_of_the_ranges(model, data):
    quantized = graphq.quantize(model, data[0] * 1000, calibration=data)
    assert sqnr(model, quantized, data[0]) > 30


def test_work_split_over_pickled_copies_merges_to_the_same_ranges(model, data):
    qconfig = QConfig.portable(activation_observer="percentile")
    first = graphq.prepare(model, data[0], qconfig=qconfig)
    second = copy.deepcopy(first)
    for position, batch in enumerate(data):
        (first if position < 3 else second)(batch)
    alone = steps(graphq.convert(first))
    merged = graphq.convert(first, pickle.loads(pickle.dumps(second)))
    assert steps(merged).tolist() == steps(in_one_step(model, data, qconfig=qconfig)).tolist()
    assert steps(graphq.convert(first)).tolist() == alone.tolist() != steps(merged).tolist()


def test_models_with_other_weights_do_not_merge(model, data):
    first = graphq.prepare(model, data[0])
    model[0].weight.data *= 2
    with pytest.raises(GraphqError, match="prepared models differ"):
        graphq.convert(first, graphq.prepare(model, data[0]))


def test_memory_does_not_grow_with_the_number_of_batches(model):
    def used_after(count):
        for _ in range(count):
            prepared(torch.randn(2, 3, 32, 32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    prepared = graphq.prepare(model, torch.randn(2, 3, 32, 32))
    tracemalloc.start()
    try:
        # The first are enough to fill the examples that are held out. A leak shows in every
        # stretch, unlike what the process allocates once.
        used = [used_after(count) for count in (250, 100, 100)]
        assert np.diff(used).min() < torch.empty(2, 3, 32, 32).nbytes
    finally:
        tracemalloc.stop()


def test_a_large_batch_is_taken_in_pieces_with_the_same_answers(model, data, monkeypatch):
    monkeypatch.setattr(calibrator, "_VALUES_AT_ONCE", 2000)
    prepared = graphq.prepare(model, data[0])
    assert sqnr(model, prepared, torch.cat(data)) > 100
    assert len(prepared._runner.kept[0][0]) == 3


@pytest.mark.parametrize(
    ("body", "separable"),
    [
        (lambda x: ops.softmax(x, axis=1), True),
        (lambda x: ops.softmax(x, axis=0), False),
        (lambda x: x - ops.mean(x, axes=(0,)), False),
        (lambda x: x / x.shape[0], False),
        (lambda x: ops.attention(x, x, x, scale=1), False),
        (lambda x: ops.matmul(x, ops.transpose(x, axes=(1, 0))), False),
    ],
)
def test_a_batch_is_cut_only_where_its_examples_never_meet(body, separable):
    x = ops.input_(name="x", type=TensorType(FLOAT, (symbol("batch"), 4)))
    assert is_separable(Graph((x,), (body(x),))) == separable


@pytest.mark.parametrize("empty", [[], iter(()), [torch.zeros(0, 3, 9, 9)]])
def test_empty_data_is_an_error(model, data, empty):
    with pytest.raises(GraphqError, match="calibration data is empty"):
        graphq.quantize(model, data[0], calibration=empty)


@pytest.mark.parametrize(
    ("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")]
)
def test_a_value_that_is_not_finite_names_its_batch(model, data, value, word):
    data[2][1, 0, 4, 4] = value
    with pytest.raises(GraphqError, match=f"batch 2.*{word}"):
        in_one_step(model, data)


def test_a_batch_of_the_wrong_shape_is_named(model, data):
    with pytest.raises(GraphqError, match=r"batch 8.*rank"):
        in_one_step(model, [*data, data[0][0]])


def test_a_path_is_not_taken_for_batches(model, data):
    with pytest.raises(GraphqError, match="calibration cannot be a str"):
        graphq.quantize(model, data[0], calibration="photos/")


def test_padding_does_not_shape_the_scales_of_real_tokens():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x, real):
            y = self.before(x)[:, None]
            y = nn.functional.scaled_dot_product_attention(y, y, y, real[:, None, None])
            return self.after(y[:, 0])

    model, real = Encoder(), (torch.arange(12) < 3).expand(4, 12)
    data = batches(4, 12, 16, count=3)  # too few to hold any out, which goes by their bytes
    padded = [(x.where(real[..., None], 40 * x[0, 0]), real) for x in data]
    short = [(x[:, :3], real[:, :3]) for x in data]
    one, other = in_one_step(model, padded), in_one_step(model, short)
    assert sqnr(one, other, *short[0]) > 60


def test_thin_data_is_mentioned_in_one_line(model, data, caplog):
    with caplog.at_level(logging.WARNING, "graphq"):
        in_one_step(model, data)
        assert not caplog.messages
        quantized = graphq.quantize(model, data[0][:1])
    (line,) = caplog.messages
    assert "calibration=" in line
    assert "\n" not in line
    assert "calibration=" in str(graphq.report(quantized))
