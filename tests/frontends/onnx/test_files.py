"""Files in every state, external data, and the model that is left as it was."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import graphq
from graphq.ir import reference
from tests.support.onnx_models import (
    agreeing,
    assert_same,
    floats,
    in_runtime,
    model_of,
    network,
    one_op,
)

X = floats(2, 3, 8, 8)


@pytest.fixture
def path(tmp_path):
    """A model with all its weights in a second file."""
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(network(), folder / "m.onnx", **options)
    return folder / "m.onnx"


def edited(path, **entries):
    """With other entries for the external data of each tensor in turn."""
    model = onnx.load(path, load_external_data=False)
    for index in range(2):  # a small one stays in the message, and a large one does not
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        for entry in copy.graph.initializer[index].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.write_bytes(copy.SerializeToString())
        yield path


def test_external_data_is_read_and_no_file_is_changed(path):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    fused = graphq.fuse(path, X)
    assert_same(fused(X), in_runtime(network(), X))
    assert graphq.report(fused).messages == ()
    with pytest.raises(graphq.GraphqError, match="overwrite"):
        graphq.export(fused, path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    graphq.export(fused, path, overwrite=True)
    assert_same(in_runtime(path, X), [fused(X)])


def test_a_cache_of_links_is_read(path, tmp_path):
    (links := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        (links / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert graphq.trace(links / "m.onnx", None).output_names == ("y",)


@pytest.mark.parametrize("way", ["up", "absolute", "link", "folder link", "absolute inside"])
def test_external_data_outside_the_folder_is_refused(way, path, tmp_path):
    (outside := tmp_path / "other.data").write_bytes(path.with_name("m.data").read_bytes())
    path.with_name("link").symlink_to(outside)
    path.with_name("folder").symlink_to(tmp_path)
    locations = {"up": "../other.data", "absolute": outside, "link": "link"}
    locations |= {"folder link": "folder/other.data", "absolute inside": path.with_name("m.data")}
    for each in edited(path, location=locations[way]):
        with pytest.raises(graphq.GraphqError, match="outside the model's folder"):
            graphq.trace(each, None)


@pytest.mark.parametrize(
    "entries",
    [
        *({"offset": text} for text in (-4, 10**9, "x", "9" * 5000)),
        *({"length": text} for text in (-1, 10**15, 8, 7, "")),
        *({"location": text} for text in ("none", "", ".", "pipe", "a\0b", "n" * 5000)),
    ],
    ids=lambda entries: str(entries)[:24],
)
def test_external_data_that_is_not_there_is_refused(entries, path):
    os.mkfifo(path.with_name("pipe"))
    for each in edited(path, **entries):
        with pytest.raises(graphq.GraphqError, match=r"Cannot read .*m\.onnx"):
            graphq.trace(each, None)


def test_a_proto_cannot_name_files(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model = onnx.load(path, load_external_data=False)
    hidden = one_op("Add", "float[16, 3, 3, 3] x", "x", "k")
    hidden.graph.node.add(op_type="Constant", output=["k"]).attribute.append(
        onnx.helper.make_attribute("value", model.graph.initializer[0])
    )
    for each in (model, hidden):
        with pytest.raises(graphq.GraphqError, match="not loaded"):
            graphq.trace(each, None)


def test_a_proto_is_left_as_it_was():
    model = network("r = LRN <size = 3> (n)")
    before = model.SerializeToString()
    graphq.fuse(model, X)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "not an ONNX model"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (network().SerializeToString()[:-2000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "There is no file"),
    ],
    ids=["empty", "text", "short", "pointer", "missing"],
)
def test_a_file_that_is_no_model_is_named(data, why, tmp_path):
    if data is not None:
        (tmp_path / "m.ONNX").write_bytes(data)
    with pytest.raises(graphq.GraphqError, match=why):
        graphq.quantize(str(tmp_path / "m.ONNX"), X)


def test_damage_anywhere_gives_a_graph_or_an_error(tmp_path):
    model = network("s = Shape(n)  l = LRN <size = 3> (n)  r = Reshape(l, s)")
    data, random, refused = model.SerializeToString(), np.random.default_rng(0), 0
    structure = [at for at in range(len(data)) if at < 450 or at > len(data) - 150]
    for at in random.choice(structure, 150):
        damaged = bytearray(data)
        damaged[at] = random.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            reference.run(graphq.trace(tmp_path / "m.onnx", X), [X])
        except graphq.GraphqError:
            refused += 1
    assert 50 < refused < 150


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (model_of("float[n] x", "y = Add(x, z)"), "'z', which nothing makes"),
        (model_of("float[n] x", "y = Add(x, z)  z = Neg(y)"), "cycle"),
        (model_of("float[n] x", "y = Abs(x)  y = Neg(x)"), "'y' twice"),
        (model_of("float[n] x", "y = Add(x, k)", k=[1]), "onnxruntime refuses"),
        (model_of("float[n] x", "y = Concat(x, x)"), "axis"),
        (model_of("float[n] x", "y = mine.Op(x)"), "'mine.Op'"),
        (model_of("float[n] x", "y = com.microsoft.EPContext(x)"), "EPContext"),
        (model_of("float[n] x", "y = Abs(x)", opset=99), "upgrade onnx"),
        (model_of("string[n] x", "y = Identity(x)"), "input 'x' is not a tensor of numbers"),
        (model_of("float[n] x", "y = SequenceConstruct(x)"), "output 'y' is not a tensor"),
        (model_of("float[] x", "y = Abs(x)"), "give example inputs"),
        (model_of("float[1] x", "y = Expand(x, k)", k=[2**20, 2**20]), "limit"),
        (model_of("float[1] x", "y = Reshape(x, k)", k=[1] * 17), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_read_says_why(model, why):
    with pytest.raises(graphq.GraphqError, match=why):
        graphq.trace(model, None)


def test_sizes_cannot_grow_without_bound():
    squares = " ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(12))
    total = "shape = Shape(x)  a, b, c = Split(shape)  t = Add(a, b)  s0 = Add(t, c)"
    nodes = f"{total}  {squares}  y = Expand(x, s12)"
    graph = graphq.trace(model_of("float[a, b, c] x", nodes), None)
    assert len(str(graph)) < 10**6


def test_nodes_need_no_order_and_no_names_of_their_own():
    model = network("r = LRN <size = 3> (n)  dead = mine.Unknown(n)")
    nodes = list(reversed(model.graph.node))
    for node in nodes:
        node.name = "same" if node.op_type == "Conv" else ""
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes,
            "m",
            *(getattr(model.graph, field) for field in ("input", "output", "initializer")),
        )
    )
    fused = graphq.fuse(model, X)
    assert_same(fused(X), in_runtime(network("r = LRN <size = 3> (n)"), X))
    assert graphq.report(fused).messages == ()


def test_an_initializer_that_is_also_an_input_is_a_constant():
    model = model_of("float[2] k, float[n, 2] x", "y = Mul(x, k)", k=[2.0, 3.0])
    assert_same(graphq.fuse(model, None)(floats(4, 2)), [floats(4, 2) * np.float32([2, 3])])
    with pytest.raises(graphq.GraphqError, match="'k' has an initializer"):
        graphq.fuse(model, {"x": floats(4, 2), "k": floats(2)})


def test_a_sparse_initializer_is_read():
    model = model_of("float[n, 3] x", "y = Add(x, k)")
    parts = numpy_helper.from_array(np.float32([5]), "k"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
    agreeing(model, floats(2, 3))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "t = Slice <starts = [1], ends = [-1], axes = [2]> (x)  y = Clip <max = 0.5> (t)"),
        (7, "y = Upsample <scales = [1.0, 1.0, 3.0, 1.5]> (x)"),
        (9, 'y = Upsample <mode = "linear"> (x, up)'),
        (10, 'y = Resize <mode = "linear"> (x, down)'),
        (10, "y = Resize(x, down)"),
        (10, "y = Resize(x, up)"),
        (10, "t = Pad <pads = [0, 0, 1, 0, 0, 0, 2, 1], value = 2.0> (x)  y = Softmax(t)"),
    ],
)
def test_older_opsets_are_converted(opset, nodes):
    constants = {"up": [1, 1, 2, 1.5], "down": [1, 1, 0.75, 0.375]}
    model = model_of("float[n, 3, h, w] x", nodes, "float[a, b, c, d] y", opset, **constants)
    agreeing(model, X)


def test_free_sizes_have_the_files_names():
    model = model_of(
        "float[batch, length, ?] x, float[batch, side, side] z", "y = Abs(x) w = Abs(z)", "y, w"
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    shapes = [str(x.type) for x in graphq.trace(model, None).inputs]
    assert shapes == ["float32[batch, past_1, axis2]", "float32[batch, side, side]"]
    agreeing(model, (floats(1, 2, 3), floats(2, 4, 5)))


def test_an_input_with_no_shape_takes_the_examples_rank():
    agreeing(model_of("float[] x", "y = Softmax(x)"), floats(2, 3), floats(4, 5))


def test_half_precision_is_computed_in_float32_and_keeps_its_types(tmp_path):
    nodes = "m = MatMul(x, w)  a = Atan(m)  t = Cast <to = 1> (a)  y = Cast <to = 10> (t)"
    model = model_of(
        "float16[n, 64] x", nodes, "float16[n, 32] y", w=floats(64, 32).astype("f2") / 8
    )
    x = floats(8, 64).astype("f2")
    graphq.export(fused := graphq.fuse(model, x), tmp_path / "m.onnx")
    graphq.save(quantized := graphq.quantize(model, x), tmp_path / "m.graphq")
    assert graphq.report(quantized).int8_fraction == 1
    for found in (fused(x), in_runtime(tmp_path / "m.onnx", x)):
        assert_same(found, in_runtime(model, x), 2e-3)
    assert_same(graphq.load(tmp_path / "m.graphq")(x), in_runtime(model, x), 0.05)
    assert model.graph.initializer[0].data_type == TensorProto.FLOAT16


def test_doubles_keep_their_digits_until_a_product():
    nodes = "t = Sub(x, start)  y = Gemm(t, w, b)"
    constants = {"start": np.array(1e9), "w": floats(4, 3).astype("f8"), "b": np.ones(3)}
    model, x = model_of("double[n, 4] x", nodes, **constants), floats(5, 4).astype("f8") + 1e9
    assert_same(graphq.fuse(model, x)(x), in_runtime(model, x))


def test_save_does_not_replace_the_sources_data(tmp_path):
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(network(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    before = data.read_bytes()
    with pytest.raises(graphq.GraphqError, match="replace the source"):
        graphq.save(graphq.fuse(path, None), data)
    assert data.read_bytes() == before
