"""An ONNX graph under construction. Values are known by their names."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphq.ir import DOUBLE, FLOAT, INT64, Dim, Guard, Node, Size
from graphq.ir.size import Arithmetic, Atom, symbol_name, worked_out

_STEPS = {"+": "Add", "*": "Mul", "/": "Div", "min": "Min"}
_RELATIONS = {"==": "Equal", "!=": "Equal", ">=": "GreaterOrEqual"}


class Builder:
    def __init__(
        self, inputs: Iterable[Node], outputs: Iterable[str], opsets: Mapping[str, int]
    ) -> None:
        self.opsets = opsets
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.values: dict[Node, str] = {node: node.attrs["name"] for node in inputs}
        self.layer = ""
        self._reserved = {*self.values.values(), *outputs}
        self._numbers = itertools.count()
        self._constants: dict[Any, str] = {}
        self._sizes: dict[str, str] = {}
        self._symbols = {
            symbol_name(size): (node, axis)
            for node in reversed(self.values)
            for axis, size in enumerate(node.shape)
        }

    def __getitem__(self, node: Node) -> str:
        """Constants are written when first read, as some ops store theirs in another layout."""
        return self.const(node.value) if node.is_const else self.values[node]

    def __call__(self, op: str, *inputs: str, output: str = "", **attrs: Any) -> str:
        name = self.name(f"{self.layer}/{op}")
        self.nodes.append(helper.make_node(op, inputs, [output or name], name, **attrs))
        return output or name

    def note(self, node: Node, value: str) -> None:
        """Of a node that fixes the sizes in its shape."""
        self.values[node] = value
        for axis, size in enumerate(node.shape):
            self._symbols.setdefault(symbol_name(size), (node, axis))

    @contextmanager
    def nested(self) -> Iterator[list[onnx.NodeProto]]:
        """The nodes of a body, whose values are not seen after it."""
        outer = self.nodes, self.values, self._sizes, self._symbols
        self.nodes, self.values, self._sizes, self._symbols = (
            [],
            {**outer[1]},
            {**outer[2]},
            {**outer[3]},
        )
        yield self.nodes
        self.nodes, self.values, self._sizes, self._symbols = outer

    def const(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.own_const(array)
        return self._constants[key]

    def own_const(self, value: Any) -> str:
        """A constant that no other node will share."""
        name = self.name(f"{self.layer}/const")
        self.initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def cast(self, value: str, dtype: np.dtype[Any]) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def floor_div(self, a: str, b: str) -> str:
        """ONNX's Div rounds toward zero, but its Mod takes the divisor's sign."""
        return self("Div", self("Sub", a, self("Mod", a, b)), b)

    def shape(self, sizes: Iterable[Dim]) -> str:
        """An int64 vector of ``sizes``."""
        sizes = list(sizes)
        if not any(isinstance(size, Size) for size in sizes):
            return self.const(sizes, INT64)
        parts = [self._size(size) for size in sizes]
        return self("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def scalar(self, size: Dim) -> str:
        return self("Squeeze", self._size(size), self.shape([0]))

    def zero_if(self, guard: Guard) -> str:
        """The vector [0], from a Reshape that fails unless ``guard`` holds: ONNX has no assert."""
        holds = self(_RELATIONS[guard.relation], self._size(guard.left), self._size(guard.right))
        if guard.relation == "!=":
            holds = self("Not", holds)
        count = self("Sub", self.shape([2]), self.cast(holds, INT64))
        self.layer = f"the model needs {guard}"
        zero = self("Reshape", self.shape([0]), count)
        self.layer = ""
        return zero

    def name(self, stem: str) -> str:
        names = (f"{stem.lstrip('/')}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def _size(self, size: Dim) -> str:
        arithmetic = Arithmetic(self._length, self._function, self._polynomial)
        return self._vector(arithmetic.value(size, self._sizes))

    def _vector(self, value: int | str) -> str:
        return value if isinstance(value, str) else self.const([value], INT64)

    def _polynomial(self, terms: list[list[Any]]) -> str:
        def joined(op: str, values: Iterable[int | str]) -> str:
            return functools.reduce(functools.partial(self, op), map(self._vector, values))

        factors = ([x for x in term if x != 1] or [1] for term in terms)
        return joined("Add", [joined("Mul", values) for values in factors])

    def _function(self, atom: Atom, operands: list[Any]) -> str:
        steps: dict[str, Any] = {step: functools.partial(self, op) for step, op in _STEPS.items()}
        steps["floordiv"] = self.floor_div
        steps["n"] = functools.partial(self.cast, dtype=DOUBLE)
        steps["floor"] = lambda x: self.cast(self("Floor", x), INT64)
        steps["ceil"] = lambda x: self.cast(self("Ceil", x), INT64)
        value: str = worked_out(atom.function, map(self._vector, operands), steps)
        return value

    def _length(self, name: str) -> str:
        """An input's size along an axis: half that of one line of its values, written twice.

        Given the plain Shape, OpenVINO reads it from a later tensor that it knows to be as long.
        If that is an int8 convolution's result, it then computes wrong values.
        """
        x, axis = self._symbols[name]
        line, two = self[x], self.shape([2])
        if others := [other for other in range(x.rank) if other != axis]:
            ends = (self.shape([end] * len(others)) for end in (0, 1))
            line = self.cast(self("Slice", line, *ends, self.shape(others)), FLOAT)
            line = self("ReduceSum", line, self.shape(others), keepdims=0)
        return self("Div", self("Shape", self("Tile", line, two)), two)
