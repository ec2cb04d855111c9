"""Models that come quantized keep their scales, and run on graphq's int8 kernels."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import graphq
from graphq.ir import ops
from tests.support.onnx_models import agreeing, decibels, floats, in_runtime, model_of, network

X = floats(4, 3, 8, 8)
RESIDUAL = """
    s = Sigmoid(n)  m = Mul(s, n)  l = LeakyRelu <alpha = 0.1> (m)  a = Add(l, n)
    v = AveragePool <kernel_shape = [2, 2]> (a)  u = MaxPool <kernel_shape = [2, 2]> (a)
    r = Concat <axis = 2> (u, v)
"""


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def quantized_by_runtime(folder, **options):
    """With weights of 7 bits, whose sums onnxruntime gets right on every CPU."""
    graphq.export(graphq.fuse(network(RESIDUAL), None), folder / "float.onnx")
    paths = folder / "float.onnx", folder / "int8.onnx"
    quantization.quantize_static(*paths, Batches(), reduce_range=True, **options)
    return paths[1]


@pytest.mark.parametrize(
    ("form", "levels", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True),
        (QuantFormat.QDQ, QuantType.QUInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
    ],
)
def test_a_static_model_keeps_its_scales(form, levels, per_channel, tmp_path):
    options = {"quant_format": form, "activation_type": levels, "per_channel": per_channel}
    path = quantized_by_runtime(tmp_path, **options)
    # Other data than the scales came from must not move them.
    quantized = graphq.quantize(path, X, calibration=[X * 0.1])
    report = graphq.report(quantized)
    assert (report.int8_fraction, report.host_ops, report.messages) == (1, (), ())
    stored = [onnx.numpy_helper.to_array(x) for x in onnx.load(path).graph.initializer]
    theirs = {float(x) for array in stored if array.dtype.kind == "f" for x in array.flat}
    nodes = quantized._compiled.graph.nodes
    assert {float(x.inputs[1].value) for x in nodes if x.op is ops.quantize} <= theirs
    assert decibels(in_runtime(path, X)[0], quantized(X)) > 38
    graphq.export(graphq.fuse(path, None), tmp_path / "again.onnx", weight_bits=8)
    assert decibels(in_runtime(path, X)[0], in_runtime(tmp_path / "again.onnx", X)[0]) > 38


@pytest.mark.parametrize("levels", [QuantType.QInt8, QuantType.QUInt8])
def test_a_dynamic_model_finds_its_scales_at_each_call(levels, tmp_path):
    nodes = "e = Gather(table, x)  m = MatMul(e, w)  a = Add(m, b)  r = Relu(a)  y = MatMul(r, v)"
    weights = {"table": floats(20, 300), "w": floats(300, 32), "b": floats(32), "v": floats(32, 16)}
    model, path = (
        model_of("int64[n, t] x", nodes, "float[n, t, 16] y", **weights),
        tmp_path / "m.onnx",
    )
    quantization.quantize_dynamic(model, path, weight_type=levels, reduce_range=True)
    x = np.arange(12).reshape(2, 6)
    quantized = graphq.quantize(path, x)
    report = graphq.report(quantized)
    assert (report.int8_fraction, report.host_ops, report.messages) == (1, (), ())
    assert decibels(in_runtime(path, x + 8)[0], quantized(x + 8)) > 45


def test_rounding_that_spreads_is_not_taken_for_a_wrong_op():
    layer = """
        q{0} = QuantizeLinear(h{0}, step, zero)  d{0} = DequantizeLinear(q{0}, step, zero)
        m{0} = MatMul(d{0}, w)  h{1} = Tanh(m{0})
    """
    layers = "".join(layer.format(i, i + 1) for i in range(24))
    nodes = f"w = DequantizeLinear(levels, unit)  h0 = Identity(x) {layers}  y = Identity(h24)"
    weights = {"levels": (floats(256, 256) * 25).astype("i1"), "unit": 0.008, "step": 0.011}
    model, x = model_of("float[2, t, 256] x", nodes, zero=np.int8(0), **weights), floats(2, 64, 256)
    fused = graphq.fuse(model, x)
    assert graphq.report(fused).host_ops == ()
    assert decibels(in_runtime(model, x)[0], fused(x)) < 20


def test_onnxruntimes_fused_dynamic_product():
    nodes = "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)"
    weights = {"w": (floats(16, 8) * 16).astype("i1"), "scale": floats(8) ** 2, "bias": floats(8)}
    model = model_of("float[n, 16] x", nodes, zero=np.arange(8, dtype="i1"), **weights)
    agreeing(model, floats(3, 16), tolerance=1e-3)


def test_integer_sums_that_float32_cannot_hold_are_left_to_onnxruntime():
    model = model_of("uint8[n, 999] x", "y = MatMulInteger(x, w)", w=np.full((999, 2), 255, "u1"))
    agreeing(model, np.full((1, 999), 255, "u1"), hosts=["MatMulInteger"], tolerance=0)


@pytest.mark.parametrize(("blocks", "scale"), [("", floats(8)), (", block_size = 4", floats(4, 8))])
def test_weights_of_four_bits_are_read(blocks, scale):
    axis = 0 if blocks else 1
    nodes = f"w = DequantizeLinear <axis = {axis}{blocks}> (q, scale)  y = MatMul(x, w)"
    model = model_of("float[n, 16] x", nodes, opset=21, scale=scale)
    levels = np.arange(128) % 16 - 8
    model.graph.initializer.append(
        onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [16, 8], levels)
    )
    agreeing(model, floats(3, 16))


def test_a_host_ops_sums_of_bytes_do_not_saturate():
    weight, scale, zero = np.full((1, 8, 4), 127, np.int8), [1e-3], np.zeros(1, np.int8)
    node = """
        y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 1> (x, w, r, , , , , , s, z, s, z2)
    """
    model = model_of("float[1, 1, 8] x", node, w=weight, r=weight[:, :1], s=scale, z=zero, z2=zero)
    gate = 1 / (1 + np.exp(-(total := 8 * 0.127)))
    y = graphq.fuse(model, x := np.ones((1, 1, 8), np.float32))(x)
    np.testing.assert_allclose(y.item(), gate * np.tanh(gate * np.tanh(total)), 1e-3)
