"""Checking real arrays against a graph's types, and reading run-time sizes off them."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.errors import GraphqError
from graphq.ir.advice import size_advice
from graphq.ir.graph import Graph
from graphq.ir.node import Array, Node, TensorType
from graphq.ir.size import evaluate, symbol_name


def bind_inputs(graph: Graph, arrays: Sequence[Array]) -> dict[str, int]:
    """The sizes that ``arrays`` fix, once they are known to suit ``graph``'s inputs and guards."""
    known = _input_sizes(graph, arrays)
    for guard in graph.guards:
        guard.check(known)
    return known


def admit(
    graph: Graph, arrays: Sequence[Array], guarded: Sequence[Node] | None = None
) -> dict[str, int]:
    """The same for a user's call. The guards of the ``guarded`` nodes, by default the graph's, are
    checked too where the inputs decide them, and a refusal says which sizes would do."""
    known = _input_sizes(graph, arrays)
    sizes = {name: size for name, size in known.items() if name.isidentifier()}
    nodes = graph.guarded if guarded is None else guarded
    try:
        for guard in graph.guards:
            guard.check(known)
        check_decided(nodes, known)
    except GraphqError as error:
        guards = [*graph.guards, *(guard for node in nodes for guard in node.guards)]
        decided = [guard for guard in guards if guard.symbols <= sizes.keys()]
        raise GraphqError(f"{size_advice(graph.inputs, decided, sizes)} {error}".lstrip()) from None
    return known


def _input_sizes(graph: Graph, arrays: Sequence[Array]) -> dict[str, int]:
    if len(arrays) != len(graph.inputs):
        names = ", ".join(node.attrs["name"] for node in graph.inputs)
        raise GraphqError(
            f"The model takes {len(graph.inputs)} input(s) ({names}) but got {len(arrays)}; "
            "pass the same inputs as in the example."
        )
    known: dict[str, int] = {}
    labels = [f"Input {node.attrs['name']!r}" for node in graph.inputs]
    bind(labels, [node.type for node in graph.inputs], arrays, known)
    return known


def bind_results(node: Node, arrays: Sequence[Array], known: dict[str, int]) -> None:
    """The same for the results of an op that has items, whose sizes are added to ``known``."""
    types = node.attrs["results"]
    bind([f"A result of {node.op_name}"] * len(types), types, arrays, known)


def bind(
    labels: Sequence[str],
    types: Sequence[TensorType],
    arrays: Sequence[Array],
    known: dict[str, int],
) -> None:
    """Add to ``known`` the symbols that ``arrays`` fix, and refuse any that is not of its type."""
    triples = list(zip(labels, types, arrays, strict=True))
    for label, expected, array in triples:
        if array.dtype != expected.dtype:
            raise GraphqError(
                f"{label} has dtype {array.dtype} but the model takes {expected.dtype}; "
                f"convert it to {expected.dtype}."
            )
        if array.ndim != expected.rank:
            raise GraphqError(
                f"{label} has rank {array.ndim}, shape {array.shape}, but the model takes rank "
                f"{expected.rank}, {expected}; add or remove an axis, such as the batch."
            )
        for size, actual in zip(expected.shape, array.shape, strict=True):
            if name := symbol_name(size):
                known.setdefault(name, actual)
    for label, expected, array in triples:
        for axis, (size, actual) in enumerate(zip(expected.shape, array.shape, strict=True)):
            if (wanted := evaluate(size, known)) != actual:
                raise GraphqError(
                    f"{label} has shape {array.shape} but the model takes {expected}: axis {axis} "
                    f"must be {wanted}, not {actual}. Check its channels, size and axis order, or "
                    "quantize again with an example of this shape."
                )


def check_decided(nodes: Sequence[Node], known: dict[str, int]) -> None:
    """Check the guards of each of ``nodes`` for which ``known`` has all the symbols."""
    for node in nodes:
        if all(guard.symbols <= known.keys() for guard in node.guards):
            check_guards(node, known)


def check_guards(node: Node, known: dict[str, int]) -> None:
    """Refuse sizes at which ``node`` is not defined."""
    try:
        for guard in node.guards:
            guard.check(known)
    except GraphqError as error:
        where = f"layer {node.layer!r}" if node.layer else "the model"
        raise GraphqError(
            f"The input's size does not suit {where}. {error} Give one that the float model takes."
        ) from None
