"""Building loops and branches, and running them on any kind of tensor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import ops
from graphq.ir.binding import bind, bind_results
from graphq.ir.blocks import Flows
from graphq.ir.node import Array, Node, TensorType
from graphq.ir.size import Size, evaluate, symbol, symbols
from graphq.ir.walk import Walk
from graphq.isolation import is_rehearsal

_MOST_MADE_UP_PASSES = 10_000


class Pass(NamedTuple):
    """What a loop's body gives."""

    again: Node
    state: Sequence[Node]
    stacked: Sequence[Node] = ()


class Nesting:
    """The bodies around what a reader is building, and ``fresh`` symbols for the sizes it finds."""

    def __init__(self) -> None:
        self.fresh = (symbol(f"size_{number}") for number in itertools.count())
        self._bodies: list[int] = []
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._bodies)

    @contextmanager
    def body(self) -> Iterator[None]:
        self._bodies.append(next(self._numbers))
        try:
            yield
        finally:
            self._bodies.pop()

    def captured(self, x: Node) -> Node:
        """For the innermost body."""
        return ops.captured(x, depth=self.depth - 1, body=self._bodies[-1])

    def pinned(self, operands: Sequence[Node]) -> Sequence[Node]:
        """For a host op, which may be random and so must run in each pass."""
        if self._bodies and not operands:
            raise GraphqError("A loop or a branch draws random numbers; pass them in as an input.")
        for depth, body in enumerate(self._bodies):
            operands = [ops.captured(operands[0], depth=depth, body=body), *operands[1:]]
        return operands


def loop_results(
    condition: Node,
    initial: Sequence[Node],
    body: Callable[[list[Node]], Pass],
    depth: int,
    fresh: Iterator[Size],
    layer: str = "",
) -> list[Node]:
    """A node for the last value of each part of the state, and then one for each stack.

    ``body`` is built again until its types settle: a size that a pass changes becomes a ``fresh``
    symbol, and a value that it only hands on is no part of the state.
    """
    types = {place: x.type for place, x in enumerate(initial)}
    while True:
        state = list(initial)
        for index, (place, type_) in enumerate(types.items()):
            state[place] = ops.carried(initial[place], depth=depth, index=index, type=type_)
        again, following, stacked = body(state)
        settled = {
            place: _loosened(type_, initial[place].type, following[place].type, fresh)
            for place, type_ in types.items()
            if following[place] is not state[place]
        }
        if settled == types:
            break
        types = settled
    operands = [*(initial[at] for at in types), *(following[at] for at in types), *stacked]
    count = [next(fresh)] if stacked else []
    results = (*types.values(), *(TensorType(x.dtype, (*count, *x.shape)) for x in stacked))
    attrs = {"depth": depth, "state": tuple(types.values()), "results": results}
    items = _items(ops.loop(condition, again, *operands, **attrs).named(layer), fresh)
    last = dict(zip(types, items, strict=False))
    return [*(last.get(place, x) for place, x in enumerate(initial)), *items[len(types) :]]


def branch_results(
    condition: Node,
    yes: Sequence[Node],
    no: Sequence[Node],
    depth: int,
    fresh: Iterator[Size],
    layer: str = "",
) -> list[Node]:
    """A node for each result. Both ways must read the outer data through ``captured`` nodes."""
    results = [_loosened(a.type, a.type, b.type, fresh) for a, b in zip(yes, no, strict=True)]
    return _items(
        ops.branch(condition, *yes, *no, depth=depth, results=results).named(layer), fresh
    )


def _loosened(
    type_: TensorType, first: TensorType, other: TensorType, fresh: Iterator[Size]
) -> TensorType:
    """``type_`` with a symbol for each size that it has from ``first``, and ``other`` has not."""
    if other.rank != first.rank:
        raise GraphqError(f"A loop or a branch gives both {first} and {other} for one value.")
    sizes = zip(type_.shape, first.shape, other.shape, strict=True)
    return replace(type_, shape=tuple(next(fresh) if n == a != b else n for n, a, b in sizes))


