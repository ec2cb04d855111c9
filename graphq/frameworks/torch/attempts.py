"""Finding the graph with the most free sizes, or saying why there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frameworks import Untraceable
from graphq.frameworks.torch.calls import Call
from graphq.frameworks.torch.eager import run
from graphq.frameworks.torch.exporting import ROOT, Exported, export, users_line
from graphq.frameworks.torch.programs import to_graph
from graphq.frameworks.torch.tensors import described
from graphq.ir import Graph
from graphq.ir.binding import bind_inputs

# Stands in for a batch of 1, which operators would take for a broadcast. Few other axes are 7 long
# and free, so export seldom mistakes the two for one size.
_WIDE_BATCH = 7
_Attempt = tuple[list[torch.Tensor], list[list[int]]]


def _attempts(tensors: list[torch.Tensor]) -> Iterator[_Attempt]:
    """Inputs to trace with, and their free axes: from the most free to none."""
    first = next((tensor for tensor in tensors if tensor.ndim), tensors[0])
    # Sequence-first layers have the batch second.
    batch = int(first.ndim in (2, 3) and first.shape[0] != 1 and first.shape[1] == 1)
    narrow = [i for i, x in enumerate(tensors) if x.ndim > batch and x.shape[batch] == 1]
    choices = [tensors]
    if first.ndim and first.shape[batch] == 1:
        widened = [narrow, narrow[:1]] if len(narrow) > 1 else [narrow]
        choices[:0] = [
            [
                x.repeat_interleave(_WIDE_BATCH, batch) if i in some else x
                for i, x in enumerate(tensors)
            ]
            for some in widened
        ]
    for axes in (range(max(x.ndim for x in tensors)), [batch]):
        for inputs in choices:
            free = [[a for a in axes if a < x.ndim and x.shape[a] > 1] for x in inputs]
            if any(free):
                yield inputs, free


def freest_graph(
    model: nn.Module, call: Call, tensors: list[torch.Tensor], path: str
) -> tuple[Exported, Graph]:
    def attempt(inputs: list[torch.Tensor], free: list[list[int]]) -> tuple[Exported, Graph]:
        exported = export(model, call, inputs, free)
        graph = to_graph(exported, call.input_names, [x.shape for x in tensors], ROOT, path)
        bind_inputs(graph, described(tensors))  # a widened batch may have been frozen
        if any(node.op.name == "host" for node in graph.nodes):
            _check_example(model, call, tensors)  # export lets some wrong dtypes through
        return exported, graph

    fixed = None
    for inputs, free in _attempts(tensors):
        try:
            return attempt(inputs, free)
        except Exception:
            fixed = fixed or _with_fixed_sizes(model, call, tensors, attempt)
    return fixed or _with_fixed_sizes(model, call, tensors, attempt)


def _with_fixed_sizes(
    model: nn.Module,
    call: Call,
    tensors: list[torch.Tensor],
    attempt: Callable[..., tuple[Exported, Graph]],
) -> tuple[Exported, Graph]:
    """The last resort. If it fails, so would every other attempt."""
    try:
        return attempt(tensors, [[] for _ in tensors])
    except Exception as error:
        _check_example(model, call, tensors)
        raise Untraceable(
            f"Cannot trace {type(model).__name__}{users_line(error)}: {_reason(error)}. Move that "
            "step out of forward, or write it with tensor operations such as torch.where."
        ) from error


def _check_example(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> None:
    try:
        run(model, call, tensors)
    except Exception as error:
        given = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
        raise GraphqError(
            f"The model itself fails on the example ({given}){users_line(error)}: {error}. Check "
            "the example's rank, channels and dtype."
        ) from error


def _reason(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "its control flow or a size depends on a tensor's values"
    if ".numpy()" in str(error):
        return "it hands a tensor to NumPy"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
