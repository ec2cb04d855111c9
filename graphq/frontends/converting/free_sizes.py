"""Which of a model's input sizes stay free."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from graphq.errors import GraphqError
from graphq.frontends.converting.views import view
from graphq.ir import Array, Dim, Graph, Node, TensorType, ops, symbol
from graphq.ir.size import Guard, evaluate, symbol_name, symbols

_AXES = {
    1: ["batch"],
    2: ["batch", "length"],
    4: ["batch", "channels", "height", "width"],
}

Types = Mapping[str, TensorType]


def symbolic_types(declared: Types, saved: Types | None = None) -> dict[str, TensorType]:
    """``declared`` with a symbol in the place of each -1. ``saved`` may have had fewer."""
    types = {}
    for index, (name, tensor) in enumerate(declared.items()):
        default = ["batch", *(f"axis{axis}" for axis in range(1, tensor.rank))]
        first = tensor.rank != 4 or (saved or declared)[name].shape[1] != -1
        labels = _AXES.get(tensor.rank, default) if first else default
        suffix = f"_{index}" if index else ""
        axes = zip(tensor.shape, labels, strict=False)
        shape = tuple(symbol(label + suffix) if size == -1 else size for size, label in axes)
        types[name] = replace(tensor, shape=shape)
    return types


def example_sizes(inputs: Sequence[Node], arrays: Sequence[Array]) -> dict[str, int]:
    return {
        name: actual
        for node, array in zip(inputs, arrays, strict=False)
        for size, actual in zip(node.shape, array.shape, strict=False)
        if (name := symbol_name(size))
    }


def settled(types: Types, build: Callable[[list[Node]], Graph]) -> Graph:
    """``build``'s graph, on inputs with no symbol that the graph fixes or ties to another."""
    while True:
        graph = build([ops.input_(name=name, type=tensor) for name, tensor in types.items()])
        forced = _forced(graph)
        if not forced:
            return graph
        types = {
            name: replace(tensor, shape=tuple(forced.get(size, size) for size in tensor.shape))
            for name, tensor in types.items()
        }


def _forced(graph: Graph) -> dict[Dim, Dim]:
    """Each input size that must be a number, or equal to an earlier one."""
    free = [size for node in graph.inputs for size in node.shape if symbol_name(size)]
    forced: dict[Dim, Dim] = {}
    for guard in (*graph.guards, *(guard for node in graph.nodes for guard in node.guards)):
        sides = (guard.left, guard.right)
        if guard.relation == "==" and all(x in free or isinstance(x, int) for x in sides):
            kept, gone = sorted(sides, key=lambda x: free.index(x) if x in free else -1)
            if gone in free and gone != kept:
                forced.setdefault(gone, kept)
    return forced


def all_hold(guards: Sequence[Guard], sizes: Mapping[str, int]) -> bool:
    """Whether ``sizes`` meet all that they are enough to decide."""
    known = dict(sizes)
    try:
        for guard in guards:
            if symbols(guard.left) | symbols(guard.right) <= sizes.keys():
                guard.check(known)
    except (GraphqError, ArithmeticError):
        return False
    return True


def stretched(operands: Sequence[Node], example: dict[str, int]) -> list[Node]:
    """The operands with each run-time size that the ``example`` broadcasts fixed at 1."""

    def value(size: Dim) -> int | None:
        return evaluate(size, example) if symbols(size) <= example.keys() else None

    shapes = [[value(size) for size in reversed(x.shape)] for x in operands]
    wide = [set(column) - {1, None} for column in itertools.zip_longest(*shapes)]
    fixed = []
    for x, shape in zip(operands, shapes, strict=True):
        axes = zip(reversed(x.shape), shape, wide, strict=False)
        fixed.append(view(x, [1 if n == 1 and other else size for size, n, other in axes][::-1]))
    return fixed
