"""A result has the methods and the attributes of the user's model, in torch and in Paddle."""

import copy
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
import torch

import graphq
from graphq import GraphqError


class Options:
    def __init__(self):
        self.shift, self.top = 0.0, 3


def shift_of(model):
    return sum(getattr(model, f"shift_{i}") for i in range(2)) + model.options.shift


class Scorer:
    """The same code serves both frameworks."""

    gain = 1.0

    def build(self, nn, mean):
        self.body = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.head = nn.Linear(16, 4)
        self.head.stride = 32
        self.register_buffer("mean", mean)
        self.labels, self.temperature, self.last = list("abcd"), 1.0, None
        self.shift_0, self.shift_1, self.options = 0.0, 0.0, Options()
        self.finish, self.ramp = nn.functional.leaky_relu, np.zeros(4, np.float32)

    def forward(self, x):
        self.last = self.features(x)
        scores = self.finish(self.head(self.last)) + float(self.ramp.sum())
        return scores * self.gain / self.temperature + shift_of(self)

    def scores(self, rows):
        assert "float32" in str(next(iter(self.parameters())).dtype)
        return self(self.tensor(np.float32(rows)) - self.mean).numpy()

    def predict(self, rows):
        return [self.labels[i] for i in self.scores(rows).argmax(1)]

    def features(self, x):
        return self.body(x)

    def tied(self, x):
        return x @ self.head.weight

    def hidden(self, x):
        self.last = None
        self(x)
        return self.last + 0

    def renamed(self, labels):
        self.labels = labels
        return self

    def without_head(self):
        self.head = self.body[1]

    def sampled(self, x):
        self.train()
        try:
            return self(x)
        finally:
            self.eval()


class TorchScorer(Scorer, torch.nn.Module):
    tensor = staticmethod(torch.from_numpy)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.build(torch.nn, torch.ones(8))


class PaddleScorer(Scorer, paddle.nn.Layer):
    tensor = staticmethod(paddle.to_tensor)

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.build(paddle.nn, paddle.ones([8]))


ROWS = np.random.default_rng(0).normal(1, 1, (64, 8)).astype(np.float32)


@pytest.fixture(scope="module", params=[TorchScorer, PaddleScorer])
def made(request):
    model = request.param()
    x = model.tensor(ROWS - 1)
    return model, graphq.quantize(model, x, calibration=[x]), x


@pytest.fixture
def scorer(made):
    model, quantized, x = made
    return model, copy.deepcopy(quantized), x


def test_methods_run_on_the_graph_and_attributes_are_kept(scorer):
    model, quantized, x = scorer
    assert isinstance(quantized, type(model))
    np.testing.assert_array_equal(quantized.scores(ROWS), quantized(x).numpy())
    assert set(quantized.predict(ROWS)) <= set("abcd")
    assert (quantized.head.stride, len(quantized.body)) == (32, 2)
    assert quantized.head.weight.shape == model.head.weight.shape
    assert not hasattr(quantized, "missing")


def test_a_setting_belongs_to_one_result_and_follows_its_copies(scorer, made):
    model, quantized, _ = scorer
    assert quantized.renamed(list("wxyz")) is quantized
    for twin in (copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))):
        assert twin.predict(ROWS) == quantized.predict(ROWS)
    assert set(quantized.predict(ROWS)) <= set("wxyz")
    assert model.labels == made[1].labels == list("abcd")


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("features", r"float weights of 'body.0'.*prepare\(model\)"),
        ("tied", "float weights"),
        ("hidden", "stores 'last'"),
        ("sampled", "train mode"),
    ],
)
def test_a_method_that_reaches_past_the_graph_is_refused(scorer, method, message):
    _, quantized, x = scorer
    with pytest.raises(GraphqError, match=message):
        getattr(quantized, method)(x)
    assert quantized(x).shape[1] == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda q: setattr(q, "temperature", 2.0),
        lambda q: setattr(q, "gain", 2.0),
        lambda q: setattr(q, "shift_1", 2.0),
        lambda q: setattr(q.options, "shift", 2.0),
        lambda q: setattr(q, "finish", abs),
        lambda q: setattr(q, "features", abs),
        lambda q: q.ramp.fill(2),
        lambda q: q.without_head(),
        lambda q: q.head.register_forward_pre_hook(print),
    ],
)
def test_a_change_that_the_graph_cannot_follow_is_refused(scorer, change):
    _, quantized, x = scorer
    quantized.temperature = quantized.options.top = 1
    quantized(x)
    change(quantized)
    for each in (quantized, copy.deepcopy(quantized)):
        with pytest.raises(GraphqError, match="has been changed"):
            each(x)


