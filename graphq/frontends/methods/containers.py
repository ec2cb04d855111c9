"""The classes in a model's result, by name. A file can name only a container that is imported."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from graphq.frontends.methods.shell import joined
from graphq.signature import Fields, Record, children_of, rebuilt


def class_names(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    kind = type(tree)
    if (children := children_of(tree)) is None:
        return
    if dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        yield path, f"{kind.__module__}:{kind.__qualname__}"
    for key, child in children.items():
        yield from class_names(child, joined(path, str(key)))


def in_classes(tree: Any, names: Mapping[str, str], path: str = "") -> Any:
    """A signature's ``tree``. A stand-in stays where the class is gone, or has other fields."""
    if (found := children_of(tree)) is None:
        return tree
    children = {k: in_classes(child, names, joined(path, str(k))) for k, child in found.items()}
    kind = _imported(names.get(path, ""))
    if isinstance(tree, Fields) and getattr(kind, "_fields", None) == tree._fields:
        return tuple.__new__(kind, children.values()) if issubclass(kind, tuple) else tree
    if isinstance(tree, Record) and hasattr(kind, "__dataclass_fields__"):
        known = {field.name for field in dataclasses.fields(kind)}
        if issubclass(kind, dict) and children.keys() <= known:
            return kind(**children)
        if kind.__new__ is object.__new__ and children.keys() == known:
            instance = object.__new__(kind)
            for name, child in children.items():
                object.__setattr__(instance, name, child)
            return instance
    return rebuilt(tree, children)


def _imported(name: str) -> Any:
    """By the dictionaries alone, as asking a lazy module for a name would import it."""
    module, _, inner = name.partition(":")
    found = functools.reduce(
        lambda owner, key: getattr(owner, "__dict__", {}).get(key),
        inner.split("."),
        sys.modules.get(module),
    )
    return found if isinstance(found, type) else object
