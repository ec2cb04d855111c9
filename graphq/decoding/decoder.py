"""Running a step, with the programs that all texts share."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphq.decoding.axes import NoStep
from graphq.decoding.steps import Roles, step_of
from graphq.decoding.texts import Text, Tokens, named
from graphq.errors import GraphqError
from graphq.guard.ranges import RangeGuard, layer_keys
from graphq.ir import FLOAT, INT64, Array, Graph, Node, ancestors, ops
from graphq.ir.binding import check_decided
from graphq.ir.node import symbols_of
from graphq.ir.size import resolve
from graphq.lowering import Program
from graphq.lowering.runtime.arena import ALIGNMENT, address
from graphq.model import Compiled, Runner

_FIRST_CAPACITY = 256


class Decoder:
    """Any number of threads may call it at once, each with its own ``Text``."""

    def __init__(
        self, model: Compiled, roles: Roles, runner: Callable[[Graph], Runner] = Program
    ) -> None:
        self.step = step = step_of(model.graph, roles)
        self._guards = [guard for guard in step.guards if guard.left != guard.right]
        self._encoder = None
        if roles.encoded is not None:
            self._encoder = _part(model, model.graph.outputs[roles.encoded])
        elif model.range_guard is not None:
            raise NoStep("its range guard looks at whole texts")
        self._context = runner(step.context) if step.context.outputs else None
        self._run = runner(step.graph)
        self.has_host_ops = any(node.op is ops.host for node in model.graph.nodes)

    def __deepcopy__(self, memo: object) -> Decoder:
        return self

    def encode(self, arrays: Mapping[str, Array]) -> Array:
        assert self._encoder is not None
        return self._encoder(named(_names(self._encoder.graph), arrays))[0]

    def __call__(self, text: Text, tokens: Tokens) -> Array:
        """The result for the last of ``tokens``. If that is refused, ``text`` stays as it was."""
        tokens.check(text)
        past, (batch, new) = text.length, tokens.values[0].shape
        if not self.step.reads_positions:
            tokens.check_counted(past)
        known = {"batch": batch, "time": past + new}
        for guard in self._guards:
            guard.check(known)
        if not past:
            text.caches = []
            if self._context is not None:
                sources = named(_names(self.step.context), tokens.others)
                text.context, text.sources = self._context(sources), _runs(sources)
        if not text.caches or text.caches[0].shape[-2] < past + new:
            self._grow(text, batch, past + new)
        mask = np.zeros((batch, text.caches[0].shape[-2]), bool)
        mask[:, : past + new] = True if tokens.mask is None else tokens.mask
        positions = np.empty((batch, new), INT64)
        positions[:] = np.arange(past, past + new) if tokens.positions is None else tokens.positions
        start, wanted = np.array([past], INT64), np.arange(new - tokens.kept, new)
        given = [*tokens.values, start, positions, mask, wanted, *text.context, *text.caches]
        [result] = self._run(given)
        text.batch, text.length = batch, past + new
        return result

    def _grow(self, text: Text, batch: int, needed: int) -> None:
        """Doubles the capacity, unless the model's own tables end before that."""
        capacity = max(_FIRST_CAPACITY, 1 << (needed - 1).bit_length())
        if self._refuses(capacity):
            capacity = needed + bisect.bisect(range(needed + 1, capacity), 0, key=self._refuses)
        known = {"batch": batch, "capacity": capacity}
        caches = [_zeros(resolve(cache.shape, known)) for cache in self.step.caches]
        for old, cache in zip(text.caches, caches, strict=False):
            cache[..., : text.length, :] = old[..., : text.length, :]
        text.caches = caches

    def _refuses(self, capacity: int) -> bool:
        try:
            check_decided(self.step.graph.guarded, {"capacity": capacity})
        except GraphqError:
            return True
        return False


def _runs(arrays: Sequence[Array]) -> Array:
    """A number for each row, which it shares with the row before if they are equal."""
    differ = [(x[1:] != x[:-1]).any(tuple(range(1, x.ndim))) for x in arrays]
    return np.cumsum([0, *np.any(differ, 0)])


def _zeros(shape: tuple[int, ...]) -> Array:
    """They start on a cache line. Fresh pages are not touched until tokens reach them."""
    size = math.prod(shape) * FLOAT.itemsize
    block = np.zeros(size + ALIGNMENT, np.uint8)
    return block[-address(block) % ALIGNMENT :][:size].view(FLOAT).reshape(shape)


def _names(graph: Graph) -> list[str]:
    return [node.attrs["name"] for node in graph.inputs]


def _part(model: Compiled, result: Node) -> Compiled:
    """What gives ``result``, from the inputs that it needs, with all of the range guard."""
    nodes = set(ancestors([result]))
    inputs = tuple(x for x in model.graph.inputs if x in nodes)
    known = {name for x in inputs for name in symbols_of(x)}
    graph = Graph(inputs, (result,), tuple(g for g in model.graph.guards if g.symbols <= known))
    if (guard := model.range_guard) is None:
        return Compiled(graph)
    own = layer_keys(graph)
    keys = {key: own[node] for node, key in layer_keys(model.graph).items() if node in own}
    if any(bounds.layer not in keys for bounds in guard.bounds):
        raise NoStep("its range guard looks at whole texts")
    bounds = tuple(replace(x, layer=keys[x.layer]) for x in guard.bounds)
    repairs = tuple(replace(x, layer=keys[x.layer]) for x in guard.repairs if x.layer in keys)
    guard = RangeGuard(bounds, guard.is_separable, repairs)
    return Compiled(graph, range_guard=guard, warning=model.warning)