def test_a_file_knows_each_setting_that_a_call_reads(scorer, tmp_path):
    model, quantized, x = scorer
    graphq.save(quantized, path := tmp_path / "m.graphq")
    loaded, other = graphq.load(path, into=type(model)()), type(model)()
    loaded.shift_0 = other.shift_0 = 2.0
    with pytest.raises(GraphqError, match="'shift_0' has been changed"):
        loaded(x)
    with pytest.raises(GraphqError, match="shift_0=0"):
        graphq.load(path, into=other)


def test_a_state_dict_brings_the_tensors_that_methods_use(scorer):
    model, quantized, x = scorer
    other = type(model)()
    other.mean = other.mean * 3
    other = graphq.quantize(other, x)
    other.labels = list("wxyz")
    load = other.load_state_dict if isinstance(model, TorchScorer) else other.set_state_dict
    load(quantized.state_dict())
    np.testing.assert_array_equal(other.scores(ROWS), quantized.scores(ROWS))
    assert other.labels == list("wxyz")


def test_the_float_weights_are_freed():
    model, x = TorchScorer(), torch.from_numpy(ROWS)
    model.optimizer = torch.optim.SGD(model.parameters())
    weight, quantized = weakref.ref(model.head.weight), graphq.quantize(model, x)
    del model
    assert len(quantized.predict(ROWS)) == len(ROWS)
    gc.collect()
    assert weight() is None


def test_the_users_class_hears_of_no_subclass():
    heard = []

    class Registered(torch.nn.Sequential):
        def __init_subclass__(cls):
            heard.append(cls)

        def __call__(self, x):
            return super().__call__(x) + 1

        def predict(self, x):
            return self(x)

    quantized = graphq.quantize(Registered(torch.nn.Linear(8, 4)), x := torch.randn(2, 8))
    assert torch.equal(quantized.predict(x), quantized(x))
    assert not heard


def test_a_hook_or_a_call_of_the_models_own_is_applied_once():
    class Doubling(TorchScorer):
        def __call__(self, x):
            return super().__call__(2 * x)

    hooked, x = TorchScorer(), torch.from_numpy(ROWS - 1)
    hooked.register_forward_hook(lambda module, args, y: y + 5)
    for model in (Doubling(), hooked):
        quantized = graphq.quantize(model, x, calibration=[x])
        np.testing.assert_array_equal(quantized.scores(ROWS), quantized(x))
        # Neither a local class nor a lambda pickles, so this one has no methods.
        twin = pickle.loads(pickle.dumps(quantized))
        assert torch.equal(twin(x), quantized(x))
        assert twin.labels == model.labels


@pytest.mark.parametrize("last", [[torch.nn.Tanh()], [torch.nn.ReLU(), torch.nn.Softmax(1)], []])
def test_a_model_with_other_layers_is_not_loaded_into(last, tmp_path):
    model = torch.nn.Sequential(first := torch.nn.Linear(8, 4), torch.nn.ReLU())
    graphq.save(graphq.quantize(model, torch.from_numpy(ROWS)), path := tmp_path / "m.graphq")
    with pytest.raises(GraphqError, match=r"class=ReLU|length=2"):
        graphq.load(path, into=torch.nn.Sequential(first, *last))
