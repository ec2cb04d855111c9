"""Putting other sizes in the place of symbols, wherever a node holds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from graphq.ir import Dim, Guard, Node, Size, TensorType
from graphq.ir.size import substituted


def resized(item: Any, sizes: Mapping[str, Dim]) -> Any:
    """A size, a type, a guard or a tuple of those with ``sizes`` put in; all else as it is."""
    if isinstance(item, tuple):
        return tuple(resized(part, sizes) for part in item)
    if isinstance(item, TensorType):
        return replace(item, shape=resized(item.shape, sizes))
    if isinstance(item, Guard):
        return replace(item, left=resized(item.left, sizes), right=resized(item.right, sizes))
    return substituted(item, sizes) if isinstance(item, Size) else item


def resized_fields(node: Node, sizes: Mapping[str, Dim]) -> dict[str, Any]:
    return {
        "attrs": MappingProxyType({key: resized(x, sizes) for key, x in node.attrs.items()}),
        "type": resized(node.type, sizes),
        "guards": resized(node.guards, sizes),
    }
