import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
import safetensors.numpy

import graphq
from graphq.ir import OPS, Graph, Guard, ops
from graphq.ir.size import smaller
from graphq.model import Compiled
from graphq.plain import Plain
from graphq.signature import Signature, Slot
from graphq.store.document import from_bytes
from graphq.store.states import restored, state_of
from tests.store.samples import (
    CASES,
    NOTES,
    H,
    N,
    W,
    floats,
    given,
    inputs_for,
    model_of,
    sixteen_bits,
)


def reloaded(model, folder):
    graphq.save(model, folder / "m.graphq")
    return graphq.load(folder / "m.graphq")


def test_the_samples_use_every_op():
    used = {node.op.name for graph in CASES.values() for node in graph.nodes}
    assert set(OPS) - used == {"host"}


@pytest.mark.parametrize("name", CASES)
def test_every_op_is_read_back_as_it_was_written(name):
    before = CASES[name]
    after = from_bytes(state_of(Compiled(before))).graph
    assert str(after) == str(before)
    for old, new in zip(before.nodes, after.nodes, strict=True):
        assert (new.type, new.guards) == (old.type, old.guards)
        np.testing.assert_equal(dict(new.attrs), dict(old.attrs))


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_a_loaded_model_gives_the_same_bits_at_any_size(name, tmp_path):
    model = model_of(CASES[name])
    loaded = reloaded(model, tmp_path)
    for sizes in ({}, {"n": 1, "h": 4, "t": 9}):
        inputs = inputs_for(CASES[name], **sizes)
        np.testing.assert_equal(loaded(*inputs), model(*inputs))


def test_saving_again_gives_the_same_file(tmp_path):
    loaded = reloaded(model_of(CASES["cnn"], NOTES), tmp_path)
    graphq.save(loaded, tmp_path / "again.graphq")
    assert loaded._compiled.notes == NOTES
    assert (tmp_path / "again.graphq").read_bytes() == (tmp_path / "m.graphq").read_bytes()


