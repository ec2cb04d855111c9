"""A graph as a float torch module of ordinary ops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from graphq.frontends.calls import Interface
from graphq.frontends.recurrence import with_own_layers
from graphq.frontends.torch.eager import inference
from graphq.frontends.torch.emitting.functions import FUNCTIONS
from graphq.frontends.torch.emitting.sequences import has_torch_operator
from graphq.frontends.torch.generation.withheld import Cacheless
from graphq.frontends.torch.private import BUFFERS, CHILDREN, PARAMETERS
from graphq.frontends.torch.tensors import (
    NUMPY_DTYPES,
    TORCH_DTYPES,
    described,
    to_array,
    to_tensor,
)
from graphq.frontends.torch.wrapper import StandIn
from graphq.ir import FLOAT, OPS, Array, Graph, Node, expanded, ops
from graphq.ir.binding import admit, bind_results, check_guards
from graphq.ir.flow import interpreted
from graphq.ir.size import resolve
from graphq.model import Compiled, FloatWrapper
from graphq.signature import filled, write_back

_WITH_PARAMETERS = (*ops.WEIGHT_OPS, ops.batch_norm, ops.layer_norm, ops.rms_norm, ops.group_norm)


class FloatModule(StandIn, FloatWrapper):
    """Runs a graph node by node, on any device. Weights are parameters, named for their layers."""

    def __init__(self, graph: Graph, interface: Interface, layers: Mapping[str, type]) -> None:
        super().__init__(interface)
        self._graph = graph.rebuild(lambda _, node: expanded(node, _is_kept))
        self._layers = dict(layers)
        # By position, as a pickled graph comes back in other nodes.
        self._names = [self._register(node, self._graph) for node in self._graph.constants]
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._interface.call
        result = Cacheless(call).result(args, kwargs) if call.withheld else call.result
        leaves = call.leaves(args, kwargs)
        results = self.run([self._tensor(leaf, index) for index, leaf in enumerate(leaves)])
        if call.updates:  # an output may be a view of an input's old value
            results = [y.clone() for y in results]
            write_back(leaves, [y.detach() for y in results], call.updates)
        if not isinstance(leaves[0], torch.Tensor):
            return filled(result, [to_array(y) for y in results])
        pairs = zip(results, call.result_dtypes, strict=True)
        return filled(result, [y.to(dtype).contiguous() for y, dtype in pairs])

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's outputs for its inputs."""
        graph = self._graph
        known = admit(graph, described(inputs, graph.inputs))
        given = dict(zip(graph.inputs, inputs, strict=True))
        given.update(zip(graph.constants, map(self.tensor_named, self._names), strict=True))
        walk = with_own_layers(graph, has_torch_operator).walk
        return list(walk.values(given, partial(_compute, known, inputs[0].device)))

    def _runner(self, arrays: Sequence[Array]) -> list[Array]:
        with inference():
            return [to_array(y) for y in self.run([to_tensor(x) for x in arrays])]

    @property
    def _compiled(self) -> Compiled:
        graph = self._graph.with_constants(to_array(self.tensor_named(x)) for x in self._names)
        return Compiled(graph, self._interface.call.signature, self._notes)

    def tensor_named(self, name: str) -> torch.Tensor:
        *path, leaf = name.split(".")
        owner = self
        for part in path:
            owner = vars(owner)[CHILDREN][part]
        own = vars(owner)
        return own[PARAMETERS][leaf] if leaf in own[PARAMETERS] else own[BUFFERS][leaf]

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

    def _register(self, node: Node, graph: Graph) -> str:
        """Keep a constant under its first user's layer, and return its dotted name."""
        user = next(iter(graph.users(node)), node)
        position = user.inputs.index(node) if user is not node else 0
        is_table = user.op is ops.take and position == 0 and node.dtype == FLOAT
        trained = is_table or (user.op in _WITH_PARAMETERS and position > 0)
        trained |= user.op is ops.recurrent and position in (1, 2, 5)
        role = ("bias" if position == 2 else "weight") if trained else "constant"
        owner, path = self, []
        for part in filter(None, user.layer.split(".")):
            if part not in vars(owner)[CHILDREN]:
                part = _unused(owner, part)
                owner.add_module(part, nn.Module())
            owner = vars(owner)[CHILDREN][part]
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


def _compute(known: dict[str, int], device: torch.device, node: Node, operands: list[Any]) -> Any:
    if node.guards:
        check_guards(node, known)
    if node.op in ops.FLOW_OPS:
        makers = torch.stack, lambda array: to_tensor(array).to(device)
        return interpreted(node, operands, known, lambda x: partial(_compute, x, device), *makers)
    if node.op is ops.captured:
        return operands[0]
    if node.op is ops.host:
        call, types = node.attrs["call"], node.attrs["results"]
        results = call.on_tensors(operands)
        bind_results(node, described(results, types), known)
        return results
    attrs = {key: resolve(value, known) for key, value in node.attrs.items()}
    if not operands:
        attrs["device"] = device
    result = FUNCTIONS[node.op.name](*operands, **attrs)
    if node.op.has_items:
        bind_results(node, described(result, node.attrs["results"]), known)
    return result
