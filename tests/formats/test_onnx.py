import collections
import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest

import graphq
from graphq.formats import Engine
from graphq.frameworks.plain import Plain, TracedProgram
from graphq.frameworks.signature import Signature, Slot
from graphq.ir import Graph, Guard, ops, reference
from tests.formats.samples import (
    CASES,
    NOTES,
    H,
    N,
    W,
    floats,
    given,
    inputs_for,
    model_of,
    rounded,
    transformer,
    weight,
)

FINE_SCALES = ("transformer", "per-channel scales")


def session(path, optimized=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Without VNNI, and without this, onnxruntime's own sums saturate in 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options)


def exported(graph, folder):
    graphq.export(TracedProgram(graph).emit(graph), folder / "m.onnx", weight_bits=8)
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return session(folder / "m.onnx")


def run(runtime, arrays):
    return runtime.run(None, {x.name: a for x, a in zip(runtime.get_inputs(), arrays, strict=True)})


def decibels(exact, other):
    return 10 * np.log10(np.sum(exact**2) / max(np.sum((exact - other) ** 2), 1e-30))


@pytest.mark.parametrize("name", [name for name in CASES if name not in (*FINE_SCALES, "cnn")])
def test_every_op_means_the_same_in_onnxruntime_at_any_size(name, tmp_path):
    graph = CASES[name]
    runtime = exported(graph, tmp_path)
    for sizes in ({}, {"n": 1, "h": 12, "w": 8}):
        arrays = inputs_for(graph, **sizes)
        (got,), (wanted,) = run(runtime, arrays), reference.run(graph, arrays)
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_every_convolution_reaches_an_int8_kernel(tmp_path):
    model, (x,) = model_of(CASES["cnn"], NOTES), inputs_for(CASES["cnn"], n=8)
    graphq.export(model, tmp_path / "m.onnx", weight_bits=8)
    (got,) = run(session(tmp_path / "m.onnx", tmp_path / "optimized.onnx"), [x])
    kinds = collections.Counter(
        n.op_type for n in onnx.load(tmp_path / "optimized.onnx").graph.node
    )
    assert (kinds["QLinearConv"], kinds["QGemm"]) == (3, 1)
    assert decibels(model(x), got) > 35


def test_a_transformer_reaches_int8_kernels_and_a_wholly_masked_row_gives_no_nan(tmp_path):
    graph = transformer(per_row=False)
    ids, mask = inputs_for(graph, n=3, t=7)
    mask[0], mask[1, 4:] = 0, 0
    graphq.export(model_of(graph), tmp_path / "m.onnx", weight_bits=8)
    got = run(session(tmp_path / "m.onnx", tmp_path / "optimized.onnx"), [ids, mask])
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert kinds.count("MatMulIntegerToFloat") == 2
    for wanted, actual in zip(reference.run(graph, [ids, mask]), got, strict=True):
        assert decibels(wanted, actual) > 40


@pytest.mark.parametrize("bits", [7, None])
def test_the_largest_products_do_not_saturate_onnxruntimes_usual_kernels(bits, tmp_path):
    x, top = given("x", N, 64), np.full((16, 64), 127, np.int8)
    y = ops.linear(rounded(x, 1, 0), ops.dequantize(top, np.float32(1), np.int8(0)), np.zeros(16))
    graphq.export(model_of(Graph((x,), (y,))), tmp_path / "m.onnx", weight_bits=bits)
    runtime = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_array_equal(run(runtime, [np.full((8, 64), 255, "f")])[0], 255 * 127 * 64)


def test_a_size_is_counted_without_the_inputs_shape_even_in_an_empty_batch(tmp_path):
    x = given("x", N, 4, H)
    runtime = exported(Graph((x,), (ops.arange(count=N + 2 * H),)), tmp_path)
    assert len(run(runtime, [floats(0, 4, 5)])[0]) == 10
    nodes = onnx.load(tmp_path / "m.onnx").graph.node
    assert ["x"] not in [node.input for node in nodes if node.op_type == "Shape"]


def test_a_bias_too_large_for_int32_stays_right(tmp_path):
    x = given("x", N, 4)
    values, scale, zero = (dead := weight(3, 4)).inputs
    y = ops.linear(rounded(x), dead.with_inputs(values, scale.value * 1e-12, zero), floats(3))
    (got,) = run(exported(Graph((x,), (y,)), tmp_path), [floats(2, 4)])
    np.testing.assert_allclose(got, [floats(3)] * 2, atol=1e-6)


def test_a_padding_that_depends_on_the_size_keeps_an_int8_convolution(tmp_path):
    x = given("x", N, 4, H, W)
    window = {"stride": (2, 2), "dilation": (1, 1), "padding": ((H % 2, 1), (W % 2, 1))}
    graph = Graph((x,), (rounded(ops.conv(rounded(x), weight(4, 4, 3, 3), floats(4), **window)),))
    arrays = inputs_for(graph, h=7, w=10)
    (got,) = run(exported(graph, tmp_path), arrays)
    np.testing.assert_allclose(got, reference.run(graph, arrays)[0], atol=0.041)
    session(tmp_path / "m.onnx", tmp_path / "optimized.onnx")
    assert "QLinearConv" in [n.op_type for n in onnx.load(tmp_path / "optimized.onnx").graph.node]


def test_the_other_branch_of_a_forward_is_an_error_in_onnx_too(tmp_path):
    x = given("x", N, H)
    runtime = exported(Graph((x,), (x + 1,), (Guard(H % 2, "==", 0, "it is even"),)), tmp_path)
    np.testing.assert_array_equal(run(runtime, [floats(2, 4)])[0], floats(2, 4) + 1)
    with pytest.raises(Exception, match="the model needs"):
        run(runtime, [floats(2, 5)])


def test_inputs_and_outputs_keep_their_names_and_free_sizes(tmp_path):
    x = given("x", N, 4)
    result = {"logits": Slot(0), "x": Slot(1), "hidden": [Slot(2)]}
    model = Plain(Engine(Graph((x,), (x * 2, x, x * 3))), Signature(("x",), {"x": Slot(0)}, result))
    graphq.export(model, tmp_path / "m.onnx")
    runtime = session(tmp_path / "m.onnx")
    assert [(v.name, v.shape) for v in runtime.get_inputs()] == [("x", ["n", 4])]
    assert [v.name for v in runtime.get_outputs()] == ["logits", "x_", "hidden.0"]


@pytest.mark.parametrize("name", FINE_SCALES)
def test_scales_that_runtimes_cannot_fuse_point_to_the_portable_config(name, tmp_path):
    with pytest.raises(graphq.GraphqError, match=r"QConfig\.portable\(\)"):
        graphq.export(model_of(CASES[name]), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_host_op_is_named(tmp_path):
    call = dataclasses.make_dataclass("Call", ["name"])("aten.sort")
    x = given("x", N)
    graph = Graph((x,), tuple(ops.host_results(call, [x], [x.type])))
    with pytest.raises(graphq.GraphqError, match=r"aten\.sort"):
        exported(graph, tmp_path)
