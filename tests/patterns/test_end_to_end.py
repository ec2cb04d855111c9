"""The example rules, from a torch model or a saved Paddle program down to the kernels."""

import copy
import inspect
import pickle
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import paddle
import pytest
import torch

import graphq
from graphq.patterns import DEFAULT, RuleSet, check, const, op, per_output_channel, rule, value
from tests.support.graphs import op_names
from tests.support.paddle_models import answers, predict, predictor, randn, settle, sqnr

EXAMPLES = Path(__file__).parents[2] / "examples"
SNAKE, REPVGG, CUSTOM_PASS = (
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    for name in ("snake", "repvgg", "paddle_custom_pass")
)
WAVE, IMAGE = randn(2, 8, 40), randn(2, 3, 6, 6)


@pytest.fixture(autouse=True)
def seeded_weights():
    torch.manual_seed(0)


def saved(layer, array, folder):
    spec = paddle.static.InputSpec([None, *array.shape[1:]], name="x")
    paddle.jit.save(layer, str(folder / "model"), [spec])
    return folder / "model.json"


def assert_only_conv_kernels(quantized, count):
    report = graphq.report(quantized)
    assert (report.host_ops, report.rules["fuse_snake"]) == ((), count)
    every = quantized._compiled.program.kernels
    kernels = [k for k in every if all(node.layer != "range guard" for node in k.nodes)]
    holders = [k.name for k in kernels if any(node.op.name == "snake" for node in k.nodes)]
    assert holders == ["conv_int8"] * count
    assert len(kernels) <= count + 3  # the input's quantizer, the last layer, the result's layout


@pytest.mark.parametrize("custom_op", [False, True])
def test_snake_runs_in_a_torch_convolutions_epilogue(custom_op):
    model, x = SNAKE["vocoder"](8, 2, custom_op), torch.from_numpy(WAVE)
    assert bool(graphq.report(graphq.fuse(model, x)).host_ops) == custom_op
    quantized = graphq.quantize(model, x, calibration=[x], rules=SNAKE["fuse_snake"])
    assert_only_conv_kernels(quantized, 2)
    assert sqnr(quantized(x), model(x).detach()) > 25


class PaddleSnake(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([8])

    def forward(self, x):
        alpha = self.scale.reshape([1, -1, 1, 1])
        return x + paddle.sin(alpha * x) ** 2 / alpha


def test_the_same_snake_rule_serves_a_saved_paddle_program(tmp_path):
    net = settle(
        paddle.nn.Sequential(paddle.nn.Conv2D(3, 8, 3), PaddleSnake(), paddle.nn.Conv2D(8, 2, 1))
    )
    quantized = graphq.quantize(saved(net, IMAGE, tmp_path), IMAGE, rules=EXAMPLES / "snake.py")
    assert_only_conv_kernels(quantized, 1)
    assert sqnr(quantized(IMAGE), answers(net, IMAGE)[0]) > 25


def in_onnxruntime(model, path):
    graphq.export(model, path, weight_bits=8)
    plain = onnxruntime.SessionOptions()  # its int8 kernels saturate on a CPU without VNNI
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, plain)
    return session.run(None, {session.get_inputs()[0].name: WAVE})[0]


def test_a_users_op_is_saved_and_exported_as_ordinary_ops(tmp_path):
    model, x = SNAKE["vocoder"](8, 1), torch.from_numpy(WAVE)
    options = {"rules": SNAKE["fuse_snake"]}
    fused = graphq.fuse(model, x, **options)
    assert sqnr(fused(x).detach(), model(x).detach()) > 100
    quantized = graphq.quantize(model, x, qconfig=graphq.QConfig.portable(), **options)
    graphq.save(quantized, tmp_path / "m.graphq")
    copies = graphq.load(tmp_path / "m.graphq"), pickle.loads(pickle.dumps(quantized))
    for twin in (*copies, copy.deepcopy(quantized)):
        np.testing.assert_array_equal(twin(x), quantized(x))
    # An export also rounds each convolution's result, which leaves 32 to 35 dB of agreement here.
    assert sqnr(in_onnxruntime(quantized, tmp_path / "m.onnx"), quantized(x)) > 30
    assert sqnr(in_onnxruntime(fused, tmp_path / "float.onnx"), model(x).detach()) > 100


CONV = op.conv(value.x, const.weight, const.bias).named("conv")


@rule(op.batch_norm(CONV, const.scale, const.shift))
def fold(x, conv, weight, bias, scale, shift):
    return conv.with_inputs(x, weight * per_output_channel(scale, conv), bias * scale + shift)


def test_a_short_batch_norm_rule_serves_torch_and_a_saved_paddle_program(tmp_path):
    rules = RuleSet(fold).checked() + (DEFAULT - "fold_batch_norm")
    net = settle(paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 3), paddle.nn.BatchNorm2D(4)))
    block = REPVGG["repvgg"]((3, 4))[0].wide
    for model, x in ((saved(net, IMAGE, tmp_path), IMAGE), (block, torch.from_numpy(IMAGE))):
        assert graphq.report(graphq.fuse(model, x, rules=rules)).rules["fold"] == 1
    assert len(inspect.getsourcelines(DEFAULT["fold_batch_norm"].function)[0]) <= 10


@pytest.mark.parametrize("groups", [1, 2])
def test_repvggs_branches_merge_into_one_convolution(groups):
    rules = [REPVGG["merge_narrow_branch"], REPVGG["merge_identity_branch"]]
    graph = check(rules, REPVGG["repvgg"]((4, 4, 8), groups), torch.randn(2, 4, 8, 8)).graph
    assert op_names(graph) == ["conv", "relu"] * 2


def test_a_custom_pass_replaces_a_paddle_op_and_stock_paddle_runs_the_result(tmp_path):
    CUSTOM_PASS["save_lenet"](tmp_path / "lenet")
    source, result, x = tmp_path / "lenet.json", tmp_path / "out.json", randn(3, 1, 28, 28)
    graphq.export(graphq.fuse(source, x, rules=CUSTOM_PASS["expand_scaled_tanh"]), result)
    assert "host" in op_names(graphq.trace(source, x))
    assert not {"host", "mul"} & set(op_names(graphq.trace(result, x)))
    assert sqnr(predict(predictor(result), x)[0], predict(predictor(source), x)[0]) > 90
