"""Finding one's way in ONNX's messages."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from graphq.errors import GraphqError
from graphq.ir import Array
from graphq.store import limits

DTYPES: dict[int, np.dtype[Any]] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in map(
        np.dtype, ["?", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    )
}
"""The types of tensor that a graph can hold."""


def parsed(data: bytes) -> ModelProto | None:
    try:
        model = onnx.load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError):
        return None
    return model if model.HasField("graph") and model.opset_import else None


def copied(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def domain_of(owner: Any) -> str:
    """ONNX's own has two names."""
    return "" if owner.domain == "ai.onnx" else str(owner.domain)


def op_name(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".removeprefix(".")


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    """None for an op that is not in the standard."""
    try:
        return defs.get_schema(node.op_type, opsets[domain_of(node)], domain_of(node))
    except (defs.SchemaError, KeyError, TypeError):
        return None


def lowest_opsets(nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> dict[str, int]:
    """The earliest in which ``nodes`` mean the same, and so the most runtimes take them."""
    lowest = {"": min(opsets.get("", 11), 11)}
    for node in nested(nodes):
        schema, domain = schema_of(node, opsets), domain_of(node)
        since = schema.since_version if schema else opsets.get(domain, 1)
        lowest[domain] = max(lowest.get(domain, 1), since)
    return lowest


def model_of(graph: GraphProto, opsets: Mapping[str, int]) -> ModelProto:
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    # From version 4 on, an initializer need not be an input.
    version = max(4, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return helper.make_model(graph, opset_imports=imports, ir_version=version)


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """``nodes`` and those of their bodies, at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested(body.node)


def graphs_in(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(body for node in nested(graph.node) for body in bodies(node))]


def tensors_in(message: Any) -> Iterator[TensorProto]:
    """In whichever field they are."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for member in [value] if isinstance(value, Message) else value:
                yield from tensors_in(member)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def given_names(graph: GraphProto) -> set[str]:
    """Those of its values that no node makes."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {value.name for value in (*graph.input, *graph.initializer, *sparse)}


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and the outer values that its bodies use."""
    names = list(node.input)
    for body in bodies(node):
        own = given_names(body).union(*(inner.output for inner in body.node))
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in (*used, *(y.name for y in body.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def needed_nodes(graph: GraphProto) -> list[NodeProto]:
    """Those that its outputs need, each after the ones that it reads."""
    makers: dict[str, int] = {}
    given = given_names(graph)
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            limits.require(name not in makers and name not in given, f"It makes {name!a:.80} twice")
            makers[name] = index
    needs: dict[int, list[int]] = {}
    waiting = [makers[y.name] for y in graph.output if y.name in makers]
    while waiting:
        if (index := waiting.pop()) not in needs:
            needs[index] = [makers[name] for name in reads(graph.node[index]) if name in makers]
            waiting += needs[index]
    try:
        order = graphlib.TopologicalSorter(dict(sorted(needs.items()))).static_order()
        return [graph.node[index] for index in order]
    except graphlib.CycleError:
        raise GraphqError("Its nodes form a cycle.") from None


def array_of(tensor: TensorProto) -> Array:
    """Read-only. ONNX itself would look for external data in the working folder."""
    limits.require(not is_external(tensor), f"The data of {tensor.name!a:.80} is not loaded")
    array = numpy_helper.to_array(tensor)
    array.flags.writeable = False
    return array


def dense(sparse: onnx.SparseTensorProto) -> TensorProto:
    values, places, shape = array_of(sparse.values), array_of(sparse.indices), tuple(sparse.dims)
    limits.at_most(math.prod(shape) * values.itemsize, 2**31 - 1, "A sparse tensor's size in bytes")
    array = np.zeros(shape, values.dtype)
    array.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape), values)
    return numpy_helper.from_array(array)


def attributes(node: NodeProto) -> dict[str, Any]:
    """With text as ``str``, lists as tuples and tensors as arrays."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, TensorProto):
            return array_of(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}
