"""The text form of a graph, for people and for tests."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.ir.node import Node
from graphq.ir.size import Guard


def graph_text(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node], guards: Sequence[Guard]
) -> str:
    """One line for each op. Constants stand where they are used: a value, or else a type."""
    names = {node: f"%{node.attrs['name']}" for node in inputs}
    lines = [f"graph({', '.join(f'{names[node]}: {node.type}' for node in inputs)}):"]
    lines += [f"  require {guard}" for guard in guards]
    count = 0
    for node in nodes:
        if node.is_const:
            names[node] = str(node.value.reshape(())) if node.value.size == 1 else str(node.type)
        elif node not in names:
            names[node] = f"%{count}"
            count += 1
            lines.append(f"  {names[node]} = {_call(node, names)}{_origin(node)}")
    lines.append(f"  return {', '.join(names[node] for node in outputs)}")
    return "\n".join(lines)


def _call(node: Node, names: dict[Node, str]) -> str:
    arguments = [names[operand] for operand in node.inputs]
    if node.op.name == "host":
        return f"host[{node.attrs['call'].name}]({', '.join(arguments)})"
    if node.op.name in ("loop", "branch"):
        return f"{node.op.name}({', '.join(arguments)}, depth={node.attrs['depth']})"
    arguments += [
        f"{key}={value}"
        for key, value in node.attrs.items()
        if key not in node.op.defaults or value != node.op.defaults[key]
        if key != "results" and (key, node.op.name) != ("type", "carried")
    ]
    return f"{node.op.name}({', '.join(arguments)}): {node.type}"


def _origin(node: Node) -> str:
    layers = [repr(name)[1:-1] for name in (node.layer, *node.origin.fused) if name]
    return f"  # {' + '.join(layers)}" if layers else ""
