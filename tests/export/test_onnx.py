import collections
import dataclasses
import functools

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest

import graphq
from graphq.export.onnx.narrowing import with_narrow_weights
from graphq.frontends.programs import TracedProgram
from graphq.ir import Graph, Guard, ops, reference
from graphq.model import Compiled
from graphq.plain import Plain
from graphq.signature import Signature, Slot
from tests.store.samples import (
    CASES,
    NOTES,
    H,
    N,
    W,
    conv,
    floats,
    given,
    inputs_for,
    integer_ops,
    left_padded_attention,
    model_of,
    rounded,
    transformer,
    weight,
)

FINE_SCALES = ("transformer", "per-channel scales")


def session(path, optimized=None):
    options = onnxruntime.SessionOptions()
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options)


def written(graph, folder, **options):
    graphq.export(TracedProgram(graph).emit(graph), path := folder / "m.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    return path


def exported(graph, folder):
    return session(written(graph, folder))


def run(runtime, arrays):
    return runtime.run(None, {x.name: a for x, a in zip(runtime.get_inputs(), arrays, strict=True)})


def in_onnxruntime(path):
    return functools.partial(run, session(path))


def in_openvino(path):
    model = openvino.Core().compile_model(path, "CPU")
    return lambda arrays: list(model(arrays).values())


RUNTIMES = pytest.mark.parametrize("start", [in_onnxruntime, in_openvino])


def decibels(exact, other):
    return 10 * np.log10(np.sum(exact**2) / max(np.sum((exact - other) ** 2), 1e-30))


def assert_same(got, wanted, start):
    """Where the CPU has bfloat16, OpenVINO's default is to compute in it."""
    rough = start is in_openvino and wanted.dtype.kind == "f"
    slack = 0.02 * np.abs(wanted).max() if rough else 1e-4
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=slack, strict=True)


ROUNDED_AGAIN = ("cnn", "four_bits")  # an export has their weights in 7 bits


@RUNTIMES
@pytest.mark.parametrize("name", [x for x in CASES if x not in (*FINE_SCALES, *ROUNDED_AGAIN)])
def test_every_op_means_the_same_at_any_size(name, start, tmp_path):
    graph = CASES[name]
    runtime = start(written(graph, tmp_path))
    for sizes in ({}, {"n": 1, "h": 12, "w": 8}):
        arrays = inputs_for(graph, **sizes)
        assert_same(runtime(arrays)[0], reference.run(graph, arrays)[0], start)


