"""A float graph as a Layer of ordinary Paddle ops."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from graphq.frontends.calls import Interface
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters.recurrence import MODES
from graphq.frontends.paddle.emitting.functions import Tensor
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from graphq.frontends.paddle.wrapper import StandIn, result_of
from graphq.frontends.recurrence import with_own_layers
from graphq.ir import FLOAT, INT16, INT32, UINT16, Array, Encoding, Graph, Node, const, ops
from graphq.model import Compiled, FloatWrapper

_LEARNED = (
    *ops.WEIGHT_OPS,
    ops.batch_norm,
    ops.layer_norm,
    ops.rms_norm,
    ops.group_norm,
    ops.prelu,
)


class _Forward:
    """A method with the user's parameter names, which ``paddle.jit.save`` needs to see."""

    def __get__(self, layer: GraphLayer | None, owner: type | None = None) -> Any:
        @paddle.jit.not_to_static
        def forward(self: GraphLayer, *args: Any, **kwargs: Any) -> Any:
            return _run(self, args, kwargs)

        if layer is None:
            return forward
        names = dict.fromkeys(
            ["self", *filter(str.isidentifier, layer._interface.call.signature.arguments)]
        )
        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        forward.__signature__ = inspect.Signature(parameters)
        return types.MethodType(forward, layer)


class GraphLayer(StandIn, FloatWrapper):
    """Weights are parameters and other constants are buffers, so it trains and saves as usual."""

    def __init__(self, graph: Graph, interface: Interface) -> None:
        super().__init__(interface)
        self._source = graph = _without_uint16(graph)
        self._names: list[str] = []  # of the constants, in the graph's order
        with pir.eager():
            for node, name, learned in _constants(graph):
                self._names.append(name)
                tensor = paddle.to_tensor(node.value, node.dtype.name)
                if learned:
                    self.add_parameter(
                        name, paddle.base.framework.EagerParamBase.from_tensor(tensor)
                    )
                else:
                    self.register_buffer(name, tensor)

    def _tensors(self) -> dict[Node, Tensor]:
        pairs = zip(self._source.constants, self._names, strict=True)
        return {node: getattr(self, name) for node, name in pairs}

    @property
    def _compiled(self) -> Compiled:
        graph = self._source.with_constants(x.numpy() for x in self._tensors().values())
        return Compiled(graph, self._interface.call.signature, self._notes)

    def _runner(self, arrays: Sequence[Array]) -> list[Array]:
        with pir.eager():
            inputs = [paddle.to_tensor(x) for x in arrays]
            return list(map(np.asarray, self._results(inputs)))

    def _results(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = self._source
        # The gradient of Paddle's own recurrent op fails unless every operand wants one.
        if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled()):
            graph = with_own_layers(graph, lambda layer: layer.attrs["cell"] in MODES)
        return Interpreter(graph, inputs).run(self._tensors())

    forward = _Forward()


def _run(layer: GraphLayer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = layer._interface.call.leaves(args, kwargs)
    inputs = [paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for x in given]
    return result_of(layer._interface.call, layer._results(inputs), given)


def _without_uint16(graph: Graph) -> Graph:
    """Paddle takes uint16 for bfloat16. Levels mean the same in int16, if zero points move too."""

    def signed(_: Node, node: Node) -> Node:
        if not node.is_const or node.dtype != UINT16:
            return node
        return const(node.value.astype(INT32) - Encoding.of_dtype(UINT16).middle, INT16)

    return graph.rebuild(signed)


def _constants(graph: Graph) -> Iterator[tuple[Node, str, bool]]:
    """Each constant, a name for it after the layer that reads it, and whether it is a weight."""
    taken: set[str] = set()
    for index, node in enumerate(graph.constants):
        name, learned = f"constant_{index}", False
        for user in graph.users(node):
            own = (*user.inputs[1:3], *user.inputs[5:]) if user.op is ops.recurrent else ()
            if node in own or (user.op in _LEARNED and node in user.inputs[1:]):
                role = "weight" if node is user.inputs[1] else "bias"
                name, learned = f"{user.layer or user.op.name}_{role}".replace(".", "_"), True
            elif user.op is ops.take and node is user.inputs[0] and node.dtype == FLOAT:
                name, learned = f"{user.layer or 'table'}_weight".replace(".", "_"), True
        name = f"{name}_{index}" if name in taken else name
        taken.add(name)
        yield node, name, learned
