"""Host ops that came from an ONNX model, which go back as they came."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import ModelProto, version_converter

from graphq.errors import GraphqError
from graphq.export.onnx.builder import Builder
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.host import OnnxCall
from graphq.ir import Graph, Node, ops

_OPSET = 20  # graphq's own nodes mean the same in every later one


def opsets_for(graph: Graph) -> dict[str, int]:
    """The earliest that have every op of ``graph``."""
    calls = [node.attrs["call"] for node in graph.nodes if node.op is ops.host]
    if foreign := sorted({call.name for call in calls if not isinstance(call, OnnxCall)}):
        raise GraphqError(
            f"ONNX cannot hold the ops that graphq leaves to the framework: {', '.join(foreign)}. "
            "Replace them with a rule, or use graphq.save."
        )
    opsets = {"": _OPSET}
    for call in calls:
        for domain, version in protos.opsets_of(call.model).items():
            opsets[domain] = max(version, opsets.get(domain, 0))
    return opsets


def write_host(b: Builder, node: Node, results: Sequence[str]) -> None:
    graph = _in_opsets(node.attrs["call"], b.opsets).graph
    names = {x.name: b[operand] for x, operand in zip(graph.input, node.inputs, strict=False)}
    names |= {y.name: name for y, name in zip(graph.output, results, strict=True)}

    def renamed(name: str) -> str:
        return name and names.get(name, f"{results[0]}/{name}")

    for each in protos.graphs_in(graph):
        sparse = (tensor.values for tensor in each.sparse_initializer)
        for value in (*each.input, *each.output, *each.value_info, *each.initializer, *sparse):
            value.name = renamed(value.name)
        for member in each.node:
            member.input[:], member.output[:] = (
                map(renamed, member.input),
                map(renamed, member.output),
            )
            member.name = b.name(f"{b.layer}/{member.op_type}")
    b.nodes += graph.node
    b.initializers += graph.initializer


def _in_opsets(call: OnnxCall, opsets: Mapping[str, int]) -> ModelProto:
    """A copy of its model, converted if one of its ops has changed since."""
    own = protos.opsets_of(call.model)
    for node in protos.nested(call.model.graph.node):
        old, new = protos.schema_of(node, own), protos.schema_of(node, opsets)
        if old and new and old.since_version != new.since_version:
            try:
                return version_converter.convert_version(call.model, opsets[""])
            except (RuntimeError, version_converter.ConvertError) as error:
                raise GraphqError(
                    f"onnx cannot convert the op {call.name} to opset {opsets['']}; "
                    "use graphq.save."
                ) from error
    return protos.copied(call.model)
