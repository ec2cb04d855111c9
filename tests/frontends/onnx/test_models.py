"""Whole models: through the library and the command, and as torch's exporters write them."""

import io
import json
import warnings

import numpy as np
import onnx
import pytest

import graphq
from tests.support.onnx_models import (
    agreeing,
    assert_same,
    decibels,
    floats,
    in_runtime,
    model_of,
    network,
    op_names,
)
from tests.support.processes import run_script

X, OTHER = floats(8, 3, 8, 8), floats(2, 3, 11, 6)


def test_a_prepared_model_is_called_by_name_and_converted():
    prepared = graphq.prepare(network(), {"x": X})
    assert_same(prepared(x=X), in_runtime(network(), X))
    quantized = graphq.convert(prepared)
    report = graphq.report(quantized)
    assert (report.int8_fraction, report.speed_up > 0) == (1, True)
    assert decibels(in_runtime(network(), OTHER)[0], quantized(OTHER)) > 25


@pytest.mark.parametrize(
    ("selector", "layer"),
    [("blocks", "blocks.0.conv"), ("/stem/Conv", "stem"), ("head.weight", "head")],
)
def test_a_layer_is_selected_by_its_path_its_node_or_its_weight(selector, layer):
    layers = graphq.report(graphq.quantize(network(), X, skip=[selector])).layers
    assert [x.name for x in layers] == ["stem", "blocks.0.conv", "head"]
    assert [x.name for x in layers if x.precision == "float"] == [layer]


@pytest.mark.parametrize(
    "call",
    [
        graphq.prepare,
        lambda model: graphq.prepare_qat(model, X),
        lambda model: graphq.fuse(model, X, layers=[["stem", "norm"]]),
        lambda model: graphq.save(model, "m.graphq"),
        lambda model: graphq.quantize(model, X[:, :2]),
        lambda model: graphq.quantize(model, {"image": X}),
        graphq.report,
    ],
)
def test_what_an_onnx_model_cannot_do_is_an_error(call):
    with pytest.raises(graphq.GraphqError):
        call(network())


def test_the_command_needs_neither_torch_nor_paddle(tmp_path):
    onnx.save(model := network("r = LRN <size = 3> (n)"), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    script = f"""
        import contextlib, os, sys
        sys.modules.update(torch=None, paddle=None)
        os.chdir({str(tmp_path)!r})
        from graphq.cli import main
        for line in (
            "optimize m.onnx -o fused.onnx",
            "quantize m.onnx --calibration x.npy -o m.graphq",
            "bench m.graphq --runs 1",
            "inspect m.onnx --json",
        ):
            with contextlib.suppress(SystemExit):
                main(line.split())
        with contextlib.redirect_stderr(sys.stdout), contextlib.suppress(SystemExit):
            main("optimize m.onnx -o m.onnx".split())
    """
    *lines, refusal = run_script(script, prelude="").splitlines()
    assert "ms a call" in "".join(lines)
    assert json.loads("".join(lines[lines.index("{") :]))["host_ops"] == ["LRN"]
    assert "--overwrite" in refusal
    kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert ("LRN" in kinds, "BatchNormalization" in kinds) == (True, False)
    assert_same(in_runtime(tmp_path / "fused.onnx", OTHER), in_runtime(model, OTHER))
    assert decibels(in_runtime(model, X)[0], graphq.load(tmp_path / "m.graphq")(X)) > 25


def test_layers_that_decide_how_long_the_result_is_stay_in_float():
    nodes = """
        ["/durations/MatMul"] d = MatMul(x, w)
        positive = Abs(d)  steps = Ceil(positive)  total = ReduceSum <keepdims = 0> (steps)
        times = Range(zero, total, one)  column = Unsqueeze(times, last)
        phases = Mul(column, rates)  waves = Sin(phases)
        noise = RandomNormalLike(waves)  noisy = Add(waves, noise)
        ["/decoder/MatMul"] y = MatMul(noisy, v)
    """
    weights = {"w": floats(16, 16), "v": floats(32, 16), "rates": floats(32)}
    model = model_of("float[n, 16] x", nodes, zero=0.0, one=1.0, last=[1], **weights)
    quantized = graphq.quantize(model, floats(4, 16), min_sqnr=50)
    first, second = (report := graphq.report(quantized)).layers
    assert (first.precision, "decides the size" in first.reason) == ("float", True)
    assert (second.precision != "float", report.sqnr_db > 50) == (True, True)
    steps = len(in_runtime(model, floats(4, 16)[:1])[0])
    assert second.multiply_adds >= steps * 32 * 16
    assert quantized(x := floats(50, 16)).shape == in_runtime(model, x)[0].shape


def test_attention_as_torchs_later_exporter_spells_it():
    nodes = """
        batch = Shape <end = 2> (k)  rest = Shape <start = 2> (k)
        stacked_shape = Concat <axis = 0> (minus, rest)
        stacked = Reshape(k, stacked_shape)
        turned = Transpose <perm = [0, 2, 1]> (stacked)
        sides = Shape <start = 1> (turned)
        shape = Concat <axis = 0> (batch, sides)
        keys = Reshape(turned, shape)
        a = Mul(q, root)  b = Mul(keys, root)  scores = MatMul(a, b)
        added = Where(mask, zero, lowest)  logits = Add(scores, added)
        weights = Softmax(logits)  is_nan = IsNaN(weights)  safe = Where(is_nan, zero, weights)
        y = MatMul(safe, k)
    """
    inputs = "float[n, 2, t, 4] q, float[n, 2, t, 4] k, bool[n, 1, 1, t] mask"
    model = model_of(inputs, nodes, minus=[-1], root=0.7, zero=0.0, lowest=-np.inf)
    mask = np.array([[1, 1, 0], [0, 0, 0]], bool).reshape(2, 1, 1, 3)
    graph = agreeing(model, (floats(2, 2, 3, 4), floats(2, 2, 3, 4, seed=1), mask))
    assert op_names(graph) == ["where", "attention"]


@pytest.mark.parametrize("opset", [11, 17])
def test_layers_as_torchs_older_exporter_spells_them(opset):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU())
            self.norm, self.qkv, self.rnn = nn.LayerNorm(8), nn.Linear(8, 24), nn.LSTM(8, 8)

        def forward(self, x):
            x = nn.functional.interpolate(
                nn.functional.pad(x, (1, 2, 0, 1), "reflect"), scale_factor=2
            )
            x = self.stem(x).flatten(2).transpose(1, 2)
            q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4)
            y = ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).reshape(x.shape)
            return self.rnn(nn.functional.gelu(y).transpose(0, 1))[0][-1]

    torch.manual_seed(0)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.simplefilter("ignore")
        example = (torch.from_numpy(OTHER),)
        torch.onnx.export(
            Model().eval(), example, file, opset_version=opset, dynamo=False, **options
        )
        model = onnx.load_from_string(file.getvalue())
    graph = agreeing(model, OTHER, floats(1, 3, 4, 5))
    found = set(op_names(graph))
    assert {"group_norm", "silu", "layer_norm", "attention", "gelu", "recurrent", "resize"} <= found
    assert found.isdisjoint({"mul", "div", "softmax"})
    assert {"stem.0", "qkv"} <= {node.layer for node in graph.nodes}
