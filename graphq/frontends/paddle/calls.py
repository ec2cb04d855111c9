"""The tree walker of ``graphq.signature``, for leaves of one kind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphq import signature


def mapped(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    return signature.mapped(tree, lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf)
