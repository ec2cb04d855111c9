"""Whether the code that handles a model's state, such as its ``reset``, can work beside a graph."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from graphq.frontends.framework import Framework
from graphq.frontends.methods.frozen import names_in_forward
from graphq.frontends.methods.shell import is_frameworks_own

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_KEPT_OF_WEIGHTS = ("shape", "size", "ndim", "dim", "numel", "dtype", "device")


def obstacle(
    framework: Framework, model: Any, state: Collection[str], unread: Collection[str]
) -> str | None:
    """What a method does that a graph cannot follow. It may write ``state`` and ``unread``."""
    keys, idle = ({name.rpartition(".")[2] for name in names} for names in (state, unread))
    layers = framework.layers(model).values()
    kinds: list[Any] = [x for x in dict.fromkeys(map(type, layers)) if not is_frameworks_own(x)]
    read = frozenset().union(*map(names_in_forward, kinds)) - idle
    for kind in kinds:
        own = [layer for layer in layers if type(layer) is kind]
        weights = {key for layer in own for key in framework.parameters(layer)}
        children = {key for layer in own for key in vars(layer)[framework.twins.registries[0]]}
        for name, code in _methods(kind):
            is_forward = name in names_in_forward(kind)
            if not is_forward and (name == "__init__" or not keys & {*code.co_names}):
                continue
            steps = list(dis.get_instructions(code))
            for index, (step, after) in enumerate(pairwise(steps)):
                key = step.argval
                if step.opname == "DELETE_ATTR":
                    return f"{name} deletes {key!r}"
                if step.opname == "STORE_ATTR" and key not in keys and key in read:
                    return f"{name} also sets {key!r}"
                if step.opname == "STORE_ATTR" and key in keys and _is_number(steps[index - 2]):
                    return f"{name} sets {key!r} to a number"
                if is_forward or step.opname not in _LOADS:
                    continue
                is_called = key in children and after.opname not in (*_LOADS, "GET_ITER")
                if is_called or (key in weights and after.argval not in _KEPT_OF_WEIGHTS):
                    return f"{name} needs the float weights of {key!r}"
    return None


def _is_number(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and step.argval is not None


def _methods(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    for base in kind.__mro__:
        for name, member in () if is_frameworks_own(base) else vars(base).items():
            function = inspect.unwrap(member) if isinstance(member, types.FunctionType) else None
            if isinstance(function, types.FunctionType):
                yield name, function.__code__
