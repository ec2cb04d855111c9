"""What a quantized torch module and a quantized Paddle layer have in common."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.calls import Interface
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.live import Live
from graphq.frontends.methods.shell import NO_WEIGHT, is_frameworks_own
from graphq.frontends.methods.tensors import arrays_of, refilled
from graphq.ir import Array
from graphq.model import Compiled, Runner, Wrapper
from graphq.store.states import restored, state_of, tensors_in

_WIRING = ("_interface", "_own", "_call", "_live", "forward")


class Forms:
    """Calls the first graph that takes the arguments."""

    def __init__(self, forwards: Sequence[Callable[..., Any]]) -> None:
        self.__wrapped__, *self._others = forwards

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except GraphqError as error:
            for forward in self._others:
                try:
                    return forward(*args, **kwargs)
                except GraphqError:
                    continue
            raise GraphqError(
                f"No form of call that the prepared model saw takes this one; call it so before "
                f"convert. For the first form: {error}"
            ) from error


class Result(Wrapper):
    """A layer that runs a graph, and leaves every name that it lacks to the user's own class.

    That class runs on a shell of the model, which is brought to life when it is first asked for.
    ``_own`` calls the graph. Further graphs are in children: each takes another form of call, or
    stands for the submodule at its entry of ``_paths``.
    """

    _interface: Interface
    _own: Any
    _call: Callable[..., Any]
    _live: Live | None = None
    _paths: tuple[str, ...] = ()
    _changed: str | None = None

    def _start(self, interface: Interface, own: Any) -> None:
        vars(self).update(_interface=interface, _own=own)
        self._use(own)

    def _use(self, call: Callable[..., Any]) -> None:
        vars(self)["_call"] = call

    @property
    def _runner(self) -> Runner:  # type: ignore[override]
        runner: Runner = self._own.runner
        return runner

    @property
    def _others(self) -> list[tuple[str, Result]]:
        children = vars(self)[self._interface.call.framework.twins.registries[0]]
        return [(path, children[f"_graph{n}"]) for n, path in enumerate(self._paths, 1)]

    def _add(self, path: str, other: Result) -> None:
        """Before the first use. ``path`` is empty for another form of call."""
        children = vars(self)[self._interface.call.framework.twins.registries[0]]
        vars(self)["_paths"] = (*self._paths, path)
        children[f"_graph{len(self._paths)}"] = other
        self._use(self._forms())

    def _forms(self) -> Callable[..., Any]:
        others = [other._own for path, other in self._others if not path]
        return Forms([self._own, *others]) if others else self._own

    def _equip(self, live: Live) -> None:
        """Gives the user's class whatever else its methods need of the graph."""

    @property
    def _model(self) -> Any:
        """An instance of the user's class, or None if that is not known."""
        if self._live is None and (shell := self._interface.shell):
            parts = {path: other for path, other in self._others if path}
            live = Live(shell, self._forms(), parts, self._changed, self._interface.call.state)
            self._equip(live)
            self._use(vars(self).setdefault("_live", live).forward)
        return self._live and self._live.model

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a library takes it for one of its own models."""
        interface = vars(self).get("_interface")
        kind = type(interface.shell.model if interface and interface.shell else self)
        return type(self) if is_frameworks_own(kind) else kind

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if not self._is_users(name):
                raise
        value = getattr(self._model, name)
        if isinstance(value, types.MethodType) and value.__self__ is self._model:
            return self._method(value)
        return value

    def _is_users(self, name: str) -> bool:
        """Frameworks probe for private names, which is no reason to wake the shell."""
        interface = vars(self).get("_interface")
        if not interface or not interface.shell or name.startswith("__") or name in _WIRING:
            return False
        if name in interface.shell.stale:
            return False
        model = self._live.model if self._live else interface.shell.model
        is_state = any(name == each.name for each in interface.call.state)
        return name[0] != "_" or is_state or name in vars(model) or hasattr(type(model), name)

    def _method(self, method: types.MethodType) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                answer = method(*args, **kwargs)
            except (TypeError, ValueError) as error:  # as Paddle's ops raise for what is no tensor
                if "AbsentWeight" not in str(error):
                    raise
                raise GraphqError(NO_WEIGHT.format("")) from error
            return self if answer is method.__self__ else answer

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or inspect.getattr_static(type(self), name, self) is not self
        if is_own or not self._is_users(name):
            super().__setattr__(name, value)
        else:
            setattr(self._model, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._model)
        return items

    def __len__(self) -> int:
        return len(self._model)

    def __bool__(self) -> bool:
        return True

    def _state(self) -> tuple[Interface, dict[str, Any]]:
        """For a copy: the interface with the model's present settings, and all but the wiring."""
        state = {name: value for name, value in vars(self).items() if name not in _WIRING}
        if self._live is None:
            return self._interface, state
        state["_changed"] = self._live.forward.changed()
        return replace(self._interface, shell=self._live.shell()), state

    def _saved(self, compiled: Compiled) -> bytes:
        """The one entry of a state dict."""
        shell = self._state()[0].shell
        arrays = dict(arrays_of(shell.framework, "", shell.model)) if shell else {}
        return state_of(compiled, arrays | self._carried())

    def _carried(self, path: str = "") -> dict[str, Array]:
        """The state that the next call would start from."""
        return self._live.state.arrays(path) if self._live else {}

    def _restore(self, compiled: Compiled, saved: bytes) -> None:
        """The methods' own tensors come along, or they would not suit the new graph."""
        runner, arrays = restored(compiled, saved), tensors_in(saved)
        interface, state = self._state()
        self._own.runner = runner
        if (arrays or interface.call.state) and (shell := interface.shell):
            shell = replace(shell, model=refilled(shell.framework, shell.model, arrays)[0])
            Attributes(shell.framework, shell.model, interface.call.state).restore(arrays)
            vars(self)["_interface"] = replace(interface, shell=shell)
            self.__setstate__(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("_live", None)
        self._use(self._forms())
        if self._changed is not None or self._interface.call.state:
            _ = self._model
