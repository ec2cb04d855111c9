"""Finding the arguments that a model never looks at, such as a file's name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.frontends.calls import Call
from graphq.frontends.methods.masks import answer, same
from graphq.frontends.methods.spies import Spy, armed, can_be_spied
from graphq.ir import Array
from graphq.isolation import quiet
from graphq.signature import children_of, rebuilt, slots, split


def unused_arguments(model: Any, call: Call, arrays: Sequence[Array]) -> dict[str, bool]:
    """By dotted path, with whether each may also be None. ``model`` is a twin."""
    paths = [x for name, value in call.arguments.items() for x in _candidates(call, value, name)]
    found = {path: _spied(model, call, arrays, path) for path in paths}
    if not any(found.values()) or not (expected := answer(model, call, arrays)):
        return {}
    return {
        path: same(answer(model, _with(call, {path: None}), arrays) or [], expected)
        for path, spied in found.items()
        if spied and same(spied, expected)
    }


def _candidates(call: Call, value: Any, path: str) -> Iterator[str]:
    children = children_of(value)
    if children is not None and (slots(value) or isinstance(value, Mapping)):
        for key, child in children.items():
            yield from _candidates(call, child, f"{path}.{key}")
    elif not slots(value) and can_be_spied(call.framework, value):
        yield path


def _with(call: Call, values: Mapping[str, Any]) -> Call:
    def replaced(tree: Any, path: str) -> Any:
        if path in values or (children := children_of(tree)) is None:
            return values.get(path, tree)
        return rebuilt(tree, {k: replaced(child, f"{path}.{k}") for k, child in children.items()})

    given = {name: replaced(value, name) for name, value in call.arguments.items()}
    kwargs = {name: given.pop(name) for name in call.kwargs}
    return replace(call, args=tuple(given.values()), kwargs=kwargs)


def _spied(model: Any, call: Call, arrays: Sequence[Array], path: str) -> list[Array] | None:
    """The model's results, if it gives them without looking at the value at ``path``."""
    framework, spy = call.framework, Spy()
    with quiet(), framework.seeded(), framework.inference():
        run = _with(call, {path: spy}).bound(model, call.tensors(arrays))
        try:
            with armed([spy]):
                tensors = split(run(), framework.tensors)[1]  # a value handed back is looked at
        except Exception:  # whatever the model makes of the spy's refusal
            return None
        return None if spy.uses else [np.array(framework.result_array(y)) for y in tensors]
