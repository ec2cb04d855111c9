"""An export keeps the digits of float64, or is refused."""

import numpy as np
import onnxruntime
import pytest
from paddle import inference

import graphq
from graphq import GraphqError
from graphq.frontends.doubles import narrowed
from graphq.frontends.programs import TracedProgram
from graphq.ir import DOUBLE, Graph, TensorType, ops, reference, symbol
from tests.support.paddle_models import predict

EPOCH = 1_700_000_000.25
STAMPS = EPOCH + np.random.default_rng(0).random((6, 8)).cumsum(1)


def forecast(features):
    t = ops.input_(name="t", type=TensorType(DOUBLE, (symbol("rows"), 8)))
    weight = np.random.default_rng(1).normal(size=(8, 8))
    return Graph((t,), (ops.linear(features(t), weight, np.zeros(8)) + t,))


def exported(graph, path):
    graph = narrowed(graph)
    graphq.export(TracedProgram(graph).emit(graph), path)
    if path.suffix == ".onnx":
        return onnxruntime.InferenceSession(path).run(None, {"t": STAMPS})[0]
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    return predict(inference.create_predictor(config), STAMPS)[0]


@pytest.mark.parametrize("suffix", ["onnx", "json", "pdmodel"])
def test_scalars_and_attributes_keep_their_digits(suffix, tmp_path):
    def features(t):
        shifted = ops.batch_norm(t, np.ones(8), np.full(8, -EPOCH))
        return ops.sin(t * 0.7) + (ops.clip(t, low=EPOCH + 1.5) - EPOCH) + ops.leaky_relu(shifted)

    graph = forecast(features)
    (wanted,) = reference.run(graph, [STAMPS])
    found = exported(graph, tmp_path / f"m.{suffix}")
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("suffix", "op"), [("onnx", ops.gelu), ("json", ops.sqrt), ("pdmodel", ops.tanh)]
)
def test_what_the_runtime_cannot_do_in_float64_is_refused(suffix, op, tmp_path):
    with pytest.raises(GraphqError, match="of float64"):
        exported(forecast(lambda t: op(t - EPOCH)), tmp_path / f"m.{suffix}")
