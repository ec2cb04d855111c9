"""Loops and branches mean the same wherever a graph goes."""

import json
import signal
from functools import partial

import numpy as np
import onnxruntime
import pytest

import graphq
from graphq import GraphqError
from graphq.ir import Graph, const, ops, reference
from graphq.ir.blocks import inner_nodes
from graphq.ir.flow import Nesting, Pass, branch_results, loop_results
from graphq.lowering import Program
from graphq.patterns import DEFAULT, rewrite
from graphq.store import container
from tests.store.samples import N, floats, fresh_sizes, model_of
from tests.support.flows import FLOWS, STEPS, X, assert_computes, counted, layer


def in_numpy(graph, folder):
    return partial(reference.run, graph)


def in_kernels(graph, folder):
    program = Program(graph)
    assert not program.host_ops
    return program


def rewritten(graph, folder):
    return Program(rewrite(graph, DEFAULT.checked(), inputs=[floats(2, 8), np.array(2)]).graph)


def loaded_twice(graph, folder):
    graphq.save(model_of(graph), path := folder / "m.graphq")
    graphq.load(path)
    model = graphq.load(path)
    return lambda arrays: model(*arrays) if graph.outputs[1:] else [model(*arrays)]


def in_onnx(graph, folder):
    graphq.export(model_of(graph), path := folder / "m.onnx")
    session = onnxruntime.InferenceSession(path)

    def run(arrays):
        last, *stacks = session.run(None, dict(zip(("x", "steps"), arrays, strict=True)))
        return [
            last,
            *(y.reshape(len(y), *last.shape) for y in stacks),
        ]  # an empty one has no sizes

    return run


@pytest.mark.parametrize("form", [in_numpy, in_kernels, rewritten, loaded_twice, in_onnx])
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_computes_what_its_code_does(name, form, tmp_path):
    graph, expected = FLOWS[name]
    assert_computes(form(graph, tmp_path), expected)


def test_what_no_pass_changes_is_worked_out_once():
    graph, _ = FLOWS["recurrence"]
    program = Program(graph)
    counts = zip(program.kernels, program.launches([floats(2, 8), np.array(5)]), strict=True)
    layers = {x.layer: n for kernel, n in counts for x in kernel.nodes if x.op is ops.linear}
    assert layers == {"invariant": 1, "state": 5}


def test_rules_rewrite_inside_a_body():
    outputs = counted([X], lambda h: ([ops.maximum(layer(h) * 0.5, 0)], []))
    graph = rewrite(Graph((X, STEPS), tuple(outputs)), DEFAULT).graph
    floats_ = [x.op.name for x in inner_nodes(graph.nodes) if x.dtype.kind == "f"]
    assert floats_ == ["carried", "linear", "relu"]


