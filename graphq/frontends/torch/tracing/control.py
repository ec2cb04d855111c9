"""``torch.cond`` and ``while_loop`` as a branch and a loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from graphq.frontends.spellings import typed
from graphq.frontends.torch.private import tree_leaves
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.ir import BOOL, Node, ops
from graphq.ir.flow import Pass, branch_results, loop_results

if TYPE_CHECKING:
    from graphq.frontends.torch.tracing.reader import Reader


def cond(
    reader: Reader, layer: str, test: Any, yes: fx.GraphModule, no: fx.GraphModule, operands: Any
) -> list[Node]:
    nesting, ways = reader.nesting, []
    for module in (yes, no):
        with nesting.body():
            given = [nesting.captured(x) if isinstance(x, Node) else x for x in operands]
            ways.append(_results(reader, module, given))
    return branch_results(_truth(reader, test), *ways, nesting.depth, nesting.fresh, layer)  # type: ignore[call-arg, arg-type]


def while_loop(
    reader: Reader, layer: str, test: fx.GraphModule, body: fx.GraphModule, start: Any, others: Any
) -> list[Node]:
    def holds(state: Sequence[Node]) -> Node:
        return _truth(reader, *_results(reader, test, [*state, *others]))

    def one_pass(state: list[Node]) -> Pass:
        with reader.nesting.body():
            following = _results(reader, body, [*state, *others])
            return Pass(holds(following), following)

    initial, nesting = [_node(reader, x) for x in start], reader.nesting
    return loop_results(holds(initial), initial, one_pass, nesting.depth, nesting.fresh, layer)


READERS: dict[str, Callable[..., list[Node]]] = {"cond": cond, "while_loop": while_loop}


def owners_inside(node: fx.Node, args: Any, owners: Mapping[str, str]) -> dict[str, str]:
    """The layer of each parameter among the bodies' last inputs, by its name there."""
    given: Any = node.args[-1]
    return {
        inner.name: owners[outer.name]
        for module in args
        if isinstance(module, fx.GraphModule)
        for inner, outer in zip(
            module.graph.find_nodes(op="placeholder")[::-1], given[::-1], strict=False
        )
        if isinstance(outer, fx.Node) and outer.name in owners
    }


def _results(reader: Reader, module: fx.GraphModule, arguments: Sequence[Any]) -> list[Node]:
    reader.built.update(x for x in arguments if isinstance(x, Node))
    return [_node(reader, x) for x in tree_leaves(reader.run(module, arguments))]


def _node(reader: Reader, value: Any) -> Node:
    if not isinstance(value, Node | torch.Tensor):
        raise Inexpressible("a loop or a branch passes on a Python number; make it a tensor")
    return value if isinstance(value, Node) else reader.node(value)


def _truth(reader: Reader, test: Any) -> Node:
    return typed(ops.reshaped(_node(reader, test), ()), BOOL)
