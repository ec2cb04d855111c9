"""Legacy programs mean what they mean to Paddle's predictor, whichever version wrote them."""

import numpy as np
import pytest

import graphq
from graphq.frontend import trace
from graphq.ir import ops
from tests.support.legacy_programs import op, plain_predictor, write
from tests.support.paddle_models import assert_same, predict, randn

X = randn(3, 3, 3, 3)
FLAGS = X > 1.5


@pytest.fixture
def check(tmp_path):
    def run(*steps, x=X, **more):
        path = write(tmp_path / "old.pdmodel", x, steps, **more)
        assert_same([graphq.fuse(path, x)(x)], predict(plain_predictor(path), x))
        return trace(path, x).graph

    return run


def is_native(graph):
    return all(node.op is not ops.host for node in graph.nodes)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min", "prod"])
def test_reduce_all_overrides_the_axes(check, kind, keep):
    reduction = op(f"reduce_{kind}", X="x", dim=[1], keep_dim=keep, reduce_all=True)
    check(reduction, x=1 + X / 10, like={"y": X if keep else X[0, 0, 0, 0]})


@pytest.mark.parametrize("kind", ["any", "all"])
def test_reduce_all_of_booleans(check, kind):
    check(op(f"reduce_{kind}", X="x", keep_dim=True, reduce_all=True), x=FLAGS)


@pytest.mark.parametrize(
    ("kind", "keep"), [("logsumexp", "keepdim"), ("frobenius_norm", "keep_dim")]
)
def test_reduce_all_of_host_ops(check, kind, keep):
    check(op(kind, X="x", axis=[1], dim=[1], reduce_all=True, **{keep: True}))


@pytest.mark.parametrize(
    "step",
    [
        *(op(kind, X="x") for kind in ("leaky_relu", "elu", "hard_sigmoid", "gelu", "softplus")),
        *(op(kind, X="x") for kind in ("softmax", "scale", "cumsum", "hard_swish", "brelu")),
        op("reduce_sum", X="x", keep_dim=True),
        op("pool2d", X="x", pooling_type="avg", ksize=[2, 2]),
        op("matmul", X="x", Y="w"),
        op("conv2d", "Output=y", Input="x", Filter="w"),
        op("conv2d", "Output=y", Input="x", Filter="w", use_mkldnn=True),
        op("conv2d_transpose", "Output=y", Input="x", Filter="w"),
        op("prelu", X="x", Alpha="v", mode="channel"),
        op("fake_quantize_dequantize_abs_max", "Out=y OutScale=s", X="w"),
    ],
    ids=lambda step: step[0],
)
def test_omitted_attributes_have_paddles_defaults(check, step):
    assert is_native(check(step, w=randn(3, 3, 3, 3, seed=1), v=randn(3)))


@pytest.mark.parametrize("version", ["", "_v2"])
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize(
    "settings",
    [
        {"out_h": 7, "out_w": 1},
        {"OutSize": "size", "align_corners": False, "align_mode": 0},
        {"Scale": "factor", "align_corners": False},
        {"scale": 0.7, "align_corners": False, "align_mode": 0},
        {"scale": 2.5, "data_layout": "NHWC"},
    ],
    ids=str,
)
def test_both_versions_of_the_resizes(check, version, method, settings):
    if version and "scale" in settings:
        settings = {**settings, "scale": [settings["scale"]] * 2}
    resize = op(f"{method}_interp{version}", X="x", interp_method=method, **settings)
    stored = {"size": np.int32([4, 13]), "factor": np.float32([1.7])}
    assert is_native(check(resize, x=randn(2, 3, 10, 9), **stored))


@pytest.mark.parametrize("operands", [{"X": "x", "Y": "v"}, {"X": "v", "Y": "x"}], ids=str)
@pytest.mark.parametrize(
    ("axis", "shape"), [(0, [3]), (1, [3, 3]), (2, [3]), (3, [3, 1]), (-1, [3])]
)
@pytest.mark.parametrize(
    "kind",
    [
        *(f"elementwise_{name}" for name in ("add", "sub", "div", "max", "mod", "pow")),
        *("less_than", "greater_equal"),
    ],
)
def test_an_axis_places_the_operand_of_lower_rank(check, kind, axis, shape, operands):
    like = {"y": X if kind.startswith("elementwise") else FLAGS}
    check(op(kind, axis=axis, **operands), x=abs(X) + 0.1, like=like, v=abs(randn(*shape, seed=1)))