def test_the_guard_of_an_op_that_a_rule_removes_stays_in_its_body():
    yes, no = (ops.captured(X, depth=0, body=body) for body in range(2))
    paired = ops.reshape(ops.reshape(yes, shape=(N // 2, 16)), shape=(N, 8))
    outputs = branch_results(ops.less(0, STEPS), [-paired], [no], 0, fresh_sizes())
    program = Program(rewrite(Graph((X, STEPS), tuple(outputs)), DEFAULT).graph)
    np.testing.assert_equal(program([floats(3, 8), np.array(0)]), [floats(3, 8)])
    with pytest.raises(GraphqError, match="number of values"):
        program([floats(3, 8), np.array(1)])


def test_outside_its_loop_a_value_is_that_of_the_first_pass():
    graph, _ = FLOWS["growing"]
    [inner] = [x for x in graph.nodes if x.op is ops.linear]
    arrays = [floats(3, 8), np.array(4)]
    [wanted] = reference.run(Graph((X,), (layer(X),)), arrays[:1])
    for run in (Program, partial(in_numpy, folder=None)):
        found = run(graph.with_outputs([inner, *graph.outputs]))(arrays)
        np.testing.assert_allclose(found[0], wanted, 1e-5, 1e-5)
        assert len(found[1]) == 7


def test_a_host_op_runs_in_every_pass_of_nested_loops_and_sees_its_state():
    seen, nesting = [], Nesting()

    class Call:
        name = "watch"

        def __call__(self, arrays):
            seen.append(arrays[0].item())
            return list(arrays)

    def step(total):
        with nesting.body():
            return [ops.host_results(Call(), nesting.pinned([total]), [total.type])[0] + 1], []

    def outer_step(total):
        with nesting.body():
            return [total + counted([const(10)], step, 1)[0]], []

    graph = Graph((STEPS,), tuple(counted([const(0)], outer_step)))
    assert Program(graph)([np.array(2)]) == reference.run(graph, [np.array(2)]) == [24]
    assert seen == [10, 11] * 4


def test_a_result_is_never_the_callers_array():
    x = floats(2, 8)
    assert not np.shares_memory(Program(FLOWS["recurrence"][0])([x, np.array(0)])[0], x)


def test_values_of_different_sizes_cannot_be_stacked():
    outputs = counted([X], lambda h: ([ops.concat(h, h, axis=0)], [h]))
    with pytest.raises(GraphqError, match=r"shapes \(1, 8\) and \(2, 8\)"):
        Program(Graph((X, STEPS), tuple(outputs)))([floats(1, 8), np.array(2)])


def test_a_signal_ends_an_endless_loop():
    def interrupt(*_):
        raise KeyboardInterrupt

    def body(state):
        return Pass(const(True), [ops.tanh(state[0])])

    program = Program(Graph((X,), tuple(loop_results(const(True), [X], body, 0, fresh_sizes()))))
    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    with pytest.raises(KeyboardInterrupt):
        program([floats(2, 8)])
    signal.signal(signal.SIGVTALRM, before)


def test_a_loop_that_never_ends_on_made_up_values_is_reported_all_the_same():
    def body(state):
        return Pass(ops.equal(STEPS, 0), [ops.tanh(layer(state[0]))])

    graph = Graph((X, STEPS), tuple(loop_results(const(True), [X], body, 0, fresh_sizes())))
    assert [row.name for row in graphq.report(model_of(graph)).layers] == ["fc"]


def last(model, op):
    return [node for node in model["nodes"] if node["op"] == op][-1]


@pytest.mark.parametrize(
    ("op", "change", "why"),
    [
        ("carried", lambda attrs: attrs.update(index=7), "carries a value"),
        ("carried", lambda attrs: attrs.update(depth=3), "read outside"),
        ("carried", lambda attrs: attrs["type"].update(shape=[5, 8]), "carries a value|agree"),
        ("loop", lambda attrs: attrs.update(depth=8), "nest at most 8"),
        ("loop", lambda attrs: attrs["state"].pop(), "dtypes and ranks"),
    ],
)
def test_a_damaged_loop_is_refused(op, change, why, tmp_path):
    graphq.save(model_of(FLOWS["recurrence"][0]), path := tmp_path / "m.graphq")
    text, tensors = container.read(path.read_bytes())
    change(last(model := json.loads(text), op)["attrs"])
    path.write_bytes(b"".join(container.pieces(json.dumps(model), tensors)))
    with pytest.raises(GraphqError, match=why):
        graphq.load(path)


def test_a_size_of_the_state_cannot_be_an_outer_one_too():
    h = ops.carried(const(floats(9, 8)), depth=0, index=0, type=X.type)
    attrs = {"depth": 0, "state": (X.type,), "results": (X.type,)}
    loop = ops.loop(const(True), const(False), h.inputs[0], h + X, **attrs)
    with pytest.raises(GraphqError, match="both inside a loop and outside"):
        Program(Graph((X,), tuple(ops.items(loop))))


def test_a_state_that_breaks_its_declared_size_is_refused_before_a_kernel_reads_it():
    h = ops.carried(X, depth=0, index=0, type=X.type)
    attrs = {"depth": 0, "state": (X.type,), "results": (X.type,)}
    loop = ops.loop(const(True), const(True), X, ops.slice_(h, axis=0, start=1, stop=N), **attrs)
    with pytest.raises(GraphqError, match="loop carries has shape"):
        Program(Graph((X,), tuple(ops.items(loop))))([floats(4, 8)])
