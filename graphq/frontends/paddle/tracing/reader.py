"""Turning PIR ops into nodes, one op at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from paddle.base import core

from graphq.check.original import Hosted, nothing_hosted
from graphq.errors import GraphqError
from graphq.frontends.converting.claims import KERNEL_DTYPES
from graphq.frontends.converting.free_sizes import all_hold, stretched
from graphq.frontends.converting.values import constant
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters import CONVERTERS, Operand
from graphq.frontends.paddle.converters.table import Results
from graphq.frontends.paddle.converters.views import with_bias
from graphq.frontends.paddle.host import PaddleCall, cut_out
from graphq.frontends.paddle.tracing.results import ResultTypes
from graphq.ir import Array, Node, Origin, TensorType, const, ops
from graphq.ir.flow import Nesting
from graphq.ir.graph import all_located
from graphq.ir.size import evaluate, symbols
from graphq.isolation import is_rehearsal

_SOURCES = {"data": "name", "feed": "name", "parameter": "parameter_name"}
_SINKS = {"fetch", "shadow_output", "set_parameter"}
_PRODUCTS = ("conv", "depthwise_conv", "matmul")
_RANDOM = ("rand", "uniform", "gaussian", "bernoulli", "multinomial", "poisson", "seed")
_SMALL = 16


class Reader:
    """``known`` holds the example's sizes, if there is one, and ``declared`` a saved program's.

    In a program that is still ``growing``, a result that nothing uses yet may be used later.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        parameters: Mapping[str, Array],
        known: Mapping[str, int],
        growing: bool = False,
        hosted: Hosted = nothing_hosted,
        declared: Mapping[str, int] | None = None,
    ) -> None:
        self.growing, self.hosted, self.declared = growing, hosted, declared or {}
        self.inputs = {node.attrs["name"]: node for node in inputs}
        self.parameters = parameters
        self.known = {**self.declared, **known}
        self._values: dict[int, Node | list[Node]] = {}
        self._aliases: dict[int, int] = {}
        self._made: set[Node] = set(inputs)
        self._pending: list[Any] = []
        self.nesting = Nesting()
        self._types = ResultTypes(inputs, self.known)

    def forget(self) -> None:
        """Before another program is read, or the same one again."""
        self._values, self._aliases, self._pending = {}, {}, []

    def parameter(self, name: str) -> Node:
        array = self.parameters[name]
        return const(array, array.dtype).at(Origin(parameters=(name,)))

    def node(self, value: Any) -> Node:
        found = self._values.get(self._key(value))
        if not isinstance(found, Node):
            raise GraphqError(
                f"The result of {value.get_defining_op().name()} is not a plain tensor; make "
                "the model's inputs and outputs dense tensors."
            )
        return found

    def read(self, op: Any, layer: str = "") -> None:
        name = pir.short_name(op)
        if name in _SINKS:
            return
        in_place = core.pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
        results = self._structural(op) or self._converted(op, layer) or self._hosted(op, layer)
        for result, operand in in_place.items():
            if result < len(results) and pir.is_given(op.operand_source(operand)):
                self._aliases[op.result(result).hash()] = self._key(op.operand_source(operand))
        for value, found in zip(op.results(), results, strict=False):
            if found is not None:
                self._values[self._key(value)] = found
                self._made.update(found if isinstance(found, list) else [found])

    def _key(self, value: Any) -> int:
        """An in-place op's result and operand are one tensor."""
        key: int = value.hash()
        return self._aliases.get(key, key)

    def _operands(self, op: Any) -> list[Operand] | None:
        """None if one of them is no tensor or list of tensors."""
        keys = [self._key(x) if pir.is_given(x) else None for x in op.operands_source()]
        if any(key not in self._values for key in keys if key is not None):
            return None
        return [None if key is None else self._values[key] for key in keys]

    def _structural(self, op: Any) -> list[Operand]:
        if attribute := _SOURCES.get(pir.short_name(op)):
            name = op.attrs()[attribute]
            is_stored = name in self.parameters and name not in self.inputs
            return [self.parameter(name) if is_stored else self.inputs.get(name)]
        if not op.name().startswith("builtin.") or not (operands := self._operands(op)):
            return []
        if op.name() == "builtin.combine":
            return [list(_flat(operands))]
        parts: list[Operand] = list(_flat(operands))
        return parts if op.name() == "builtin.split" else [parts[op.attrs()["index"]]]

    def _converted(self, op: Any, layer: str) -> list[Operand]:
        converter, operands = CONVERTERS.get(pir.short_name(op)), self._operands(op)
        if converter is None or operands is None or not op.name().startswith("pd_op."):
            return []
        if any(not x.is_const for x in _flat(operands)) and self.hosted(pir.short_name(op), layer):
            return []
        attrs = {**pir.attributes(op), "fresh": self.nesting.fresh}
        try:
            result = self._biased(op, operands) or converter(operands, attrs)
            if isinstance(result, Node) and result.op.elementwise and self._stretches(operands):
                result = converter(self._stretches(operands), attrs)
            elif "may_be_short" in converter.keywords and self._is_refused(result):
                result = converter(operands, {**attrs, "may_be_short": True})
        except GraphqError:
            return []
        results = result if isinstance(result, tuple) else (result,)
        if any(_is_needed(value) for value in op.results()[len(results) :]):
            return []
        nodes = list(_flat(results))
        if any(x.dtype.name not in KERNEL_DTYPES for x in (*nodes, *_flat(operands[:1]))):
            value = constant(nodes[0])
            return [] if value is None or nodes[1:] else [const(value, value.dtype)]
        named = iter(all_located(nodes, self._made, Origin(layer)))
        return [[next(named) for _ in x] if isinstance(x, list) else next(named) for x in results]

    def _is_refused(self, result: Results) -> bool:
        """Whether the pool in ``result`` fails at the example's sizes or at those declared."""
        assert isinstance(result, Node)
        while result.op in (ops.reshape, ops.transpose):
            result = result.inputs[0]
        return not all(all_hold(result.guards, sizes) for sizes in (self.known, self.declared))

    def _biased(self, op: Any, operands: Sequence[Operand]) -> Node | None:
        """Paddle adds a layer's bias in an op of its own."""
        if op.name() != "pd_op.add" or not (product := op.operand_source(0)).has_one_use():
            return None
        maker = product.get_defining_op()
        is_product = maker is not None and pir.short_name(maker).startswith(_PRODUCTS)
        return with_bias(*_flat(operands)) if is_product else None

    def _stretches(self, operands: list[Operand]) -> list[Operand]:
        """The operands with each run-time size that the example broadcasts fixed at 1, if any."""
        nodes = [x for x in operands if isinstance(x, Node)]
        fixed = stretched(nodes, self.known) if len(nodes) == len(operands) else nodes
        return [] if fixed == nodes else [*fixed]

    def example(self, size: Any) -> int | None:
        """The value that ``size`` has for the example."""
        return evaluate(size, self.known) if symbols(size) <= self.known.keys() else None

    def _hosted(self, op: Any, layer: str) -> list[Operand]:
        """A tensor array cannot leave Paddle, so its ops join each host op that reads it."""
        members = [*self._behind(op), op]
        if not all(self._key(value) in self._values for value in pir.reads(op)) or any(
            pir.is_given(value) and not _is_tensors(value) for value in op.results()
        ):
            self._pending.append(op)
        wanted = [pir.is_given(x) and _is_tensors(x) for x in op.results()]
        if not any(wanted):
            return []
        used = [self.growing or not x.use_empty() for x in op.results()]
        needed = [a and b for a, b in zip(wanted, used, strict=True)]
        needed[wanted.index(True)] |= not any(needed)
        groups = [_members(x) if kept else [] for x, kept in zip(op.results(), needed, strict=True)]
        members += [x.get_defining_op() for x in itertools.chain(*groups)]
        found = iter(self._host(op, members, list(itertools.chain(*groups)), layer))
        return [
            None if not group else [next(found) for _ in group] if x.is_combine() else next(found)
            for x, group in zip(op.results(), groups, strict=True)
        ]

    def _behind(self, op: Any) -> list[Any]:
        """The earlier ops that made or changed the tensor arrays that ``op`` reads."""

        def opaque(values: Sequence[Any]) -> set[int]:
            return {self._key(x) for x in values if pir.is_given(x)} - self._values.keys()

        arrays, members = opaque(pir.reads(op)), []
        for earlier in reversed(self._pending if arrays else []):
            touched = opaque([*pir.reads(earlier), *earlier.results()])
            if touched & arrays:
                arrays |= touched
                members.append(earlier)
        return members[::-1]

    def _host(self, op: Any, members: list[Any], results: list[Any], layer: str) -> list[Node]:
        body: dict[int, Any] = {}
        operands: dict[int, Any] = {}

        def include(member: Any) -> None:
            for value in pir.reads(member):
                source = value.get_defining_op()
                if source is None:  # a block's argument
                    operands[value.hash()] = value
                    continue
                if source.id() in body:
                    continue
                # Shapes and axes stay inside, where Paddle's shape rules can see them.
                if value.is_combine() or _is_setting(value, self._values.get(self._key(value))):
                    include(source)
                else:
                    operands[value.hash()] = value
            body.setdefault(member.id(), member)

        for member in members:
            include(member)
        nodes = [self.node(value) for value in operands.values()]
        typed = [(value, x.type) for value, x in zip(operands.values(), nodes, strict=True)]
        call = cut_out(pir.short_name(op), list(body.values()), typed, results)
        declared = [TensorType(pir.numpy_dtype(x.dtype), tuple(x.shape)) for x in results]
        # A result that its op's shape rule forgets has one of these shapes.
        is_unset = not op.num_regions() and any(x.shape in ((), (0,)) for x in declared)
        found = self.host_results(call, nodes, declared, layer, not (is_unset or is_rehearsal()))
        if is_unset and self.growing:  # the model's code goes on to ask
            for value, node in zip(results, found, strict=True):
                pir.set_type(value, node.type)
        return found

    def host_results(
        self,
        call: PaddleCall,
        operands: Sequence[Node],
        declared: Sequence[TensorType],
        layer: str,
        is_trusted: bool,
    ) -> list[Node]:
        if not (results := _worked_out(call, operands)):
            types = self._types.of(call, operands, declared, is_trusted)
            results = ops.host_results(call, operands, types, layer)
        self._made.update(results)
        return results


