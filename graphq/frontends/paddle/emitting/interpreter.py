"""Running a graph with Paddle's ops, in dynamic or in static mode."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.emitting.control import built_flow
from graphq.frontends.paddle.emitting.functions import FUNCTIONS, Tensor, scalar
from graphq.frontends.paddle.host import PaddleCall
from graphq.ir import DOUBLE, OPS, Dim, Graph, Node, Op, Size, TensorType, ops
from graphq.ir.binding import admit, bind_results, check_guards
from graphq.ir.flow import interpreted
from graphq.ir.ops.spellings import has_run_time_padding, padded_apart, unit_axes
from graphq.ir.ops.whole_layers import as_whole_layer
from graphq.ir.size import Arithmetic, Atom, evaluate, symbol_name, worked_out
from graphq.ir.suppression import spelled_nms
from graphq.ir.walk import Walk

_STEPS = {
    "floordiv": paddle.floor_divide,
    "min": paddle.minimum,
    "n": lambda x: paddle.cast(x, "float64"),
    "+": paddle.add,
    "*": paddle.multiply,
    "/": paddle.divide,
    "floor": lambda x: paddle.cast(paddle.floor(x), "int64"),
    "ceil": lambda x: paddle.cast(paddle.ceil(x), "int64"),
}
_BROKEN = {"==": operator.ne, "!=": operator.eq, ">=": operator.lt}
_SPELLINGS: dict[Op, Callable[[Node], Node]] = {
    ops.attention: ops.spelled_attention,
    ops.avg_pool: padded_apart,
    ops.max_pool: ops.spelled_max_pool,
    ops.nms: spelled_nms,
    ops.recurrent: as_whole_layer,
    ops.reduce_segments: ops.spelled_segments,
}


class Interpreter:
    """One run of a graph. Override ``compute`` to change what a node does."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self.graph = graph
        self.static = not paddle.in_dynamic_mode()
        self.loops = itertools.count()
        self.known: dict[str, Any] = {}
        self._axes: dict[str, tuple[Tensor, int]] = {}
        if self.static:
            for node, tensor in zip(graph.inputs, inputs, strict=True):
                self.note_axes(node.shape, tensor)
            inputs = [self._guarded(inputs[0]), *inputs[1:]]
        else:
            self.known = admit(graph, [_outline(tensor) for tensor in inputs])
        self.inputs = dict(zip(graph.inputs, inputs, strict=True))

    def run(self, given: Mapping[Node, Tensor]) -> list[Tensor]:
        """The graph's outputs. ``given`` holds a tensor for any of its constants."""
        return self.values(self.graph.outputs, {**given, **self.inputs})

    def values(self, nodes: Sequence[Node], given: Mapping[Node, Tensor]) -> list[Tensor]:
        return list(Walk(nodes, given).values(given, self.compute))

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        if not self.static:
            check_guards(node, self.known)
        if node.is_const:
            return paddle.to_tensor(node.value, node.dtype.name)
        if node.op is ops.host:
            return self._host(node, operands)
        if node.op is ops.captured:
            return operands[0]
        if node.op.has_items:
            return self._several(node, operands)
        if node.op is ops.item:
            return operands[0][node.attrs["index"]]
        if self.static and has_run_time_padding(node):
            return self.computed_as(padded_apart(node), node, operands)
        result = NotImplemented
        if self.static and node.op is ops.reshape:
            result = _squeezed(node, operands[0])
        if result is NotImplemented and _has_function(node):
            result = FUNCTIONS[node.op.name](*operands, **self._attrs(node))
        if result is NotImplemented:
            return self.computed_as(_spelled_out(node), node, operands)
        return self._typed(node, result)

    @contextmanager
    def nested(self, known: Mapping[str, Any] | None = None) -> Iterator[None]:
        """In a body, whose sizes are not seen after it."""
        outer = self.known, self._axes
        self.known, self._axes = dict(self.known if known is None else known), dict(self._axes)
        try:
            yield
        finally:
            self.known, self._axes = outer

    def _several(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        def compute_at(known: dict[str, int], inner: Node, given: list[Tensor]) -> Tensor:
            with self.nested(known):
                result = self.compute(inner, given)
                known.update(self.known)
            return result

        if node.op not in ops.FLOW_OPS:
            results: Any = NotImplemented
            if node.op.name in FUNCTIONS:
                results = FUNCTIONS[node.op.name](*operands, **self._attrs(node))
            if results is NotImplemented:
                raise GraphqError(f"Paddle has no op for {node!r}; use graphq.save.")
        elif self.static:
            results = built_flow(self, node, operands)
        else:
            at_sizes = functools.partial(functools.partial, compute_at)
            return interpreted(node, operands, self.known, at_sizes, paddle.stack, paddle.to_tensor)
        if not self.static:
            bind_results(node, list(map(_outline, results)), self.known)
        for tensor_type, tensor in zip(
            node.attrs["results"], results if self.static else (), strict=False
        ):
            pir.set_shape(tensor, tensor_type.shape)
            self.note_axes(tensor_type.shape, tensor)
        return list(results)

    def computed_as(self, equal: Node, node: Node, operands: list[Tensor]) -> Tensor:
        """The value of ``node``, by way of an ``equal`` one on the same operands."""
        return self.values([equal], dict(zip(node.inputs, operands, strict=True)))[0]

    def _typed(self, node: Node, result: Tensor) -> Tensor:
        if node.op is ops.take and result.ndim != node.rank:
            result = paddle.reshape(result, [self.size(size) for size in node.shape])
        if pir.numpy_dtype(result.dtype) != node.dtype:  # Paddle sums integers as int64
            result = paddle.cast(result, node.dtype.name)
        if self.static and node.inputs:  # Paddle's own shape rules give up sooner
            pir.set_shape(result, node.shape)
        return result

    def _attrs(self, node: Node) -> dict[str, Any]:
        attrs = {**node.attrs, **(_without_sizes(node) if self.static else {})}
        return {key: self._resolved(value) for key, value in attrs.items()}

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._resolved, value))
        return self.size(value) if isinstance(value, Size) else value

    def size(self, size: Dim) -> Any:
        """An ``int``, or in static mode a scalar tensor."""
        if not self.static:
            return evaluate(size, self.known)
        return Arithmetic(self._length, _function, _polynomial).value(size, self.known)

    def _length(self, name: str) -> Tensor:
        tensor, axis = self._axes[name]
        return paddle.cast(paddle.shape(tensor)[axis], "int64")

    def note_axes(self, shape: Sequence[Dim], tensor: Tensor) -> None:
        for axis, size in enumerate(shape):
            if name := symbol_name(size):
                self._axes.setdefault(name, (tensor, axis))

    def _guarded(self, x: Tensor) -> Tensor:
        """``x`` through a reshape that fails at sizes for which the graph does not hold."""
        node, broken = self.graph.inputs[0], []
        for guard in self.graph.guards:
            sides = (scalar(self.size(n)) for n in (guard.left, guard.right))
            broken.append(paddle.cast(_BROKEN[guard.relation](*sides), "int64"))
        if not broken:
            return x
        first, *rest = (self.size(size) for size in node.shape or (1,))
        return self._typed(
            ops.reshape(node, shape=node.shape), paddle.reshape(x, [sum(broken, first), *rest])
        )

    def _host(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        call, types = node.attrs["call"], node.attrs["results"]
        if not self.static:
            arrays = call([tensor.numpy() for tensor in operands])
            bind_results(node, arrays, self.known)
            return [paddle.to_tensor(array) for array in arrays]
        if not isinstance(call, PaddleCall):
            raise GraphqError(
                f"The op {call.name} runs only in {call.framework}, so a Paddle program cannot "
                "hold it; replace it with a rule, or use graphq.save."
            )
        results = self.spliced(call, operands, types)
        for tensor_type, tensor in zip(types, results, strict=True):
            pir.set_shape(tensor, tensor_type.shape)
            self.note_axes(tensor_type.shape, tensor)
        return results

    def spliced(
        self, call: PaddleCall, operands: list[Tensor], types: Sequence[TensorType]
    ) -> list[Tensor]:
        return call.splice(operands)


def _has_function(node: Node) -> bool:
    """Paddle holds an op's numbers in float32, where an expansion has them as constants."""
    if node.dtype == DOUBLE and node.op.expand:
        return False
    return node.op.name in FUNCTIONS and (not node.op.expand or OPS[node.op.name] is node.op)


def _spelled_out(node: Node) -> Node:
    if node.op.expand:
        return node.op.expand(*node.inputs, **node.attrs)
    return _SPELLINGS[node.op](node)


def _function(atom: Atom, operands: list[Any]) -> Tensor:
    return worked_out(atom.function, map(scalar, operands), _STEPS)


def _polynomial(terms: list[list[Any]]) -> Tensor:
    """Never with Python's numbers: the predictor drops a ``scale`` after integer arithmetic."""
    products = []
    for number, *tensors in terms:
        factors = tensors if number == 1 and tensors else [*tensors, scalar(number)]
        products.append(functools.reduce(paddle.multiply, factors))
    return functools.reduce(paddle.add, products)


def _outline(tensor: Tensor) -> Any:
    """An array of the tensor's shape and dtype that holds no memory."""
    return np.broadcast_to(np.zeros((), pir.numpy_dtype(tensor.dtype)), tensor.shape)


def _squeezed(node: Node, x: Tensor) -> Tensor:
    """A reshape that only drops, or only adds, axes of size 1."""
    dropped, added = unit_axes(node) or ([], [])
    if bool(dropped) == bool(added):
        return NotImplemented
    return paddle.squeeze(x, dropped) if dropped else paddle.unsqueeze(x, added)


def _without_sizes(node: Node) -> dict[str, Any]:
    """Attributes in Paddle's own shorthand, so that a program need not work sizes out."""
    old = node.inputs[0].shape if node.inputs else ()
    if node.op is ops.reshape and 0 not in node.shape:
        kept = [
            i < len(old) and n == old[i] and isinstance(n, Size) for i, n in enumerate(node.shape)
        ]
        shape = [0 if same else size for same, size in zip(kept, node.shape, strict=True)]
        if free := [i for i, size in enumerate(shape) if isinstance(size, Size)]:
            shape[max(free, key=lambda i: len(str(shape[i])))] = -1
        return {"shape": tuple(shape)}
    if node.op is ops.slice_ and node.attrs["stop"] == old[node.attrs["axis"]]:
        return {"stop": 2**31 - 1}
    if node.op is ops.argsort and node.shape == old:
        return {"count": None}
    if node.op is ops.resize and not node.attrs["factors"] and (ratios := ops.whole_factors(node)):
        return {"factors": tuple(map(float, ratios)), "size": (0,) * len(ratios)}
    return {}
