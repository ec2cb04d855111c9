"""The layer of each node, from the names that its exporter gave it and its weights."""

from __future__ import annotations

import itertools
import re

from onnx import GraphProto, NodeProto

from graphq.frontends.converting.names import layer_named
from graphq.frontends.onnx import protos

_PASSING = {
    *("Identity", "Cast", "Transpose", "Reshape", "Unsqueeze", "Squeeze"),
    *("QuantizeLinear", "DequantizeLinear"),
}
_WEIGHTED = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Normalization|^Gather$")
_SCOPES = "pkg.torch.onnx.name_scopes"


class Names:
    """``aliases`` has the layer for the name of each node with a weight, and of that weight."""

    def __init__(self, graph: GraphProto) -> None:
        graphs = protos.graphs_in(graph)
        self._weights = {x.name: x.name for each in graphs for x in each.initializer if x.dims}
        self.aliases: dict[str, str] = {}
        for node in protos.nested(graph.node):
            if node.op_type == "Constant" and any(x.t.dims for x in node.attribute):
                self._weights.update(zip(node.output, node.output, strict=True))
            elif node.op_type in _PASSING and node.input and node.input[0] in self._weights:
                self._weights.update(dict.fromkeys(node.output, self._weights[node.input[0]]))
            elif weight := self._weight_of(node):
                self.aliases |= dict.fromkeys(filter(None, (node.name, weight)), self.layer(node))

    def layer(self, node: NodeProto) -> str:
        weight = self._weight_of(node)
        if layer_named(weight) not in (weight, ""):
            return layer_named(weight)
        return _module(node) or str(node.name).lstrip("/") or str(next(iter(node.output), ""))

    def _weight_of(self, node: NodeProto) -> str:
        if not _WEIGHTED.search(str(node.op_type)):
            return ""
        # A quantized op has its data's scale and zero point first.
        is_quantized = node.op_type in ("QLinearConv", "QLinearMatMul", "QGemm")
        at = 3 if is_quantized else 0 if node.op_type == "Gather" else 1
        return str(self._weights.get(next(iter(node.input[at:]), ""), ""))


def _module(node: NodeProto) -> str:
    """The dotted path of the module that made ``node``, as either of torch's exporters tells it."""
    for entry in node.metadata_props:
        if entry.key == _SCOPES:
            return str(["", *re.findall("'(.*?)'", str(entry.value))[:-1]][-1])
    scopes = list(filter(None, str(node.name).split("/")[:-1]))
    # The members of a list repeat its name: "/layer1/layer1.0/conv1/Conv".
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))
