"""From the graph of a whole text to that of a step, which computes only the new tokens.

Every op that tokens reach must take each position by itself, but for causal attention, whose keys
and values the step appends to a cache. Its sizes do not change from one token to the next.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphq.decoding.axes import (
    BATCH,
    CAPACITY,
    KEPT,
    NEW,
    TIME,
    NoStep,
    grows_at_its_end,
    is_by_position,
    resized,
    resized_guard,
    time_axes,
)
from graphq.decoding.positions import Positions
from graphq.ir import (
    BOOL,
    FLOAT,
    INT16,
    INT64,
    Dim,
    Graph,
    Guard,
    Node,
    TensorType,
    ancestors,
    const,
    ops,
    reference,
)
from graphq.ir.node import symbols_of
from graphq.ir.ops.caches import appended, step_attention
from graphq.ir.ops.quantization import SMALLEST_SCALE
from graphq.ir.size import product, resolve, symbol_name

_HIDDEN = -1e4
_PROBED_LENGTH = 7


@dataclass(frozen=True)
class Roles:
    """Which inputs hold a value for each of the ``tokens``, and which is their ``mask``.

    The output ``encoded``, if there is one, is an encoder's result.
    """

    tokens: tuple[int, ...]
    mask: int | None = None
    encoded: int | None = None


@dataclass(frozen=True)
class Step:
    """``graph`` gives the first output for the new tokens that are wanted.

    It takes the tokens, where they start in the cache, their positions, the mask of the whole
    cache, which of them are wanted, the outputs of ``context``, and last the ``caches``.
    ``context`` takes the other inputs that it needs, and the encoder's result as ``encoded``.
    ``guards`` are the whole graph's on its length. Unless it ``reads_positions``, a model counts
    them itself.
    """

    graph: Graph
    context: Graph
    caches: tuple[TensorType, ...]
    guards: tuple[Guard, ...]
    reads_positions: bool


def step_of(graph: Graph, roles: Roles) -> Step:
    """It raises ``GraphqError`` for a graph that cannot be taken a token at a time."""
    return _Derivation(_in_common_sizes(graph, roles), roles).step()


def _in_common_sizes(graph: Graph, roles: Roles) -> Graph:
    """With one ``BATCH`` and one ``TIME``, and an input in the place of the encoder's result."""
    timed = [graph.inputs[i] for i in (*roles.tokens, roles.mask) if i is not None]
    if any(x.rank != 2 or not symbol_name(x.shape[1]) for x in timed):
        raise NoStep("it takes texts of one length only")
    sizes = {name: BATCH for x in graph.inputs if x.rank and (name := symbol_name(x.shape[0]))}
    sizes |= {str(x.shape[1]): TIME for x in timed}
    done = {x: resized(x, (), sizes) for x in graph.inputs}
    if roles.encoded is not None:
        encoded = graph.outputs[roles.encoded]
        done[encoded] = resized(ops.input_(name="encoded", type=encoded.type), (), sizes)
    inputs = tuple(done.values())
    for node in ancestors(graph.outputs[:1], stop=done):
        if node.op.has_items:
            raise NoStep.at(node)
        done[node] = resized(node, [done[x] for x in node.inputs], sizes)
    guards = tuple(resized_guard(guard, sizes) for guard in graph.guards)
    return Graph(inputs, (done[graph.outputs[0]],), guards)


def _input(name: str, dtype: np.dtype[np.generic], *shape: Dim) -> Node:
    return ops.input_(name=name, type=TensorType(dtype, shape))


