"""The attributes that a call of a model reads, however its code reaches them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.calls import Call
from graphq.frontends.eager import called
from graphq.frontends.methods.shell import joined
from graphq.frontends.twins import is_plain_object
from graphq.ir import Array


class _Unannounced:
    """As a first base, it keeps a subclass out of any registry of the other's."""

    def __init_subclass__(cls) -> None:
        pass


def quiet_subclass(kind: Any, body: Mapping[str, Any]) -> Any:
    """One of the same name, which the user's ``__init_subclass__`` does not hear of."""
    bases = (kind,) if issubclass(kind, _Unannounced) else (_Unannounced, kind)
    return type(kind)(kind.__name__, bases, {**body, "__module__": kind.__module__})


def names_read(twin: Any, call: Call, arrays: Sequence[Array]) -> frozenset[str]:
    """Those of its layers and of their configurations, by dotted name. It spoils ``twin``."""
    framework, seen = call.framework, set[tuple[int, str]]()

    @functools.cache
    def watched(kind: Any) -> Any:
        def get(self: Any, key: str) -> Any:
            seen.add((id(self), key))
            return kind.__getattribute__(self, key)

        return quiet_subclass(kind, {"__getattribute__": get})

    layers = framework.layers(twin)
    owners = {id(layer): (path, layer) for path, layer in layers.items()}
    for path, layer in layers.items():
        for key, value in vars(layer).items():
            if is_plain_object(value):
                owners.setdefault(id(value), (joined(path, key), value))
    for _, owner in owners.values():
        with contextlib.suppress(TypeError):  # a class that is not written in Python
            object.__setattr__(owner, "__class__", watched(owner.__class__))
    with contextlib.suppress(GraphqError), framework.seeded():  # it may test for its very class
        called(twin, call, arrays)
    usual = {*dir(framework.twins.layer()), *call.implied}
    keys = ((owners[at][0], key) for at, key in seen if at in owners and key not in usual)
    return frozenset(joined(path, key) for path, key in keys if not key.startswith("__"))
