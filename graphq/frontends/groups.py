"""Which named groups of layers can be fused in a user's own model, in either framework."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Graph, Node, ops

Group = Sequence[str]
Kinds = Mapping[str, tuple[type, ...]]
"""The classes of weight layers (``w``), batch norms (``n``) and activations (``a``)."""

_GROUPS = ("wn", "wna", "wa", "na")


class Refused(Exception):
    """The reason why one group cannot be fused."""


def named_groups(layers: Any, paths: Sequence[str]) -> list[Group]:
    """The user's ``layers``, which may be a single group, once each name is known."""

    def is_group(names: Any) -> bool:
        return isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)

    groups = [layers] if layers and is_group(layers) else layers
    if not isinstance(groups, list | tuple) or not all(map(is_group, groups)):
        raise GraphqError("layers must be groups of layer names, such as [['conv1', 'bn1']].")
    for name in (name for group in groups for name in group if not name or name not in paths):
        near = difflib.get_close_matches(name, paths, 1)
        hint = f"did you mean {near[0]!r}?" if near else "print the model to see its names."
        raise GraphqError(f"The model has no layer {name!r}; {hint}")
    return list(groups)


def pairs_to_fold(
    groups: Sequence[Group],
    modules: Mapping[str, Any],
    kinds: Kinds,
    graph: Graph,
    check_layers: Callable[[Group, Any, Any], None],
) -> list[Group]:
    """Each weight layer with its batch norm. ``modules`` has a shared layer under all its paths."""
    pairs: list[Group] = []
    for group in groups:
        try:
            spelled = _spelled([modules[name] for name in group], kinds)
            nodes = _adjacent_nodes(group, modules, graph)
            if spelled.startswith("wn"):
                check_layers(group, *(modules[name] for name in group[:2]))
                _check_flow(group, graph, *nodes[:2])
                if any(modules[a] is modules[b] for a in group[:2] for p in pairs for b in p):
                    raise Refused("an earlier group has the same layers; name each once")
                pairs.append(group[:2])
        except Refused as reason:
            raise GraphqError(f"Cannot fuse {list(group)}: {reason}.") from None
    return pairs


def changed_result(pairs: Sequence[Group]) -> GraphqError:
    return GraphqError(
        f"Cannot fuse {[list(pair) for pair in pairs]}: the model also reads their parameters "
        "directly, so its result would change. Call fuse without layers=."
    )


def _spelled(members: Sequence[Any], kinds: Kinds) -> str:
    spelled = "".join(
        next((kind for kind, classes in kinds.items() if isinstance(member, classes)), "?")
        for member in members
    )
    if spelled not in _GROUPS:
        raise Refused(
            f"it is {', '.join(type(member).__name__ for member in members)}, and a group is two "
            "or three of convolution or linear, batch norm and activation, in that order"
        )
    return spelled


def _adjacent_nodes(group: Group, modules: Mapping[str, Any], graph: Graph) -> list[list[Node]]:
    found: list[list[Node]] = []
    for i, name in enumerate(group):
        paths = {path for path, module in modules.items() if module is modules[name]}
        nodes = [node for node in graph.nodes if node.layer in paths and not node.is_const]
        if not nodes:
            raise Refused(f"the result does not depend on {name} for this example")
        if i and not any(operand in found[-1] for node in nodes for operand in node.inputs):
            raise Refused(
                f"they are not adjacent: {name} does not read the output of {group[i - 1]}"
            )
        found.append(nodes)
    return found


def _check_flow(names: Group, graph: Graph, firsts: list[Node], norms: list[Node]) -> None:
    products = [node for node in firsts if node.op in ops.WEIGHT_OPS]
    norms = [node for node in norms if node.op is ops.batch_norm]
    for node in products:
        if node in graph.outputs or any(user not in norms for user in graph.users(node)):
            raise Refused(
                f"an output of {names[0]} is also used without {names[1]}, and would change"
            )
        if node.op is ops.linear and node.rank != 2:
            raise Refused(f"{names[1]} works along axis 1, and {names[0]} along the last axis")
    if not norms or any(node.inputs[0] not in products for node in norms):
        raise Refused(f"{names[1]} is also called on something other than {names[0]}'s output")