@RUNTIMES
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64"])
def test_integers_pool_and_wrap_as_in_the_frameworks(dtype, start, tmp_path):
    graph, arrays = integer_ops(np.dtype(dtype))
    got = start(written(graph, tmp_path))(arrays)
    for actual, wanted in zip(got, reference.run(graph, arrays), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@RUNTIMES
def test_a_key_at_the_lowest_float_outweighs_one_at_minus_infinity(start, tmp_path):
    graph, arrays = left_padded_attention()
    assert_same(start(written(graph, tmp_path))(arrays)[0], reference.run(graph, arrays)[0], start)


def test_every_convolution_reaches_an_int8_kernel(tmp_path):
    graphq.export(model_of(CASES["cnn"], NOTES), tmp_path / "m.onnx")
    session(tmp_path / "m.onnx", tmp_path / "optimized.onnx")
    kinds = collections.Counter(
        n.op_type for n in onnx.load(tmp_path / "optimized.onnx").graph.node
    )
    assert (kinds["QLinearConv"], kinds["QGemm"]) == (3, 1)


def test_a_transformer_reaches_int8_kernels(tmp_path):
    session(written(transformer(per_row=False), tmp_path), tmp_path / "optimized.onnx")
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert kinds.count("MatMulIntegerToFloat") == 2


@RUNTIMES
def test_a_cnn_answers_as_its_7_bit_graph(start, tmp_path):
    graph, arrays = CASES["cnn"], inputs_for(CASES["cnn"], n=8)
    graphq.export(model_of(graph, NOTES), path := tmp_path / "m.onnx")
    (wanted,) = reference.run(with_narrow_weights(graph), arrays)
    assert decibels(wanted, start(path)(arrays)[0]) > 35


@RUNTIMES
def test_a_transformer_answers_as_its_7_bit_graph_also_in_a_wholly_masked_row(start, tmp_path):
    graph = transformer(per_row=False)
    ids, mask = arrays = inputs_for(graph, n=3, t=7)
    mask[0], mask[1, 4:] = 0, 0
    got = start(written(graph, tmp_path))([ids, mask])
    for wanted, actual in zip(reference.run(with_narrow_weights(graph), arrays), got, strict=True):
        assert decibels(wanted, actual) > 40


def extreme_product(kind, zero):
    """A layer whose weights take every level, the highest and the lowest side by side."""
    shape = {"conv": (8, 8, 2, 2), "channel multiplier": (16, 1, 4, 4)}.get(kind, (32, 8))
    levels = np.arange(256).reshape(shape) + np.iinfo(zero.dtype).min
    w = ops.dequantize(levels.astype(zero.dtype), np.float32(1), zero)
    if kind == "matmul":
        x = given("x", N, 32)
        return Graph((x,), (ops.matmul(rounded(x, 1, 0), w),))
    x, bias = given("x", N, 8, *[4] * (len(shape) - 2)), np.zeros(shape[0], "f")
    if kind == "linear":
        return Graph((x,), (ops.linear(rounded(x, 1, 0), w, bias),))
    window = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0),) * 2}
    return Graph((x,), (ops.conv(rounded(x, 1, 0), w, bias, groups=8 // shape[1], **window),))


def stored_weights(path):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [x for x in tensors if x.dtype.itemsize == 1 and x.size > 1]


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-37), np.uint8(128), np.uint8(255)], ids=repr)
@pytest.mark.parametrize("kind", ["linear", "matmul", "conv", "channel multiplier"])
def test_by_default_no_pair_of_products_is_past_16_bits(kind, zero, tmp_path):
    graph = extreme_product(kind, zero)
    (levels,) = stored_weights(written(graph, tmp_path))
    assert 2 * 255 * np.abs(levels.astype(int)).max() < 2**15

    weights = (g.outputs[0].inputs[1] for g in (graph, with_narrow_weights(graph)))
    before, after = reference.values_of(list(weights), {}, {})
    assert np.abs(after - before).max() == 1
    assert np.abs((after - before).reshape(len(before), -1).sum(1)).max() <= 1


def test_weights_keep_8_bits_when_asked_and_in_a_depthwise_convolution(tmp_path):
    graph, x = extreme_product("linear", np.int8(0)), given("x", N, 4, H, W)
    assert stored_weights(written(graph, tmp_path, weight_bits=8))[0].max() == 127
    depthwise = Graph((x,), (conv(rounded(x), 4, groups=4),))
    assert np.abs(stored_weights(written(depthwise, tmp_path))[0]).max() == 127


@pytest.mark.parametrize("bits", [7, None])
def test_the_largest_products_do_not_saturate_onnxruntimes_usual_kernels(bits, tmp_path):
    x, top = given("x", N, 64), np.full((16, 64), 127, np.int8)
    y = ops.linear(rounded(x, 1, 0), ops.dequantize(top, np.float32(1), np.int8(0)), np.zeros(16))
    runtime = in_onnxruntime(written(Graph((x,), (y,)), tmp_path, weight_bits=bits))
    np.testing.assert_array_equal(runtime([np.full((8, 64), 255, "f")])[0], 255 * 127 * 64)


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
    np.testing.assert_allclose(
        got, reference.run(with_narrow_weights(graph), arrays)[0], atol=0.041
    )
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
    model = Plain.of(
        Compiled(Graph((x,), (x * 2, x, x * 3)), Signature(("x",), {"x": Slot(0)}, result))
    )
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