def _items(node: Node, fresh: Iterator[Size]) -> list[Node]:
    """A size that is fixed inside gets a new symbol outside."""
    inner = Flows()[node].symbols
    results = [
        replace(x, shape=tuple(next(fresh) if symbols(n) & inner else n for n in x.shape))
        for x in node.attrs["results"]
    ]
    return ops.items(node.with_inputs(*node.inputs, results=results))


RunBlock: TypeAlias = Callable[[int, Sequence[Any], dict[str, int]], Sequence[Any]]
"""From a block's number, the state and the sizes, which it must not change, to its results."""


def run_flow(
    node: Node,
    inner: Collection[str],
    starts: Sequence[Any],
    known: dict[str, int],
    run_block: RunBlock,
    stack: Callable[[Any], Any] = np.stack,
    from_array: Callable[[Array], Any] = np.asarray,
) -> list[Any]:
    """The results of a loop or a branch, whose sizes are added to ``known``.

    ``starts`` and ``inner`` are its ``Flow``'s ``starts`` and ``symbols``. Python goes round the
    loop, and so can be interrupted.
    """
    outer = {name: n for name, n in known.items() if name.isidentifier() and name not in inner}
    if node.op is ops.branch:
        results = list(run_block(0 if starts[0] else 1, (), outer))
    else:
        results, passes = _repeated(node, starts, outer, run_block)
        for at, type_ in enumerate(node.attrs["results"][len(results) :]):
            if len(shapes := {tuple(each[at].shape) for each in passes}) > 1:
                raise GraphqError(
                    f"A loop stacks values of the shapes {min(shapes)} and {max(shapes)}; give an "
                    "input for which they are alike."
                )
            if passes:
                results.append(stack([each[at] for each in passes]))
            else:
                shape = (
                    evaluate(n, known) if symbols(n) <= known.keys() else 0 for n in type_.shape
                )
                results.append(from_array(np.zeros(tuple(shape), type_.dtype)))
    bind_results(node, outlines(results, node.attrs["results"]), known)
    return results


def _repeated(
    node: Node, starts: Sequence[Any], outer: dict[str, int], run_block: RunBlock
) -> tuple[list[Any], list[Sequence[Any]]]:
    """The last state, and what each pass gave to stack."""
    (again, *state), types = starts, node.attrs["state"]
    shapes, sizes, passes = None, outer, list[Sequence[Any]]()
    for count in itertools.count():
        if not again:
            break
        if count == _MOST_MADE_UP_PASSES and is_rehearsal():
            raise GraphqError("A loop does not end on a made-up input.")
        if shapes != (shapes := [x.shape for x in state]):
            labels, sizes = ["A value that a loop carries"] * len(types), dict(outer)
            bind(labels, types, outlines(state, types), sizes)
        again, *results = run_block(0, state, sizes)
        state, stacked = results[: len(types)], results[len(types) :]
        if stacked:
            passes.append(stacked)
    return state, passes


def outlines(tensors: Sequence[Any], types: Sequence[TensorType]) -> list[Array]:
    """Arrays of the tensors' shapes, which hold no memory."""
    pairs = zip(tensors, types, strict=True)
    return [np.broadcast_to(np.zeros((), type_.dtype), tuple(x.shape)) for x, type_ in pairs]


def interpreted(
    node: Node,
    operands: Sequence[Any],
    known: dict[str, int],
    computer: Callable[[dict[str, int]], Callable[[Node, list[Any]], Any]],
    *makers: Callable[[Any], Any],
) -> list[Any]:
    """``run_flow`` node by node. ``computer`` gives what works a node out at some sizes."""
    flow = Flows()[node]
    reads = dict(zip(flow.reads, operands[len(flow.starts) :], strict=True))
    walks = [Walk(block.results, {*reads, *flow.carried}) for block in flow.blocks]

    def run_block(number: int, state: Sequence[Any], sizes: dict[str, int]) -> list[Any]:
        given = reads | {x: state[x.attrs["index"]] for x in flow.carried}
        return list(walks[number].values(given, computer(dict(sizes))))

    return run_flow(node, flow.symbols, operands[: len(flow.starts)], known, run_block, *makers)
