"""How a model is called and what it returns, as plain data that needs no framework."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Array, Graph
from graphq.kinds import maker


@dataclass(frozen=True)
class Slot:
    """Stands for a graph's input or output in a nested value."""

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
class Arguments:
    """One call, exactly as it was made."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Fill:
    """A tensor of one ``value``, whose sizes are those of input ``like`` along ``axes``."""

    value: int
    dtype: np.dtype[Any]
    like: int
    axes: tuple[int, ...]

    def array(self, like: Any) -> Array:
        """An input of the wrong rank is left for the graph to refuse."""
        sizes = dict(enumerate(getattr(like, "shape", ())))
        return np.full([sizes.get(axis, 1) for axis in self.axes], self.value, self.dtype)


@dataclass(frozen=True)
class Carried:
    """A tensor that a model keeps between calls: its attribute ``name``, or an ``item`` of that.

    It has this ``shape`` for the example. Each of ``ties`` is an axis, then an input and the axis
    of that whose size it has. The model ``broadcasts`` a size of 1 along some of those. If it
    ``may_be_none``, that stands for zeros.
    """

    name: str
    item: int | None
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    in_place: bool
    ties: tuple[tuple[int, int, int], ...] = ()
    broadcasts: tuple[int, ...] = ()
    may_be_none: bool = False

    @property
    def label(self) -> str:
        return self.name if self.item is None else f"{self.name}.{self.item}"


@dataclass(frozen=True)
class Signature:
    """``arguments``, by parameter name, and ``result`` hold a ``Slot`` for each tensor.

    ``positional`` names the parameters that can be given by position, in order. The model
    overwrites the inputs at ``updates``, and their new values are the graph's last outputs.
    An argument in ``fills`` may be left out. The values at the dotted paths in ``unused`` may be
    anything, and None too where that says so. The ``state`` is the graph's last inputs, and its
    new values the last outputs.
    """

    positional: tuple[str, ...]
    arguments: Mapping[str, Any]
    result: Any
    updates: tuple[int, ...] = ()
    fills: Mapping[str, Fill] = field(default_factory=dict)
    unused: Mapping[str, bool] = field(default_factory=dict)
    state: tuple[Carried, ...] = ()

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
            if name in self.fills and given.get(name) is None:
                continue
            if name in given:
                _match(expected, given[name], (name,), leaves, self.unused)
            elif slots(expected):
                is_inside = any(isinstance(x, Mapping) and name in x for x in args)
                advice = " Unpack the dictionary that has it with **." if is_inside else ""
                raise GraphqError(f"The input {name!r} is missing: {takes}.{advice}")
        for name, fill in self.fills.items():
            if (index := self.arguments[name].index) not in leaves:
                leaves[index] = maker(like := leaves[fill.like])(fill.array(like))
        return [leaves[index] for index in range(len(leaves))]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """The model's result, from the graph's outputs."""
        return filled(self.result, leaves)

    def batch_leaves(self, batch: Any) -> list[Any]:
        """The graph's inputs in a batch, which may carry labels after or among them."""
        errors = []
        for given in self._readings(batch):
            try:
                leaves = self.flatten((), given)
            except GraphqError as error:
                errors.append(error)
                continue
            if all(hasattr(leaf, "__array__") for leaf in leaves):
                return leaves
        hint = errors[0] if errors else "Give tensors or NumPy arrays, as in the example."
        raise GraphqError(f"Cannot find the model's inputs in a {type(batch).__name__}. {hint}")

    def _readings(self, batch: Any) -> Iterator[dict[str, Any]]:
        """The arguments that ``batch`` may stand for, likeliest first. The rest is its labels."""
        names = [name for name in self.positional if name in self.arguments]
        names += [name for name in self.arguments if name not in names]
        if isinstance(batch, Mapping):
            yield {name: batch[name] for name in names if name in batch}
        elif isinstance(batch, tuple | list):
            yield dict(zip(names, batch, strict=False))
            yield dict(zip((n for n in names if slots(self.arguments[n])), batch, strict=False))
        yield dict.fromkeys(names[:1], batch)
        if isinstance(batch, tuple | list) and batch and children_of(batch[0]) is not None:
            yield from self._readings(batch[0])


def write_back(inputs: Sequence[Any], outputs: Sequence[Any], updates: Sequence[int]) -> None:
    """Overwrite the caller's arrays or tensors with the last ``outputs``, as the model would."""
    _check_apart(inputs, updates)
    for index, new in zip(updates, outputs[len(outputs) - len(updates) :], strict=True):
        old = inputs[index]
        if not isinstance(old, np.ndarray | np.generic):
            old.detach()[...] = new
        elif old.flags.writeable:
            np.copyto(np.asarray(old), np.asarray(new), "unsafe")


