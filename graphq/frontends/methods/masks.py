"""Optional tensors, such as masks: which constant one does what leaving it out does."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.check.inputs import has_free_integers, sample, second_inputs
from graphq.errors import GraphqError
from graphq.frontends.calls import Call
from graphq.frontends.eager import agree, call_of, results
from graphq.frontends.framework import Framework
from graphq.frontends.methods.frozen import names_in_forward
from graphq.frontends.methods.shell import is_frameworks_own
from graphq.ir import Array, Graph
from graphq.isolation import quiet
from graphq.signature import Arguments, Fill, Slot

_SAME = 1e-4
_MOST_MARKERS = 48
_MASKS = (("int64", 1), ("bool", 1), ("bool", 0), ("float32", 0))
_NEUTRAL = {"mask": _MASKS, "token_type_ids": (("int64", 0),)}
"""By the end of a parameter's name, the values that may do nothing there."""


def same(found: Sequence[Array], expected: Sequence[Array]) -> bool:
    return agree(found, expected, _SAME)


def fills_of(model: Any, call: Call, graph: Graph, example: Sequence[Array]) -> dict[str, Fill]:
    """For the inputs of ``graph`` that a caller may leave out. ``model`` is a twin."""
    tensors = _tensors(call)
    optional = [name for name in list(tensors)[1:] if _default(call, name) is None]
    if not optional or not has_free_integers(graph):
        return {}
    like, arrays = next(iter(tensors.values())), sample(graph, example)
    others = [*itertools.islice(second_inputs(graph, arrays), 1)]
    others += _padded(others[0], like, _markers(call.framework, model))
    fills: dict[str, Fill] = {}
    for name in optional:
        index, without = tensors[name], _without(call, name)
        if index in call.updates or (expected := answer(model, without, arrays)) is None:
            continue
        for fill in _constants(arrays[index], arrays[like], like):
            found = answer(model, call, _put(arrays, index, fill))
            tests = (_alike(model, call, without, _put(x, index, fill)) for x in others)
            if found is not None and same(found, expected) and all(tests):
                fills[name] = fill
                break
    # One that is left out may change what another's absence means.
    for name, fill in fills.items():
        arrays = _put(arrays, tensors[name], fill)
    return fills if len(fills) < 2 or _alike(model, call, _without(call, *fills), arrays) else {}


def with_masks(framework: Framework, model: Any, given: Arguments) -> Arguments:
    """``given``, with each mask that the model would heed, set so that it hides nothing."""
    call, arrays = call_of(framework, model, given.args, given.kwargs)
    first = next((arrays[index] for index in _tensors(call).values()), arrays[0])
    names = [
        (name, kinds)
        for name, parameter in call.parameters.parameters.items()
        for ending, kinds in _NEUTRAL.items()
        if name.endswith(ending) and parameter.default is None and call.arguments.get(name) is None
        if name not in list(call.arguments)[: len(call.args)]
    ]
    if not names or first.ndim < 2:
        return given
    twin = framework.twin(model, same_weights=True)
    if (expected := answer(twin, call, arrays)) is None:
        return given

    def changes(name: str, mask: Array) -> bool | None:
        kwargs = {**given.kwargs, name: mask}
        found = answer(twin, *call_of(framework, twin, given.args, kwargs))
        return None if found is None else not same(found, expected)

    for name, kinds in names:
        for shape, (dtype, value) in itertools.product(
            (first.shape[:2], first.shape[1::-1]), kinds
        ):
            mask = np.full(shape, value, dtype)
            if changes(name, mask) is False:
                other = mask.copy()
                other[:, shape[1] // 2 :] = not value
                if changes(name, other):
                    given = Arguments(given.args, {**given.kwargs, name: mask})
                break
    return given


def _tensors(call: Call) -> dict[str, int]:
    """The arguments that are one tensor each, in the order of the parameters."""
    names = [*call.parameters.parameters, *call.arguments]
    return {k: slot.index for k in names if isinstance(slot := call.arguments.get(k), Slot)}


def _default(call: Call, name: str) -> Any:
    if name in call.parameters.parameters:
        return call.parameters.parameters[name].default
    return None if name in call.kwargs else inspect.Parameter.empty


def _without(call: Call, *names: str) -> Call:
    args = (None if k in names else x for k, x in zip(call.arguments, call.args, strict=False))
    kwargs = {name: value for name, value in call.kwargs.items() if name not in names}
    return replace(call, args=tuple(args), kwargs=kwargs)


def _constants(x: Array, first: Array, like: int) -> Iterator[Fill]:
    for axes in itertools.permutations(range(first.ndim), x.ndim):
        if tuple(first.shape[axis] for axis in axes) == x.shape:
            yield from (Fill(value, x.dtype, like, axes) for value in (1, 0))


def _put(arrays: Sequence[Array], index: int, fill: Fill) -> list[Array]:
    return [fill.array(arrays[fill.like]) if i == index else x for i, x in enumerate(arrays)]


def answer(model: Any, call: Call, arrays: Sequence[Array]) -> list[Array] | None:
    with contextlib.suppress(GraphqError), quiet(), call.framework.seeded():
        return results(model, call, arrays)
    return None


def _alike(model: Any, call: Call, other: Call, arrays: Sequence[Array]) -> bool:
    found, expected = answer(model, call, arrays), answer(model, other, arrays)
    return found is expected if found is None or expected is None else same(found, expected)


def _padded(arrays: Sequence[Array], index: int, markers: Sequence[int]) -> list[list[Array]]:
    """Inputs with padding of every kind, from which a model may work out a mask of its own."""
    x, variants = arrays[index], []
    if x.dtype.kind in "iu" and x.size > 1:
        places = np.arange(x.size)[np.arange(x.size) % x.shape[-1] > 0][::-1]
        for some in np.array_split(markers, -(-len(markers) // max(len(places), 1))):
            variants.append(x.copy())
            variants[-1].put(places[: len(some)], some)
    elif x.size:
        variants.append(x.copy())
        for axis in np.flatnonzero(np.array(x.shape) > 1):
            variants[-1].swapaxes(0, axis)[-1] = 0
    return [[*arrays[:index], variant, *arrays[index + 1 :]] for variant in variants]


def _markers(framework: Framework, model: Any) -> list[int]:
    """The token numbers that the model's code may look for, within its longest table."""
    layers = framework.layers(model).values()
    kinds: list[Any] = [x for x in dict.fromkeys(map(type, layers)) if not is_frameworks_own(x)]
    named = frozenset().union(*map(names_in_forward, kinds))
    settings = [(k.rpartition(".")[2], value) for k, value in framework.twins.contents(model)]
    found = [0, 1, *(value for key, value in settings if "pad" in key)]
    for function in (inspect.unwrap(kind.forward) for kind in kinds):
        if isinstance(function, types.FunctionType):
            code = function.__code__
            found += [*code.co_consts, *map(function.__globals__.get, code.co_names)]
    found += [value for key, value in settings if key in named]
    rows = max((x.shape[0] for layer in layers for x in framework.weights(layer)), default=2)
    return [*dict.fromkeys(x for x in found if type(x) is int and 0 <= x < rows)][:_MOST_MARKERS]
