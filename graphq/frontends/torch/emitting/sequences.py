"""Recurrent layers and reductions over segments, as differentiable torch functions."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from graphq.errors import GraphqError
from graphq.frontends.torch.converters.sequences import CELLS
from graphq.ir import Node
from graphq.ir.ops.recurrence import Arrays
from graphq.ir.ops.segments import BOUNDS_OUT_OF_RANGE
from graphq.ir.ops.whole_layers import has_full_lengths

_OPERATORS = {cell: getattr(torch, name) for name, cell in CELLS.items()}

recurrent = Arrays(
    torch.sigmoid, torch.tanh, torch.relu, torch, torch.cat, lambda x: x.amax(-1, keepdim=True)
).recurrent


def has_torch_operator(layer: Node) -> bool:
    """Whether ``whole_layer`` takes a recurrent op."""
    is_known = layer.attrs["cell"] in _OPERATORS and layer.attrs["direction"] != "reverse"
    return is_known and has_full_lengths(layer) and not layer.inputs[5:]


def whole_layer(x: Tensor, *operands: Tensor, cell: str, direction: str) -> Tensor:
    parameters = [each[at] for at in range(len(operands[0])) for each in operands[:4]]
    states = [state.contiguous() for state in operands[4:]]
    settings = True, 1, 0.0, torch.is_grad_enabled(), direction == "both", False
    y, *finals = _OPERATORS[cell](x, states if states[1:] else states[0], parameters, *settings)
    return torch.cat([y, *(final.transpose(0, 1).flatten(1)[None] for final in finals)])


def count_to(count: Tensor, *, most: int, results: object) -> list[Tensor]:
    if not 0 <= count <= most:
        raise GraphqError(BOUNDS_OUT_OF_RANGE)
    return [torch.arange(int(count), device=count.device)]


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
