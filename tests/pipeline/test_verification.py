"""A fault of a rule or of a converter never reaches the user's answers."""

import random

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError
from graphq.frontends.paddle import converters
from graphq.frontends.torch import converters as aten
from graphq.ir import ops
from graphq.patterns import op, rule, value
from tests.support import paddle_models
from tests.support.paddle_models import answers, randn, sqnr
from tests.support.torch_models import Net, assert_near, assert_same, conv_bn

ENTRIES = pytest.mark.parametrize("entry", [graphq.quantize, graphq.prepare, graphq.fuse])


def two_layers(between):
    torch.manual_seed(0)
    return Net(
        lambda m, x: m.last(between(m.first(x))), first=nn.Linear(8, 16), last=nn.Linear(16, 4)
    )


def paddle_two_layers():
    layers = {"first": paddle.nn.Linear(8, 16), "last": paddle.nn.Linear(16, 4)}
    return paddle_models.Net(lambda m, x: m.last(paddle.tanh(m.first(x))), **layers)


@rule(op.relu(value.x))
def drop_relu(x):
    return x


@ENTRIES
def test_a_users_wrong_rule_is_named(entry):
    with pytest.raises(GraphqError, match="drop_relu"):
        entry(two_layers(torch.relu), torch.randn(2, 8), rules=[drop_relu])


def test_a_rule_that_is_right_on_the_example_alone_is_named():
    model = Net(lambda m, x: m.fc(x.relu()), fc=nn.Linear(8, 4))

    @rule(op.relu(value.x))
    def right_for_one_row(x):
        return ops.relu(x) * x.shape[0]

    with pytest.raises(GraphqError, match="right_for_one_row"):
        graphq.fuse(model, torch.randn(1, 8), rules=[right_for_one_row])


@ENTRIES
def test_a_wrong_built_in_rule_is_left_out_and_the_others_stay(entry, monkeypatch, caplog):
    rules = graphq.patterns.DEFAULT + graphq.patterns.RuleSet([drop_relu])
    monkeypatch.setattr("graphq.pipeline.verification.DEFAULT", rules)
    model = Net(lambda m, x: m.bn(m.conv(x)).relu(), **conv_bn())
    result = entry(model, x := torch.randn(4, 3, 8, 8), rules=[drop_relu])
    if entry is graphq.prepare:
        result(x)
        result = graphq.convert(result)
    assert_near(model, result, torch.randn(3, 3, 8, 8))
    assert "drop_relu" not in (counts := graphq.report(result).rules)
    assert counts
    assert "'drop_relu' changed the answer" in caplog.text


@ENTRIES
def test_a_wrongly_read_torch_op_stays_in_torch(entry, monkeypatch):
    monkeypatch.setitem(aten.CONVERTERS, "tanh", ops.sigmoid)
    model = two_layers(lambda x: x.tanh().relu())
    result = entry(model, x := torch.randn(16, 8))
    assert_near(model, result, x)
    if entry is graphq.quantize:
        report = graphq.report(result)
        assert (report.host_ops, report.int8_fraction) == (("aten.tanh",), 1)


@pytest.mark.parametrize("form", ["layer", "json", "pdmodel"])
def test_a_wrongly_read_paddle_op_stays_in_paddle(form, monkeypatch, tmp_path):
    source = model = paddle_two_layers()
    if form != "layer":
        source = tmp_path / f"net.{form}"
        graphq.export(graphq.fuse(model, randn(2, 8)), source)
    monkeypatch.setitem(converters.CONVERTERS, "tanh", converters.CONVERTERS["sigmoid"])
    quantized = graphq.quantize(source, x := randn(16, 8))
    assert sqnr(quantized(x), answers(model, x)[0]) > 25
    report = graphq.report(quantized)
    assert report.int8_fraction == 1
    assert "one by one" in report.messages[0] if form == "layer" else "tanh" in report.host_ops[0]


def test_a_saved_program_is_checked_with_no_example(monkeypatch, tmp_path):
    model = paddle_two_layers()
    graphq.export(graphq.fuse(model, x := randn(2, 8)), tmp_path / "net.json")
    monkeypatch.setitem(converters.CONVERTERS, "tanh", converters.CONVERTERS["sigmoid"])
    np.testing.assert_allclose(graphq.fuse(tmp_path, None)(x), answers(model, x)[0], atol=1e-5)


def test_code_that_runs_differently_while_traced_stays_in_torch():
    model = two_layers(lambda x: x if torch.compiler.is_exporting() else -x)
    x = torch.randn(16, 8)
    assert_near(model, quantized := graphq.quantize(model, x), x)
    assert graphq.report(quantized).int8_fraction == 1
    with pytest.raises(GraphqError, match="does not compute what the model does"):
        graphq.fuse(model, x)


@pytest.mark.parametrize("source", [random, np.random])
def test_a_random_number_from_python_is_not_frozen(source):
    model = two_layers(lambda x: x * source.uniform(1, 9))
    quantized = graphq.quantize(model, x := torch.randn(16, 8))
    assert not torch.equal(quantized(x), quantized(x))


def test_random_tensor_ops_are_no_difference():
    model = two_layers(lambda x: x + torch.randn_like(x))
    fused = graphq.fuse(model, x := torch.randn(4, 8))
    assert not torch.equal(fused(x), fused(x))


def test_a_model_that_magnifies_rounding_is_no_difference():
    model = Net(lambda m, x: (1e6 * m.bn(m.conv(x))).sin(), **conv_bn())
    assert graphq.report(graphq.fuse(model, torch.randn(2, 3, 8, 8))).rules


def test_a_model_in_train_mode_is_compared_in_eval_mode_and_left_training():
    model = Net(lambda m, x: m.drop(m.bn(m.conv(x))), **conv_bn(), drop=nn.Dropout()).train()
    mean = model.bn.running_mean.clone()
    fused = graphq.fuse(model, x := torch.randn(2, 3, 8, 8))
    assert model.bn.training
    assert torch.equal(model.bn.running_mean, mean)
    assert_same(model.eval(), fused, x)


def test_an_encoder_gives_the_zeros_of_its_fast_path_at_padded_positions():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    model = Net(lambda m, x, pad: m.encoder(x, src_key_padding_mask=pad), encoder=encoder)
    x, pad = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor([[6], [2], [4]])
    assert_same(model, graphq.fuse(model, (x, pad)), x, pad)
