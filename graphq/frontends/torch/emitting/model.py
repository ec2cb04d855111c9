"""A graph as a float torch module of ordinary ops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from graphq.frontends.torch.calls import filled
from graphq.frontends.torch.eager import inference
from graphq.frontends.torch.emitting.functions import FUNCTIONS
from graphq.frontends.torch.tensors import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    described,
    to_array,
    to_tensor,
)
from graphq.frontends.torch.wrapper import Interface, StandIn
from graphq.ir import FLOAT, OPS, Array, Graph, Guard, Node, Origin, const, expanded, ops
from graphq.ir.binding import bind, bind_inputs
from graphq.ir.size import resolve
from graphq.model import Compiled, FloatWrapper
from graphq.signature import write_back

_WITH_PARAMETERS = (*ops.WEIGHT_OPS, ops.batch_norm, ops.layer_norm, ops.rms_norm, ops.group_norm)


@dataclass(frozen=True)
class Step:
    """A node as plain data. Operands are positions among the steps; ``last`` die after this one.

    A constant's attributes are its ``dtype`` and the dotted ``name`` of its parameter or buffer.
    """

    op: str
    operands: tuple[int, ...]
    attrs: Mapping[str, Any]
    guards: tuple[Guard, ...]
    origin: Origin
    last: tuple[int, ...]


class FloatModule(StandIn, FloatWrapper):
    """Runs a graph step by step, on any device. Weights are parameters, named for their layers."""

    def __init__(self, graph: Graph, interface: Interface, layers: Mapping[str, type]) -> None:
        super().__init__(interface)
        self._graph, self._layers = graph, dict(layers)
        graph = graph.rebuild(lambda old, new: new if _is_kept(new) else expanded(new, _is_kept))
        position = {node: i for i, node in enumerate(graph.nodes)}
        last_user = {operand: node for node in graph.nodes for operand in node.inputs}
        self._steps = [
            Step(
                node.op.name,
                tuple(position[operand] for operand in node.inputs),
                self._attrs(node, graph),
                node.guards,
                node.origin,
                tuple(
                    {
                        position[x]
                        for x in node.inputs
                        if last_user[x] is node and x not in graph.outputs
                    }
                ),
            )
            for node in graph.nodes
        ]
        self._outputs = [position[node] for node in graph.outputs]
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._interface.call
        leaves = call.leaves(args, kwargs)
        results = self.run([self._tensor(leaf, index) for index, leaf in enumerate(leaves)])
        if call.updates:  # an output may be a view of an input's old value
            results = [y.clone() for y in results]
            write_back(leaves, [y.detach() for y in results], call.updates)
        if not isinstance(leaves[0], torch.Tensor):
            return filled(call.result, [to_array(y) for y in results])
        pairs = zip(results, call.result_dtypes, strict=True)
        return filled(call.result, [y.to(dtype).contiguous() for y, dtype in pairs])

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's outputs for its inputs."""
        known = bind_inputs(self._graph, described(inputs, self._graph.inputs))
        values: dict[int, Any] = dict(enumerate(inputs))
        for index, step in enumerate(self._steps[len(inputs) :], len(inputs)):
            for guard in step.guards:
                guard.check(known)
            operands = [values[operand] for operand in step.operands]
            if step.op == "const":
                values[index] = self.tensor_named(step.attrs["name"])
            elif step.op == "host":
                values[index] = _run_host(step, operands, known)
            else:
                attrs = {key: resolve(value, known) for key, value in step.attrs.items()}
                attrs |= {} if operands else {"device": inputs[0].device}
                values[index] = self.compute(index, operands, attrs)
            for operand in step.last:
                del values[operand]
        return [values[index] for index in self._outputs]

    def _runner(self, arrays: Sequence[Array]) -> list[Array]:
        with inference():
            return [to_array(y) for y in self.run([to_tensor(x) for x in arrays])]

    def compute(self, index: int, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """The value of ``self._steps[index]``."""
        return FUNCTIONS[self._steps[index].op](*operands, **attrs)

    @property
    def _compiled(self) -> Compiled:
        nodes = list(self._graph.inputs)
        for step in self._steps[len(nodes) :]:
            if step.op == "const":
                values = to_array(self.tensor_named(step.attrs["name"]))
                node = const(values, step.attrs.get("dtype"))
            else:
                node = OPS[step.op](*(nodes[operand] for operand in step.operands), **step.attrs)
            nodes.append(node.at(step.origin))
        graph = replace(self._graph, outputs=tuple(nodes[index] for index in self._outputs))
        return Compiled(graph, self._interface.call.signature, self._notes)

    def tensor_named(self, name: str) -> torch.Tensor:
        *path, leaf = name.split(".")
        owner = self
        for part in path:
            owner = owner._modules[part]
        return owner._parameters[leaf] if leaf in owner._parameters else owner._buffers[leaf]

    def _tensor(self, leaf: Any, index: int) -> torch.Tensor:
        wanted = TORCH_DTYPES[self._interface.dtypes[index]]
        if not isinstance(leaf, torch.Tensor):
            return to_tensor(self._interface.array(leaf, index)).to(self.device)
        if (leaf.dtype, wanted) == (torch.float64, torch.float32):
            largest = torch.finfo(wanted).max
            leaf = leaf.where(leaf.isinf(), leaf.clamp(-largest, largest))
        if leaf.is_floating_point():
            return leaf.to(wanted) if wanted.is_floating_point else leaf
        widens = wanted == torch.int64 and leaf.dtype in NUMPY_DTYPES and not leaf.is_complex()
        return leaf.to(wanted) if widens else leaf

    def _attrs(self, node: Node, graph: Graph) -> dict[str, Any]:
        if not node.is_const:
            return dict(node.attrs)
        return {"name": self._register(node, graph), "dtype": node.dtype}

    def _register(self, node: Node, graph: Graph) -> str:
        """Keep a constant under its first user's layer, and return its dotted name."""
        user = next(iter(graph.users(node)), node)
        position = user.inputs.index(node) if user is not node else 0
        is_table = user.op is ops.take and position == 0 and node.dtype == FLOAT
        trained = is_table or (user.op in _WITH_PARAMETERS and position > 0)
        role = ("bias" if position == 2 else "weight") if trained else "constant"
        owner, path = self, []
        for part in filter(None, user.layer.split(".")):
            if part not in owner._modules:
                part = _unused(owner, part)
                owner.add_module(part, nn.Module())
            owner = owner._modules[part]
            path.append(part)
        name, tensor = _unused(owner, role), to_tensor(node.value)
        if trained:
            owner.register_parameter(name, nn.Parameter(tensor))
        else:
            owner.register_buffer(name, tensor)
        return ".".join([*path, name])


def _unused(owner: nn.Module, name: str) -> str:
    candidates = (f"{name}_{count}" if count else name for count in itertools.count())
    return next(candidate for candidate in candidates if not hasattr(owner, candidate))


def _is_kept(node: Node) -> bool:
    return node.op.expand is None or (node.op.name in FUNCTIONS and OPS[node.op.name] is node.op)


def _run_host(step: Step, operands: Sequence[Any], known: dict[str, int]) -> list[torch.Tensor]:
    call, types = step.attrs["call"], step.attrs["results"]
    results: list[torch.Tensor] = call.on_tensors(operands)
    bind([f"A result of {call.name}"] * len(types), types, described(results, types), known)
    return results