def _worked_out(call: ops.HostCall, operands: Sequence[Node]) -> list[Node]:
    """The results of an op on constants, such as a reparametrised weight, unless it is random."""
    arrays = [value for value in map(constant, operands) if value is not None]
    if len(arrays) < len(operands):
        return []
    first, second = call(arrays), call(arrays)
    is_random = any(word in call.name for word in _RANDOM)
    if is_random or not all(map(np.array_equal, first, second)):
        return []
    return [const(value, value.dtype) for value in first]


def _flat(operands: Sequence[Operand]) -> Iterator[Node]:
    for operand in operands:
        yield from operand if isinstance(operand, list) else [operand] if operand else []


def _is_needed(value: Any) -> bool:
    """Statistics that are only written back, as an observer's are, do not count."""
    return pir.is_given(value) and any(
        user.name() != "builtin.split" or any(map(_is_needed, user.results()))
        for user in value.all_used_ops()
        if user.name() != "builtin.set_parameter"
    )


def _is_tensors(value: Any) -> bool:
    return bool(value.is_dense_tensor_type() or (value.is_combine() and _members(value)))


def _members(value: Any) -> list[Any]:
    """A tensor itself, or the tensors that a list is split into."""
    if not value.is_combine():
        return [value]
    splits = [user for user in value.all_used_ops() if user.name() == "builtin.split"]
    return list(splits[0].results()) if splits else []


def _is_setting(value: Any, node: Operand) -> bool:
    made_here = value.get_defining_op().name() in ("pd_op.full", "pd_op.full_int_array")
    small = isinstance(node, Node) and node.is_const and node.value.size <= _SMALL
    return made_here and small and value.has_one_use()