def _reached(graph: Graph, starts: Iterable[Node]) -> set[Node]:
    found = set(starts)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class _Derivation:
    def __init__(self, graph: Graph, roles: Roles) -> None:
        self._graph, tokens = graph, [graph.inputs[i] for i in roles.tokens]
        self._stream, self._data = _reached(graph, tokens), _reached(graph, graph.inputs)
        self._timed = _reached(graph, (x for x in graph.nodes if "time" in symbols_of(x)))
        self._done = {x: resized(x, (), {"time": NEW}) for x in tokens}
        self._batch = batch = tokens[0].shape[0]
        self._start, self._wanted = _input("start", INT64, 1), _input("wanted", INT64, KEPT)
        self._positions = _input("positions", INT64, batch, NEW)
        self._mask = _input("mask", BOOL, batch, CAPACITY)
        self._inputs = [*self._done.values(), self._start, self._positions, self._mask]
        self._own_mask = None if roles.mask is None else graph.inputs[roles.mask]
        self._padding = ops.where(self._mask, const(0.0), -math.inf)
        self._context: dict[Node, Node] = {}
        self._caches: list[Node] = []
        self._appended: dict[Node, Node] = {}
        self._causal: set[Node] = set()
        # Masks go by the place in the cache. All else goes by each row's own position, which
        # padding at its start does not count towards.
        self._places = places = ops.arange(count=NEW) + self._start
        own = ops.reshaped(self._positions, [-1])
        self._by_place = Positions(self._timed, self._outside, {"time": CAPACITY}, places)
        sizes: dict[str, Dim] = {"time": CAPACITY, "batch": 1}
        self._by_position = Positions(self._timed, self._outside, sizes, own)

    def step(self) -> Step:
        graph, done = self._graph, self._done
        if graph.outputs[0] not in self._stream or graph.outputs[0].shape[1:2] != (TIME,):
            raise NoStep("its first result has no row for each token")
        for node in graph.nodes:
            if node in self._stream and node not in done:
                done[node] = self._stepped(node)
            elif node not in self._stream and not grows_at_its_end(node):
                raise NoStep.at(node)
        if not self._appended:
            raise NoStep("it has no causal attention")
        result = self._only_wanted(graph.outputs[0])
        inputs = (*self._inputs, self._wanted, *self._context.values(), *self._caches)
        read = set(ancestors(list(self._context)))
        context = Graph(tuple(x for x in graph.inputs if x in read), tuple(self._context))
        guards = {*graph.guards, *(guard for node in graph.guarded for guard in node.guards)}
        if any("time" in x.symbols and x.symbols - {"batch", "time"} for x in guards):
            raise NoStep("the length of its text is bound to that of another input")
        return Step(
            Graph(inputs, (result,)),
            context,
            tuple(cache.type for cache in self._caches),
            tuple(guard for guard in guards if guard.symbols <= {"batch", "time"}),
            self._positions in ancestors([result]),
        )

    def _outside(self, node: Node) -> Node:
        """What no token changes is worked out once for a text."""
        if node is self._own_mask:
            return ops.cast(self._mask, dtype=node.dtype)
        if node in self._timed:
            raise NoStep.at(node)
        if node not in self._data:
            return node
        if node.shape[:1] != (self._batch,):
            raise NoStep.at(node)
        name = f"context_{len(self._context)}"
        return self._context.setdefault(node, ops.input_(name=name, type=node.type))

    def _stepped(self, node: Node) -> Node:
        if node.op is ops.attention:
            return self._attention(node)
        if _counts_tokens(node):
            return self._count(node)
        if not is_by_position(node):
            raise NoStep.at(node)
        return resized(node, [self._operand(x, node) for x in node.inputs], {"time": NEW})

    def _count(self, node: Node) -> Node:
        """What is counted has a cache of its own."""
        shape = (self._batch, CAPACITY, 1)
        self._caches.append(cache := _input(f"cache_{len(self._caches)}", FLOAT, *shape))
        new = ops.reshaped(ops.cast(self._done[node.inputs[0]], dtype=FLOAT), (self._batch, NEW, 1))
        counts = ops.cumsum(appended(cache, new, self._start), axis=1)
        counts = ops.reshaped(ops.take(counts, self._places, axis=1), (self._batch, NEW))
        return ops.cast(counts, dtype=node.dtype)

    def _operand(self, x: Node, user: Node) -> Node:
        if x in self._stream:
            return self._done[x]
        if x not in self._timed:
            return self._outside(x)
        if len(axes := time_axes(x)) != 1:
            raise NoStep.at(user)
        if x in self._data:
            return self._by_place.rows(x, axes[0])
        rows = self._by_position.rows(x, axes[0])
        before = (1,) * (user.rank - x.rank) + rows.shape[: axes[0]]
        if not before or product(before) != 1 or user.shape[0] != self._batch:
            raise NoStep.at(user)
        return ops.reshaped(rows, (self._batch, *before[1:], NEW, *rows.shape[axes[0] + 1 :]))

    def _attention(self, node: Node) -> Node:
        q, k, v, *masks = node.inputs
        last, is_own = node.rank - 1, k in self._stream
        varying = (q, k, v) if is_own else (q,)
        is_plain = all(x in self._stream and time_axes(x) == [last - 1] for x in varying)
        is_plain &= is_own or (self._timed.isdisjoint((k, v)) and v not in self._stream)
        if not is_plain or q.shape[-2] != TIME or not self._stream.isdisjoint(masks):
            raise NoStep.at(node)
        if is_own != (node.attrs["causal"] or (is_own and self._hides_later_keys(masks))):
            raise NoStep(f"its attention in {node.layer!r} is not causal")
        (keys, repeats), (values, also) = _unrepeated(k), _unrepeated(v)
        if repeats != also:
            keys, values, repeats = k, v, 1
        queries, scale = self._done[q], None
        if is_own:
            pair = [self._cached(keys), self._cached(values)]
        elif repeats != 1 or not self._data.issuperset((keys, values)):
            pair = [self._outside(keys), self._outside(values)]
        else:
            self._data.update(words := _in_words(keys, values))
            *pair, key_scale, scale = map(self._outside, words)
            queries *= key_scale
        operands = [queries, *pair, self._mask_of(node, is_own, pair[0].shape[-2])]
        if repeats != 1:
            operands = [_in_groups(x, keys.shape[1]) for x in operands]
        result = step_attention(*operands, self._start, scale=node.attrs["scale"], causal=is_own)
        result = ops.reshaped(result.at(node.origin), ops.with_size(node.shape, last - 1, NEW))
        return result if scale is None else result * scale

    def _cached(self, x: Node) -> Node:
        if x not in self._appended:
            if x.shape[0] != self._batch or x.shape[-2] != TIME:
                raise NoStep.at(x)
            shape = ops.with_size(x.shape, x.rank - 2, CAPACITY)
            self._caches.append(cache := _input(f"cache_{len(self._caches)}", FLOAT, *shape))
            self._appended[x] = appended(cache, self._done[x], self._start)
        return self._appended[x]

    def _mask_of(self, node: Node, is_own: bool, keys: Dim) -> Node:
        """Padding is hidden also where the graph takes no mask."""
        parts = []
        for mask in node.inputs[3:]:
            by_query = mask.shape[-2:-1] == (TIME,)
            parts.append(
                self._by_place.rows(mask, mask.rank - 2) if by_query else self._by_place.whole(mask)
            )
        if is_own and (self._own_mask is None or not parts):
            shape = (self._batch, *[1] * (node.rank - 2), CAPACITY)
            parts.append(ops.reshaped(self._padding, shape))
        mask = sum(parts[1:], parts[0]) if parts else const(0.0)
        shape = (*[1] * node.rank, *mask.shape)[-node.rank :]
        mask = ops.reshaped(mask, shape)
        return mask if shape[-1] == keys else ops.expand(mask, shape=(*shape[:-1], keys))

    def _hides_later_keys(self, masks: list[Node]) -> bool:
        for mask in set(masks) - self._causal:
            known = {"batch": 1, "time": _PROBED_LENGTH}
            read = [x for x in ancestors([mask]) if x.op is ops.input_]
            if mask.shape[-2:] != (TIME, TIME) or set(read) - {self._own_mask}:
                return False
            ones = {x: np.ones(resolve(x.shape, known), x.dtype) for x in read}
            [values] = reference.values_of([mask], ones, known)
            if (values[..., ~np.tri(_PROBED_LENGTH, dtype=bool)] > _HIDDEN).any():
                return False
            self._causal.add(mask)
        return bool(masks)

    def _only_wanted(self, result: Node) -> Node:
        """What follows the last attention is computed only for the tokens that are wanted."""
        early = set(ancestors([x for x in self._stream if x.op in (ops.attention, ops.cumsum)]))
        late = [x for x in ancestors([result], stop=early) if x in self._stream]
        edge = {x for node in late for x in node.inputs if x in self._timed}.difference(late)
        is_simple = all(x in self._stream and x.shape[time_axes(x)[0]] == TIME for x in edge)
        if not is_simple or not all(node.inputs for node in late):
            late, edge = [], {result}
        kept = {x: ops.take(self._done[x], self._wanted, axis=time_axes(x)[0]) for x in edge}
        for node in late:
            operands = [kept.get(x) or self._outside(x) for x in node.inputs]
            kept[node] = resized(node, operands, {"time": KEPT})
        return kept[result]


