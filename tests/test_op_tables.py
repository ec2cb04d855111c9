"""Each primitive op is in every table, and means there what it does in NumPy.

A failure is named for the op and the table. Any other op can fall back on its expansion.
"""

from pathlib import Path

import numpy as np
import onnxruntime
import paddle
import pytest
import torch

import graphq
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from graphq.frontends.torch.emitting.functions import FUNCTIONS
from graphq.ir import OPS, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.size import resolve
from graphq.model import Compiled
from graphq.store.graphs import attribute_types
from tests.store.samples import CASES, inputs_for, model_of
from tests.support.paddle_models import predict, predictor

DOCS = Path(__file__).parents[1] / "docs"
PLUMBING = ("input", "const", "host", "item", "carried", "captured", "loop", "branch", "count_to")
PRIMITIVES = [name for name, op in OPS.items() if op.expand is None and name not in PLUMBING]


def sample_of(name):
    graphs = [g for g in CASES.values() if any(node.op.name == name for node in g.nodes)]
    assert graphs, f"tests/store/samples.py has no graph with {name}"
    return CASES.get(name) or min(graphs, key=lambda graph: len(graph.nodes))


def lowering(graph, arrays, folder):
    compiled = Compiled(graph)
    assert not compiled.program.host_ops
    return compiled(arrays)[0]


def torch_emitter(graph, arrays, folder):
    known = bind_inputs(graph, arrays)

    def compute(node, operands):
        if node.op.expand or node.op.name == "item":
            return reference.compute(node, operands, known)
        attrs = {key: resolve(value, known) for key, value in node.attrs.items()}
        attrs |= {} if operands else {"device": "cpu"}
        result = FUNCTIONS[node.op.name](*map(torch.tensor, operands), **attrs)
        return [y.numpy() for y in result] if node.op.has_items else result.numpy()

    given = dict(zip(graph.inputs, arrays, strict=True)) | {x: x.value for x in graph.constants}
    return next(graph.walk.values(given, compute))


def paddle_emitter(graph, arrays, folder):
    return Interpreter(graph, list(map(paddle.to_tensor, arrays))).run({})[0].numpy()


def onnx_writer(graph, arrays, folder):
    graphq.export(model_of(graph), path := folder / "m.onnx")
    return onnxruntime.InferenceSession(path).run(None, {"x": arrays[0]})[0]


def paddle_writer(graph, arrays, folder, name="m.json"):
    graphq.export(model_of(graph), folder / name)
    return predict(predictor(folder / name), *arrays)[0]


def legacy_paddle_writer(graph, arrays, folder):
    return paddle_writer(graph, arrays, folder, "m.pdmodel")


@pytest.mark.parametrize(
    "table",
    [lowering, torch_emitter, paddle_emitter, onnx_writer, paddle_writer, legacy_paddle_writer],
)
@pytest.mark.parametrize("name", PRIMITIVES)
def test_an_op_is_in_a_table(name, table, tmp_path):
    if (name, table) == ("roi_align", torch_emitter):
        pytest.importorskip("torchvision")
    graph = sample_of(name)
    arrays = inputs_for(graph)
    (wanted,) = reference.run(graph, arrays)
    np.testing.assert_allclose(table(graph, arrays, tmp_path), wanted, 1e-4, 1e-4, strict=True)


def test_every_primitive_has_a_reference():
    assert [name for name in PRIMITIVES if OPS[name].compute is None] == []


def test_every_op_with_attributes_is_in_the_file_formats_table():
    table = (DOCS / "file-format.md").read_text("utf-8").partition("| Op | Attributes |")[2]
    names = [name for name, op in OPS.items() if attribute_types(op)]
    assert [name for name in names if f"`{name}`" not in table.partition("\n\n")[0]] == []
