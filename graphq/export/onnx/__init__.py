"""A graph as an ONNX model, with Q/DQ nodes and run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from graphq.errors import GraphqError
from graphq.export.onnx import qdq
from graphq.export.onnx.builder import Builder
from graphq.export.onnx.control import described, live, names_read, write_nodes
from graphq.export.onnx.integers import widened
from graphq.export.onnx.narrowing import with_narrow_weights
from graphq.export.onnx.operators import WRITERS, has_writer
from graphq.export.onnx.outputs import with_rounded_convs
from graphq.export.onnx.selection import with_standard_nms
from graphq.export.onnx.simplify import simplified
from graphq.export.wide_layers import with_wide_layers_in_float
from graphq.ir import DOUBLE, Graph, Node, Size, expanded, ops
from graphq.ir.blocks import Flows
from graphq.ir.ops.whole_layers import with_whole_layers
from graphq.notes import Notes

_OPSET, _IR_VERSION = 20, 9
_LARGEST_WEIGHTS = 2_000_000_000


def to_onnx(
    graph: Graph, output_names: Sequence[str], notes: Notes | None, weight_bits: int
) -> bytes:
    graph = with_wide_layers_in_float(with_rounded_convs(graph, notes or Notes()))
    _check(graph)
    graph = with_standard_nms(with_whole_layers(graph))
    graph = graph if weight_bits == 8 else with_narrow_weights(graph)
    graph = simplified(graph).rebuild(lambda _, node: expanded(node, keep=has_writer))
    graph = graph.rebuild(lambda _, node: widened(node))
    b = Builder(graph.inputs, output_names)
    write_nodes(b, Flows().order(graph.outputs))
    b.layer = ""
    zeros = [b.zero_if(guard) for guard in graph.guards]
    for node, name in zip(graph.outputs, output_names, strict=True):
        value = b[node]
        for zero in zeros:
            value = b("Reshape", value, b("Add", b("Shape", value), zero), allowzero=1)
        b("Identity", value, output=name)
    inputs = [described(node.type, node.attrs["name"]) for node in graph.inputs]
    outputs = [described(x.type, name) for x, name in zip(graph.outputs, output_names, strict=True)]
    read = names_read(nodes := live(b.nodes, outputs))
    constants = [tensor for tensor in b.initializers if tensor.name in read]
    body = helper.make_graph(nodes, "graphq", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="graphq"
    )
    return bytes(model.SerializeToString())


def _check(graph: Graph) -> None:
    if hosts := sorted({n.attrs["call"].name for n in graph.nodes if n.op is ops.host}):
        raise GraphqError(
            f"ONNX cannot hold the ops that graphq leaves to the framework: {', '.join(hosts)}. "
            "Replace them with a rule, or use graphq.save."
        )
    qdq.check_portable(graph)
    if sum(node.value.nbytes for node in graph.nodes if node.is_const) > _LARGEST_WEIGHTS:
        raise GraphqError("The weights are over the 2 GB of one ONNX file; use graphq.save.")
