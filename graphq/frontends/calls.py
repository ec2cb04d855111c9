"""How a user's model is called and what it returns, apart from the tensors themselves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.frontends.framework import Format, Framework
from graphq.frontends.methods.extras import Extras
from graphq.frontends.methods.shell import Shell
from graphq.ir import Array
from graphq.ir.floats import as_input
from graphq.signature import Arguments, Carried, Fill, Signature, Slot, filled, slots

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(framework: Framework, model: Any) -> inspect.Signature:
    """Those of ``forward``, so that they pickle: no annotations, and only plain defaults."""

    def bare(p: Parameter) -> Parameter:
        is_kept = p.default is p.empty or framework.is_plain(p.default)
        return Parameter(p.name, p.kind, default=p.default if is_kept else ...)

    forward = framework.forward_signature(model)
    return inspect.Signature(list(map(bare, forward.parameters.values())))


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
    if isinstance(example, Arguments):
        return example.args, dict(example.kwargs)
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

    ``implied`` holds keywords that a caller may spell out without changing anything. The model
    overwrites the inputs at ``updates``. ``fills``, ``unused`` and ``state`` are the signature's.
    The model's own result also has the fields ``withheld``, which hold its cache.
    """

    framework: Framework
    parameters: inspect.Signature
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    formats: tuple[Format, ...] = ()
    implied: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None
    result_dtypes: tuple[Any, ...] = ()
    updates: tuple[int, ...] = ()
    fills: Mapping[str, Fill] = field(default_factory=dict)
    unused: Mapping[str, bool] = field(default_factory=dict)
    state: tuple[Carried, ...] = ()
    withheld: tuple[str, ...] = ()

    @cached_property
    def _positional(self) -> tuple[str, ...]:
        names = [p.name for p in self.parameters.parameters.values() if p.kind in _POSITIONAL]
        return (*names, *(f"args_{i}" for i in range(len(self.args) - len(names))))

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(self._positional, self.args, strict=False)) | dict(self.kwargs)

    @cached_property
    def signature(self) -> Signature:
        details = self.updates, self.fills, self.unused, self.state
        return Signature(self._positional, self.arguments, self.result, *details)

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

    def tensors(self, arrays: Sequence[Array]) -> list[Any]:
        """New ones, as the model takes them."""
        return [self.framework.tensor(*pair) for pair in zip(arrays, self.formats, strict=True)]

    def bound(self, model: Any, tensors: Sequence[Any]) -> Callable[[], Any]:
        args, kwargs = filled((self.args, dict(self.kwargs)), tensors)
        return partial(model, *args, **kwargs)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """What a call gives for each input of the graph."""
        if self._flat == (len(args), tuple(kwargs)):
            leaves = (*args, *kwargs.values())
            if not self.fills or all(leaf is not None for leaf in leaves):
                return leaves
        positional, expected = self.signature.positional, self.signature.arguments
        if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
            return self.signature.flatten(args, kwargs)
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        # An argument that is left out has its default, which may not be what was traced.
        omitted = {
            k: v for k, v in self._defaults.items() if k in expected and not slots(expected[k])
        }
        given = {k: v for k, v in given.items() if k in expected or not self.is_idle(k, v)}
        for name in self.kwargs.keys() - given.keys() - self.parameters.parameters.keys():
            value = self.kwargs[name]
            if not (slots(value) or self.unused.get(name) or self.is_idle(name, value)):
                raise GraphqError(
                    f"The argument {name} was {value!r} in the example, and that is now part of "
                    "the model; pass the same, or quantize again without it."
                )
        for name, value in given.items():
            if value is None and name not in expected:
                raise GraphqError(
                    f"The argument {name} had its default in the example, and that is now part of "
                    "the model; leave it out, or quantize again with the new value."
                )
        return self.signature.flatten((), omitted | given)

    def batch_leaves(self, batch: Any) -> Sequence[Any]:
        if isinstance(batch, Arguments):
            return self.leaves(batch.args, batch.kwargs)
        return self.signature.batch_leaves(batch)

    def is_idle(self, name: str, value: Any) -> bool:
        accepted = [
            self._defaults.get(name),
            *([self.implied[name]] if name in self.implied else []),
        ]
        return self.framework.is_plain(value) and value in accepted


@dataclass(frozen=True)
class Interface:
    """All that a stand-in for the model needs, apart from the graph, whose ``dtypes`` it takes.

    The ``shell`` has the model's methods and all its attributes. A stand-in with none has the
    plain ``attributes``.
    """

    call: Call
    dtypes: tuple[np.dtype[Any], ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    shell: Shell | None = None

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """As the call's, but with no regard to further keywords and keys that the model ignores."""
        try:
            return self.call.leaves(args, kwargs)
        except GraphqError:
            if self.shell is None or (found := self._extras.leaves(args, kwargs)) is None:
                raise
            return found

    @cached_property
    def _extras(self) -> Extras:
        assert self.shell is not None
        return Extras(self.call, self.shell)

    def arrays(self, leaves: Sequence[Any]) -> list[Array]:
        return list(map(self.array, leaves, range(len(leaves))))

    def array(self, leaf: Any, index: int) -> Array:
        """Input ``index``. A wrong kind of dtype is left for the graph to refuse."""
        framework = self.call.framework
        if not isinstance(leaf, framework.tensors) and not hasattr(leaf, "__array__"):
            raise GraphqError(
                f"Input {self.call.input_names[index]!r} is a {type(leaf).__name__}; give a "
                "tensor or a NumPy array, as in the example."
            )
        array, wanted = framework.array(leaf), self.dtypes[index]
        if array.dtype == wanted:
            return array
        widens = wanted.kind == "i" and np.can_cast(array.dtype, wanted)
        return array.astype(wanted) if widens else as_input(array, wanted)


def output_names(result: Any, updated: Sequence[str]) -> tuple[str, ...]:
    """Of the tensors in ``result``, and then of the inputs that are ``updated``."""
    paths = [path or "output" for _, path in sorted(slots(result))]
    names = [f"output_{path}" if path[0].isdigit() else path for path in paths]
    return (*names, *(f"{name}_updated" for name in updated))
