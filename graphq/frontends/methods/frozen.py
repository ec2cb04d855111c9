"""What a graph has taken over from its model, and so would not follow if it were changed."""

from __future__ import annotations

import contextlib
import copy
import dis
import functools
import inspect
import math
import types
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.frontends.framework import Framework
from graphq.frontends.methods.shell import holder_of, joined
from graphq.frontends.twins import is_plain_object
from graphq.model import Wrapper

_MOST_COMPARED = 2**15  # values, at each call


class Frozen:
    """The layers of ``model``, their weights and hooks, and the settings that a call reads."""

    def __init__(
        self, framework: Framework, model: Any, read: Collection[str], exempt: set[tuple[int, str]]
    ) -> None:
        """``exempt`` has places that may change, by the ``id`` of the dictionary and the key."""
        self._framework = framework
        self._names: list[str] = []
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._tensors: list[tuple[str, Any, object]] = []
        for name, holder, key, value in _all_places(framework, model, read):
            if (id(holder), key) not in exempt:
                if key not in holder and value is not None:  # the class's, and may yet be shadowed
                    holder[key] = value
                self._add(name, holder, key, value)
                if isinstance(value, (framework.twins.tensor, np.ndarray)):
                    self._tensors.append((name, value, self._version(value)))

    def _version(self, x: Any) -> object:
        """A framework does not count every write, so small tensors are compared whole."""
        if isinstance(x, np.ndarray):
            return x.tobytes() if x.size <= _MOST_COMPARED else None
        if math.prod(x.shape) > _MOST_COMPARED:
            return self._framework.version(x)
        return self._framework.twins.bytes_of(x).tobytes()

    def _add(self, name: str, holder: dict[str, Any], key: str, value: Any) -> None:
        self._names.append(name)
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(value)

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        for name, tensor, version in self._tensors:
            if self._version(tensor) != version:
                return name
        now = list(map(dict.get, self._holders, self._keys))
        if _equal(now, self._values):
            return None
        triples = zip(self._names, now, self._values, strict=True)
        return next(name for name, new, old in triples if not _equal([new], [old]))


def settings_of(
    framework: Framework, model: Any, read: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """All that a ``Frozen`` watches, by dotted name."""
    return ((name, value) for name, _, _, value in _all_places(framework, model, read))


def refuse_change(name: str) -> None:
    raise GraphqError(
        f"{repr(name) if name else 'A layer or a weight'} has been changed since the model was "
        "quantized, and the graph cannot follow that. Change the float model, and quantize again."
    )


def _equal(a: list[Any], b: list[Any]) -> bool:
    """Lists and dictionaries compare by identity first, so only a replaced tensor is asked."""
    with contextlib.suppress(Exception):
        return a == b
    return False


def _all_places(
    framework: Framework, model: Any, read: Collection[str]
) -> Iterator[tuple[str, dict[str, Any], str, Any]]:
    """Each with its name, dictionary, key and value. A configuration's are among them.

    They are those that one call has ``read``, and those that a forward names for any other call.
    """
    layers, seen, keys = framework.layers(model), set(), defaultdict[str, set[str]](set)
    for owner, _, key in (name.rpartition(".") for name in read):
        keys[owner].add(key)
    for path, layer in layers.items():
        if isinstance(layer, (Wrapper, *framework.twins.opaque)):
            continue
        parent = layers.get(path.rpartition(".")[0], layer)
        kinds: list[type] = [type(layer), type(parent)]
        named = frozenset(keys[path]).union(*map(names_in_forward, kinds))
        for holder, key, value in _places(framework, layer, named):
            yield (
                path if key in framework.twins.registries else joined(path, key),
                holder,
                key,
                value,
            )
        chains = {(name, key) for name in vars(layer) for key in keys.get(joined(path, name), ())}
        for name, key in sorted(chains.union(_chains_in_forward(kinds[0]))):
            holder = vars(config) if is_plain_object(config := vars(layer).get(name)) else {}
            if key in holder and (id(holder), key) not in seen and framework.is_plain(holder[key]):
                seen.add((id(holder), key))
                yield joined(path, f"{name}.{key}"), holder, key, copy.deepcopy(holder[key])


def _places(
    framework: Framework, layer: Any, named: frozenset[str]
) -> Iterator[tuple[dict[str, Any], str, Any]]:
    own, (*structure, buffers) = vars(layer), framework.twins.registries
    for key, value in own.items():
        if key in structure or (key.startswith("_forward_") and key.endswith("_hooks")):
            yield own, key, value.copy()
    for key in sorted(named - {"training", "forward"}):
        if key in own or key in own[buffers]:
            value = (holder := holder_of(framework, layer, key))[key]
            if framework.is_plain(value):
                yield holder, key, framework.twins.of(value)
            elif callable(value) or isinstance(value, (framework.twins.tensor, np.ndarray)):
                yield holder, key, value
        elif framework.is_plain(default := inspect.getattr_static(layer, key, ...)):
            yield own, key, default
        elif isinstance(default, types.FunctionType):
            yield own, key, None  # a method, for as long as no attribute shadows it


@functools.lru_cache(1024)
def names_in_forward(kind: type) -> frozenset[str]:
    return frozenset({"forward"}).union(*(code.co_names for code in _forward_code(kind)))


@functools.lru_cache(1024)
def _chains_in_forward(kind: type) -> list[tuple[str, str]]:
    """Each attribute of an attribute, as in ``self.config.causal``."""
    pairs = (x for code in _forward_code(kind) for x in pairwise(dis.get_instructions(code)))
    return sorted({(a.argval, b.argval) for a, b in pairs if a.opname == b.opname == "LOAD_ATTR"})


def _forward_code(kind: type) -> list[types.CodeType]:
    """That of ``forward``, and of the methods and properties that it names in turn."""
    found, names, waiting = [], {"forward"}, ["forward"]
    while waiting:
        name = waiting.pop()
        for member in (vars(base).get(name) for base in kind.__mro__):
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                for code in _nested(getattr(inspect.unwrap(function), "__code__", None)):
                    found.append(code)
                    waiting += set(code.co_names) - names
                    names.update(code.co_names)
    return found


def _nested(code: Any) -> Iterator[types.CodeType]:
    if isinstance(code, types.CodeType):
        yield code
        for constant in code.co_consts:
            yield from _nested(constant)