def _counts_tokens(node: Node) -> bool:
    """Whether it is a running count, as of the tokens that are not padding."""
    if node.op is not ops.cumsum or node.shape[1:] != (TIME,) or node.attrs["axis"] != 1:
        return False
    while (node := node.inputs[0]).op is ops.cast and node.dtype != BOOL:
        pass
    return node.dtype == BOOL


def _unrepeated(x: Node) -> tuple[Node, Dim]:
    """The keys or values that several heads of queries share, and by how many."""
    if x.rank == 4 and x.op is ops.reshape and (wide := x.inputs[0]).op is ops.expand:
        narrow, outer = wide.inputs[0], (x.shape[0], *x.shape[2:])
        if narrow.op is ops.reshape and wide.rank == 5:
            source = narrow.inputs[0]
            fits = ops.with_size(wide.shape, 2, 1) == narrow.shape
            fits &= (wide.shape[0], *wide.shape[3:]) == outer
            if fits and source.shape == ops.with_size(wide.shape, 2):
                return source, wide.shape[2]
    return x, 1


def _in_words(*pair: Node) -> list[Node]:
    """Keys and values that every token reads again, in half the bytes; and then their scales."""
    largest = (ops.reduce_max(ops.absolute(x), axes=(x.rank - 2,)) for x in pair)
    scales = [ops.maximum(x / np.iinfo(INT16).max, SMALLEST_SCALE) for x in largest]
    levels = (ops.quantize(*each, const(0, INT16)) for each in zip(pair, scales, strict=True))
    return [*levels, *scales]


def _in_groups(x: Node, groups: Dim) -> Node:
    heads = (1, 1) if x.shape[1] == 1 else (groups, x.shape[1] // groups)
    return ops.reshaped(x, ops.with_size(x.shape, 1, *heads))