def test_guards_on_sizes_are_kept(tmp_path):
    x = given("x", N, H, W)
    guard = Guard(smaller(H * H // W, 7) % 2, "==", 0, "forward branches on the height")
    loaded = reloaded(model_of(Graph((x,), (x + 1,), (guard,))), tmp_path)
    assert loaded._compiled.graph.guards == (guard,)
    assert loaded(floats(1, 4, 4)).shape == (1, 4, 4)
    with pytest.raises(graphq.GraphqError, match="branches on the height"):
        loaded(floats(1, 3, 3))


def test_a_users_op_is_saved_as_its_expression(tmp_path):
    @ops.expression_op
    def relu(x, *, alpha=2.0):
        return x + ops.sin(x * alpha) ** 2

    x = given("x", N, 4)
    loaded = reloaded(model_of(Graph((x,), (relu(x),))), tmp_path)
    values = floats(3, 4)
    np.testing.assert_allclose(loaded(values), values + np.sin(2 * values) ** 2, atol=1e-5)


def test_a_shared_weight_is_stored_once():
    x, weight = given("x", N, 100), floats(100, 100)
    y = ops.linear(ops.linear(x, weight, floats(100)), weight.copy(), floats(100))
    assert len(state_of(Compiled(Graph((x,), (y,))))) < 1.1 * weight.nbytes


def test_nested_inputs_and_results_keep_their_structure(tmp_path):
    @dataclasses.dataclass
    class Output:
        logits: object
        extras: object

    pair = collections.namedtuple("Pair", "left right")
    a, b = given("a", N), given("b", N)
    arguments = {"x": {"a": Slot(0), "more": [Slot(1)]}, "gain": 0.5}
    result = Output(Slot(0), {3: pair(Slot(1), None), "text": ("hello",)})
    graph = Graph((a, b), (a + b, a - b))
    signature = Signature(("x", "gain"), arguments, result)
    loaded = reloaded(Plain.of(Compiled(graph, signature)), tmp_path)
    x = {"more": [np.float32([1])], "a": np.float32([5])}
    y = pickle.loads(pickle.dumps(loaded(x, gain=0.5)))
    assert y.logits == y["logits"] == y[0] == 6
    assert y.extras[3].left == y.extras[3][0] == 4
    assert (y.extras[3].right, y.extras["text"]) == (None, ("hello",))
    for args, kwargs, message in [
        ((x, 0.25), {}, "gain was 0.5"),
        (({"a": x["a"]},), {}, "must hold"),
        ((), {}, "'x' is missing"),
        ((x,), {"x": x}, "both by position and by name"),
        ((x,), {"mask": x}, "input 'mask'"),
        ((x, 0.5, 1), {}, "3 positional"),
    ]:
        with pytest.raises(graphq.GraphqError, match=message):
            loaded(*args, **kwargs)


def test_the_safetensors_library_reads_and_rewrites_the_file(tmp_path):
    model, path = model_of(CASES["cnn"]), tmp_path / "m.graphq"
    graphq.save(model, path)
    tensors = safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert any(t.dtype == np.int8 and t.shape == (8, 3, 3, 3) for t in tensors.values())
    safetensors.numpy.save_file(tensors, tmp_path / "other.graphq", metadata)
    (x,) = inputs_for(CASES["cnn"])
    np.testing.assert_array_equal(graphq.load(tmp_path / "other.graphq")(x), model(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_loaded_model_can_be_copied(clone, tmp_path):
    loaded, (x,) = reloaded(model_of(CASES["cnn"]), tmp_path), inputs_for(CASES["cnn"])
    np.testing.assert_array_equal(clone(loaded)(x), loaded(x))


def test_a_state_dict_of_another_model_is_refused():
    with pytest.raises(graphq.GraphqError, match="same architecture"):
        restored(Compiled(CASES["cnn"]), state_of(Compiled(CASES["transformer"])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: graphq.save(object(), p / "m.graphq"), "Cannot save a object"),
        (lambda m, p: graphq.save(p / "m.graphq", m), "not a path"),
        (lambda m, p: graphq.save(m, p / "m.onnx"), "graphq.export"),
        (lambda m, p: graphq.save(m, p), "not a regular file"),
        (lambda m, p: graphq.export(m, p / "m.graphq"), "graphq.save"),
        (lambda m, p: graphq.load(p / "absent.graphq"), "absent.graphq: No such file"),
        (lambda m, p: graphq.load(p), "not a regular file"),
    ],
)
def test_a_wrong_call_is_named_and_writes_nothing(call, message, tmp_path):
    with pytest.raises(graphq.GraphqError, match=message):
        call(model_of(CASES["relu"]), tmp_path)
    assert not list(tmp_path.iterdir())


class Doubling:
    """A host op that is code, not data."""

    name, framework = "doubling", "torch"

    def __call__(self, arrays):
        return [arrays[0] * 2]

    def dump(self):
        raise graphq.GraphqError("doubling cannot be saved.")


def test_a_host_op_that_no_file_can_hold_still_pickles(tmp_path):
    x = given("x", N)
    model = model_of(Graph((x,), tuple(ops.host_results(Doubling(), [x + 1], [x.type]))))
    state = state_of(model._compiled)
    assert pickle.loads(pickle.dumps(model))(np.float32([2])) == 6
    assert restored(model._compiled, state)([np.float32([2])]) == [6]
    with pytest.raises(graphq.GraphqError, match="doubling cannot be saved"):
        graphq.save(model, tmp_path / "m.graphq")
    with pytest.raises(graphq.GraphqError, match="needs the op 'doubling'"):
        from_bytes(state)


def test_a_file_keeps_sixteen_bits(tmp_path):
    graph = sixteen_bits()
    model, [x] = model_of(graph), inputs_for(graph)
    graphq.save(model, tmp_path / "m.graphq")
    for loaded, saved in zip(graphq.load(tmp_path / "m.graphq")(x), model(x), strict=True):
        np.testing.assert_array_equal(loaded, saved)
