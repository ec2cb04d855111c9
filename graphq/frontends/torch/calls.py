"""How a torch model is called and what it returns, apart from the tensors themselves."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.frontends.torch.tensors import to_tensor
from graphq.signature import Signature, Slot, slots

TENSORS = (torch.Tensor, np.ndarray)
PLAIN = (bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """``value`` in containers of the same classes, with ``change`` applied to each leaf."""
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [mapped(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: mapped(item, change) for key, item in value.items()}
        if dataclasses.is_dataclass(value):
            return type(value)(**entries)
        result: Any = copy.copy(value) if hasattr(value, "__setitem__") else {}
        result.update(entries)
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, Slot | type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, mapped(getattr(value, field.name), change))
        return result
    return change(value)


def split(value: Any) -> tuple[Any, list[Any]]:
    """``value`` with a slot in the place of each tensor, and the tensors."""
    tensors: list[Any] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, TENSORS):
            return leaf
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    return mapped(value, slot), tensors


def filled(template: Any, values: Sequence[Any]) -> Any:
    return mapped(template, lambda leaf: values[leaf.index] if type(leaf) is Slot else leaf)


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(is_plain, value))
    return is_plain(list(value.items())) if type(value) is dict else isinstance(value, PLAIN)


def as_tensors(value: Any) -> Any:
    return mapped(value, lambda leaf: to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf)


def parameters_of(function: Callable[..., Any]) -> inspect.Signature:
    """A signature that pickles: no annotations, and only plain defaults."""
    return inspect.Signature(
        [
            Parameter(
                p.name,
                p.kind,
                default=p.default if p.default is p.empty or is_plain(p.default) else ...,
            )
            for p in inspect.signature(function).parameters.values()
        ]
    )


def binds(parameters: inspect.Signature, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> bool:
    try:
        parameters.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def arguments_of(
    example: Any, parameters: inspect.Signature
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that ``example`` stands for. A list or dict may also be the only argument."""
    if isinstance(example, Mapping) and binds(parameters, (), example):
        return (), dict(example)
    if isinstance(example, tuple | list) and binds(parameters, example, {}):
        return tuple(example), {}
    names = isinstance(example, Mapping) and example.keys() & parameters.parameters.keys()
    if type(example) is tuple or names or not binds(parameters, (example,), {}):
        given = f"the keys {list(example)}" if isinstance(example, Mapping) else "these inputs"
        raise GraphqError(
            f"The model's forward{parameters} cannot be called with {given}; give as "
            "example_inputs a tensor, a tuple of its arguments or a mapping of its keywords, "
            "without labels."
        )
    return (example,), {}


@dataclass(frozen=True)
class Call:
    """The example's ``args`` and ``kwargs`` and the model's ``result``, with slots for tensors.

    ``implied`` holds keywords that a caller may spell out without changing anything.
    """

    parameters: inspect.Signature
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    implied: Mapping[str, Any]
    result: Any = None
    result_dtypes: tuple[torch.dtype, ...] = ()
    updates: tuple[int, ...] = ()

    @cached_property
    def signature(self) -> Signature:
        names = [p.name for p in self.parameters.parameters.values() if p.kind in _POSITIONAL]
        names += [f"args_{i}" for i in range(len(self.args) - len(names))]
        arguments = dict(zip(names, self.args, strict=False)) | dict(self.kwargs)
        return Signature(tuple(names), arguments, self.result, self.updates)

    @cached_property
    def input_names(self) -> list[str]:
        return [name for _, name in sorted(slots(self.signature.arguments))]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        parameters = self.parameters.parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}

    @cached_property
    def _flat(self) -> tuple[int, tuple[str, ...]] | None:
        """How many tensors come by position and which by name, if that is all of the example."""
        values = [*self.args, *self.kwargs.values()]
        only_tensors = all(isinstance(value, Slot) for value in values)
        return (len(self.args), tuple(self.kwargs)) if only_tensors else None

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """What a call gives for each input of the graph."""
        if self._flat == (len(args), tuple(kwargs)):
            return (*args, *kwargs.values())
        positional, expected = self.signature.positional, self.signature.arguments
        if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
            return self.signature.flatten(args, kwargs)
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        # An argument that is left out has its default, which may not be what was traced.
        omitted = {
            k: v for k, v in self._defaults.items() if k in expected and not slots(expected[k])
        }
        given = {k: v for k, v in given.items() if k in expected or not self._is_idle(k, v)}
        for name, value in given.items():
            if value is None and name not in expected:
                raise GraphqError(
                    f"The argument {name} had its default in the example, and that is now part of "
                    "the model; leave it out, or quantize again with the new value."
                )
        return self.signature.flatten((), omitted | given)

    def _is_idle(self, name: str, value: Any) -> bool:
        accepted = [
            self._defaults.get(name),
            *([self.implied[name]] if name in self.implied else []),
        ]
        return is_plain(value) and value in accepted

    def batch_leaves(self, batch: Any) -> Sequence[Any]:
        """``leaves`` for a calibration batch, which may carry labels after or among its inputs."""
        errors = []
        for given in self._readings(batch):
            try:
                leaves = self.signature.flatten((), given)
            except GraphqError as error:
                errors.append(error)
                continue
            if all(isinstance(leaf, TENSORS) for leaf in leaves):
                return leaves
        hint = errors[0] if errors else "Give tensors or NumPy arrays, as in the example."
        raise GraphqError(f"Cannot find the model's inputs in a {type(batch).__name__}. {hint}")

    def _readings(self, batch: Any) -> Iterator[dict[str, Any]]:
        expected = self.signature.arguments
        names = [name for name in self.signature.positional if name in expected]
        names += [name for name in expected if name not in names]
        if isinstance(batch, Mapping):
            yield {name: batch[name] for name in names if name in batch}
        elif isinstance(batch, tuple | list):
            yield dict(zip(names, batch, strict=False))
            yield dict(zip((n for n in names if slots(expected[n])), batch, strict=False))
        yield {names[0]: batch}
        if isinstance(batch, tuple | list) and batch and not isinstance(batch[0], TENSORS):
            yield from self._readings(batch[0])
