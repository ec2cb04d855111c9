"""Ops, and the immutable nodes that calling one builds. A node is also its one result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphq.errors import GraphqError
from graphq.ir.origin import NOWHERE, Origin
from graphq.ir.size import Dim, Guard, Shape, Size, never_negative, symbols

Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = "Node | Array | np.generic | float | Size"

FLOAT, DOUBLE, INT32, INT64, BOOL, UINT8, INT8 = (
    np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool", "uint8", "int8")
)
UINT16, INT16 = np.dtype("uint16"), np.dtype("int16")
LEVEL_DTYPES = (UINT8, INT8, UINT16, INT16)
"""What a quantized tensor may be held in."""

OPS: dict[str, Op] = {}
"""Every built-in op, by name."""


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype[Any]
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Needs:
    """What a shape rule demands: refused at once if it is false, else kept as a run-time guard."""

    def __init__(self, op: str) -> None:
        self.op = op
        self.guards: list[Guard] = []

    def that(self, condition: bool, why: str) -> None:
        if not condition:
            raise GraphqError(f"{self.op}: {why}.")

    def equal(self, a: Dim, b: Dim, why: str) -> Dim:
        """Demand ``a == b``, and return the simpler of the two."""
        if a == b:
            return a
        self.that(isinstance(a - b, Size), f"{why} ({a} is not {b})")
        self.guards.append(Guard(a, "==", b, f"{self.op}: {why}"))
        return min(a, b, key=lambda size: (isinstance(size, Size), len(str(size)), str(size)))

    def floats(self, first: TensorType, *others: TensorType) -> np.dtype[Any]:
        """Demand one float type of all, and return it."""
        alike = first.dtype in (FLOAT, DOUBLE) and all(x.dtype == first.dtype for x in others)
        self.that(alike, "its operands must all be float32, or all float64")
        return first.dtype

    def at_least(self, a: Dim, b: Dim, why: str) -> None:
        if not never_negative(a - b):
            self.that(isinstance(a - b, Size), f"{why} ({a} is less than {b})")
            self.guards.append(Guard(a, ">=", b, f"{self.op}: {why}"))

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's broadcasting, where only a size that is always 1 stretches."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1:
                    result[axis] = self.equal(result[axis], size, "the operands' sizes must agree")
        return tuple(result)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One operation, defined once.

    ``infer(needs, *operand_types, **attrs)`` gives the result's type. The meaning is either
    ``compute(*arrays, **attrs)`` in NumPy, or ``expand(*nodes, **attrs)`` in simpler ops. An op
    that ``has_items`` gives the tensors in its attribute ``results``, which only ``item`` reads. A
    new symbol among those is fixed when the op has run.
    """

    name: str
    infer: Callable[..., TensorType]
    compute: Callable[..., Any] | None = None
    expand: Callable[..., Node] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    elementwise: bool = False
    commutative: bool = False
    has_items: bool = False

    def __call__(self, *operands: Operand, **attrs: Any) -> Node:
        """A new node. Arrays become constants; plain numbers take their neighbours' dtype."""
        inputs = _as_nodes(operands)
        attrs = {key: _frozen(value) for key, value in {**self.defaults, **attrs}.items()}
        needs = Needs(self.name)
        try:
            result = self.infer(needs, *(node.type for node in inputs), **attrs)
        except TypeError as error:
            raise GraphqError(
                f"{self.name}: wrong operands or attributes ({error}); it is "
                f"{self.name}{self.signature}."
            ) from error
        return Node(self, inputs, MappingProxyType(attrs), result, tuple(needs.guards))

    @property
    def signature(self) -> inspect.Signature:
        """Its operands, then its attributes as keyword-only parameters."""
        parameters = list(inspect.signature(self.expand or self.infer).parameters.values())
        if self.expand is None:
            del parameters[0]
        return inspect.Signature(
            [
                p.replace(annotation=p.empty, default=self.defaults.get(p.name, p.default))
                for p in parameters
            ]
        )

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op applied to other nodes."""

    op: Op
    inputs: tuple[Node, ...]
    attrs: Mapping[str, Any]
    type: TensorType
    guards: tuple[Guard, ...] = ()
    origin: Origin = NOWHERE

    __array_ufunc__ = None  # so that `array * node` builds a node

    @property
    def layer(self) -> str:
        return self.origin.layer

    @property
    def op_name(self) -> str:
        """For a host op, its framework's name for it."""
        name: str = self.attrs["call"].name if self.op.name == "host" else self.op.name
        return name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_const(self) -> bool:
        return self.op.name == "const"

    @property
    def value(self) -> Array:
        """A constant's read-only array."""
        value: Array = self.attrs["value"]
        return value

    def with_inputs(self, *operands: Operand, **attrs: Any) -> Node:
        """The same op and layer on other operands, with any of its attributes changed."""
        inputs = _as_nodes(operands)
        if not attrs and [x.type for x in inputs] == [x.type for x in self.inputs]:
            return Node(self.op, inputs, self.attrs, self.type, self.guards, self.origin)
        return self.op(*inputs, **{**self.attrs, **attrs}).at(self.origin)

    def at(self, origin: Origin) -> Node:
        return self if origin == self.origin else replace(self, origin=origin)

    def named(self, layer: str) -> Node:
        """A copy that belongs to ``layer``."""
        return self.at(Origin(layer))

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}{f' in {self.layer!r}' if self.layer else ''}>"

    def __add__(self, other: Operand) -> Node:
        return OPS["add"](self, other)

    def __radd__(self, other: Operand) -> Node:
        return OPS["add"](other, self)

    def __sub__(self, other: Operand) -> Node:
        return OPS["sub"](self, other)

    def __rsub__(self, other: Operand) -> Node:
        return OPS["sub"](other, self)

    def __mul__(self, other: Operand) -> Node:
        return OPS["mul"](self, other)

    def __rmul__(self, other: Operand) -> Node:
        return OPS["mul"](other, self)

    def __truediv__(self, other: Operand) -> Node:
        return OPS["div"](self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return OPS["div"](other, self)

    def __pow__(self, exponent: float) -> Node:
        return OPS["power"](self, exponent=exponent)

    def __neg__(self) -> Node:
        return OPS["neg"](self)


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op


def keyword_defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """An op's optional attributes: the keyword-only parameters of ``function`` with defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: p.default
        for p in parameters
        if p.kind is p.KEYWORD_ONLY and p.default is not p.empty
    }


def primitive(
    compute: Callable[..., Any] | None, has_items: bool = False
) -> Callable[[Callable[..., TensorType]], Op]:
    """Define an op from its shape rule and its NumPy meaning."""

    def define(infer: Callable[..., TensorType]) -> Op:
        name = infer.__name__.rstrip("_")
        return register(
            Op(name, infer, compute, defaults=keyword_defaults(infer), has_items=has_items)
        )

    return define


def composite(expand: Callable[..., Node]) -> Callable[[Callable[..., TensorType]], Op]:
    """Define an op from its shape rule and its meaning in simpler ops."""

    def define(infer: Callable[..., TensorType]) -> Op:
        return register(Op(infer.__name__, infer, expand=expand, defaults=keyword_defaults(infer)))

    return define


def const(value: Any, dtype: np.dtype[Any] | None = None) -> Node:
    """A constant. Floats become float32 unless ``dtype`` says otherwise.

    A writable array is copied, so nothing that happens to it later reaches the graph.
    """
    array = np.asarray(value)
    dtype = dtype or (FLOAT if array.dtype.kind == "f" else array.dtype)
    if array.flags.writeable or array.dtype != dtype:
        array = array.astype(dtype)
        array.flags.writeable = False
    return OPS["const"](value=array)


def ancestors(
    roots: Sequence[Node],
    stop: Container[Node] = (),
    operands: Callable[[Node], Sequence[Node]] = attrgetter("inputs"),
) -> list[Node]:
    """``roots`` and all that they need, operands first, leaving out ``stop`` and what is behind."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(operands(node)))
    return order


def symbols_of(node: Node) -> set[str]:
    """The run-time sizes in a node's shape and attributes."""
    sizes = _sizes_in((node.shape, *node.attrs.values()))
    return {name for size in sizes for name in symbols(size)}


def _sizes_in(value: Any) -> Iterator[Size]:
    if isinstance(value, tuple):
        for item in value:
            yield from _sizes_in(item)
    elif isinstance(value, TensorType):
        yield from _sizes_in(value.shape)
    elif isinstance(value, Size):
        yield value


def _as_nodes(operands: Sequence[Operand]) -> tuple[Node, ...]:
    dtypes = [x.dtype for x in operands if isinstance(x, Node) and x.dtype != BOOL]

    def as_node(operand: Operand) -> Node:
        if isinstance(operand, Node):
            return operand
        if isinstance(operand, Size):
            return OPS["cast"](OPS["size"](value=operand), dtype=dtypes[0] if dtypes else INT64)
        if isinstance(operand, np.ndarray | np.generic) and operand.dtype.kind == "f":
            return const(operand, DOUBLE if DOUBLE in dtypes else FLOAT)
        if isinstance(operand, np.ndarray | np.generic | bool) or not dtypes:
            return const(operand)
        fits = isinstance(operand, int) or dtypes[0].kind == "f"
        return const(operand, dtypes[0] if fits else None)

    return tuple(map(as_node, operands))


def _frozen(attr: Any) -> Any:
    if isinstance(attr, list | tuple):
        return tuple(map(_frozen, attr))
    return attr.item() if isinstance(attr, np.generic) else attr
