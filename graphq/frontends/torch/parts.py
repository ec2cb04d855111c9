"""The largest submodules that can be traced, of a model that cannot be as a whole."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from graphq.check.original import Original
from graphq.check.work import weight_work
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.parts import largest
from graphq.frontends.torch import private
from graphq.frontends.torch.calls import Call, filled, split
from graphq.frontends.torch.eager import (
    call_of,
    called,
    copied,
    example_of,
    inference,
    plain,
    run,
    same_results,
    twin,
)
from graphq.frontends.torch.emitting.model import FloatModule
from graphq.frontends.torch.marks import Marks, marks_of
from graphq.frontends.torch.original import Kinds, of_whole, results, seeded
from graphq.frontends.torch.tensors import to_array
from graphq.frontends.torch.tracing.models import Traced, layer_types, trace_module
from graphq.ir import Array
from graphq.ir.binding import bind_inputs
from graphq.model import Runner


@dataclass(frozen=True)
class Parts:
    """As ``graphq.frontend.Parts``."""

    model: nn.Module
    call: Call
    kinds: Kinds
    traced: Mapping[str, Traced]
    layers: Mapping[str, type]
    marks: Marks
    calls: Mapping[str, int]
    left: Mapping[str, int]
    reason: str
    original: Original | None

    def arrays(self, batch: Any) -> list[Array]:
        return list(map(to_array, plain(self.call.batch_leaves(batch))))

    def assemble(self, modules: Mapping[str, nn.Module]) -> nn.Module:
        assembled = copied(self.model, modules).requires_grad_(False)
        for module in assembled.modules():
            module.training = False
        return assembled

    def runner(self, assembled: nn.Module) -> Runner:
        return partial(results, self.call, self.kinds, assembled)

    def emptied(self) -> Parts:
        return replace(self, traced={})


class _Calls:
    """The arguments of each call of each module, and the modules that overwrite theirs."""

    def __init__(self) -> None:
        self.arguments: dict[nn.Module, list[Any]] = defaultdict(list)
        self.impure: set[nn.Module] = set()
        self.work: Counter[nn.Module] = Counter()
        self._open: list[Any] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        template, tensors = split((args, kwargs))
        tensors = [torch.as_tensor(x) for x in tensors]
        self.arguments[module].append(filled(template, [x.clone() for x in tensors]))
        self._open.append([(tensor, private.version(tensor)) for tensor in tensors])

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        given = self._open.pop()
        if any(private.version(tensor) != version for tensor, version in given):
            self.impure.add(module)
        floats = [tuple(tensor.shape) for tensor, _ in given if tensor.is_floating_point()]
        outputs = [tuple(tensor.shape) for tensor in split(result)[1]]
        self.work[module] += weight_work(_weights(module), floats, outputs)


class _Uses(private.TorchDispatchMode):
    """The work done with each module's weights, by whatever code: a tied head calls no module."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.work: Counter[nn.Module] = Counter()
        self._owners = {x.data_ptr(): module for module in modules for x in _matrices(module)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        given = [x for x in args if torch.is_tensor(x) and _is_dense_matrix(x)]
        inputs = [tuple(x.shape) for x in given if x.data_ptr() not in self._owners]
        for x in given:
            if (owner := self._owners.get(x.data_ptr())) is not None and torch.is_tensor(result):
                self.work[owner] += weight_work([tuple(x.shape)], inputs, [tuple(result.shape)])
        return result


def trace_parts(
    model: Any, example_inputs: Any, error: Untraceable, refused: Collection[str]
) -> Parts:
    if not isinstance(model, nn.Module) or isinstance(model, FloatModule):
        raise error
    call, tensors = example_of(model, example_inputs)
    modules, watched, calls = dict(model.named_modules()), twin(model), _Calls()
    twins = dict(watched.named_modules())
    for module in twins.values():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(calls.enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(calls.leave)
    with inference(), seeded(), _Uses(twins.values()) as uses:
        expected = called(watched, call, [x.clone() for x in tensors])

    def can_stand_in(traced: Mapping[str, Traced]) -> bool:
        """The rest of the model may reach into a part, for a weight or a stored activation."""
        floats = {path: part.emit(part.graph) for path, part in traced.items()}
        wrapped = {path: traced[path].wrap(module._runner) for path, module in floats.items()}
        assembled = copied(model, wrapped)
        try:
            with seeded():
                return same_results(expected, run(assembled, call, tensors))
        except Exception:
            return False

    def trace(path: str) -> Traced | None:
        if path in refused or twins[path] in calls.impure:
            return None
        return _traced(modules[path], path, calls.arguments[twins[path]])

    weighted = [path for path, module in modules.items() if _weights(module)]
    traced, left, reason = largest(list(modules), weighted, trace, can_stand_in, error)
    return Parts(
        model,
        call,
        [(x.device, x.dtype) for x in tensors],
        traced,
        layer_types(model),
        marks_of(model, call, tensors),
        {path: len(calls.arguments[twins[path]]) for path in traced},
        {path: (calls.work | uses.work)[twins[path]] for path in left},
        reason,
        of_whole(model, call, tensors),
    )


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


def _weights(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in _matrices(module)]


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    return list(filter(_is_dense_matrix, module.parameters(recurse=False)))


def _is_dense_matrix(x: torch.Tensor) -> bool:
    return x.ndim >= 2 and x.is_floating_point() and x.layout == torch.strided and not x.is_nested
