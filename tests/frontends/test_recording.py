"""``prepare`` with no example, calls in other forms, and files that go back into their class."""

import copy
import pickle
from typing import NamedTuple

import numpy as np
import paddle
import pytest
import torch

import graphq
from graphq import GraphqError
from tests.quant.helpers import int8_layers

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 6, 8)).astype(np.float32)
MASK = (np.arange(6) < RANDOM.integers(2, 7, (16, 1))).astype(np.int64)


class Pooled(NamedTuple):
    vector: object


class Encoder:
    """The same code serves both frameworks."""

    def build(self, nn, width, gain):
        self.body = nn.Sequential(nn.Linear(8, width), nn.ReLU())
        self.head, self.gain = nn.Linear(width, 4), gain

    def forward(self, x, mask=None, name=None):
        hidden = self.body(x)
        if mask is not None:
            hidden = hidden * self.floats(mask).unsqueeze(-1)
        return Pooled(self.head(hidden.sum(1)) * self.gain)

    def encode(self, rows, name="none"):
        return self(self.tensor(rows), name=name).vector.detach().numpy()

    def features(self, rows):
        return (self.body(self.tensor(rows)) + self.head.weight.sum()).detach().numpy()


class TorchEncoder(Encoder, torch.nn.Module):
    tensor, floats = staticmethod(torch.from_numpy), staticmethod(torch.Tensor.float)

    def __init__(self, width=16, gain=2):
        super().__init__()
        self.build(torch.nn, width, gain)


class PaddleEncoder(Encoder, paddle.nn.Layer):
    tensor, floats = staticmethod(paddle.to_tensor), staticmethod(lambda x: x.astype("float32"))

    def __init__(self, width=16, gain=2):
        super().__init__()
        self.build(paddle.nn, width, gain)


def assert_near(found, expected):
    found, expected = (
        x if isinstance(x, np.ndarray) else x.detach().numpy() for x in (found, expected)
    )
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.fixture(scope="module", params=[TorchEncoder, PaddleEncoder])
def made(request, tmp_path_factory):
    torch.manual_seed(0), paddle.seed(0)
    prepared = graphq.prepare(model := request.param())
    for index, rows in enumerate(np.split(X, 2)):
        np.testing.assert_array_equal(prepared.encode(rows, f"{index}.png"), model.encode(rows))
        copy.deepcopy(prepared).features(rows)
    quantized = graphq.convert(pickle.loads(pickle.dumps(prepared)))
    graphq.save(quantized, path := tmp_path_factory.mktemp("made") / "m.graphq")
    return model, quantized, path


def test_what_the_users_code_called_is_quantized(made):
    model, quantized, _ = made
    assert sorted(int8_layers(quantized)) == ["body.0", "body.0", "head"]
    assert_near(quantized.encode(X[:3, :4], "another.png"), model.encode(X[:3, :4]))
    assert_near(quantized.features(X), model.features(X))


def test_a_mask_that_was_never_seen_may_be_given_also_to_the_file(made):
    model, quantized, path = made
    x, mask = model.tensor(X), model.tensor(MASK)
    for each in (quantized, graphq.load(path)):
        assert_near(each(x, mask).vector, model(x, mask).vector)
        assert_near(each(x).vector, model(x).vector)


def test_a_file_goes_back_into_a_model_with_other_weights(made):
    model, quantized, path = made
    loaded = graphq.load(path, into=(blank := type(model)()))
    assert isinstance(loaded, type(model))
    assert type(loaded(model.tensor(X))) is Pooled
    np.testing.assert_array_equal(loaded.encode(X), quantized.encode(X))
    np.testing.assert_array_equal(loaded.features(X), quantized.features(X))
    assert not np.allclose(blank.encode(X), loaded.encode(X), atol=0.1)


def test_a_model_that_does_not_fit_is_refused(made):
    model, quantized, path = made
    others = {
        r"'body.0.weight' of shape": type(model)(width=12),
        "gain=2": type(model)(gain=3),
        "the class": model.body,
        "the float model": quantized,
        "not a str": "model",
    }
    for message, other in others.items():
        with pytest.raises(GraphqError, match=message):
            graphq.load(path, into=other)


class Thresholded(TorchEncoder):
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden) if hidden.max() < 50 else hidden @ self.head.weight.T


def test_a_model_in_parts_is_saved_and_needs_no_weights_to_load(tmp_path):
    model, x, path = Thresholded(), torch.from_numpy(X), tmp_path / "m.graphq"
    model.register_buffer("seen", torch.ones(3), persistent=False)
    model.body.append(torch.nn.Linear(16, 16))
    quantized = graphq.quantize(model, x, calibration=[x], skip=["head"])
    graphq.save(quantized, path)
    with pytest.raises(GraphqError, match=r"in parts.*into=model"):
        graphq.load(path)
    loaded = graphq.load(path, into=copy.deepcopy(model).to("meta"))
    assert type(loaded) is Thresholded
    assert torch.equal(loaded(x), quantized(x))
    assert torch.equal(loaded.seen, model.seen)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 8)

    def forward(self, ids, mask=None, mode="sum"):
        mask = ids != 7 if mask is None else mask
        rows = self.table(ids) * mask[..., None]
        return rows.sum(1) if mode == "sum" else rows.mean(1)


def test_a_mask_or_a_string_that_matters_takes_a_graph_of_its_own():
    model, ids = Tagger(), torch.randint(8, 50, (8, 5))
    masked = graphq.quantize(model, (ids, ids > 0, "sum"))
    with pytest.raises(GraphqError, match="'mask' is missing"):
        masked(ids)
    with pytest.raises(GraphqError, match="mode was 'sum'"):
        masked(ids, ids > 0, "mean")
    prepared = graphq.prepare(model)
    with pytest.raises(GraphqError, match="seen no data"):
        graphq.convert(prepared)
    prepared(ids), prepared(ids, mode="mean")
    scores = []
    quantized = graphq.convert(
        prepared, evaluate=lambda m: scores.append(m(ids, mode="mean")) or 1, max_drop=0
    )
    assert len(scores) == 4
    ids[:, 3:] = 7
    for mode in ("sum", "mean"):
        assert_near(quantized(ids, mode=mode), model(ids, mode=mode))


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.other = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4)

    def forward(self, batch, **options):
        layer = self.other if "other" in batch else self.usual
        return {**batch, "y": layer(batch["x"]) * torch.tensor(options.get("gain", 1.0))}


def test_new_keywords_and_keys_are_passed_over_only_if_the_model_ignores_them():
    x = torch.from_numpy(X)
    quantized = graphq.quantize(Routed(), ({"x": x},))
    found = quantized({"ids": torch.arange(3), "x": x, "length": 3}, task="query")
    assert torch.equal(found["y"], quantized({"x": x})["y"])
    for batch, options in [({"other": 1}, {}), ({}, {"gain": 1.0}), ({}, {"flag": True})]:
        with pytest.raises(GraphqError, match=r"as in (the|its) example"):
            quantized({"x": x, **batch}, **options)


def test_a_keyword_that_the_example_had_cannot_be_left_out_if_it_matters():
    prepared, batch = graphq.prepare(Routed()), {"x": torch.from_numpy(X)}
    prepared(batch, gain=3.0)
    with pytest.raises(GraphqError, match="gain was 3"):
        graphq.convert(prepared)(batch)
