"""What tracing a rule's example needs of torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphq.ir import Array

Module = torch.nn.Module


def as_module(function: Callable[..., Any]) -> torch.nn.Module:
    class Example(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> Any:
            return function(*tensors)

    return Example()


def assign(parameter: torch.Tensor, values: Array) -> None:
    parameter.detach().copy_(torch.from_numpy(values))
