"""The torch module that runs a compiled model and is called like the user's model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn

from graphq import frontend
from graphq.errors import GraphqError, explains_no_memory
from graphq.frontends.calls import Interface
from graphq.frontends.methods.bundling import in_parts
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.live import Live
from graphq.frontends.methods.result import Result
from graphq.frontends.methods.shell import is_frameworks_own, joined
from graphq.frontends.torch.generation.calling import Generation
from graphq.frontends.torch.generation.driving import equip
from graphq.frontends.torch.generation.keywords import can_generate
from graphq.frontends.torch.generation.withheld import Cacheless
from graphq.frontends.torch.tensors import TORCH_DTYPES, graph_dtype, to_array
from graphq.ir import Array
from graphq.model import Runner, Wrapper
from graphq.signature import Slot, filled, write_back
from graphq.store.states import graph_in

_STATE_KEY = "graphq"


class Forward:
    """A module's ``forward``. It does not refer to the module, which is so freed when dropped."""

    def __init__(self, interface: Interface, runner: Runner) -> None:
        self.interface, self.runner = interface, runner
        call = interface.call
        self._dtypes = [TORCH_DTYPES[dtype] for dtype in interface.dtypes]
        self._casts = any(
            dtype != graph_dtype(dtype) or dtype in (torch.float64, torch.complex128)
            for dtype in call.result_dtypes
        )
        self._is_bare = isinstance(call.result, Slot)
        self.generation = Generation.of(interface)
        self._cacheless = Cacheless(call) if call.withheld and not self.generation else None
        self.state: Attributes | None = None

    @property
    def __signature__(self) -> inspect.Signature:
        return self.interface.call.parameters

    @explains_no_memory
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, generation = self.interface.call, self.generation
        if generation and (given := generation.arguments(args, kwargs)) is not None:
            result = generation.step(generation.decoder(self.runner), given)
            return generation.with_cache(result, self.runner, args, kwargs)
        result = self._cacheless.result(args, kwargs) if self._cacheless else call.result
        leaves = self.interface.leaves(args, kwargs)
        arrays: list[Array] = []
        for leaf, dtype in zip(leaves, self._dtypes):  # noqa: B905 (the keyword costs 0.2 us)
            try:
                array = leaf.numpy() if leaf.dtype is dtype else None
            except (AttributeError, RuntimeError, TypeError):
                array = None
            arrays.append(self.interface.array(leaf, len(arrays)) if array is None else array)
        results = self._carrying(arrays) if call.state else self.runner(arrays)
        if isinstance(leaves[0], torch.Tensor):
            results = [torch.from_numpy(y if y.flags.writeable else y.copy()) for y in results]
            if self._casts or not leaves[0].is_cpu:
                pairs: Any = zip(results, call.result_dtypes, strict=True)
                results = [y.to(leaves[0].device, dtype) for y, dtype in pairs]
        if call.updates:
            write_back(leaves, results, call.updates)
        result = results[0] if self._is_bare else filled(result, results)
        return generation.with_cache(result, self.runner, args, kwargs) if generation else result

    def _carrying(self, arrays: list[Array]) -> list[Array]:
        if self.state is None:
            raise GraphqError(
                "This model keeps its state in its own class, which did not come through the "
                "pickle; use graphq.save, and graphq.load(path, into=model)."
            )
        return self.state.call(self.runner, arrays)


