"""float64 keeps its digits up to the first product with weights, and where it joins again."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import graphq
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from graphq.ir import DOUBLE, FLOAT, Graph, TensorType, ops, reference
from tests.support.paddle_models import Net

EPOCH = 1_700_000_000.0


def with_linear(function, dtype):
    return Net(function, fc=nn.Linear(8, 8).to(dtype=dtype))


def stamps():
    return EPOCH + np.random.default_rng(0).random((64, 9)).cumsum(1)


def assert_keeps_digits(found, wanted):
    found, wanted = np.asarray(found), np.asarray(wanted)
    assert found.dtype == wanted.dtype
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted - wanted.mean())


def gaps(t):
    return t[:, 1:] - t[:, :-1]


ON_STAMPS = {
    "float32 layer": (lambda m, t: m.fc(gaps(t).astype("float32")), "float32"),
    "gaps": (lambda m, t: m.fc(gaps(t)), "float64"),
    "shifted": (lambda m, t: m.fc(t[:, 1:] - (EPOCH + 2.5)), "float64"),
    "centred": (lambda m, t: m.fc((t - t.mean(1, keepdim=True))[:, 1:]), "float64"),
    "phase": (lambda m, t: m.fc((t[:, 1:] * 0.7).sin()), "float64"),
    "clipped": (lambda m, t: m.fc(gaps(t.clip(min=EPOCH + 2.5))), "float64"),
    "sorted": (lambda m, t: m.fc(gaps((-t).sort(1))), "float64"),
    "forecast": (lambda m, t: m.fc(gaps(t)) + t[:, -1:], "float64"),
}


@pytest.mark.parametrize("case", ON_STAMPS)
def test_timestamps_keep_their_digits_when_fused_quantized_and_loaded(case, tmp_path):
    model, t = with_linear(*ON_STAMPS[case]), paddle.to_tensor(stamps())
    quantized = graphq.quantize(model, t, calibration=[t])
    assert graphq.report(quantized).int8_fraction == 1
    graphq.save(quantized, path := tmp_path / "m.graphq")
    for other in (graphq.fuse(model, t), quantized, graphq.load(path)):
        assert_keeps_digits(other(t[:20]), model(t[:20]))


def test_a_saved_program_takes_float64(tmp_path):
    class Forecast(Net):
        def forward(self, t):
            return self.fc(gaps(t)) + t[:, -1:]

    model, t = Forecast(None, fc=nn.Linear(8, 8).to(dtype="float64")), stamps()
    spec = [paddle.static.InputSpec([None, 9], "float64", "t")]
    paddle.jit.save(model, str(tmp_path / "m"), spec)
    quantized = graphq.quantize(tmp_path / "m.json", t, calibration=[t])
    assert_keeps_digits(quantized(t), model(paddle.to_tensor(t)))


def convolutional():
    return nn.Sequential(
        *(nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2), nn.GroupNorm(2, 8)),
        *(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 4), nn.Softmax()),
    )


def test_a_plain_float64_network_is_float32_inside():
    model, x = convolutional().to(dtype="float64"), paddle.randn([8, 3, 8, 8], "float64")
    model.eval()
    fused = graphq.fuse(model, x)
    assert [node.op.name for node in fused._compiled.graph.nodes if node.dtype == DOUBLE] == [
        "input",
        "cast",
    ]
    assert_keeps_digits(fused(x), model(x))


@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.BatchNorm2D(3), lambda: nn.LayerNorm(8)])
def test_float64_from_numpy_suits_a_float32_layer(first):
    model, x = (
        nn.Sequential(first(), convolutional()),
        np.random.default_rng(0).random((4, 3, 8, 8)),
    )
    quantized = graphq.quantize(model, x)
    np.testing.assert_array_equal(quantized(x), quantized(x.astype(np.float32)), strict=True)
    assert quantized(x).dtype == paddle.float32


def test_a_mask_of_the_lowest_float64_stays_finite():
    def forward(m, t):
        return F.softmax(m.fc(t) + (t < 0).astype("float64") * np.finfo(np.float64).min)

    model, x = with_linear(forward, "float64"), paddle.randn([16, 8], "float64")
    x[0] = -1
    assert_keeps_digits(graphq.quantize(model, x, calibration=[x])(x), model(x))


def test_the_lowest_float64_stays_finite_in_an_input():
    model = with_linear(lambda m, x, mask: F.softmax(m.fc(x) + mask), "float64")
    mask = np.triu(np.full((8, 8), np.finfo(np.float64).min))
    inputs = paddle.randn([8, 8], "float64"), paddle.to_tensor(mask)
    assert_keeps_digits(graphq.quantize(model, inputs)(*inputs), model(*inputs))


def test_an_example_that_the_layer_only_rounds_stands_for_float32():
    model = with_linear(lambda m, x: m.fc(x.astype("float32")), "float32")
    x = paddle.randn([8, 8], "float64")
    quantized = graphq.quantize(model, x)
    assert quantized._compiled.graph.inputs[0].dtype == FLOAT
    assert_keeps_digits(quantized(x), model(x))


@pytest.mark.mends
def test_a_layer_that_needs_float64_stays_in_paddle_and_in_a_file(tmp_path):
    first = nn.Linear(9, 8, bias_attr=False).to(dtype="float64")
    model = with_linear(lambda m, t: m.fc(m.first(t)), "float64")
    model.first, t = first, paddle.to_tensor(stamps())
    first.weight.set_value(np.diff(np.eye(9)))
    quantized = graphq.quantize(model, t, calibration=[t])
    assert 0.3 < graphq.report(quantized).int8_fraction < 1
    graphq.save(quantized, path := tmp_path / "m.graphq")
    for other in (graphq.fuse(model, t), quantized, graphq.load(path)):
        assert_keeps_digits(other(t[:20]), model(t[:20]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_type_suits_the_model_before_and_after_saving(dtype, tmp_path):
    model = with_linear(lambda m, x: m.fc(x.astype("float32")), "float32")
    x = paddle.randn([8, 8]).astype(dtype)
    graphq.save(quantized := graphq.quantize(model, x), path := tmp_path / "m.graphq")
    for other in (quantized, graphq.load(path)):
        assert_keeps_digits(other(x), model(x))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: ops.attention(x, x, x, scale=0.5, causal=True),
        lambda x: ops.avg_pool(x, window=(3, 3), stride=(2, 2), padding=((1, 1), (1, 1))),
    ],
    ids=["causal attention", "a pool that counts its padding"],
)
def test_an_op_that_paddle_lacks_in_float64_is_spelled_out(layer):
    values = np.random.default_rng(0).random((1, 2, 5, 5))
    x = ops.input_(name="x", type=TensorType(DOUBLE, values.shape))
    graph = Graph((x,), (layer(x),))
    (found,) = Interpreter(graph, [paddle.to_tensor(values)]).run({})
    np.testing.assert_allclose(found.numpy(), reference.run(graph, [values])[0], 1e-12, strict=True)
