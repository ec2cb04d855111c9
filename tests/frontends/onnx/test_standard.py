"""The node tests that come with ``onnx``, for every op that graphq claims, on generated kernels."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphq
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.converters import CONVERTERS, LATEST_OPSET, SPELLINGS
from graphq.lowering import Program
from tests.support.onnx_models import host_ops

CLAIMED = {*CONVERTERS, *SPELLINGS["branch"], *SPELLINGS["loop"]}
# A case passes everything as an input. In a model these are constants, and graphq needs that.
SETTINGS = {
    *(
        "shape",
        "axes",
        "axis",
        "pads",
        "starts",
        "ends",
        "steps",
        "repeats",
        "K",
        "scales",
        "sizes",
    ),
    *("roi", "split", "depth", "training_mode", "W", "R", "w", "w_scale", "w_zero_point"),
    *("Pow.Y", "ConstantOfShape.input", "Conv.B", "ConvTranspose.B", "LSTM.B", "GRU.B", "RNN.B"),
}
# The limits that docs/onnx.md states, by the names of the cases that pass them.
LIMITS = {
    "other integers": r"_(int16|uint16|uint32|uint64)$",
    "Attention": r"^attention.*(softcap|qk_matmul|nonpad|window|padded_kv)",
    "AveragePool": r"^averagepool.*dilations",
    "training": r"^(batchnorm.*training|training_dropout)",
    "ConvTranspose": r"^convtranspose_output_shape$",
    "blocks": r"quantizelinear_blocked",
    "Einsum": r"^einsum.*diagonal",
    "Gemm": r"^gemm.*(high_rank_transpose|empty_features)",
    "LSTM": r"^lstm.*peepholes",
    "MaxPool": r"^maxpool_with_argmax",
    "Mod": r"^mod.*float",
    "Pad": r"^negative_pad_(reflect|wrap|axes)",
    "Pow": r"^pow(_example|_bcast_array|_types.*)?$",
    "empty reductions": r"^reduce_(max|min|prod|log_sum_exp)_empty_set",
    "Resize": r"^resize.*(antialias|exclude_outside|tf_crop|not_larger|not_smaller|symmetric"
    r"|downsample_scales.*align_corners)",
    "RoiAlign": r"^roialign_mode_max",
}
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if _is_claimed(case)]


def _is_claimed(case):
    """The expanded cases are made of the others' ops. A graph has only NumPy's types."""
    graph, opsets = case.model.graph, protos.opsets_of(case.model)
    nodes = list(protos.nested(graph.node))
    return (
        "expanded" not in case.name
        and all(protos.op_name(node) in CLAIMED for node in nodes)
        and all(protos.schema_of(node, opsets).since_version <= LATEST_OPSET for node in nodes)
        and all(
            x.type.tensor_type.elem_type in protos.DTYPES for x in (*graph.input, *graph.output)
        )
    )


def _array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _with_settings(model, arrays):
    """The model with its settings as initializers, and the arrays for its other inputs."""
    model, fixed = protos.copied(model), set()
    for node in model.graph.node:
        formal = protos.schema_of(node, protos.opsets_of(model)).inputs
        for name, each in zip(node.input, formal, strict=False):
            is_key = (node.op_type, each.name) == ("Attention", "K")
            if {each.name, f"{node.op_type}.{each.name}"} & SETTINGS and not is_key:
                fixed.add(name)
    given = {x.name: array for x, array in zip(model.graph.input, arrays, strict=True)}
    model.graph.initializer.extend(numpy_helper.from_array(given.pop(x), x) for x in fixed - {""})
    if not given:
        model.graph.input.append(helper.make_tensor_value_info("idle", onnx.TensorProto.FLOAT, [1]))
    return model, list(given.values()) or [np.ones(1, np.float32)]


def _outcome(case):
    name = case.name.removeprefix("test_")
    is_limited = any(re.search(pattern, name) for pattern in LIMITS.values())
    inputs, expected = (list(map(_array, side)) for side in case.data_sets[0])
    model, inputs = _with_settings(case.model, inputs)
    try:
        graph = graphq.trace(model, tuple(inputs))
    except graphq.GraphqError as error:  # onnxruntime lacks some of them too
        if not is_limited or "onnxruntime refuses" not in str(error):
            raise
        return "beyond a stated limit"
    if host_ops(graph):
        assert is_limited, f"{host_ops(graph)} became a host op"
        return "beyond a stated limit"
    program, is_half = Program(graph), any(x.dtype == np.float16 for x in (*inputs, *expected))
    in_numpy = set(program.host_ops) - ({"cast"} if is_half else set())
    assert not in_numpy or any(x.dtype == np.float64 for x in inputs), f"NumPy runs {in_numpy}"
    for found, wanted in zip(program(inputs), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        rtol, atol = (2e-3, 2e-3) if is_half else (case.rtol, max(case.atol, 1e-6))
        if wanted.dtype.kind != "f":  # a kernel multiplies by the inverse of a scale
            rtol, atol = 0, int(model.graph.node[0].op_type in _QUANTIZING)
            found, wanted = (x.astype(np.int64) for x in (found, wanted))
        np.testing.assert_allclose(found, wanted, rtol, atol)
    return "passed in float64, partly in NumPy" if in_numpy else "passed"


def test_every_claimed_case_passes_on_generated_kernels(cases, capsys):
    outcomes, failures, covered = Counter(), {}, set()
    for case in cases:
        try:
            outcomes[outcome := _outcome(case)] += 1
        except (AssertionError, graphq.GraphqError) as error:
            failures[case.name] = " ".join(str(error).split())[:200]
            continue
        if outcome.startswith("passed"):
            covered.update(map(protos.op_name, protos.nested(case.model.graph.node)))
    with capsys.disabled():
        print(f"\nonnx {onnx.__version__}'s node tests, for {len(covered)} ops: {dict(outcomes)}")
    assert not failures, "\n".join(f"{name}: {why}" for name, why in failures.items())
    tested = {protos.op_name(node) for case in cases for node in case.model.graph.node}
    assert tested <= covered
    assert outcomes["passed"] > 600
