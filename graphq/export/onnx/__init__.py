"""A graph as an ONNX model, with Q/DQ nodes and run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from graphq.errors import GraphqError
from graphq.export.onnx import qdq
from graphq.export.onnx.builder import Builder
from graphq.export.onnx.control import described, live, write_nodes
from graphq.export.onnx.hosts import opsets_for
from graphq.export.onnx.integers import widened
from graphq.export.onnx.narrowing import with_narrow_weights
from graphq.export.onnx.operators import WRITERS, has_writer
from graphq.export.onnx.outputs import with_rounded_convs
from graphq.export.onnx.selection import with_standard_nms
from graphq.export.onnx.simplify import simplified
from graphq.export.wide_layers import with_wide_layers_in_float
from graphq.frontends.onnx import protos
from graphq.ir import DOUBLE, Graph, Node, Size, expanded, ops
from graphq.ir.blocks import Flows
from graphq.ir.ops.whole_layers import with_whole_layers
from graphq.notes import Notes

_LARGEST_WEIGHTS = 2_000_000_000


def to_onnx(
    graph: Graph, output_names: Sequence[str], notes: Notes | None, weight_bits: int
) -> bytes:
    opsets = opsets_for(graph)
    graph = with_wide_layers_in_float(with_rounded_convs(graph, notes or Notes()))
    _check(graph)
    graph = with_standard_nms(with_whole_layers(graph))
    graph = graph if weight_bits == 8 else with_narrow_weights(graph)
    graph = simplified(graph).rebuild(lambda _, node: expanded(node, keep=has_writer))
    graph = graph.rebuild(lambda _, node: widened(node))
    b = Builder(graph.inputs, output_names, opsets)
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
    nodes = live(b.nodes, outputs)
    read = {name for node in nodes for name in protos.reads(node)}
    constants = [tensor for tensor in b.initializers if tensor.name in read]
    body = helper.make_graph(nodes, "graphq", inputs, outputs, constants)
    model = protos.model_of(body, opsets)
    model.producer_name = "graphq"
    return bytes(model.SerializeToString())


def _check(graph: Graph) -> None:
    qdq.check_portable(graph)
    if sum(node.value.nbytes for node in graph.nodes if node.is_const) > _LARGEST_WEIGHTS:
        raise GraphqError("The weights are over the 2 GB of one ONNX file; use graphq.save.")
