"""Finding the graph with the most free sizes, or saying why there is none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from graphq.check.inputs import suits
from graphq.errors import Untraceable
from graphq.frontends.calls import Call
from graphq.frontends.eager import run
from graphq.frontends.torch.tensors import described
from graphq.frontends.torch.tracing.exporting import ROOT, Exported, export, users_line
from graphq.frontends.torch.tracing.programs import to_graph
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.frontends.torch.tracing.symbolic import TooIntricate
from graphq.ir import Array, Graph, ops
from graphq.ir.binding import bind_inputs

# Stands in for a batch of 1, which operators would take for a broadcast. Few other axes are 7 long
# and free, so export seldom mistakes the two for one size.
_WIDE_BATCH = 7

_Found = tuple[Exported, Graph]


@dataclass(frozen=True)
class _Attempt:
    """Which inputs are widened along the ``batch`` axis, and which axes are asked to stay free."""

    batch: int
    widened: tuple[int, ...]
    frees_ones: bool
    axes: frozenset[int]

    def inputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Export reads no values, and memory that is never written costs nothing."""

        def widened(x: torch.Tensor) -> torch.Tensor:
            return x.new_empty((*x.shape[: self.batch], _WIDE_BATCH, *x.shape[self.batch + 1 :]))

        return [widened(x) if i in self.widened else x for i, x in enumerate(tensors)]

    def free(self, x: torch.Tensor) -> list[int]:
        sizes = [(axis, size) for axis, size in enumerate(x.shape) if axis in self.axes]
        return [a for a, size in sizes if size > 1 or (self.frees_ones and a == self.batch)]


def _batch_attempts(tensors: Sequence[torch.Tensor]) -> list[_Attempt]:
    """The ways to free the batch and nothing else, best first."""
    first = next((tensor for tensor in tensors if tensor.ndim), tensors[0])
    # Sequence-first layers have the batch second.
    batch = int(first.ndim in (2, 3) and first.shape[0] != 1 and first.shape[1] == 1)
    as_given = _Attempt(batch, (), False, frozenset([batch]))
    if not first.ndim or first.shape[batch] != 1:
        return [as_given]
    narrow = tuple(i for i, x in enumerate(tensors) if x.ndim > batch and x.shape[batch] == 1)
    widened = [replace(as_given, widened=some) for some in dict.fromkeys([narrow, narrow[:1]])]
    return [*widened, replace(as_given, frees_ones=True)]


def freest_graph(model: nn.Module, call: Call, arrays: list[Array], path: str) -> _Found:
    """Nearly every model takes one export. For the others, sizes are freed one step at a time."""
    with call.framework.inference():
        tensors = call.tensors(arrays)

    def check_example() -> None:
        with call.framework.seeded():
            run(model, call, arrays)

    def traced(attempt: _Attempt) -> _Found:
        inputs = attempt.inputs(tensors)
        exported = export(model, call, inputs, [attempt.free(x) for x in inputs])
        graph = to_graph(exported, call.input_names, [x.shape for x in tensors], ROOT, path)
        example = described(tensors, graph.inputs)
        bind_inputs(graph, example)  # a widened batch may have been frozen
        if (attempt.widened or attempt.frees_ones) and not suits(graph, example):
            raise Inexpressible("the axis of one is no batch: the model broadcasts it")
        if any(node.op is ops.host for node in graph.nodes):
            check_example()  # export lets some wrong dtypes through
        return exported, graph

    def first_of(attempts: Iterable[_Attempt]) -> tuple[_Attempt, _Found] | None:
        for attempt in (attempt for attempt in attempts if attempt not in tried):
            try:
                return attempt, traced(attempt)
            except Exception as error:
                tried[attempt] = isinstance(error, TooIntricate)
        return None

    def with_fixed_sizes() -> tuple[_Attempt, _Found]:
        """If this fails, so would every other attempt."""
        attempt = _Attempt(attempts[0].batch, (), False, frozenset())
        try:
            return attempt, traced(attempt)
        except Exception as error:
            check_example()
            raise Untraceable(
                f"Cannot trace {type(model).__name__}{users_line(error)}: {_reason(error)}. Move "
                "that step out of forward, or write it with tensor operations such as torch.where."
            ) from error

    tried: dict[_Attempt, bool] = {}  # each attempt that failed, and whether it was too intricate
    attempts, every = _batch_attempts(tensors), frozenset(range(max(x.ndim for x in tensors)))
    if best := first_of([replace(attempts[0], axes=every)]):
        return best[1]
    if not (best := first_of(attempts[:1])):
        best = with_fixed_sizes()
        best = first_of(attempts) or best
    attempt = best[0]
    if any(tried.values()):
        return best[1]
    others = every - {attempt.batch}
    choices = [others, *(others - {axis} for axis in sorted(others) if axis >= 2)]
    return (first_of(replace(attempt, axes=attempt.axes | axes) for axes in choices) or best)[1]


def _reason(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "its control flow or a size depends on a tensor's values"
    if ".numpy()" in str(error):
        return "it hands a tensor to NumPy"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
