"""A twin of a shell whose calls run a graph, and on which the user's methods therefore work."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.framework import Framework
from graphq.frontends.methods.absent import Absent
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.frozen import Frozen, refuse_change
from graphq.frontends.methods.reads import quiet_subclass
from graphq.frontends.methods.shell import NO_WEIGHT, Shell
from graphq.signature import Carried

_NOT_THE_CALL = (
    "The graph holds the model's whole call, with its hooks or its __call__, and not forward "
    "alone; call the model itself."
)
_IN_TRAINING = (
    "A method has put the model in train mode, and its graph is of eval mode; use the float model "
    "for that."
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_forward_post_hooks")


def has_plain_call(framework: Framework, layer: Any) -> bool:
    """Whether calling it does no more than its ``forward``."""
    is_usual = type(layer).__call__ is framework.twins.layer.__call__
    return is_usual and not any(map(vars(layer).get, _HOOKS))


class Checked:
    """``forward``, for as long as the model is what its graph was made from."""

    def __init__(self, forward: Callable[..., Any], changed: str | None) -> None:
        self.__wrapped__, self._changed = forward, changed
        self.frozen: Frozen | None = None
        self.stale: list[tuple[dict[str, Any], str, Absent]] = []

    def changed(self) -> str | None:
        return self.frozen.changed() if self._changed is None and self.frozen else self._changed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self.changed()) is not None:
            refuse_change(name)
        for holder, key, absent in self.stale:
            holder[key] = absent
        return self.__wrapped__(*args, **kwargs)


class _AtInference:
    def __init__(self, forward: Checked, layers: list[dict[str, Any]]) -> None:
        self.__wrapped__, self._layers = forward, layers

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(layer["training"] for layer in self._layers):
            raise GraphqError(_IN_TRAINING)
        return self.__wrapped__(*args, **kwargs)


class Live:
    """``model`` is of the user's class. It calls ``forward``, and has ``parts`` at their paths.

    A shell that was taken from another ``Live`` may have been ``changed`` there. The
    ``carried`` tensors are its ``state``, which anyone may change.
    """

    def __init__(
        self,
        shell: Shell,
        forward: Callable[..., Any],
        parts: Mapping[str, Any],
        changed: str | None = None,
        carried: Sequence[Carried] = (),
    ) -> None:
        framework, self._shell = shell.framework, shell
        originals = framework.layers(shell.model, duplicates=True)
        self._replaced = {id(part): originals[path] for path, part in parts.items()}
        with framework.inference():
            memo = {id(originals[path]): part for path, part in parts.items()}
            self.model = model = framework.twins.of(shell.model, memo)
        self._stand_ins: list[Checked] = []
        layers = framework.layers(model)
        for path, layer in layers.items():
            if path and any(isinstance(x, Absent) for x in framework.parameters(layer).values()):
                vars(layer)["forward"] = Absent(NO_WEIGHT.format(f" of {path!r}"))
        self.forward = checked = Checked(forward, changed)
        self._install(_AtInference(checked, list(map(vars, layers.values()))))
        checked.stale = shell.stale_places(model)
        exempt = {(id(holder), key) for holder, key, _ in checked.stale}
        exempt |= {(id(vars(model)), key) for key in _HOOKS}
        self.state = Attributes(framework, model, carried)
        exempt |= {(id(holder), key) for holder, key in self.state.holders()}
        checked.frozen = Frozen(framework, model, shell.read, exempt)

    def _install(self, forward: Callable[..., Any]) -> None:
        own = vars(self.model)
        if has_plain_call(self._shell.framework, self.model):
            own["forward"] = forward
            return
        refusal = Absent(_NOT_THE_CALL)
        own["forward"] = lambda *args, **kwargs: refusal.refuse()
        own["forward"].__signature__ = inspect.signature(forward)
        self._subclass({"__call__": staticmethod(forward)})

    def _subclass(self, body: Mapping[str, Any]) -> None:
        object.__setattr__(self.model, "__class__", quiet_subclass(type(self.model), body))

    def override(self, **methods: Callable[..., Any]) -> None:
        """Those of ``methods`` that the user's class has take the place of its own."""
        olds = {name: getattr(type(self.model), name, None) for name in methods}
        self._subclass({k: functools.wraps(old)(methods[k]) for k, old in olds.items() if old})

    def stand_in(self, layer: Any, forward: Callable[..., Any]) -> None:
        """``forward`` runs the part of the graph that is one of the model's layers."""
        vars(layer)["forward"] = checked = Checked(forward, self.forward.changed())
        checked.frozen = self.forward.frozen
        self._stand_ins.append(checked)

    def shell(self) -> Shell:
        """With the settings that the model has now."""
        framework, own = self._shell.framework, vars(self.model)
        gone = dict.fromkeys(map(id, (own["forward"], *self._stand_ins)), Absent(_NOT_THE_CALL))
        with framework.inference():
            model = framework.twins.of(self.model, {**self._replaced, **gone})
        object.__setattr__(model, "__class__", type(self._shell.model))
        for layer in framework.layers(model).values():
            if isinstance(vars(layer).get("forward"), Absent):
                vars(layer).pop("forward", None)
        return replace(self._shell, model=model)
