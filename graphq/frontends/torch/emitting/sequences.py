"""Recurrent layers and reductions over segments, as differentiable torch functions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from graphq.errors import GraphqError
from graphq.ir.ops.recurrence import Arrays
from graphq.ir.ops.segments import BOUNDS_OUT_OF_RANGE

recurrent = Arrays(
    torch.sigmoid, torch.tanh, torch.relu, torch, torch.cat, lambda x: x.amax(-1, keepdim=True)
).recurrent


def reduce_segments(x: Tensor, bounds: Tensor, *, reduction: str) -> Tensor:
    counts = bounds.diff(prepend=bounds.new_zeros(1), append=bounds.new_full([1], len(x)))
    if len(bounds) == 1:
        return x[:0]
    if (counts < 0).any():
        raise GraphqError(BOUNDS_OUT_OF_RANGE)
    places = torch.repeat_interleave(counts)
    totals = x.new_full((len(counts), x.shape[1]), 0 if reduction == "sum" else -math.inf)
    how = "sum" if reduction == "sum" else "amax"
    return totals.scatter_reduce(0, places[:, None].expand_as(x), x, how)[1:-1]
