"""The largest submodules that can be traced, of a model that cannot be as a whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frameworks import Untraceable
from graphq.frameworks.subtrees import largest
from graphq.frameworks.torch.calls import Call, filled, split
from graphq.frameworks.torch.eager import (
    borrowed,
    call_of,
    copied,
    example_of,
    run,
    same_results,
    suited,
)
from graphq.frameworks.torch.marks import Marks, marks_of
from graphq.frameworks.torch.tracing import Traced, layer_types, trace_module
from graphq.ir.binding import bind_inputs


@dataclass(frozen=True)
class Parts:
    model: nn.Module
    call: Call
    traced: Mapping[str, Traced]
    layers: Mapping[str, type]
    marks: Marks
    left: tuple[str, ...]
    reason: str

    def assemble(self, modules: Mapping[str, nn.Module]) -> nn.Module:
        assembled = copied(self.model, modules).requires_grad_(False)
        for module in assembled.modules():
            module.training = False
        return assembled

    def run(self, assembled: nn.Module, batch: Any) -> None:
        tensors = suited(self.call.batch_leaves(batch), self.model)
        try:
            run(assembled, self.call, tensors)
        except GraphqError:
            raise
        except Exception as error:
            raise GraphqError(
                f"The model fails on it ({error}); make it like the example."
            ) from error


class _Calls:
    """The arguments of each call of each module, and the modules that overwrite theirs."""

    def __init__(self) -> None:
        self.arguments: dict[nn.Module, list[Any]] = defaultdict(list)
        self.impure: set[nn.Module] = set()
        self._open: list[Any] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        template, tensors = split((args, kwargs))
        tensors = [torch.as_tensor(x) for x in tensors]
        self.arguments[module].append(filled(template, [x.clone() for x in tensors]))
        self._open.append([(tensor, tensor._version) for tensor in tensors])

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if any(tensor._version != version for tensor, version in self._open.pop()):
            self.impure.add(module)


def parts(model: nn.Module, example_inputs: Any, error: Untraceable) -> Parts:
    call, tensors = example_of(model, example_inputs)
    modules, calls = dict(model.named_modules()), _Calls()
    with borrowed(model):
        for module in model.modules():
            module.register_forward_pre_hook(calls.enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(calls.leave)
        expected = run(model, call, tensors)

    def can_stand_in(traced: Mapping[str, Traced]) -> bool:
        """The rest of the model may reach into a part, for a weight or a stored activation."""
        floats = {path: part.emit(part.graph) for path, part in traced.items()}
        wrapped = {path: traced[path].wrap(module.on_arrays) for path, module in floats.items()}
        assembled = copied(model, wrapped)
        try:
            return same_results(expected, run(assembled, call, tensors))
        except Exception:
            return False

    def trace(path: str) -> Traced | None:
        module = modules[path]
        return None if module in calls.impure else _traced(module, path, calls.arguments[module])

    weighted = [path for path, module in modules.items() if _has_weights(module)]
    traced, left, reason = largest(list(modules), weighted, trace, can_stand_in, error)
    marks = marks_of(model, call, tensors)
    return Parts(model, call, traced, layer_types(model), marks, left, reason)


def _traced(module: nn.Module, path: str, arguments: Sequence[Any]) -> Traced | None:
    """One graph must serve every call of the module."""
    if not arguments or isinstance(module, torch.jit.ScriptModule):
        return None
    try:
        traced = trace_module(module, *call_of(module, *arguments[0]), path)
        for args, kwargs in arguments[1:]:
            leaves = traced.interface.call.leaves(args, kwargs)
            bind_inputs(traced.graph, traced.interface.arrays(leaves))
    except GraphqError:
        return None
    return traced


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
