"""Ops that graphq lacks, each cut out as a small model that onnxruntime runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.sessions import Session, check_computes, summary
from graphq.ir import Array, TensorType
from graphq.isolation import is_rehearsal
from graphq.store import limits

_SECONDS = 20  # a loop may never end on made-up values


@dataclass(frozen=True, eq=False)
class OnnxCall:
    """A ``HostCall``. The op is the last node of ``model``, after any that make its sequences."""

    model: ModelProto
    framework = "onnx"

    @property
    def name(self) -> str:
        """That of the op, unless it only unpacks what a loop has gathered."""
        names = list(map(protos.op_name, self.model.graph.node))
        return "Loop" if "Loop" in names else names[-1]

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        return protos.attributes(self.model.graph.node[-1])

    @cached_property
    def session(self) -> Session:
        return Session(self.model)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        session = self.session
        try:
            feed = {x.name: array for x, array in zip(self.model.graph.input, arrays, strict=True)}
            results = session(feed, _SECONDS if is_rehearsal() else None)
        except Exception as error:
            raise GraphqError(
                f"onnxruntime could not run its op {self.name!r} on this input: {summary(error)}."
            ) from error
        limits.require(all(isinstance(y, np.ndarray) for y in results), "A result is no tensor")
        return list(results)

    def dump(self) -> bytes:
        return bytes(self.model.SerializeToString())

    def __reduce__(self) -> tuple[Any, ...]:
        return load_host, (self.dump(),)


def cut_out(
    nodes: Sequence[NodeProto],
    operands: Mapping[str, TensorType],
    constants: Mapping[str, Array],
    results: Sequence[str],
    opsets: Mapping[str, int],
) -> OnnxCall:
    """Values keep their names, by which bodies read them. A free size is named by its text."""
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(tensor.dtype),
            [size if isinstance(size, int) else str(size) for size in tensor.shape],
        )
        for name, tensor in operands.items()
    ]
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    outputs = [ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(nodes, "host", inputs, outputs, initializers)
    for node in protos.nested(graph.node):  # they hold the exporter's paths and source lines
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    return OnnxCall(protos.model_of(graph, protos.lowest_opsets(nodes, opsets)))


def load_host(data: bytes) -> OnnxCall:
    """It may come from any file, so only its graph is taken, and that may only compute."""
    model = protos.parsed(data)
    limits.require(model and model.graph.node, "An ONNX host op is damaged")
    assert model is not None
    is_whole = not any(protos.is_external(x) or x.external_data for x in protos.tensors_in(model))
    limits.require(is_whole and not model.functions, "An ONNX host op refers to something else")
    count = sum(1 for _ in protos.nested(model.graph.node))
    limits.at_most(count, limits.NODES, "The number of nodes in a host op")
    check_computes(model.graph.node, protos.opsets_of(model))
    fields = {"ir_version": model.ir_version, "opset_import": model.opset_import}
    return OnnxCall(ModelProto(graph=model.graph, **fields))
