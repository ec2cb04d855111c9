"""How a model is called and what it returns, as plain data that needs no framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Graph


@dataclass(frozen=True)
class Slot:
    """The place of a graph's input or output in a nested value."""

    index: int


class Record(dict[str, Any]):
    """Stands in for a dataclass or a transformers output: read by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no {name!r}; it has {', '.join(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


class Fields(tuple[Any, ...]):
    """Stands in for a named tuple, whose own class may not be importable."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"The result has no {name!r}; it has {', '.join(self._fields)}.")
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


def fields(values: Mapping[str, Any]) -> Fields:
    result = Fields(values.values())
    result._fields = tuple(values)
    return result


@dataclass(frozen=True)
class Signature:
    """``arguments``, by parameter name, and ``result`` hold a ``Slot`` for each tensor.

    ``positional`` names the parameters that can be given by position, in order. The model
    overwrites the inputs at ``updates``, and their new values are the graph's last outputs.
    """

    positional: tuple[str, ...]
    arguments: Mapping[str, Any]
    result: Any
    updates: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "positional", tuple(self.positional))
        object.__setattr__(self, "arguments", {k: _plain(v) for k, v in self.arguments.items()})
        object.__setattr__(self, "result", _plain(self.result))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The value that a call gives for each input of the graph."""
        takes = f"the model takes ({', '.join(self.arguments)}), as in its example"
        if len(args) > len(self.positional):
            raise GraphqError(f"Got {len(args)} positional inputs, but {takes}.")
        given = dict(zip(self.positional, args, strict=False))
        if twice := [name for name in kwargs if name in given]:
            raise GraphqError(f"Got {twice[0]!r} both by position and by name; give it once.")
        given.update(kwargs)
        for name, value in given.items():
            if name not in self.arguments and value is not None:
                raise GraphqError(f"Got an input {name!r}, but {takes}.")
        leaves: dict[int, Any] = {}
        for name, expected in self.arguments.items():
            if name in given:
                _match(expected, given[name], name, leaves)
            elif slots(expected):
                raise GraphqError(f"The input {name!r} is missing: {takes}.")
        return [leaves[index] for index in range(len(leaves))]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """The model's result, from the graph's outputs."""
        return _filled(self.result, leaves)


def write_back(inputs: Sequence[Any], outputs: Sequence[Any], updates: Sequence[int]) -> None:
    """Overwrite the caller's arrays or tensors with the last ``outputs``, as the model would."""
    for index, new in zip(updates, outputs[len(outputs) - len(updates) :], strict=True):
        old = inputs[index]
        if not isinstance(old, np.ndarray | np.generic):
            old.detach()[...] = new
        elif old.flags.writeable:
            np.copyto(np.asarray(old), np.asarray(new), "unsafe")


def flat_signature(graph: Graph) -> Signature:
    """One parameter for each input; a bare result if there is one output, or else a tuple."""
    names, outputs = [node.attrs["name"] for node in graph.inputs], len(graph.outputs)
    result = Slot(0) if outputs == 1 else tuple(map(Slot, range(outputs)))
    return Signature(tuple(names), {name: Slot(i) for i, name in enumerate(names)}, result)


def slots(tree: Any) -> list[tuple[int, str]]:
    """The index of each slot in ``tree``, with the dotted keys that lead to it."""
    return [(leaf.index, path) for leaf, path in leaves_of(tree) if isinstance(leaf, Slot)]


def leaves_of(tree: Any, path: str = "") -> list[tuple[Any, str]]:
    """All in ``tree`` that is no container, with the dotted keys that lead to it."""
    if (parts := _parts(tree)) is None:
        return [(tree, path)]
    return [
        found
        for key, part in parts.items()
        for found in leaves_of(part, f"{path}.{key}" if path else str(key))
    ]


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key or position."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, Slot | type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _like(container: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return fields(parts) if hasattr(container, "_fields") else tuple(parts.values())
    if isinstance(container, list):
        return list(parts.values())
    is_record = isinstance(container, Record) or dataclasses.is_dataclass(container)
    return Record(parts) if is_record else parts


def _plain(value: Any) -> Any:
    """Any other kind of object, such as a dtype or an enum, is known only by its text."""
    if (parts := _parts(value)) is not None:
        return _like(value, {_plain(key): _plain(part) for key, part in parts.items()})
    plain = value is None or type(value) in (Slot, bool, int, float, str)
    return value if plain else str(value)


def _filled(tree: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, Slot):
        return leaves[tree.index]
    if (parts := _parts(tree)) is None:
        return tree
    return _like(tree, {key: _filled(part, leaves) for key, part in parts.items()})


def _match(expected: Any, value: Any, path: str, leaves: dict[int, Any]) -> None:
    if isinstance(expected, Slot):
        leaves[expected.index] = value
    elif (wanted := _parts(expected)) is None:
        if _plain(value) != expected:
            raise GraphqError(
                f"The argument {path} was {expected!r} in the example, and that is now part of "
                "the model; pass the same, or quantize again with the new value."
            )
    else:
        parts = {_plain(key): part for key, part in (_parts(value) or {}).items()}
        if isinstance(value, tuple | list) and len(value) == len(wanted):
            parts = dict(zip(wanted, value, strict=True)) if not isinstance(expected, dict) else {}
        if parts.keys() != wanted.keys():
            raise GraphqError(f"The input {path} must hold {list(wanted)}, as in the example.")
        for key, part in wanted.items():
            _match(part, parts[key], f"{path}[{key!r}]", leaves)