class StandIn(nn.Module, Wrapper):
    """A module with the plain attributes of the user's model, such as ``config``."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self._interface = interface
        self.training = False

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_interface" not in vars(self) or name not in self._attributes:
                raise
            return self._attributes[name]

    @property
    def _attributes(self) -> Mapping[str, Any]:
        return self._interface.attributes

    # A transformers pipeline asks for these three.
    @property
    def device(self) -> torch.device:
        return next((x.device for x in self.parameters()), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def can_generate(self) -> bool:
        return False


class QuantizedModule(Result, StandIn):
    """Its state dict is one tensor for each graph: the bytes of a .graphq file."""

    def __init__(self, interface: Interface, runner: Runner) -> None:
        super().__init__(interface)
        self._start(interface, Forward(interface, runner))

    def _use(self, call: Callable[..., Any]) -> None:
        self.__dict__["forward"] = call

    def _equip(self, live: Live) -> None:
        if self._own.generation and can_generate(live.model):
            equip(live, self._own.generation, self._own)

    @property
    def _attributes(self) -> Mapping[str, Any]:
        return {} if self._interface.shell else self._interface.attributes

    def can_generate(self) -> bool:
        return bool(getattr(self._model, "can_generate", bool)())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._compiled:
            data = bytearray(self._saved(self._compiled))
            destination[prefix + _STATE_KEY] = torch.frombuffer(data, dtype=torch.uint8)

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        key = prefix + _STATE_KEY if self._compiled else None
        inner = tuple(f"{prefix}{name}." for name, _ in nn.Module.named_children(self))
        others = (name for name in state if name.startswith(prefix) and name != key)
        unexpected += [name for name in others if not name.startswith(inner)]
        if self._compiled and key and key in state:
            self._restore(self._compiled, to_array(state[key]).tobytes())
        elif key:
            missing.append(key)

    def __reduce__(self) -> tuple[Any, ...]:
        interface, state = self._state()
        return wrap, (interface, self._runner), state


class StreamingModule(QuantizedModule):
    """Its state lies in the layers of the user's class, so code that walks a model finds those."""

    def __init__(self, interface: Interface, runner: Runner) -> None:
        super().__init__(interface, runner)
        _ = self._model

    def _equip(self, live: Live) -> None:
        self._own.state = live.state

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if self._live:
            yield from self._model.named_children()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if not self._live:
            return
        owners = {joined(prefix, x.name.rpartition(".")[0]) for x in self._interface.call.state}
        for name, layer in self._model.named_modules(memo, prefix, remove_duplicate):
            # A parent would take the absent weights of torch's own layers for its parameters.
            is_bare = is_frameworks_own(type(layer)) and name not in owners
            if layer is not self._model and not (
                is_bare and any(layer.named_parameters("", False))
            ):
                yield name, layer

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        buffers = self._model.named_buffers(*args, **kwargs) if self._live else ()
        return ((name, x) for name, x in buffers if isinstance(x, torch.Tensor))

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def train(self, mode: bool = True) -> Self:
        """As for any graph, the mode changes nothing."""
        self.training = mode
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """The graph runs on the CPU and in its own types, wherever its inputs are."""
        return self

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """One that was saved from the model in parts makes this that model again."""
        own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        graphs = {
            path: graph_in(to_array(own.pop(f"{path}.{_STATE_KEY}")).tobytes())
            for path, _, key in [name.rpartition(".") for name in own]
            if path and key == _STATE_KEY
        }
        if not graphs or (shell := self._state()[0].shell) is None:
            super()._load_from_state_dict(state, prefix, *rest)
            return
        arrays = {name: to_array(value) for name, value in own.items()}
        model = frontend.named("torch").restored(
            *in_parts(shell.framework, shell.model, graphs, arrays)
        )
        self.__dict__.clear()
        self.__dict__.update(vars(model))
        vars(object)["__class__"].__set__(self, type(model))
        self._load_from_state_dict(state, prefix, *rest)


@functools.cache
def _named(name: str) -> type[QuantizedModule]:
    return type(name, (QuantizedModule,), {})


def wrap(interface: Interface, runner: Runner) -> QuantizedModule:
    if interface.call.state:
        return StreamingModule(interface, runner)
    # A transformers pipeline tells a model's task from the name of its class.
    is_transformer = bool(interface.call.implied)
    cls = _named(interface.attributes["_class_name"]) if is_transformer else QuantizedModule
    return cls(interface, runner)
