"""The cache that a float model returns, where its graph has no step to carry a text on with."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.calls import Call
from graphq.frontends.torch.generation.keywords import CACHES
from graphq.ir import Array
from graphq.isolation import quiet
from graphq.signature import rebuilt


class NoCache:
    """Stands where the cache would. None, handed back, would start a new text unawares."""

    def __repr__(self) -> str:
        return "<this model's graph keeps no cache>"


def withheld_fields(model: Any, call: Call, arrays: Sequence[Array]) -> tuple[str, ...]:
    """What ``model`` returns for ``call``, beyond the result that was traced with no cache."""
    if "use_cache" in call.arguments or not isinstance(call.result, Mapping):
        return ()
    framework = call.framework
    # The user's code may raise anything at a cache, and then it has none to hand back.
    with contextlib.suppress(Exception), quiet(), framework.seeded(), framework.inference():
        result = call.bound(framework.twin(model, same_weights=True), call.tensors(arrays))()
        return tuple(name for name in result if name not in call.result)
    return ()


class Cacheless:
    """The result of a ``call`` that withholds some fields, with a ``NoCache`` in each."""

    def __init__(self, call: Call) -> None:
        self._call = call
        known = getattr(call.result, "__dataclass_fields__", ())  # a file may name any others
        placeholders = {name: NoCache() for name in call.withheld if name in known}
        self._result = call.result
        if placeholders and isinstance(call.result, Mapping):
            self._result = rebuilt(call.result, {**call.result, **placeholders})

    def result(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """With slots for its tensors. A call that gives a cache or asks for one is refused."""
        is_handed_back = any(isinstance(value, NoCache) for value in (*args, *kwargs.values()))
        is_given = any(kwargs.get(name) is not None for name in (*CACHES, *self._call.withheld))
        if is_handed_back or is_given or kwargs.get("use_cache"):
            raise GraphqError(
                "This model's graph keeps no cache, so it cannot carry a text on. Give it the "
                "whole text in each call, or quantize again with use_cache=True in the example."
            )
        return self._result if kwargs.get("use_cache") is None else self._call.result
