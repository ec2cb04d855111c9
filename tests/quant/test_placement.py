"""Which tensors are stored in 8 bits."""

import numpy as np
import pytest
import torch
from torch import nn

from graphq import QConfig
from graphq.ir import FLOAT, INT8, UINT8, Graph, TensorType, const, ops, reference, symbol
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.conversion import Conversion
from tests.quant.helpers import batches, in_one_step, nodes, sqnr


class Net(nn.Module):
    def __init__(self, body, width=8):
        super().__init__()
        self.body = body
        self.stem, self.a, self.b = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.norm, self.head = nn.BatchNorm2d(width).eval(), nn.Conv2d(width, 8, 1)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.head(self.body(self, self.stem(x).relu()))


def quantized(body, width=8, **options):
    model, data = Net(body, width), batches(4, 8, 6, 6)
    result = in_one_step(model, data, **options)
    assert sqnr(model, result, data[0]) > 33
    return result


def residual(net, x):
    return (net.a(x) + x).relu()


def test_a_residual_add_reads_the_copy_that_the_convolution_reads():
    result = quantized(residual)
    (add,), conv = nodes(result, ops.add), nodes(result, ops.conv)[1]
    (shortcut,) = set(add.inputs) - {conv}
    assert shortcut.inputs[0] is conv.inputs[0].inputs[0]


def test_of_two_branches_only_the_one_that_waits_is_quantized():
    (add,) = nodes(quantized(lambda net, x: net.a(x) + net.b(x.tanh())), ops.add)
    assert [operand.op for operand in add.inputs] == [ops.dequantize, ops.conv]


def test_squeeze_excite_reads_one_copy_and_keeps_its_gate_in_float():
    result = quantized(lambda net, x: x * net.a(x.mean((2, 3), keepdim=True)).sigmoid())
    (mean,), (gate,) = nodes(result, ops.mean), nodes(result, ops.sigmoid)
    (mul,) = result._compiled.graph.users(gate)
    assert mean.inputs[0].op is ops.dequantize
    assert set(mul.inputs) == {mean.inputs[0], gate}


def test_a_value_that_is_never_stored_is_not_quantized():
    def body(net, x):
        gated = x * net.a(x.mean((2, 3), keepdim=True)).sigmoid()
        return gated + nn.functional.interpolate(net.b(x[..., ::2, ::2]), scale_factor=2)

    (add,) = nodes(quantized(body), ops.add)
    assert {operand.op for operand in add.inputs} == {ops.mul, ops.resize}


def test_a_batch_norm_that_cannot_fold_reads_and_writes_8_bits():
    result = quantized(lambda net, x: net.norm(torch.cat([x, net.a(x)], 1)).relu(), 16)
    (norm,), graph = nodes(result, ops.batch_norm), result._compiled.graph
    (relu,) = graph.users(norm)
    assert norm.inputs[0].op is ops.dequantize
    assert [user.op for user in graph.users(relu)] == [ops.quantize]


def test_nothing_is_quantized_around_a_layer_left_in_float():
    (add,) = nodes(quantized(residual, skip=["a"]), ops.add)
    assert {operand.op for operand in add.inputs} == {ops.conv, ops.relu}


def converted(graph, layers, outputs=()):
    calibrator = Calibrator(graph, layers, outputs)
    calibrator([X])
    conversion = Conversion(calibrator)
    result = conversion.after({})
    return result.graph, conversion.notes(result)


X = np.random.default_rng(0).standard_normal((64, 4)).astype(FLOAT)
INPUT = ops.input_(name="x", type=TensorType(FLOAT, (symbol("batch"), 4)))


def fake_quantized(x):
    step, zero = const(0.125), const(100, UINT8)
    return ops.dequantize(ops.quantize(x, step, zero), step, zero)


@pytest.mark.parametrize("between", [lambda x: x, lambda x: ops.reshaped(x, (-1, 1, 4))])
def test_scales_already_in_the_graph_are_kept(between):
    weight = ops.dequantize(np.eye(4, dtype=INT8) * 9, np.float32(0.5), np.int8(0))
    y = ops.linear(between(fake_quantized(INPUT)), weight, np.ones(4))
    source = Graph((INPUT,), (y,))
    graph, notes = converted(source, {"": QConfig()})
    assert np.array_equal(reference.run(graph, [X * 5]), reference.run(source, [X * 5]))
    assert [operand.op for operand in graph.outputs[0].inputs[:2]] == [ops.dequantize] * 2
    assert notes.layers[0].scales == "imported"


def test_a_marked_result_is_quantized_unless_it_holds_a_mask():
    def is_quantized(other):
        y = (INPUT + np.float32(other)).named("add")
        graph, _ = converted(Graph((INPUT,), (y,)), dict.fromkeys(["", "add"], QConfig()), ["add"])
        return graph.outputs[0].op is ops.dequantize

    assert is_quantized([1, 2, 3, 4])
    assert not is_quantized([0, 0, 0, -np.inf])
    assert not is_quantized([0, 0, 0, -1e4])