def test_a_bias_along_an_axis_still_joins_its_convolution(check):
    conv = op("conv2d", "Output=c", Input="x", Filter="w")
    graph = check(conv, op("elementwise_add", X="c", Y="b", axis=1), w=X, b=randn(3))
    assert graph.outputs[0].op is ops.conv


@pytest.mark.parametrize("kind", ["quantize_linear", "dequantize_linear"])
@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize(
    "levels",
    [
        {"bit_length": 4},
        {"qmin": -7, "qmax": 7},
        {"qmin": -8, "qmax": 7, "round_type": 1},
        {"qmin": 0, "qmax": 255},
        {"qmin": -448, "qmax": 448},
    ],
    ids=str,
)
def test_qmax_alone_sets_the_levels(check, kind, axis, levels):
    scale = np.float32([2] if axis < 0 else [1, 2, 3])
    step = op(kind, "Y=y", X="x", Scale="s", ZeroPoint="z", quant_axis=axis, **levels)
    check(step, s=scale, z=scale * 0)


def test_dequantizing_by_a_computed_scale(check):
    largest = op("reduce_max", "Out=s", X="x", dim=[0, 2, 3])
    step = op("dequantize_linear", "Y=y", X="x", Scale="s", ZeroPoint="z", quant_axis=1)
    check(largest, step, like={"s": randn(3)}, z=np.zeros(3, np.float32))


def test_a_constant_is_its_text(check):
    number = op("fill_constant", "Out=c", shape=[1], dtype=3, value=2.0**24, str_value="16777217")
    x = np.arange(3)
    check(number, op("elementwise_add", X="x", Y="c"), x=x)


def test_a_resize_with_both_a_size_and_a_scale(check):
    resize = op("bilinear_interp", X="x", OutSize="size", scale=2.0, align_corners=False)
    check(resize, size=np.int32([4, 5]))
    assert is_native(check(resize, size=np.int32([6, 6])))


@pytest.mark.parametrize("axis", range(5))
def test_flatten_makes_a_matrix(check, axis):
    flatten = op("flatten2", "Out=y XShape=s", X="x", axis=axis)
    assert is_native(check(flatten, x=randn(2, 3, 4, 5), like={"y": X[0, 0]}))


@pytest.mark.parametrize("dropped", [[1], [0, 2]])
def test_a_strided_slice_drops_its_indexed_axes(check, dropped):
    bounds = {"starts": [1, 2, 0, 0], "ends": [2, 3, 1, 3], "strides": [1, 1, 1, 2]}
    step = op("strided_slice", Input="x", axes=[0, 1, 2, 3], decrease_axis=dropped, **bounds)
    step[3]["infer_flags"] = [1] * 4
    assert is_native(check(step, like={"y": X[(0,) * len(dropped)]}))


@pytest.mark.parametrize(
    "step",
    [
        op("transpose", X="x", axis=[0, 2, 3, 1]),
        op("expand", X="x", expand_times=[1, 2, 1, 3]),
        op("expand", X="x", ExpandTimes="counts", expand_times=[1, 1, 1, 1]),
        op("top_k", "Out=y Indices=i", X="x", k=2),
        op("crop", X="x", shape=[2, 2, 1, 2], offsets=[0, 1, 2, 1]),
        op("pow", X="x", FactorTensor="power"),
        op("mish", X="x", threshold=1.0),
        op("bilinear_interp_v2", X="x", out_h=4, out_w=5, data_layout="AnyLayout"),
    ],
    ids=lambda step: step[0],
)
def test_forms_that_paddle_no_longer_writes(check, step):
    stored = {"counts": np.int32([2, 1, 2, 1]), "power": np.float32([3])}
    check(step, like={"i": X.astype(np.int64)}, **stored)


def test_a_scalar_that_was_declared_with_one_axis(check):
    check(op("reduce_prod", X="x", dim=[0]), x=randn(4))
