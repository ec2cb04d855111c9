"""A private twin of a user's model, to trace, hook and run while other threads call the model.

``copy.deepcopy`` will not do: it refuses a lock, and leaves a hook's closure on the original.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq.ir import Array

SEQUENCES = (list, deque)
_MAPPINGS = (dict, OrderedDict, defaultdict)
_SHARED_PACKAGES = (sys.stdlib_module_names - {"types"}) | {"graphq", "numpy", "paddle", "torch"}
_DEEPEST_OBJECT = 2  # past this, what a layer refers to is its trainer's or its data set's


@dataclass(frozen=True)
class Twins:
    """A framework's layers and tensors. ``opaque`` layers keep their contents outside Python.

    A layer's ``registries`` hold what reads as its attributes. ``unwrapped`` gives the plain
    function behind one of the framework's wrappers.
    """

    layer: type
    tensor: type
    registries: tuple[str, ...]
    cloned: Callable[[Any], Any]
    bytes_of: Callable[[Any], Array]
    scramble: Callable[[Any], None]
    opaque: tuple[type, ...] = ()
    unwrapped: Callable[[Any], Any] = lambda value: value

    def of(self, model: Any, shared: Mapping[int, Any] = {}) -> Any:
        """A twin of ``model``, which has the very objects in ``shared``, by their ``id``."""
        return self._copy(model, dict(shared), 0)

    def contents(self, model: Any) -> Iterator[tuple[str, Any]]:
        """All that a twin has its own copy of, and the values in that, by dotted name."""
        return ((name, value) for name, value, _ in self._walk(model))

    def shared(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Those ``contents`` that a twin has as they are, with all that they refer to."""
        for name, value, depth in self._walk(model):
            kind = type(self.unwrapped(value))
            is_copied = kind in (types.MethodType, functools.partial) or issubclass(
                kind, self.tensor
            )
            if not is_copied and self._members(value, depth) is None:
                yield name, value

    def _walk(self, model: Any) -> Iterator[tuple[str, Any, int]]:
        seen, waiting = set(), deque([("", model, 0)])
        while waiting:
            name, value, depth = waiting.popleft()
            yield name, value, depth
            if id(value) not in seen and (members := self._members(value, depth)):
                seen.add(id(value))
                for key, member in members.items():
                    inner = name if key in self.registries else f"{name}.{key}".lstrip(".")
                    waiting.append((inner, member, self._depth(value, depth)))

    def _depth(self, owner: Any, depth: int) -> int:
        return 0 if issubclass(type(owner), self.layer) else depth + is_plain_object(owner)

    def _members(self, value: Any, depth: int) -> Mapping[Any, Any] | None:
        """What a twin's copy of ``value`` holds, or None if the twin shares it."""
        kind = type(value)
        if kind in _MAPPINGS:
            return dict(value)
        if kind in (*SEQUENCES, tuple):
            return dict(enumerate(value))
        if issubclass(kind, self.layer) or (depth < _DEEPEST_OBJECT and is_plain_object(value)):
            return None if issubclass(kind, self.opaque) else dict(vars(value))
        if kind is types.FunctionType and self._holds_state(value):
            return _closed_over(value)
        return None

    def _holds_state(self, function: Any, outer: tuple[Any, ...] = ()) -> bool:
        """Any other function keeps its identity, which code such as ``f is F.relu`` tests."""
        held = [*_closed_over(function).values(), *(function.__defaults__ or ())]
        return any(
            self._holds_state(x, (*outer, function))
            if type(x) is types.FunctionType
            else isinstance(getattr(x, "__self__", x), (self.layer, list, dict, deque))
            for x in held
            if not any(x is other for other in outer)
        )

    def _copy(self, value: Any, memo: dict[int, Any], depth: int) -> Any:
        if id(value) in memo:
            return memo[id(value)]
        kind = type(value := self.unwrapped(value))

        def inner(member: Any) -> Any:
            return self._copy(member, memo, self._depth(value, depth))

        if issubclass(kind, self.tensor):
            return memo.setdefault(id(value), self.cloned(value))
        if kind in (np.ndarray, set) or issubclass(kind, self.opaque):
            return memo.setdefault(id(value), (copy.copy if kind is set else copy.deepcopy)(value))
        if kind is types.MethodType:
            return kind(inner(value.__func__), inner(value.__self__))
        if kind is functools.partial:
            new = kind(inner(value.func), *inner(value.args), **inner(value.keywords))
            vars(new).update(inner(vars(value)))
            return new
        if (members := self._members(value, depth)) is None:
            return value
        if kind is tuple:
            return tuple(map(inner, value))
        if kind is types.FunctionType:
            return _rebuilt(value, memo, inner)
        is_container = kind in (*_MAPPINGS, *SEQUENCES)
        new = memo[id(value)] = copy.copy(value) if is_container else _blank(kind)
        holder = new if is_container else vars(new)
        for key, member in members.items():
            holder[key] = inner(member)
        return new


def _blank(kind: type) -> Any:
    return kind() if kind is types.SimpleNamespace else object.__new__(kind)


def is_plain_object(value: Any) -> bool:
    """An instance that is no more than its attributes, such as a cache or a configuration."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    return (
        not any("__new__" in vars(cls) for cls in kind.__mro__[:-1])
        and str(kind.__module__).partition(".")[0] not in _SHARED_PACKAGES
        and not any("__del__" in vars(cls) or vars(cls).get("__slots__") for cls in kind.__mro__)
        and bool(getattr(value, "__dict__", None))
    )


def _closed_over(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found


def _rebuilt(function: Any, memo: dict[int, Any], inner: Callable[[Any], Any]) -> Any:
    """``function`` on the twin's variables. Functions that shared a variable still do."""
    cells = tuple(memo.setdefault(id(c), types.CellType()) for c in function.__closure__ or ())
    new = memo[id(function)] = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, None, cells
    )
    held = _closed_over(function)
    for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
        if name in held:
            cell.cell_contents = inner(held[name])
    new.__defaults__ = inner(function.__defaults__)
    new.__kwdefaults__ = inner(function.__kwdefaults__)
    vars(new).update(vars(function))
    return new
