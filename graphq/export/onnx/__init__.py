"""A graph as an ONNX model, with Q/DQ nodes and run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import helper

from graphq.errors import GraphqError
from graphq.export.onnx import qdq
from graphq.export.onnx.builder import Builder
from graphq.export.onnx.integers import widened
from graphq.export.onnx.narrowing import with_narrow_weights
from graphq.export.onnx.operators import WRITERS, has_writer
from graphq.export.onnx.outputs import with_rounded_convs
from graphq.export.onnx.simplify import simplified
from graphq.export.wide_layers import with_wide_layers_in_float
from graphq.ir import DOUBLE, Graph, Node, Size, expanded, ops
from graphq.ir.ops.whole_layers import with_whole_layers
from graphq.notes import Notes

_OPSET, _IR_VERSION = 20, 9
_LARGEST_WEIGHTS = 2_000_000_000


def to_onnx(
    graph: Graph, output_names: Sequence[str], notes: Notes | None, weight_bits: int
) -> bytes:
    graph = with_wide_layers_in_float(with_rounded_convs(graph, notes or Notes()))
    _check(graph)
    graph = with_whole_layers(graph)
    graph = graph if weight_bits == 8 else with_narrow_weights(graph)
    graph = simplified(graph).rebuild(lambda _, node: expanded(node, keep=has_writer))
    graph = graph.rebuild(lambda _, node: widened(node))
    b = Builder(graph.inputs, output_names)
    for node in graph.nodes:
        if not node.is_const and node.op is not ops.input_:
            _check_type(node)
            b.layer = node.layer
            b.values[node] = WRITERS[node.op.name](b, node)
    b.layer = ""
    zeros = [b.zero_if(guard) for guard in graph.guards]
    for node, name in zip(graph.outputs, output_names, strict=True):
        value = b[node]
        for zero in zeros:
            value = b("Reshape", value, b("Add", b("Shape", value), zero), allowzero=1)
        b("Identity", value, output=name)
    body = helper.make_graph(
        [],
        "graphq",
        [_described(node, node.attrs["name"]) for node in graph.inputs],
        [_described(*pair) for pair in zip(graph.outputs, output_names, strict=True)],
    )
    _add_live(b, body)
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


def _check_type(node: Node) -> None:
    if node.dtype == DOUBLE and node.op in (ops.erf, ops.avg_pool):
        raise GraphqError(
            f"ONNX Runtime has no {node.op.name} of float64, as in {node!r}; cast its operand to "
            "float32 in the model, or use graphq.save."
        )


def _described(node: Node, name: str) -> onnx.ValueInfoProto:
    shape = [str(size) if isinstance(size, Size) else size for size in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape)


def _add_live(b: Builder, body: onnx.GraphProto) -> None:
    """A linear layer's weight is written again transposed, which leaves the first copy unread."""
    needed, nodes = {output.name for output in body.output}, []
    for node in reversed(b.nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)
    body.node.extend(reversed(nodes))
    body.initializer.extend(tensor for tensor in b.initializers if tensor.name in needed)
