"""Running a model's Python without its weights, to see which ops a call leads to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphq.frontends.methods.absent import AbsentWeight
from graphq.frontends.torch import private
from graphq.frontends.twins import Twins
from graphq.isolation import quiet


class _Ops(private.TorchDispatchMode):
    """Each op with its arguments. A tensor goes by its place among the results, or by its id."""

    def __init__(self) -> None:
        super().__init__()
        self.done: list[Any] = []
        self.made: dict[int, tuple[int, torch.Tensor]] = {}

    def name(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        return self.made[id(value)][:1] if id(value) in self.made else id(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # a literal
            with private.unset_fake_temporarily():
                self.done.append((args[0].dtype, args[0].tolist()))
        else:
            self.done.append((op, [*map(self.name, private.tree_leaves((args, kwargs)))]))
        result = op(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, private.tree_leaves(result)):
            self.made.setdefault(id(tensor), (len(self.made), tensor))
        return result


def compute_alike(
    twins: Twins,
    hollow: Any,
    inputs: Sequence[torch.Tensor],
    calls: Sequence[Callable[[Any, Sequence[torch.Tensor]], Sequence[torch.Tensor]]],
) -> bool:
    """Whether the ``calls`` of a shell's model all get their results by the same ops."""
    weights = [x for _, x in twins.contents(hollow) if type(x) is AbsentWeight]
    mode, found = private.FakeTensorMode(allow_non_fake_inputs=True), []
    with mode:
        fakes = {id(x): torch.empty(x.shape, dtype=x.dtype) for x in weights}
        tensors = [torch.empty(x.shape, dtype=x.dtype) for x in inputs]
    model = twins.of(hollow, fakes)
    for call in calls:
        with quiet(), mode, _Ops() as ops:
            results = call(model, tensors)
        found.append((ops.done, [*map(ops.name, results)]))
    return all(each == found[0] for each in found)
