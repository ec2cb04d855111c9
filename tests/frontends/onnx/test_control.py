"""If, Loop and functions."""

import numpy as np
import pytest

import graphq
from graphq.ir import reference
from tests.support.onnx_models import (
    agreeing,
    assert_same,
    decibels,
    floats,
    in_runtime,
    model_of,
    op_names,
)

ROWS, X = "float[n, 16] x", floats(3, 16)
LOOP = """
    outer = Tanh(x)
    y, steps = Loop({}, x) <body = b (int64 i, bool on, float[n, 16] h) => (again, next, each) {{
        ["/cell/MatMul"] product = MatMul(h, w)
        total = Add(product, outer)
        next = {}(total)
        number = Cast <to = 1> (i)
        each = Mul(next, number)
        again = {}
    }}>
"""


def looping(limits="most, go", activation="Tanh", again="Less(i, two)"):
    nodes = LOOP.format(limits, activation, again)
    return model_of(f"{ROWS}, int64 most, bool go", nodes, "y, steps", w=floats(16, 16) / 4, two=2)


def calls(*settings):
    return [(X, np.array(most), np.array(go)) for most, go in settings]


@pytest.mark.parametrize(
    ("limits", "again"),
    [("most, go", "Less(i, two)"), ('"", go', "Less(i, two)"), ('most, ""', "Identity(on)")],
)
def test_a_loop_ends_at_its_count_or_its_condition(limits, again):
    graph = agreeing(looping(limits, again=again), *calls((2, True), (9, True), (1, True)))
    assert {"loop", "linear"} <= set(op_names(graph))


def test_a_loop_may_make_no_pass():
    graph = graphq.trace(looping(), None)
    for arrays in calls((0, True), (5, False)):
        assert_same(reference.run(graph, arrays), [X, np.zeros((0, 3, 16), np.float32)])


def test_a_condition_that_the_standard_would_ignore_is_left_to_onnxruntime():
    agreeing(looping('most, ""'), *calls((9, True)), hosts=["Loop"])


def test_a_body_is_quantized_and_exported_with_its_host_op(tmp_path):
    model, (arrays,) = looping(activation="Atan"), calls((3, True))
    quantized = graphq.quantize(model, arrays, qconfig=graphq.QConfig.portable())
    report = graphq.report(quantized)
    assert (report.host_ops, report.int8_fraction) == (("Atan",), 1)
    graphq.export(quantized, tmp_path / "m.onnx")
    for found in (quantized(*arrays), in_runtime(tmp_path / "m.onnx", *arrays)):
        assert decibels(in_runtime(model, *arrays)[1], found[1]) > 25


def test_a_loop_over_a_sequence_is_one_host_op_with_the_outer_values(tmp_path):
    nodes = """
        outer = Relu(x)
        empty = SequenceEmpty()
        rows = Loop(three, "", empty) <body = b (int64 i, bool on, seq(float) old) => (again, new) {
            new = SequenceInsert(old, outer)
            again = Identity(on)
        }>
        y = ConcatFromSequence <axis = 1> (rows)
    """
    model = model_of(ROWS, nodes, three=3)
    agreeing(model, X, hosts=["Loop"])
    graphq.export(graphq.fuse(model, X), tmp_path / "m.onnx")
    assert_same(in_runtime(tmp_path / "m.onnx", X), in_runtime(model, X))


def test_each_way_of_a_branch_has_its_own_names_and_runs_only_when_taken():
    nodes = """
        is_inside = Less(at, three)
        y = If(is_inside) <
            then_branch = a () => (row) { t = Gather(x, at)  row = Neg(t) },
            else_branch = b () => (all) { t = ReduceSum <keepdims = 0> (x, zero)  all = Abs(t) }
        >
    """
    model = model_of(f"{ROWS}, int64 at", nodes, three=3, zero=[0])
    assert "branch" in op_names(agreeing(model, (X, np.array(1)), (X, np.array(7))))


SQUEEZE = """
    size = Shape <end = 1> (x)
    is_one = Equal(size, one)
    y = If(is_one) <
        then_branch = a () => (less) { less = Squeeze(x, zero) },
        else_branch = b () => (same) { same = Identity(x) }
    >
"""


def test_a_branch_that_fixed_sizes_decide_is_gone():
    graph = agreeing(model_of("float[1, t] x", SQUEEZE, one=[1], zero=[0]), X[:1])
    assert op_names(graph) == ["reshape"]


@pytest.mark.parametrize(("example", "other"), [(X[:1], X), (X, X[:1])])
def test_a_branch_between_ranks_follows_the_example_and_refuses_the_other_way(example, other):
    graph = agreeing(model_of(ROWS, SQUEEZE, one=[1], zero=[0]), example)
    with pytest.raises(graphq.GraphqError):
        reference.run(graph, [other])


FUNCTIONS = """
    <domain: "own", opset_import: ["" : 16]>
    Leaky <slope: float = 0.3> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    <domain: "own", opset_import: ["" : 17, "own" : 1]>
    Twice <slope> (a) => (b) { t = own.Leaky(a)  b = own.Leaky <slope: float = @slope> (t) }
"""


def test_functions_are_read_with_their_attributes_and_defaults():
    model = model_of(ROWS, "t = own.Twice <slope = 0.5> (x)  y = own.Twice(t)", functions=FUNCTIONS)
    (found,) = reference.run(graphq.trace(model, X), [X])
    np.testing.assert_allclose(found, np.where(X < 0, X * 0.5 * 0.3**3, X), 1e-5)


def test_functions_that_never_end_or_grow_past_the_limit_are_refused():
    head = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    doubling = [
        f"{head} F{i} (a) => (b) {{ t = own.F{i + 1}(a) b = own.F{i + 1}(t) }}" for i in range(30)
    ]
    for last, why in [("Relu", "over the format's limit"), ("own.F0", "cycle")]:
        functions = " ".join([*doubling, f"{head} F30 (a) => (b) {{ b = {last}(a) }}"])
        with pytest.raises(graphq.GraphqError, match=why):
            graphq.trace(model_of(ROWS, "y = own.F0(x)", functions=functions), None)


def test_a_scan_is_a_host_op():
    nodes = """
        y, z = Scan <num_scan_inputs = 1, body = b (float[16] old, float[16] row) => (new, each) {
            new = Add(old, row)
            each = Mul(new, factor)
        }> (start, x)
    """
    model = model_of(ROWS, nodes, "y, z", start=floats(16), factor=2.0)
    agreeing(model, X, floats(5, 16), hosts=["Scan"])


@pytest.mark.parametrize(("axis", "hosts"), [(0, []), (1, []), (-1, []), (1, ["Loop"])])
def test_a_loop_that_only_appends_what_is_then_stacked_is_read(axis, hosts):
    more = "count = SequenceLength(old) k = Cast <to = 1> (count)" if hosts else "k = Identity(one)"
    nodes = f"""
        empty = SequenceEmpty()
        rows, last = Loop(three, , empty, x) <body = b (int64 i, bool on, seq(float) old, h)
        => (again, new, next) {{
            {more}
            next = Add(h, k)
            new = SequenceInsert(old, next)
            again = Identity(on)
        }}>
        y = ConcatFromSequence <axis = {axis}, new_axis = 1> (rows)
    """
    model = model_of("float[n, 4] x", nodes, three=3, one=1.0)
    agreeing(model, floats(2, 4), floats(5, 4), hosts=hosts)
