"""What graphq does not understand in a legacy program stays as it is, and is written back so."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base.proto.framework_pb2 import ProgramDesc

import graphq
from graphq.frontends.paddle import load_host
from graphq.ir import ops
from tests.support.legacy_programs import op, plain_predictor, write
from tests.support.paddle_models import (
    answers,
    assert_same,
    precisions,
    predict,
    predictor,
    randn,
    saved,
    settle,
    sqnr,
)

X, W = randn(2, 3, 8, 8), randn(3, 3, 3, 3, seed=1) / 5
CONV = op("conv2d", "Output=c", Input="x", Filter="w", paddings=[1, 1], data_format="NCHW")


def kinds(path):
    return [op.type for b in ProgramDesc.FromString(path.read_bytes()).blocks for op in b.ops]


def hosts(graph):
    return [node.attrs["call"] for node in graph.nodes if node.op is ops.host]


def rewritten(path, change):
    program = ProgramDesc.FromString(path.read_bytes())
    change(program.blocks[0], {var.name: var.type for var in program.blocks[0].vars})
    path.write_bytes(program.SerializeToString())


@pytest.mark.parametrize("name", ["out.pdmodel", "out.json"])
def test_a_host_op_is_written_back_between_rewritten_ones(tmp_path, name):
    steps = CONV, op("scale", "Out=s", X="c", scale=2.0), op("lrn", "Out=y MidOut=m", X="s", n=3)
    path = write(tmp_path / "m.pdmodel", X, steps, w=W)
    graphq.export(graphq.fuse(path, None), target := tmp_path / "new" / name)

    other = randn(1, 3, 5, 11)
    assert_same(predict(predictor(target), other), predict(plain_predictor(path), other))
    if name == "out.pdmodel":
        assert kinds(target) == ["feed", "conv2d", "lrn", "assign", "fetch"]


def test_a_legacy_host_op_is_saved_and_may_only_compute(tmp_path):
    path = write(tmp_path / "m.pdmodel", X, [CONV, op("stanh", X="c", scale_a=0.5)], w=W)
    graphq.save(graphq.quantize(path, X), tmp_path / "m.graphq")
    (call,) = hosts(graphq.trace(path, X))

    assert sqnr(graphq.load(tmp_path / "m.graphq")(X), predict(plain_predictor(path), X)[0]) > 25
    assert (call.name, call.attrs["scale_a"]) == ("stanh", 0.5)
    program = ProgramDesc.FromString(call.data)
    program.blocks[0].ops[1].type = "save"
    for damaged in (call.data[:-9], program.SerializeToString()):
        with pytest.raises(graphq.GraphqError):
            load_host(b"stanh\n" + damaged)


class Flow(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        y = self.first(x)
        if x.mean() > 0:
            y = self.inner(y).atan()
        rows, step = [], paddle.zeros([], "int32")
        while step < paddle.shape(x)[0]:
            y = y.atan()
            rows.append(y)
            step += 1
        return paddle.concat(rows)


def test_blocks_and_their_tensor_arrays_are_written_back(tmp_path, monkeypatch):
    model = settle(Flow())
    # Paddle's own no longer builds a legacy op.
    monkeypatch.setattr(paddle, "logical_not", lambda x: (1 - x.cast("int32")).cast("bool"))
    path = saved(model, tmp_path / "m", [None, 4], legacy=True)
    graphq.export(fused := graphq.fuse(path, None), target := tmp_path / "out.pdmodel")

    assert {"conditional_block", "while", "write_to_array"} <= set(kinds(target))
    for x in (randn(2, 4) + 3, randn(5, 4) - 3):
        assert_same([fused(x)], answers(model, x))
        assert_same(predict(predictor(target), x), answers(model, x))


def test_offsets_pass_from_the_op_that_makes_them_to_the_one_that_reads_them(tmp_path):
    windows = op("im2sequence", "Out=s", X="c", kernels=[2, 2], strides=[2, 2])
    pool = op("sequence_pool", "Out=y MaxIndex=i", X="t", pooltype="SUM", is_test=True)
    steps, like = [CONV, windows, op("tanh", "Out=t", X="s"), pool], dict.fromkeys("sty", X[0, 0])
    path = write(tmp_path / "m.pdmodel", X, steps, like, w=W)

    assert [call.name for call in hosts(graphq.trace(path, X))] == ["sequence_pool"]
    assert_same([graphq.fuse(path, X)(X)], predict(plain_predictor(path), X))


@pytest.mark.parametrize("last", [op("tanh", X="x"), op("sequence_softmax", X="x")], ids=str)
def test_a_lod_input_is_refused_only_if_an_op_reads_its_offsets(tmp_path, last):
    path = write(tmp_path / "m.pdmodel", x := randn(5, 1), [last])
    rewritten(path, lambda _, types: setattr(types["x"].dense_tensor, "legacy_lod_level", 1))

    if last[0] == "tanh":
        assert_same([graphq.fuse(path, x)(x)], [np.tanh(x)])
    else:
        with pytest.raises(graphq.GraphqError, match=r"'x' is a LoD tensor.*sequence_softmax"):
            graphq.trace(path, x)


def test_an_op_that_paddle_lacks_is_named(tmp_path):
    path = write(tmp_path / "m.pdmodel", X, [op("tanh", X="x")])
    rewritten(path, lambda block, _: setattr(block.ops[1], "type", "pad2d"))
    with pytest.raises(graphq.GraphqError, match="no op 'pad2d'"):
        graphq.trace(path, X)


def test_a_variable_that_is_written_twice_has_each_value_in_turn(tmp_path):
    steps = op("sin", X="x"), op("tan", "Out=t", X="y"), op("exp", X="y")
    path = write(tmp_path / "m.pdmodel", X, [*steps, op("elementwise_add", X="y", Y="t")])
    assert_same([graphq.fuse(path, X)(X)], [np.exp(np.sin(X)) + np.tan(np.sin(X))])


def test_a_live_legacy_program_is_fed_its_data():
    with paddle.pir_utils.OldIrGuard(), paddle.static.scope_guard(paddle.static.Scope()):
        main, startup, x = paddle.static.Program(), paddle.static.Program(), randn(5, 6)
        with paddle.static.program_guard(main, startup):
            y = paddle.atan(nn.Linear(6, 4)(paddle.static.data("x", [None, 6])))
        (executor := paddle.static.Executor()).run(startup)
        assert_same([graphq.fuse(main, x)(x)], executor.run(main, {"x": x}, [y]))


@pytest.mark.parametrize("name", ["out.pdmodel", "out.json"])
def test_a_frozen_programs_scales_survive_its_rewriting(tmp_path, name):
    levels, scales = np.rint(W / abs(W).max() * 127), np.float32([0.5, 1, 2])
    steps = [
        op("fake_quantize_range_abs_max", "Out=q OutScale=s", X="x", InScale="s", is_test=True),
        op("conv2d", "Output=c", Input="q", Filter="w", data_format="NCHW"),
        op("fake_channel_wise_dequantize_max_abs", X="c", Scales="t s", quant_bits=[8, 8]),
    ]
    path = write(tmp_path / "m.pdmodel", X, steps, w=levels, s=np.float32([2.5]), t=scales)
    graphq.export(graphq.fuse(path, None), target := tmp_path / "new" / name)
    expected = predict(plain_predictor(path), X)

    assert_same(predict(predictor(target), X), expected)
    for program in (path, target):
        quantized = graphq.quantize(program, X * 9)
        assert list(precisions(quantized).values()) == ["int8"]
        assert_same([quantized(X)], expected)
