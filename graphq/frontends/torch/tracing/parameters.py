"""Which of a model's parameters a tensor is, or was computed from."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from graphq.frontends.torch import private


class ParameterPaths:
    """A tied parameter has all of its paths, and a slice of one has ``path[first element:]``."""

    def __init__(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._known: dict[int, tuple[torch.Tensor, tuple[str, ...]]] = {}
        for path, tensor in named:
            self._known[id(tensor)] = tensor, (*self.of(tensor), path)

    def of(self, values: Any) -> tuple[str, ...]:
        known = (self._known[id(x)][1] for x in tensors_in(values) if id(x) in self._known)
        return tuple(dict.fromkeys(path for paths in known for path in paths))

    def knows(self, values: Any) -> bool:
        return all(id(x) in self._known for x in tensors_in(values))

    def derive(self, arguments: Any, results: Any) -> None:
        """Note that ``results`` were computed from ``arguments``."""
        for result in tensors_in(results):
            paths = self.of(arguments)
            if start := result.storage_offset() - private.base(result).storage_offset():
                paths = tuple(f"{path.partition('[')[0]}[{start}:]" for path in paths)
            self._known.setdefault(id(result), (result, paths))


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in private.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
