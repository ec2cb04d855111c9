"""Finding the bodies of loops and branches among a graph's nodes. See ``ops/control.py``."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from graphq.errors import GraphqError
from graphq.ir.node import Node, ancestors, symbols_of
from graphq.ir.ops.control import ARGUMENT_OPS, FLOW_OPS, carried, loop
from graphq.ir.size import symbol_name


@dataclass(frozen=True)
class Block:
    """A body. Its ``nodes`` are in order, and a loop or branch among them stands for its bodies."""

    nodes: tuple[Node, ...]
    results: tuple[Node, ...]


@dataclass(frozen=True)
class Flow:
    """A loop, whose block gives ``again``, the state and the stacked values; or a branch, with two.

    It ``starts`` from its condition and any initial state, and its blocks have the ``reads`` of
    outer values. ``symbols`` are the sizes that are fixed anew in each pass.
    """

    starts: tuple[Node, ...]
    reads: tuple[Node, ...]
    carried: tuple[Node, ...]
    blocks: tuple[Block, ...]
    symbols: frozenset[str]

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.starts + self.reads


class Flows:
    """Each loop or branch that is asked for, taken apart once."""

    def __init__(self) -> None:
        self._found: dict[Node, Flow] = {}

    def __getitem__(self, node: Node) -> Flow:
        if node not in self._found:
            self._found[node] = self._taken_apart(node)
        return self._found[node]

    def operands(self, node: Node) -> tuple[Node, ...]:
        """What must be worked out before ``node``."""
        return self[node].operands if node.op in FLOW_OPS else node.inputs

    def order(self, wanted: Sequence[Node], given: Container[Node] = ()) -> list[Node]:
        """What ``wanted`` need beyond the nodes ``given``, and outside all bodies."""
        return _fixers_first(wanted, given, self.operands)

    def _taken_apart(self, node: Node) -> Flow:
        state = node.attrs.get("state", ())
        if node.op is loop:
            condition, again, *others = node.inputs
            starts, ways = (condition, *others[: len(state)]), [(again, *others[len(state) :])]
        else:
            middle = 1 + len(node.attrs["results"])
            starts, ways = node.inputs[:1], [node.inputs[1:middle], node.inputs[middle:]]
        changing = {
            symbol_name(size)
            for type_, initial in zip(state, starts[1:], strict=True)
            for size, first in zip(type_.shape, initial.shape, strict=True)
            if size != first
        }
        results = [x for way in ways for x in way]
        inner, symbols = _inner(results, node.attrs["depth"], set(filter(None, changing)))
        own = [x for x in inner if x.op is carried and x.attrs["depth"] == node.attrs["depth"]]
        if any(dict(enumerate(state)).get(x.attrs["index"]) != x.type for x in own):
            raise GraphqError(f"A body carries a value that its {node.op.name} does not.")
        computed = inner.keys() - set(own)
        blocks = tuple(Block(tuple(self.order(way, _Others(computed))), way) for way in ways)
        read = [x for block in blocks for each in block.nodes for x in self.operands(each)]
        reads = tuple(x for x in dict.fromkeys([*read, *results]) if x not in inner)
        if any(symbols_of(x) & symbols for x in reads):
            raise GraphqError(f"A size is fixed both inside a {node.op.name} and outside it.")
        return Flow(starts, reads, tuple(own), blocks, frozenset(symbols))


def inner_nodes(nodes: Iterable[Node]) -> dict[Node, int]:
    """Those of a graph's ``nodes`` that lie in a body, each with the depth of the innermost."""
    flows, found = Flows(), dict[Node, int]()
    for node in reversed([node for node in nodes if node.op in FLOW_OPS]):
        flow = flows[node]
        members = (*flow.carried, *(x for block in flow.blocks for x in block.nodes))
        found.update(dict.fromkeys(members, node.attrs["depth"]))
    return found


@dataclass(frozen=True)
class _Others:
    nodes: Container[Node]

    def __contains__(self, node: object) -> bool:
        return node not in self.nodes


def _fixers_first(
    wanted: Sequence[Node], given: Container[Node], operands: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    """A node may need a size that another fixes at run time, and none of that one's data."""
    order = ancestors(wanted, given, operands)
    fixers = [node for node in order if node.op.has_items or node.op is carried]
    return ancestors([*fixers, *wanted], given, operands) if fixers else order


def _inner(
    results: Sequence[Node], depth: int, symbols: set[str]
) -> tuple[dict[Node, None], set[str]]:
    """What depends on an argument at ``depth`` or on ``symbols``, and all the symbols among it."""

    def is_edge(node: Node) -> bool:
        is_nested = node.op in (*FLOW_OPS, carried)
        return node.attrs["depth"] <= depth if is_nested else node.op.name == "input"

    order = _fixers_first(results, (), lambda node: () if is_edge(node) else node.inputs)
    inner: dict[Node, None] = {}
    seen = {name for node in filter(is_edge, order) for name in symbols_of(node)}
    for node in order:
        sizes = symbols_of(node)
        if node.op in ARGUMENT_OPS and node.attrs["depth"] == depth:
            inner[node] = None
        elif not is_edge(node) and (sizes & symbols or any(x in inner for x in node.inputs)):
            inner[node] = None
            found = (size for type_ in node.attrs.get("results", ()) for size in type_.shape)
            symbols |= set(filter(None, map(symbol_name, found))) - seen
        seen |= sizes
    return inner, symbols
