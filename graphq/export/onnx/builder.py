"""An ONNX graph under construction. Values are known by their names."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphq.ir import DOUBLE, FLOAT, INT64, Dim, Guard, Node, Size
from graphq.ir.size import Atom, symbol_name, worked_out

_STEPS = {"+": "Add", "*": "Mul", "/": "Div", "floor": "Floor", "ceil": "Ceil"}
_RELATIONS = {"==": "Equal", "!=": "Equal", ">=": "GreaterOrEqual"}


class Builder:
    def __init__(self, inputs: Iterable[Node], outputs: Iterable[str]) -> None:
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
        name = self._name(f"{self.layer}/{op}")
        self.nodes.append(helper.make_node(op, inputs, [output or name], name, **attrs))
        return output or name

    def const(self, value: Any, dtype: Any = None) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.own_const(array)
        return self._constants[key]

    def own_const(self, value: Any) -> str:
        """A constant that no other node will share."""
        name = self._name(f"{self.layer}/const")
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

    def _name(self, stem: str) -> str:
        names = (f"{stem.lstrip('/')}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def _size(self, size: Dim) -> str:
        if not isinstance(size, Size):
            return self.const([size], INT64)
        if size.text not in self._sizes:
            terms = [self._term(atoms, factor) for atoms, factor in size.terms.items()]
            self._sizes[size.text] = functools.reduce(functools.partial(self, "Add"), terms)
        return self._sizes[size.text]

    def _term(self, atoms: tuple[Atom, ...], factor: int) -> str:
        factors = [self._atom(atom) for atom in atoms]
        if factor != 1 or not atoms:
            factors.append(self._size(factor))
        return functools.reduce(functools.partial(self, "Mul"), factors)

    def _atom(self, atom: Atom) -> str:
        if atom.text not in self._sizes:
            if atom.function is None:
                value = self._length(*self._symbols[atom.text])
            elif atom.function in ("min", "floordiv"):
                a, b = map(self._size, atom.operands)
                value = self("Min", a, b) if atom.function == "min" else self.floor_div(a, b)
            else:
                steps = {step: functools.partial(self, op) for step, op in _STEPS.items()}
                steps["n"] = functools.partial(self.cast, dtype=DOUBLE)
                result = worked_out(atom.function, map(self._size, atom.operands), steps)
                value = self.cast(result, INT64)
            self._sizes[atom.text] = value
        return self._sizes[atom.text]

    def _length(self, x: Node, axis: int) -> str:
        """An input's size along an axis: half that of one line of its values, written twice.

        Given the plain Shape, OpenVINO reads it from a later tensor that it knows to be as long.
        If that is an int8 convolution's result, it then computes wrong values.
        """
        line, two = self[x], self.shape([2])
        if others := [other for other in range(x.rank) if other != axis]:
            ends = (self.shape([end] * len(others)) for end in (0, 1))
            line = self.cast(self("Slice", line, *ends, self.shape(others)), FLOAT)
            line = self("ReduceSum", line, self.shape(others), keepdims=0)
        return self("Div", self("Shape", self("Tile", line, two)), two)
