import json

import numpy as np
import pytest
import safetensors.numpy

import graphq
from graphq.lowering import compilation
from graphq.model import Compiled
from graphq.store import container, limits
from graphq.store.states import state_of
from tests.store.fuzz import fuzz
from tests.store.samples import CASES

WHOLE = state_of(Compiled(CASES["cnn"]))


@pytest.fixture
def refused(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "compile", lambda *_: pytest.fail("Code was generated."))

    def check(data, message):
        (tmp_path / "bad.graphq").write_bytes(data)
        with pytest.raises(graphq.GraphqError, match=rf"bad\.graphq.*{message}"):
            graphq.load(tmp_path / "bad.graphq")

    return check


def crafted(*nodes, shape=(2, 3), sizes=(), **fields):
    """A file with a right checksum, whose node 0 is an input."""
    first = {"op": "input", "attrs": {"name": "x", "type": {"dtype": "float32", "shape": shape}}}
    model, tensors = container.read(WHOLE)
    graph = {"nodes": [first, *nodes], "outputs": [len(nodes)], "sizes": sizes, **fields}
    return b"".join(container.pieces(json.dumps(json.loads(model) | graph), tensors))


def node(op, *inputs, **attrs):
    return {"op": op, "inputs": inputs, "attrs": attrs}


def size(place):
    return {"size": place}


N, M = ["symbol", "n"], ["symbol", "m"]
ITEM = {"index": 0, "type": {"dtype": "int64", "shape": [9]}}
DEEP = json.loads('{"list":[' * 100 + '{"tensor":0}' + "]}" * 100)
DAMAGED = {
    "empty": b"",
    "cut short": WHOLE[:-1],
    "ends inside its header": WHOLE[:100],
    "checksum": WHOLE[:-1] + bytes([WHOLE[-1] ^ 1]),
    "checksum does not match": WHOLE.replace(b"stem", b"stew"),
    "format '3'.*upgrade": WHOLE.replace(b'"graphq":"1"', b'"graphq":"3"'),
    "not a .graphq file": b"PK\3\4" + bytes(100),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "not one written by graphq": safetensors.numpy.save({"w": np.zeros(3)}),
    "header is not JSON": (200_005).to_bytes(8, "little") + b'{"a":' + b"[" * 200_000,
    "header's size.*limit": (1 << 40).to_bytes(8, "little") + b"{}",
    "no op 'system'": crafted(node("system", 0)),
    "node that is not there": crafted(node("relu", 1)),
    "not there": crafted(node("relu", -1)),
    "not a valid int": crafted(node("softmax", 0, axis="1")),
    "not a valid float": crafted(node("leaky_relu", 0, slope="1; ret void")),
    "not a valid dtype": crafted(node("cast", 0, dtype="object")),
    "no attribute 'colour'": crafted(node("relu", 0, colour=1)),
    "number of values must stay": crafted(node("reshape", 0, shape=[7])),
    "slice must lie inside": crafted(node("slice", 0, axis=0, start=0, stop=3)),
    "must read a host op": crafted(node("item", 0, **ITEM)),
    "not a valid HostCall": crafted(node("host", call={"framework": "os", "data": "t0"})),
    "cannot be negative": crafted(shape=[-1]),
    "No input fixes the size n": crafted(node("arange", count=size(0)), sizes=[N]),
    "cannot name a size": crafted(sizes=[["symbol", "a b"]]),
    "guard is not known": crafted(guards=[{"left": 1, "relation": "<", "right": 2, "why": ""}]),
    "malformed": crafted(node("pad", 0, padding=[[0, 0]] * 2), sizes=None),
    "size in bytes.*limit": crafted(node("expand", 0, shape=[2**40, 2, 3])),
    "length of an attribute.*limit": crafted(shape=[1] * 17),
    "number of nodes.*limit": crafted(nodes=[0] * (limits.NODES + 1)),
    "nesting of the inputs.*limit": crafted(
        signature={"positional": [], "arguments": {"x": DEEP}, "result": {"tensor": 0}}
    ),
    "nesting of a run-time size.*limit": crafted(
        sizes=[N, M, *(["floordiv", size(i), size(0)] for i in range(1, 100))]
    ),
    "terms in a run-time size.*limit": crafted(
        sizes=[N, M, ["sum", [size(0)], [size(1)], [1]], ["sum", [size(2)] * 60]]
    ),
    "length of a run-time size.*limit": crafted(
        sizes=[N, M, *(["floordiv", size(i), size(i - 1)] for i in range(1, 60))]
    ),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_refused_by_name_before_any_code_is_generated(message, refused):
    refused(DAMAGED[message], message)


def test_the_crafted_files_are_sound_but_for_their_damage(tmp_path):
    (tmp_path / "m.graphq").write_bytes(crafted(node("relu", 0)))
    assert graphq.load(tmp_path / "m.graphq")(-np.ones((2, 3), np.float32)).max() == 0


def test_fuzzed_files_run_or_are_refused():
    outcomes = fuzz(120)
    assert set(outcomes) <= {"ran", "refused at load", "refused at run"}
    assert len(outcomes["ran"]) > 10
    assert len(outcomes["refused at load"]) > 10
