"""The work done with each module's weights, by whatever code: a tied head calls no module."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from graphq.check.work import weight_work
from graphq.frontends.torch.private import TorchDispatchMode


@contextlib.contextmanager
def uses_of(owners: Mapping[int, nn.Module]) -> Iterator[Counter[nn.Module]]:
    """``owners`` has the module of each weight, by its address."""
    work: Counter[nn.Module] = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = op(*args, **kwargs or {})
            given = [x for x in args if torch.is_tensor(x) and is_dense_matrix(x)]
            inputs = [tuple(x.shape) for x in given if x.data_ptr() not in owners]
            for x in given:
                if (owner := owners.get(x.data_ptr())) is not None and torch.is_tensor(result):
                    work[owner] += weight_work([tuple(x.shape)], inputs, [tuple(result.shape)])
            return result

    with Counting():
        yield work


def is_dense_matrix(x: torch.Tensor) -> bool:
    return x.ndim >= 2 and x.is_floating_point() and x.layout == torch.strided and not x.is_nested
