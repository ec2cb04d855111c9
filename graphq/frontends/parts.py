"""The largest submodules that can be traced, of a model that cannot be as a whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from graphq.check.work import weight_work
from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Parts
from graphq.frontends.calls import Call
from graphq.frontends.eager import answers_as, call_of, called, example_of, results
from graphq.frontends.framework import Framework
from graphq.frontends.original import of_whole
from graphq.frontends.traced import TracedModel, Tracer
from graphq.ir import Array
from graphq.ir.binding import bind_inputs
from graphq.model import Runner, Wrapper
from graphq.signature import filled, split

_ByPath: TypeAlias = dict[str, TracedModel]
_NAMED_IN_REASON = 8


class _Watched:
    """A twin's layer: the arguments of each call, its work, and whether it overwrites them."""

    def __init__(self, framework: Framework, layer: Any) -> None:
        self.framework, self.layer = framework, layer
        self.weights = [tuple(weight.shape) for weight in framework.weights(layer)]
        self.arguments: list[Any] = []
        self.is_impure, self.work = False, 0
        self._open: list[Any] = []
        if not isinstance(layer, framework.twins.opaque):
            framework.watch(layer, self._enter, self._leave)

    def _enter(self, layer: Any, args: Any, kwargs: Any) -> None:
        template, leaves = split((args, kwargs), self.framework.tensors)
        copies = [self.framework.twins.of(x) for x in leaves]
        self.arguments.append(filled(template, copies))
        tensors = [x for x in leaves if not isinstance(x, np.ndarray)]
        self._open.append([(x, self.framework.version(x)) for x in tensors])

    def _leave(self, layer: Any, args: Any, result: Any) -> None:
        given = self._open.pop()
        self.is_impure |= any(self.framework.version(x) != version for x, version in given)
        floats = [tuple(x.shape) for x, _ in given if x.is_floating_point()]
        outputs = [tuple(y.shape) for y in split(result, self.framework.tensors)[1]]
        self.work += weight_work(self.weights, floats, outputs)

    def multiply_adds(self, uses: Mapping[Any, int] | None) -> int:
        """Where ops cannot be watched, weights that were read and not called count once."""
        if uses is not None:
            return max(self.work, uses.get(self.layer, 0))
        return self.work if self.arguments else sum(map(math.prod, self.weights))


def trace_parts(
    framework: Framework,
    tracer: Tracer,
    model: Any,
    example_inputs: Any,
    error: Untraceable,
    refused: Collection[str],
) -> Parts:
    if not isinstance(model, framework.twins.layer) or isinstance(model, Wrapper):
        raise error
    call, arrays = example_of(framework, model, example_inputs)
    layers, twins = framework.layers(model), framework.layers(framework.twin(model))
    watched = {path: _Watched(framework, layer) for path, layer in twins.items()}
    with framework.seeded(), framework.uses(twins.values()) as uses:
        expected, _ = called(twins[""], call, arrays, "the example")

    @cache
    def trace(path: str) -> TracedModel | None:
        """One graph must serve every call of the layer."""
        layer, calls = layers[path], watched[path].arguments
        if path in refused or watched[path].is_impure or not calls:
            return None
        try:
            part = tracer(layer, *call_of(framework, layer, *calls[0]), path)
            for args, kwargs in calls[1:]:
                leaves = part.interface.call.leaves(args, kwargs)
                bind_inputs(part.graph, part.interface.arrays(leaves))
        except GraphqError:
            return None
        return part

    def can_stand_in(traced: _ByPath) -> bool:
        """The rest of the model may reach into a part, for a weight or a stored activation."""
        wrapped = {path: x.wrap(x.emit(x.graph)._runner) for path, x in traced.items()}
        precision = max(x.original.precision for x in traced.values() if x.original)
        return answers_as(expected, framework.copied(model, wrapped), call, arrays, precision)

    weighted = [path for path in layers if watched[path].weights]
    traced = _largest(list(layers), weighted, trace, lambda part: True)
    if traced and not can_stand_in(traced):
        traced = _largest(list(layers), weighted, trace, can_stand_in)
    if not traced:
        raise error
    left = [path for path in weighted if not _within(path, traced)]
    reason = f"{error} These submodules were quantized one by one: {_listed(list(traced))}."
    return Parts(
        traced,
        framework.classes(model),
        framework.marks(model, call, arrays),
        {path: len(watched[path].arguments) for path in traced},
        {path: watched[path].multiply_adds(uses) for path in left},
        reason + (f" These stay in float: {_listed(left)}." if left else ""),
        of_whole(model, call, arrays),
        partial(_arrays, call),
        partial(framework.assembled, model),
        partial(_runner, call),
    )


def _arrays(call: Call, batch: Any) -> list[Array]:
    return list(map(call.framework.array, call.batch_leaves(batch)))


def _runner(call: Call, assembled: Any) -> Runner:
    return partial(results, assembled, call)


def _largest(
    paths: Sequence[str],
    weighted: Collection[str],
    trace: Callable[[str], TracedModel | None],
    accepts: Callable[[_ByPath], bool],
) -> _ByPath:
    """``paths`` has each parent before its children."""
    found: _ByPath = {}
    for path in filter(None, paths):
        is_open = any(_within(name, [path]) for name in weighted) and not _within(path, found)
        if is_open and (part := trace(path)) is not None and accepts({path: part}):
            found[path] = part
    return found


def _within(path: str, roots: Collection[str]) -> bool:
    return any(path == root or path.startswith(f"{root}.") for root in roots)


def _listed(paths: Sequence[str]) -> str:
    more = len(paths) - _NAMED_IN_REASON
    names = ", ".join(path or "the root" for path in paths[:_NAMED_IN_REASON])
    return f"{names} and {more} more" if more > 0 else names
