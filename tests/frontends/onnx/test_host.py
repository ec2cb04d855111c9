"""Host ops: running them, keeping them in files, and writing them back."""

import pickle

import numpy as np
import onnx
import pytest

import graphq
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.converters import CONVERTERS
from graphq.frontends.onnx.host import OnnxCall, load_host
from graphq.ir import FLOAT, Graph, TensorType, ops
from graphq.model import Compiled
from graphq.plain import Plain
from tests.support.onnx_models import (
    agreeing,
    assert_same,
    decibels,
    floats,
    in_runtime,
    model_of,
    network,
    one_op,
)

X, OTHER = floats(4, 3, 8, 8), floats(1, 3, 9, 6)


def test_a_host_op_is_saved_pickled_and_exported(tmp_path):
    model = network("r = LRN <size = 3> (n)")
    quantized = graphq.quantize(model, X, qconfig=graphq.QConfig.portable())
    assert graphq.report(quantized).host_ops == ("LRN",)
    graphq.save(quantized, tmp_path / "m.graphq")
    for _ in range(2):  # the second time, from the cache
        assert_same(graphq.load(tmp_path / "m.graphq")(OTHER), [quantized(OTHER)], 0)
    (call,) = (x.attrs["call"] for x in quantized._compiled.graph.nodes if x.op is ops.host)
    assert pickle.loads(pickle.dumps(call)).attrs == {"size": 3}
    graphq.export(quantized, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert decibels(in_runtime(model, X)[0], in_runtime(tmp_path / "m.onnx", X)[0]) > 25


@pytest.mark.parametrize(
    "model",
    [
        one_op("Hardmax", "float[n, 3, h, w] x", "x", opset=11),  # opset 13 changed its meaning
        one_op("Tan", "float[n, 3, h, w] x", "x", opset=22),
        one_op("Unique", "float[n, 3, h, w] x", "x", outputs=2),
        one_op("com.microsoft.UnfoldTensor", "float[n, 3, h, w] x", "x", size=2),
        model_of("float[n, 3, h, w] x", "t = Cast <to = 8> (x)  y = Cast <to = 1> (t)"),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_a_host_op_goes_back_with_its_meaning(model, tmp_path):
    fused = graphq.fuse(model, X)
    assert len(graphq.report(fused).host_ops) == 1
    graphq.export(fused, tmp_path / "m.onnx")
    for found in (fused(OTHER), in_runtime(tmp_path / "m.onnx", OTHER)):
        assert_same(found, in_runtime(model, OTHER))


def test_a_size_that_data_decides_is_written_back(tmp_path):
    nodes = """
        found = NonZero(x)  count = Shape <start = 1> (found)  ones = ConstantOfShape(count)
        real = Cast <to = 1> (found)  y = Sub(ones, real)
    """
    model = model_of("float[n] x", nodes)
    graphq.export(graphq.fuse(model, None), tmp_path / "m.onnx")
    x = np.float32([0, 2, 0, 5])
    assert_same(in_runtime(tmp_path / "m.onnx", x), in_runtime(model, x))


def test_sizes_that_onnxruntime_cannot_infer_are_found_by_trial():
    nodes = "s = STFT(x, step, window)  y = Add(s, z)"
    inputs = "float[1, t, 1] x, float[n, 1, 1, 1] z"
    model = model_of(inputs, nodes, step=4, window=np.ones(8, np.float32))
    examples = [(floats(1, t, 1), floats(n, 1, 1, 1)) for t, n in [(40, 3), (24, 2)]]
    shape = agreeing(model, *examples, hosts=["STFT"]).outputs[0].shape
    assert (str(shape[0]), *shape[2:]) == ("n", 5, 2)


def test_an_op_on_constants_is_worked_out_once():
    model = model_of("float[n, 2] x", "t = Asin(k)  y = Add(x, t)", k=[0.5, 0.25])
    assert graphq.report(graphq.fuse(model, None)).host_ops == ()


def test_random_ops_stay_random_and_apart_and_pass_the_check():
    nodes = """
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomUniform <shape = [64]> ()
        noisy = Add(x, c)  y = MatMul(noisy, w)
    """
    model, x = model_of("float[n, 64] x", nodes, "y, a, b", w=floats(64, 32)), floats(8, 64)
    quantized = graphq.quantize(model, x)
    report = graphq.report(quantized)
    assert (len(report.host_ops), report.messages) == (3, ())
    assert report.sqnr_db > 25
    (y, a, b), again = quantized(x), quantized(x)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.3
    assert not any(map(np.array_equal, (y, a, b), again))


@pytest.mark.mends
def test_the_check_leaves_a_wrong_converter_to_onnxruntime(monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Relu", CONVERTERS["Abs"])
    fused = graphq.fuse(network(), X)
    assert graphq.report(fused).host_ops == ("Relu",)
    assert_same(fused(OTHER), in_runtime(network(), OTHER))


def test_an_input_that_a_host_op_refuses_is_an_error():
    fused = graphq.fuse(one_op("Det", "float[h, w] x", "x"), floats(3, 3))
    with pytest.raises(graphq.GraphqError, match="could not run its op 'Det'"):
        fused(floats(3, 4))


def _reaching_out():
    stored = one_op("Add", "float[2] x", "x", [1.0, 2.0])
    onnx.external_data_helper.set_external_data(stored.graph.initializer[0], "secret")
    way = "() => (k) { k = Identity(c1) }"
    inner = model_of("bool x", f"y = If(x) <then_branch = a {way}, else_branch = b {way}>")
    protos.graphs_in(inner.graph)[1].initializer.append(stored.graph.initializer[0])
    function = '<domain: "own", opset_import: ["" : 17]> F (a) => (b) { b = Abs(a) }'
    return {
        "external data": stored,
        "external data in a body": inner,
        "a context": one_op(
            "com.microsoft.EPContext", "float[2] x", "x", ep_cache_context="lib.so"
        ),
        "a custom op": one_op("mine.Op", "float[2] x", "x"),
        "a function": model_of("float[2] x", "y = own.F(x)", functions=function),
    }


@pytest.mark.parametrize("what", _reaching_out())
def test_a_saved_host_op_can_only_compute(what, tmp_path):
    tensor = TensorType(FLOAT, (2,))
    x = ops.input_(name="x", type=tensor)
    results = ops.host_results(OnnxCall(_reaching_out()[what]), [x], [tensor])
    path = tmp_path / "m.graphq"
    with pytest.raises(graphq.GraphqError, match=r"something else|no custom ops"):  # noqa: PT012
        graphq.save(Plain.of(Compiled(Graph((x,), tuple(results)))), path)
        graphq.load(path)


@pytest.mark.parametrize("data", [b"", b"\xff" * 9, onnx.ModelProto(graph={}).SerializeToString()])
def test_a_damaged_host_op_is_refused(data):
    with pytest.raises(graphq.GraphqError, match="damaged"):
        load_host(data)
