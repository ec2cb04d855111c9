"""A graph's nodes in order, with loops and branches as ONNX's Loop and If."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from graphq.errors import GraphqError
from graphq.export.onnx.builder import Builder
from graphq.export.onnx.hosts import write_host
from graphq.export.onnx.operators import WRITERS
from graphq.frontends.onnx import protos
from graphq.ir import BOOL, DOUBLE, INT64, Node, Size, TensorType, ops
from graphq.ir.blocks import Block, Flow, Flows


def write_nodes(b: Builder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.is_const or node.op is ops.input_:
            continue
        _check_type(node)
        b.layer = node.layer
        if node.op is ops.captured:
            b.values[node] = b[node.inputs[0]]
        elif node.op is ops.item:
            b.values[node] = _result(b[node.inputs[0]], node.attrs["index"])
        elif node.op is ops.host:
            b.values[node] = first = b.name(f"{b.layer}/result")
            write_host(b, node, [_result(first, at) for at in range(len(node.attrs["results"]))])
        elif node.op in ops.FLOW_OPS:
            b.values[node] = _flow(b, node)
        else:
            b.values[node] = WRITERS[node.op.name](b, node)
        # A later node may need a size that this one fixes, and none of its data.
        for index, item in enumerate(ops.items(node) if node.op.has_items else ()):
            b.note(item, _result(b[node], index))


def _result(first: str, index: int) -> str:
    return f"{first}/result_{index}" if index else first


def _check_type(node: Node) -> None:
    if node.dtype == DOUBLE and node.op in (ops.erf, ops.avg_pool):
        raise GraphqError(
            f"ONNX Runtime has no {node.op.name} of float64, as in {node!r}; cast its operand to "
            "float32 in the model, or use graphq.save."
        )


def _flow(b: Builder, node: Node) -> str:
    flow = Flows()[node]
    bodies = [_body(b, node, flow, block) for block in flow.blocks]
    starts, b.layer = [b[x] for x in flow.starts], node.layer
    if node.op is ops.loop:
        first = b("Loop", "", *starts, body=bodies[0])
    else:
        first = b("If", *starts, then_branch=bodies[0], else_branch=bodies[1])
    b.nodes[-1].output.extend(_result(first, at) for at in range(1, len(node.attrs["results"])))
    return first


def _body(b: Builder, node: Node, flow: Flow, block: Block) -> onnx.GraphProto:
    types = []
    if node.op is ops.loop:
        types = [TensorType(INT64, ()), TensorType(BOOL, ()), *node.attrs["state"]]
    names = [b.name("carried") for _ in types]
    with b.nested() as nodes:
        for name, type_ in zip(names, types, strict=True):
            b.note(ops.input_(name=name, type=type_), name)
        b.values.update({x: names[2 + x.attrs["index"]] for x in flow.carried})
        # A runtime makes an int8 kernel only of a layer that is in one graph with these.
        write_nodes(b, [*(x for x in flow.reads if x.op is ops.dequantize), *block.nodes])
        outputs = [described(x.type, b("Identity", b[x])) for x in block.results]
    inputs = list(map(described, types, names))
    return helper.make_graph(live(nodes, outputs), b.name("body"), inputs, outputs)


def described(type_: TensorType, name: str) -> onnx.ValueInfoProto:
    shape = [str(size) if isinstance(size, Size) else size for size in type_.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type_.dtype), shape)


def live(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[onnx.ValueInfoProto]
) -> list[onnx.NodeProto]:
    """A linear layer's weight is written again transposed, which leaves the first copy unread."""
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(protos.reads(node))
            kept.append(node)
    return kept[::-1]