def _check_apart(inputs: Sequence[Any], updates: Sequence[int]) -> None:
    """The graph takes its inputs for separate, where the model would see a write through each."""
    views = list(map(_memory, inputs))
    for index in updates:
        x, view = inputs[index], views[index]
        others = [*zip(inputs, views, strict=True)]
        del others[index]
        repeats = any(n > 1 and not step for n, step in zip(view.shape, view.strides, strict=True))
        if repeats or any(y is x or np.shares_memory(view, other) for y, other in others):
            raise GraphqError(
                f"The model overwrites input {index}, which shares memory with another input or "
                "with itself; give it a copy."
            )


def _memory(x: Any) -> Array:
    """A view of the same memory; or of none, for a type or a device that NumPy lacks."""
    try:
        return np.asarray(x) if isinstance(x, np.ndarray) else np.from_dlpack(x.detach())
    except (AttributeError, BufferError, RuntimeError):
        return np.empty(0)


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
    if (children := children_of(tree)) is None:
        return [(tree, path)]
    return [
        found
        for key, child in children.items()
        for found in leaves_of(child, f"{path}.{key}" if path else str(key))
    ]


def split(tree: Any, tensors: tuple[type, ...]) -> tuple[Any, list[Any]]:
    """``tree`` with a slot for each leaf of the classes ``tensors``, and those leaves."""
    leaves: list[Any] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, tensors):
            return leaf
        leaves.append(leaf)
        return Slot(len(leaves) - 1)

    return mapped(tree, slot), leaves


def filled(tree: Any, leaves: Sequence[Any]) -> Any:
    """The inverse of ``split``. It runs in every call, where ``mapped`` would cost more."""
    if type(tree) is Slot:
        return leaves[tree.index]
    if (children := children_of(tree)) is None:
        return tree
    return rebuilt(tree, {key: filled(child, leaves) for key, child in children.items()})


def mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """``tree`` in containers of the same classes, with ``change`` applied to each leaf."""
    if (children := children_of(tree)) is None:
        return change(tree)
    return rebuilt(tree, {key: mapped(child, change) for key, child in children.items()})


def children_of(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key or position. This alone decides what a container is."""
    if type(value) is Slot:
        return None
    if isinstance(value, (tuple, list)):
        names = getattr(value, "_fields", None)
        return dict(enumerate(value) if names is None else zip(names, value, strict=True))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def rebuilt(container: Any, children: dict[Any, Any]) -> Any:
    kind = type(container)
    if kind in (dict, Record):
        return kind(children)
    if kind is Fields:
        return fields(children)
    if isinstance(container, (tuple, list)):
        # A named tuple's own constructor may look into its fields, as a packed sequence's does.
        return getattr(kind, "_make", kind)([*children.values()])
    if not isinstance(container, Mapping):
        instance = copy.copy(container)
        for name, child in children.items():
            object.__setattr__(instance, name, child)
        return instance
    if dataclasses.is_dataclass(kind):
        return kind(**children)
    mapping: Any = copy.copy(container) if hasattr(kind, "__setitem__") else {}
    mapping.update(children)
    return mapping


def _plain(value: Any) -> Any:
    """In classes that need no import. Any other leaf, such as a dtype, is known by its text."""
    if (found := children_of(value)) is None:
        is_plain = value is None or type(value) in (Slot, bool, int, float, str)
        return value if is_plain else str(value)
    children = {_plain(key): _plain(child) for key, child in found.items()}
    if isinstance(value, tuple):
        return fields(children) if hasattr(value, "_fields") else tuple(children.values())
    if isinstance(value, list):
        return list(children.values())
    is_record = isinstance(value, Record) or dataclasses.is_dataclass(value)
    return Record(children) if is_record else children


def _match(
    expected: Any,
    value: Any,
    keys: tuple[Any, ...],
    leaves: dict[int, Any],
    unused: Mapping[str, bool],
) -> None:
    if isinstance(expected, Slot):
        leaves[expected.index] = value
        return
    takes_none = unused.get(".".join(map(str, keys))) if unused else None
    if takes_none or (takes_none is False and value is not None):
        return
    if (wanted := children_of(expected)) is None:
        if _plain(value) != expected:
            raise GraphqError(
                f"The argument {_subscripted(keys)} was {expected!r} in the example, and that is "
                "now part of the model; pass the same, or quantize again with the new value."
            )
        return
    given = {_plain(key): child for key, child in (children_of(value) or {}).items()}
    if isinstance(value, tuple | list) and len(value) == len(wanted):
        given = {} if isinstance(expected, dict) else dict(zip(wanted, value, strict=True))
    if given.keys() != wanted.keys():
        raise GraphqError(
            f"The input {_subscripted(keys)} must hold {list(wanted)}, as in the example."
        )
    for key, child in wanted.items():
        _match(child, given[key], (*keys, key), leaves, unused)


def _subscripted(keys: Sequence[Any]) -> str:
    return f"{keys[0]}" + "".join(f"[{key!r}]" for key in keys[1:])
