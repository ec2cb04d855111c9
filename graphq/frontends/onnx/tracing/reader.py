"""Turning ONNX's nodes into graphq's, one at a time."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from graphq.check.original import Hosted
from graphq.errors import GraphqError
from graphq.frontends.converting.claims import MISREAD, require
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.converters import CONVERTERS, LATEST_OPSET, Operand, Use
from graphq.frontends.onnx.converters.sizes import Facts
from graphq.frontends.onnx.host import cut_out
from graphq.frontends.onnx.tracing.folding import Folder
from graphq.frontends.onnx.tracing.inputs import HALF
from graphq.frontends.onnx.tracing.names import Names
from graphq.frontends.onnx.tracing.results import result_dtypes, result_types
from graphq.ir import FLOAT, Array, Node, Origin, Size, const, ops
from graphq.ir.flow import Nesting
from graphq.ir.graph import all_located
from graphq.ir.node import symbols_of
from graphq.store import limits

_NIBBLES: dict[int, str] = {TensorProto.INT4: "int8", TensorProto.UINT4: "uint8"}
_USES = {
    ("Cast", "to", int(TensorProto.FLOAT)): "to float",
    ("ConcatFromSequence", "new_axis", 1): "stacked",
}


@dataclass(frozen=True, eq=False)
class Held:
    """A value that cannot leave onnxruntime, so its ``maker`` joins each host op that reads it.

    ``known`` is what converters see of it: a sequence's tensors, their stack if a loop made them,
    or 4-bit levels in bytes.
    """

    maker: NodeProto
    reads: Mapping[str, Value] = field(default_factory=dict)
    known: Operand = None


Value: TypeAlias = Node | Held
Scope: TypeAlias = MutableMapping[str, Value]


class Reader:
    """``known`` holds the example's sizes. The nodes that make ``measured`` are host ops."""

    def __init__(
        self,
        model: ModelProto,
        weights: Mapping[str, Array],
        names: Names,
        inputs: Sequence[Node],
        known: dict[str, int],
        hosted: Hosted,
        measured: Collection[str],
    ) -> None:
        self.model, self.weights, self.names = model, weights, names
        self.hosted, self.measured = hosted, measured
        self.opsets, self.nesting = protos.opsets_of(model), Nesting()
        self.facts = Facts(inputs, known, self.nesting.fresh)
        self.folder = Folder(self.facts)
        self._made: set[Node] = set(inputs)
        self._measures: dict[str, set[str]] = {}
        self._users: dict[str, set[str]] = defaultdict(set)
        self._ranks: dict[str, int] = {}
        for graph in protos.graphs_in(model.graph):
            self._survey(graph)

    def _survey(self, graph: GraphProto) -> None:
        for node in graph.node:
            uses = (_USES.get((node.op_type, x.name, x.i)) for x in node.attribute)
            use = next(filter(None, uses), "other")
            for name in node.input:
                self._users[name].add(use)
        for value in graph.output:
            self._users[value.name].add("other")
        for value in (*graph.value_info, *graph.output):
            if value.type.tensor_type.HasField("shape"):
                self._ranks[value.name] = len(value.type.tensor_type.shape.dim)

    def outputs(self, inputs: Mapping[str, Node]) -> list[Node]:
        results = self.read_graph(self.model.graph, inputs, {})
        for value, result in zip(self.model.graph.output, results, strict=True):
            if isinstance(result, Held):
                raise GraphqError(
                    f"Its output {value.name!a:.80} is not a tensor of numbers or booleans that "
                    "NumPy has; export the model up to the last values that are."
                )
        return [result for result in results if isinstance(result, Node)]

    def measurers(self, symbols: set[str]) -> set[str]:
        """The results of the ops that took any of these sizes from a shape."""
        return {name for name, read in self._measures.items() if read & symbols}

    def read_graph(
        self, graph: GraphProto, inputs: Mapping[str, Node], outer: Scope
    ) -> list[Value]:
        scope: Scope = ChainMap({}, outer)
        for tensor in graph.initializer:
            scope[tensor.name] = self._stored(tensor, tensor.name)
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = self._stored(protos.dense(sparse), sparse.values.name)
        scope.update(inputs)
        self._made.update(inputs.values())
        for node in protos.needed_nodes(graph):
            reads = {name: _found(scope, name) for name in protos.reads(node)}
            results = zip(node.output, self._read(node, reads), strict=False)
            scope.update({name: self._checked(y) for name, y in results if name and y is not None})
        return [_found(scope, value.name) for value in graph.output]

    def _stored(self, tensor: TensorProto, name: str) -> Value:
        if tensor.data_type not in protos.DTYPES:
            maker, bytes_ = helper.make_node("Constant", [], [name], value=tensor), None
            if dtype := _NIBBLES.get(tensor.data_type):
                bytes_ = const(protos.array_of(tensor).astype(dtype))
            return Held(maker, known=bytes_)
        array = self.weights[name] if protos.is_external(tensor) else protos.array_of(tensor)
        node = const(array, FLOAT if array.dtype == HALF else array.dtype)
        self._made.add(node := node.at(Origin(parameters=(name,))))
        return node

    def _checked(self, value: Value) -> Value:
        if isinstance(value, Node):
            limits.at_most(value.rank, limits.RANK, "A tensor's rank")
            count = math.prod(size for size in value.shape if isinstance(size, int))
            limits.at_most(count * value.dtype.itemsize, limits.TENSOR_BYTES, "A tensor's bytes")
            texts = (len(size.text) for size in value.shape if isinstance(size, Size))
            limits.at_most(max(texts, default=0), limits.SIZE_CHARACTERS, "A size's formula")
            self._made.add(value)
        return value

    def _read(self, node: NodeProto, reads: Mapping[str, Value]) -> Sequence[Value | None]:
        name, layer = protos.op_name(node), self.names.layer(node)
        if name == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            return [self._stored(node.attribute[0].t, node.output[0])]
        if name == "Constant" and node.attribute and node.attribute[0].HasField("sparse_tensor"):
            return [self._stored(protos.dense(node.attribute[0].sparse_tensor), node.output[0])]
        schema = protos.schema_of(node, self.opsets)
        is_open = not schema or schema.since_version <= LATEST_OPSET
        is_fixed = all(
            isinstance(x, Node) and self.folder.fixed.is_fixed(x) for x in reads.values()
        )
        if name in ("Shape", "Size"):
            tensors = (x for x in reads.values() if isinstance(x, Node))
            self._measures[node.output[0]] = set().union(*map(symbols_of, tensors))
            is_open &= node.output[0] not in self.measured
        elif name in CONVERTERS and not is_fixed:
            is_open &= not self.hosted(name, layer)
        if is_open:
            try:
                return self._converted(node, reads, layer)
            except MISREAD:
                pass
        return self._hosted(node, reads, layer)

    def _converted(
        self, node: NodeProto, reads: Mapping[str, Value], layer: str
    ) -> Sequence[Value | None]:
        converter = CONVERTERS[protos.op_name(node)]
        operands: list[Operand] = []
        for value in map(reads.get, node.input):
            require(
                not isinstance(value, Held) or (converter.takes_held and value.known is not None)
            )
            operands.append(value.known if isinstance(value, Held) else value)
        is_cast = self._users[node.output[0]] == {"to float"}
        use = Use(self.opsets.get("", 0), len(node.output), is_cast, self.facts)
        results = converter(operands, protos.attributes(node), use)
        wanted = [name for name in node.output if name and self._users[name]]
        given = {name: y for name, y in zip(node.output, results, strict=False) if y is not None}
        used = {name: given[name] for name in wanted}
        flat = [x for y in used.values() for x in (y if isinstance(y, list) else [y])]
        flat = all_located(self.folder(flat, self._made), self._made, Origin(layer))
        self._made.update(flat)
        named = iter(flat)
        found: dict[str, Value] = {
            name: Held(node, reads, [next(named) for _ in y])
            if isinstance(y, list)
            else next(named)
            for name, y in used.items()
        }
        return list(map(found.get, node.output))

    def _hosted(
        self, node: NodeProto, reads: Mapping[str, Value], layer: str
    ) -> Sequence[Value | None]:
        members, tensors = _members(node, reads)
        # The report counts the work of a host op by the weights among its operands.
        inside = {k: x.value for k, x in tensors.items() if x.is_const and not _is_weight(x)}
        operands = {name: x for name, x in tensors.items() if name not in inside}
        types = {name: x.type for name, x in operands.items()}
        used = [name for name in node.output if name and self._users[name]]
        call = cut_out(members, types, inside, used, self.opsets)
        plain = [
            name for name, dtype in zip(used, result_dtypes(call), strict=True) if dtype is not None
        ]
        found: dict[str, Value] = dict.fromkeys(used, Held(node, reads))
        if plain:
            call = call if plain == used else cut_out(members, types, inside, plain, self.opsets)
            given = list(operands.values())
            if all(x.is_const for x in given) and not call.session.is_random:
                results = [const(y, y.dtype) for y in call([x.value for x in given])]
            else:
                shapes = result_types(call, given, self._ranks, self.facts)
                results = ops.host_results(call, self.nesting.pinned(given), shapes, layer)
            found.update(zip(plain, results, strict=True))
        return list(map(found.get, node.output))


def _found(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise GraphqError(f"It reads {name!a:.80}, which nothing makes; export it again.")
    return scope[name]


def _is_weight(x: Node) -> bool:
    return x.dtype.kind == "f" and x.rank >= 2


def _members(
    node: NodeProto, reads: Mapping[str, Value]
) -> tuple[list[NodeProto], dict[str, Node]]:
    """``node`` after the makers of all that is held for it, and the tensors that they read."""
    makers: dict[int, NodeProto] = {}
    seen: dict[str, Value] = {}
    waiting = [(name, value, False) for name, value in reversed(list(reads.items()))]
    while waiting:
        name, value, is_ready = waiting.pop()
        if isinstance(value, Held) and is_ready:
            makers[id(value.maker)] = value.maker
        elif name not in seen:
            seen[name] = value
            if isinstance(value, Held):
                waiting += [(name, value, True), *((*each, False) for each in value.reads.items())]
        else:
            limits.require(seen[name] is value, f"A body hides the outer {name!a:.80}")
    return [*makers.values(), node], {k: x for k, x in seen.items() if isinstance(x, Node)}
