"""A graph being rewritten, in which an edit costs only its neighbourhood.

It holds private copies of the nodes and repoints their operands in place, so the caller's graph is
never touched. Dead ops leave at once, and an op that repeats another becomes that other.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from graphq.ir import BOOL, Dim, Graph, Guard, Node, Op, TensorType, ancestors, ops
from graphq.ir.size import symbol_name, symbols
from graphq.rewrite.sizes import resized, resized_fields

_RETURN = Op("return", lambda needs, *outputs: TensorType(BOOL, ()))
_LARGEST_COMPARED_CONSTANT = 64
_MOST_MATCHED_READERS = 16


class Workspace:
    """``changed`` is told of each node that is new, has new operands, or has lost a user.

    ``readers`` has every live node. ``originals`` leads back to the caller's nodes,
    and ``fixers`` to where each symbol is fixed.
    """

    def __init__(self, graph: Graph) -> None:
        self.source = graph
        self.changed: Callable[[Node], None] = lambda node: None
        self.readers: dict[Node, dict[Node, None]] = {}
        self.originals: dict[Node, Node] = {}
        self._known: dict[Hashable, Node] = {}
        self._keys: dict[Node, Hashable] = {}
        self._matrices: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
        self._lost_guards: dict[Guard, str] = {}
        self.fixers: dict[str, Node] = {}
        self._has_bodies = any(node.op in ops.FLOW_OPS for node in graph.nodes)
        copies: dict[Node, Node] = {}
        for node in graph.nodes:
            copies[node] = self.add(node, tuple(copies[operand] for operand in node.inputs))
            self.originals.setdefault(copies[node], node)
        for node in self.readers:
            if node.op in (ops.input_, ops.item, ops.carried):
                for name in filter(None, map(symbol_name, node.shape)):
                    self.fixers.setdefault(name, node)
        self._return = _RETURN(*(copies[node] for node in graph.outputs))
        self._link(self._return)

    def users(self, node: Node) -> list[Node]:
        """The nodes that read ``node``. An output of the graph is read by a ``return`` node."""
        return list(self.readers[node])

    def add(self, node: Node, inputs: tuple[Node, ...], layer: str = "") -> Node:
        """The node here that computes ``node`` from ``inputs``, made if there is none."""
        if node.op.name in ("const", "input"):
            self.readers.setdefault(node, {})
            return node
        origin = replace(node.origin, layer=layer) if layer and not node.layer else node.origin
        copy = Node(node.op, inputs, node.attrs, node.type, node.guards, origin)
        twin = self._twin(copy)
        if twin is copy:
            self._link(copy)
        elif copy.guards != twin.guards:
            self._keep_guards(copy)
        return twin

    def share(self, constant: Node) -> Node:
        """An equal matrix that a rule made earlier, if any: tied weights stay tied."""
        if constant.rank < 2:
            return constant
        values = constant.value
        sample = values.flat[:: values.size // _LARGEST_COMPARED_CONSTANT + 1].tobytes()
        twin = self._matrices.setdefault((constant.type, sample), constant)
        return twin if twin is constant or np.array_equal(twin.value, values) else constant

    def replace(self, pairs: Sequence[tuple[Node, Node]]) -> list[Node]:
        """Give each first node's users the second. Returns the nodes that this leaves dead."""
        moved: dict[Node, Node] = {}
        todo = list(pairs)
        while todo:
            old, new = todo.pop()
            while new in moved:
                new = moved[new]
            if old in moved or old is new:
                continue
            moved[old] = new
            self._forget(old)
            for user in self.users(old):
                self._forget(user)
                edit(user, inputs=tuple(new if x is old else x for x in user.inputs))
                self.readers[new][user] = self.readers[old].pop(user)
                if user not in moved:
                    todo.append((user, self._twin(user)))
                    self.changed(user)
        return self.sweep(moved)

    def sweep(self, nodes: Iterable[Node]) -> list[Node]:
        """Remove those of ``nodes`` that nothing reads, and whatever only they read."""
        dead, todo = [], list(nodes)
        while todo:
            node = todo.pop()
            if node not in self.readers or node.op.name == "input":
                continue
            if self.readers[node]:
                # With more readers than a pattern has ops, it is as shared as it was.
                if len(self.readers[node]) <= _MOST_MATCHED_READERS:
                    self.changed(node)
                continue
            self._forget(node)
            self._keep_guards(node)
            del self.readers[node]
            for operand in node.inputs:
                self.readers[operand].pop(node, None)
            dead.append(node)
            todo += node.inputs
        return dead

    def resize(self, sizes: Mapping[str, Dim]) -> None:
        """Put ``sizes`` for symbols that a host op, now gone, used to fix at run time."""
        for node in self.readers:
            if node.op.name not in ("const", "input"):
                self._forget(node)
                edit(node, **resized_fields(node, sizes))
                self._twin(node)
        self._lost_guards = {resized(g, sizes): where for g, where in self._lost_guards.items()}

    def finished(self) -> Graph:
        """The graph as it stands, with the guards of removed ops checked as early as can be."""
        graph = replace(self.source, outputs=self._return.inputs)
        held = {*graph.guards, *(guard for node in graph.nodes for guard in node.guards)}
        conditions = set(map(str, held))
        waiting = {
            str(guard): replace(guard, why=f"The input's size does not suit {where}. {guard.why}")
            for guard, where in reversed(self._lost_guards.items())
            if str(guard) not in conditions
        }
        known: set[str] = set()

        def ready(nodes: Iterable[Node]) -> tuple[Guard, ...]:
            known.update(name for node in nodes for size in node.shape for name in symbols(size))
            keys = [k for k, g in waiting.items() if g.symbols <= known]
            return tuple(map(waiting.pop, keys))

        early = ready(graph.inputs)
        for node in graph.nodes:
            if waiting and node.op is ops.item:
                edit(node, guards=node.guards + ready([node]))
        return replace(graph, guards=graph.guards + early)

    def _link(self, node: Node) -> None:
        self.readers[node] = {}
        for operand in node.inputs:
            self.readers[operand][node] = None

    def _twin(self, node: Node) -> Node:
        """The first node here that gives the same value, which may be ``node`` itself."""
        key = _key(node)
        twin = self._known.setdefault(key, node)
        if twin is node:
            self._keys[node] = key
        return twin

    def _forget(self, node: Node) -> None:
        if node in self._keys:
            del self._known[self._keys.pop(node)]

    def _entry(self, node: Node) -> Node | None:
        """An argument of the innermost body that ``node`` is in, if it is in any."""

        def operands(x: Node) -> Sequence[Node]:
            return () if x.op in (*ops.FLOW_OPS, *ops.ARGUMENT_OPS) else x.inputs

        behind = ancestors(node.inputs, (), operands) if self._has_bodies else ()
        arguments = (x for x in behind if x.op in ops.ARGUMENT_OPS)
        return max(arguments, key=lambda x: x.attrs["depth"], default=None)

    def _keep_guards(self, node: Node) -> None:
        fixers = (self.fixers.get(name, node) for guard in node.guards for name in guard.symbols)
        if (
            node.guards
            and (entry := self._entry(node))
            and all(x.op is not ops.item for x in fixers)
        ):
            edit(entry, guards=tuple(dict.fromkeys((*entry.guards, *node.guards))))
            return
        for guard in node.guards:
            if node.layer or guard not in self._lost_guards:
                self._lost_guards[guard] = location(node)


def edit(node: Node, **fields: object) -> None:
    """Change a workspace's private copy of a node."""
    vars(node).update(fields)


def location(node: Node) -> str:
    """Where a node is, in the user's terms."""
    return f"layer {node.layer!r}" if node.layer else "the model"


def _key(node: Node) -> Hashable:
    """Equal for ops that give the same value."""
    if node.op is ops.host or node.op is _RETURN:  # a host op may be random
        return node
    operands = tuple(
        (x.value.dtype, x.value.shape, x.value.tobytes())
        if x.is_const and x.value.size <= _LARGEST_COMPARED_CONSTANT
        else x
        for x in node.inputs
    )
    # Users configure weight ops by layer, so two layers stay two.
    layer = node.layer if node.op in ops.WEIGHT_OPS else ""
    return node.op, operands, frozenset(node.attrs.items()), layer
